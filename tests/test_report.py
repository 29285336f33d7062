import numpy as np
import pytest
from matplotlib.colors import to_hex

import jaxloop as jl
from jaxloop import _cli
from tests import parts

JSONL = '{"step": 1, "a": 0.5, "note": "hi"}\n{"step": 2000, "a": "NaN", "b": 1.234}\n'
CSV = "step,a,b\n1,0.5,\n2000,nan,1.234\n"


def read(directory, name, text):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    metrics = jl.report.read_metrics(directory / name)
    # As text, NaN equals NaN.
    return {metric: str([steps.tolist(), values.tolist()]) for metric, (steps, values) in metrics.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"NaN"', "NaN")),
        ("a.jsonl", JSONL + '{"step": 3000, "a": 0.'),
        ("a.csv", CSV),
        ("a.jsonl", JSONL + '{"step": 3\0\0\n\0\0'),
        ("a.csv", CSV + "3000,,1e-"),
        ("a.csv", CSV + "3000,0."),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", '\ufeffMy run;;\r\n\r\n"Step";a;b;\r\n1;0,5;;\r\n;;;\r\n2.000;NaN;1,234;\r\n'),
        ("a.csv", 'step,a,b\n1,"0,5",\n2000,nan,"1,234"\n'),
        ("a.csv", CSV.replace(",", "\t")),
        ("a.csv", "step,a,b,Remarks\n1,0.5,,fine\n2000,nan,1.234,\n"),
    ],
)
def test_a_log_as_people_save_it(tmp_path, name, text):
    assert read(tmp_path, name, text) == {"a": "[[1, 2000], [0.5, nan]]", "b": "[[2000], [1.234]]"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", JSONL + '{"a": 1}\n', 'line 3: a row needs a whole number as its "step"'),
        ("a.jsonl", "x" * 2**21, "line 1 is longer than 1,048,576 bytes"),
        ("a.csv", "step;a\n1;1.234\n", "line 2: '1.234' in the column 'a' may have a decimal mark or"),
        ("a.csv", CSV + "3,#NUM!,\n", "line 4: '#NUM!' in the column 'a' is not a number"),
        ("a.csv", CSV + "3,0,5,1\n", "line 4: '1' is in a column without a name"),
        ("a.csv", CSV.encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.csv", "a,b\n1,2\n", 'no header with a column "step"'),
    ],
    ids=range(7),
)
def test_a_log_that_cannot_be_read(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, text)


def test_a_long_curve_is_thinned_and_keeps_its_spikes(tmp_path):
    values = np.ones(50_000)
    values[[777, 30_001]] = 9, -3
    (tmp_path / "metrics.csv").write_text("step,train/loss\n" + "".join(f"{i},{x}\n" for i, x in enumerate(values)))
    (line,) = jl.report.plot(tmp_path).axes[0].lines
    assert len(line.get_xdata()) < 5000
    assert {(777, 9), (30_001, -3)} <= set(zip(*line.get_data(), strict=True))


@pytest.fixture
def runs(tmp_path):
    for name, rate in [("a", 0.1), ("<b>", 0.2)]:
        writer = jl.writers.JsonlWriter(tmp_path / name)
        config = {"lr": rate, "note": "<script>x</script>"}
        parts.logged_run(tmp_path / name, writer, 30, jl.RunInfoAction(tmp_path / name, config))
        writer.write_scalars(30, {"eval/loss": np.inf, r"_$\oops$<script>": 1})
    return [str(tmp_path / "a"), str(tmp_path / "<b>")]


def test_plots_and_the_page(runs, tmp_path):
    figure = jl.report.plot(runs, "loss", smooth=0.5, log=True)
    (axes,), (legend,) = figure.axes, figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["a", "<b>", "train", "eval"]
    assert axes.lines[1].get_ydata() == pytest.approx([4.5, (4.5 + 29) / 3, (4.5 + 29 + 98) / 7])
    assert _cli.main(["plot", *runs, "--out", str(tmp_path / "new/a.png")]) == 0
    assert (tmp_path / "new/a.png").read_bytes().startswith(b"\x89PNG")
    assert _cli.main(["report", *runs, "--out", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text()
    assert "<script" not in page
    assert "<h1>a, &lt;b&gt;</h1>" in page
    assert "<td>lr</td><td>0.1</td><td>0.2</td>" in page
    assert all(text in page for text in ("Best step", "waiting for input", "Status: completed", "data:image/png"))


@pytest.mark.parametrize(("count", "name"), [(2, "run"), (12, "a long name for a run " * 4), (50, "run")])
def test_the_legend_of_many_runs_is_whole_and_covers_nothing(tmp_path, count, name):
    runs = {f"{index} {name}": tmp_path / str(index) for index in range(count)}
    for index, directory in enumerate(runs.values()):
        with jl.writers.JsonlWriter(directory) as writer:
            writer.write_scalars(1, {"train/loss": index, "eval/loss": index})
    figure = jl.report.plot(runs)
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    box = legend.get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not box.overlaps(axes.get_tightbbox())
    assert axes.bbox.height / figure.dpi > 2

    drawn = [(line.get_color(), line.get_linestyle()) for line in axes.lines]
    *of_runs, train, evaluation = legend.legend_handles
    assert drawn == [(run.get_color(), loop.get_linestyle()) for run in of_runs for loop in (train, evaluation)]
    assert len({(to_hex(color), style) for color, style in drawn}) == 2 * count


def test_a_report_names_the_best_checkpoint(tmp_path):
    loop = jl.TrainLoop(parts.adder(), end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(tmp_path))])
    spec = jl.CheckpointSpec(tmp_path / "checkpoints", best="train/loss", best_mode="max")
    jl.OuterLoop(loop, None, spec)(parts.counter(), [np.full(1, x) for x in (1.0, 5.0, 2.0)], 3, 1)
    jl.report.write_html(tmp_path, tmp_path / "page.html")
    assert "<b>Best step: 2</b>, by train/loss; its checkpoint is kept." in (tmp_path / "page.html").read_text()


def test_a_report_of_a_run_that_is_still_going(tmp_path):
    def write(state, outputs):
        jl.report.write_html(tmp_path, tmp_path / f"{outputs.step}.html")

    parts.logged_run(tmp_path, jl.writers.CsvWriter(tmp_path), 10, jl.RunInfoAction(tmp_path), write)
    assert "still going" in (tmp_path / "10.html").read_text()


def test_mistakes_on_the_command_line(runs, tmp_path, capsys):
    for arguments, message in [
        (["plot", str(tmp_path / "c")], "has the runs: <b>, a."),
        (["plot", runs[0], "--metric", "los"], "There are: train/loss, eval/value"),
        (["plot", runs[0], "--smooth", "10"], "less than 1"),
        (["report", runs[0], "--out", f"{runs[0]}/metrics.jsonl"], "must end in .html"),
    ]:
        assert _cli.main(arguments) == 1
        assert message in capsys.readouterr().err
