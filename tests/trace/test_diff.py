"""The trace does not depend on how a run was cut, and shows where two runs part."""

import random
import shutil

import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import _cli, report
from jaxloop.errors import CheckpointError
from jaxloop.trace import Fingerprints
from tests import parts
from tests.trace import runs
from tests.trace.runs import fit, make_step


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first") / "checkpoints"
    fit(directory, 50, actions=[jl.RunInfoAction(directory.parent, {"rate": runs.RATE})])
    return directory


class Hooked(jl.Step):
    def end(self, state, outputs):
        return state, outputs


def on_device():
    return map(jax.device_put, parts.loader(64, shuffle=True, repeat=True))


def as_float64():
    return ({**batch, "x": batch["x"].astype(float)} for batch in parts.loader(64, shuffle=True, repeat=True))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"loop_steps": 7, "data": as_float64},
        lambda: {"steps_per_call": 1, "data": on_device},
        lambda: {"step": make_step(kind=Hooked), "steps_per_call": 1},
        lambda: {"step": make_step(log_norms=True)},
    ],
    ids=["loops", "unfused", "hooks", "more outputs"],
)
def test_it_does_not_depend_on_loops_fusing_or_a_resume(first, tmp_path, options):
    for total in (13, 40):
        fit(tmp_path, total, **options())
    assert runs.traced_steps(tmp_path) == list(range(1, 41))
    assert report.diff(first, tmp_path) is None


def test_it_survives_a_kill_and_a_fork_in_an_outer_loop_of_your_own(first, tmp_path):
    runs.killed(tmp_path / "killed")
    with (tmp_path / "killed/trace.jsonl").open("ab") as file:
        file.write(b'[123,[1,{"after":19,"na')
    fit(tmp_path / "killed", 25)
    step = make_step()
    train = jl.TrainLoop(step)
    data = jl.data.Stream(parts.loader(64, shuffle=True, repeat=True))
    saver = jl.Checkpointer(jl.CheckpointSpec(tmp_path / "fork", start_from=tmp_path / "killed/20"))
    run = jl.RunContext([train], data, limits={"steps": 33}, monitors=[saver])
    state = run.restore(saver.load(like=step.initialize_model(parts.arrays(1))))
    with run.running(state):
        while not run.stop_reason:
            state, _ = train(state, data, 6)
            run.commit(state)
    assert runs.traced_steps(tmp_path / "fork") == list(range(1, 34))
    assert report.diff(first, tmp_path / "fork") is None


def test_after_a_rollback_it_is_that_of_the_run_without_the_batch(tmp_path, said):
    batches = list(parts.loader(200))
    fit(tmp_path / "clean", 20, data=batches)
    bad = {**batches[0], "x": batches[0]["x"] * np.nan}
    fit(tmp_path / "repaired", 20, data=[*batches[:16], bad, *batches[16:]], on_nonfinite="rollback")
    assert runs.traced_steps(tmp_path / "repaired") == list(range(1, 21))
    assert report.diff(tmp_path / "clean", tmp_path / "repaired") is None
    assert not said("not exact")


def with_one_changed_value():
    arrays = parts.arrays(64)
    third_batch = list(jl.data.ArrayLoader(np.arange(64), 8, shuffle=True))[2]
    arrays["x"][third_batch[5], 1] *= -1
    return jl.data.ArrayLoader(arrays, 8, shuffle=True, repeat=True)


def slower_from_step_40(count):
    return jax.numpy.where(count < 39, runs.RATE, runs.RATE / 2)


@pytest.mark.parametrize(
    ("options", "step", "cause", "shown"),
    [
        (lambda: {"step": make_step(first=0.25)}, 1, "start", "params/w"),
        (lambda: {"step": make_step(key=1)}, 1, "computation", "the key from [0, 0] to [0, 1]"),
        (lambda: {"data": with_one_changed_value()}, 3, "data", "At step 10"),
        # The 40th update shows in the next loss.
        (lambda: {"step": make_step(optimizer=optax.adam(slower_from_step_40))}, 41, "computation", "At step 50"),
        (lambda: {"step": make_step(wrap=jl.models.MixedPrecision)}, 1, "computation", "config.rate: 0.05 and 1"),
    ],
    ids=["weights", "seed", "row", "rate", "precision"],
)
def test_planted_causes(first, tmp_path, capsys, options, step, cause, shown):
    fit(tmp_path / "checkpoints", 50, actions=[jl.RunInfoAction(tmp_path, {"rate": 1})], **options())
    difference = report.diff(first, tmp_path / "checkpoints")
    assert (difference.step, difference.cause) == (step, cause)
    assert _cli.main(["diff", str(first), str(tmp_path / "checkpoints")]) == 1
    assert shown in capsys.readouterr().out


def test_missing_and_damaged_traces(first, tmp_path, capsys):
    assert _cli.main(["diff", str(first), str(first)]) == 0
    assert _cli.main(["diff", str(first), str(first.parent)]) == 2
    assert f"Did you mean {first}?" in capsys.readouterr().err
    copy = shutil.copytree(first, tmp_path / "copy")
    lines = (first / "trace.jsonl").read_bytes().strip().split(b"\n")
    (copy / "trace.jsonl").write_bytes(b"\xef\xbb\xbf\r\n" + b"\r\n".join(lines))
    assert report.diff(first, copy) is None
    for damaged in (
        lines[:-1],
        [*lines[:3], lines[3].replace(b"after", b"aftor"), *lines[4:]],
        lines[:1] + lines[3:],
        [],
    ):
        (copy / "trace.jsonl").write_bytes(b"\n".join(damaged))
        with pytest.raises(CheckpointError, match="damaged"):
            report.diff(first, copy)
    (copy / "trace.jsonl").unlink()
    with pytest.raises(FileNotFoundError, match="has no trace"):
        report.diff(first, copy)
    _, outputs = fit(copy, 55)
    assert runs.verdict(outputs) == ("unverified", "the run had no trace")
    with pytest.raises(CheckpointError, match="no step in common"):
        report.diff(first, copy)


@pytest.mark.parametrize("seed", range(3))
def test_any_change_of_a_batch_shows_in_its_step_alone(seed):
    draw = random.Random(seed)
    for dtype in ("float32", "bfloat16", "int64", "uint8", "bool"):
        column = np.random.default_rng(seed).integers(0, 2, (6, draw.randint(1, 9), 4)).astype(dtype)
        changed = column.copy()
        changed[2, 0, :2] = -column[2, 0, :2] if "float" in dtype else 1 - column[2, 0, :2]
        whole = Fingerprints.of(0, [(6, [column])], {})
        cut = Fingerprints.of(0, [(1, [changed[:1]]), (5, [list(changed[1:])])], {})
        assert (whole.batch != cut.batch).tolist() == [False, False, True, False, False, False]
