"""Notebooks, in a real kernel."""

import inspect

import nbclient
import nbformat
import pytest

import jaxloop as jl
from tests import parts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

INTERRUPTED = """
import signal, numpy as np, jaxloop as jl
steps = []
def interrupt(state, outputs):
    steps.append(outputs.step)
    if outputs.step == 20:
        signal.raise_signal(signal.SIGINT)
step = jl.FunctionStep(lambda total, x: (total / 2 + x.sum(), None))
outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=[interrupt]), checkpoint_spec=SPEC)
loader = lambda: jl.data.ArrayLoader(np.arange(14.0), 2, shuffle=True, repeat=True)
state = 0.0
expected = jl.OuterLoop(jl.TrainLoop(step))(state, loader(), 40)[0]
"""


def executed(notebook, directory, **options):
    client = nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": directory}}, **options)
    return [cell.outputs for cell in client.execute(env=parts.environment()).cells if cell.cell_type == "code"]


def test_the_quick_start(tmp_path):
    loader, step, outer_loop, training, curves, digits = executed(
        nbformat.read(str(parts.ROOT / "examples/quickstart.ipynb"), 4), tmp_path
    )
    assert loader[-1].data["text/plain"].startswith("ArrayLoader(rows=1438, batch_size=64")
    assert step[-1].data["text/plain"] == "Step(model=Sequential(...), train=True, loss_fn=loss_fn, params=4810)"
    assert outer_loop[-1].data["text/plain"] == "OuterLoop(loops=['train', 'eval'])"
    (bar,) = [output.data["text/html"] for output in training if output.output_type == "display_data"]
    assert 'value="1.0000"' in bar and "step 2,000/2,000" in bar
    assert "completed" in training[-1].data["text/plain"] and "eval/accuracy 0.9" in training[-1].data["text/plain"]
    assert "image/png" in curves[-1].data and digits


@pytest.mark.parametrize("spec", ["None", "jl.CheckpointSpec('checkpoints')"])
def test_an_interrupted_cell_goes_on(tmp_path, spec):
    train = "state, _ = outer_loop(state, loader(), 40, 10)"
    cells = [INTERRUPTED.replace("SPEC", spec), train, train, "steps, bool(state == expected)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    _, first, _, result = executed(notebook, tmp_path, allow_errors=True)
    assert first[-1].ename == "KeyboardInterrupt"
    assert result[-1].data["text/plain"] == "([10, 20, 30, 40], True)"


def test_every_part_has_a_short_repr(tmp_path):
    train, evaluate, state = parts.build()
    log = jl.SummaryAction(jl.writers.JsonlWriter("/".join([str(tmp_path), "log"])))
    loop = jl.TrainLoop(train, end_actions=[log, jl.SpikeAction(window=64)])
    stream = jl.data.Stream(parts.loader())
    shown = {
        "SpikeAction(window=64)": jl.SpikeAction(window=64),
        "EarlyStoppingAction(monitor='loss', mode='min', patience=7)": jl.EarlyStoppingAction("loss", patience=7),
        "SummaryAction(writer=ConsoleWriter())": jl.SummaryAction(jl.writers.ConsoleWriter()),
        "DataParallelPartitioner(mesh={'data': 8})": jl.DataParallelPartitioner(),
        "RunContext(loops=['train'], step=0, limits={steps: 5})": jl.RunContext([loop], stream, limits={"steps": 5}),
        "Outputs(eval at step 0, 1 step(s): eval/loss 0.5)": jl.Outputs({"loss": [0.5]}, name="eval", num_steps=1),
    }
    assert list(map(repr, shown.values())) == list(shown)
    others = [
        loop,
        stream,
        jl.VmapStep(train, 2),
        jl.MultiStep({"a": train}),
        jl.models.LoRA(parts.LinenNet(), 2, "kernel"),
    ]
    others += [jl.EvalLoop(evaluate)(state, parts.loader())[1], jl.schedule.Trigger(2), jl.data.prefetch([1])]
    assert all(len(repr(each)) < 200 and " at 0x" not in repr(each) for each in others), others
    for module in (jl, jl.data, jl.models, jl.writers, jl.optim):
        classes = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
        assert not [each for each in classes if each.__repr__ is object.__repr__]
