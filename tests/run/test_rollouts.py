"""A loop that makes its batches from the weights ends as if it had never been interrupted."""

import signal

import jax
import numpy as np
import pytest

import jaxloop as jl
from tests import engine, parts


def update(state, rollout):
    weights = 0.9 * state["w"] + 0.1 * rollout.mean()
    return {"step": state["step"] + 1, "w": weights}, {"loss": weights.mean()}


class Trouble:
    """A monitor that raises a signal once the run is at a step."""

    keeps_state = False

    def __init__(self, step, number=signal.SIGTERM):
        self.step = step
        self.number = number

    def deadline(self, clock):
        return {"steps": self.step} if clock.steps < self.step else {}

    def poll(self, clock):
        if clock.steps == self.step:
            self.step = -1
            signal.raise_signal(self.number)
        return jl.run.Request.NONE

    def handle(self, agreed, snapshot):
        pass


def fit(directory, monitors=(), *, has_stream=True, calls=1, make=list, interval=1000, **options):
    train = jl.TrainLoop(
        jl.FunctionStep(update), end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(directory))], **options
    )
    prompts = jl.data.Stream(jl.data.ArrayLoader(np.arange(9.0), 2, shuffle=True, repeat=True)) if has_stream else None
    saver = jl.Checkpointer(jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(steps=interval), keep=None))
    all_monitors = [*monitors, saver, jl.SignalHandler()]
    run = jl.RunContext([train], prompts, limits={"steps": 16}, monitors=all_monitors, keeps_state=False)
    state = jax.device_put({"step": np.int32(0), "w": np.ones(64, np.float32)})
    if snapshot := saver.load(like=state):
        state = run.restore(snapshot)
    with run.running(state):
        while not run.stop_reason:
            rollout = 2 * np.asarray(state["w"][:1]) + (next(prompts).sum() if prompts else 1)
            for _ in range(calls):
                state, _ = train(state, make([rollout] * (4 // calls)))
            run.commit(state)
    return np.asarray(state["w"]).tolist(), parts.read_log(directory)


@pytest.mark.parametrize("step", [1, 6, 7, 8])
@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"has_stream": False}, False),
        ({"calls": 2}, False),
        ({"make": iter}, False),
        ({"replays": True}, False),
        ({"donate": True, "calls": 2}, True),
    ],
    ids=["no stream", "two calls", "iterator", "replayed", "overwritten"],
)
def test_a_signal_at_any_step(tmp_path, monkeypatch, options, waits, step):
    if options == {"replays": True}:
        engine.tune(monkeypatch, small_state_bytes=0)
        options = {}
    straight = fit(tmp_path / "straight", **options)
    with pytest.raises(jl.Preempted):
        fit(tmp_path / "cut", [Trouble(step)], **options)
    rollouts = -(-step // 4) if waits else step // 4
    assert jl.checkpoint.steps(tmp_path / "cut/checkpoints") == [4 * rollouts]
    assert fit(tmp_path / "cut", **options) == straight


def test_a_save_that_falls_within_a_rollout_waits_for_the_commit(tmp_path):
    straight = fit(tmp_path / "straight", [Trouble(1, signal.SIGUSR1)], interval=7, calls=2)
    assert jl.checkpoint.steps(tmp_path / "straight/checkpoints") == [4, 8, 16]
    assert fit(tmp_path / "plain", calls=2) == straight


def test_the_loader_in_place_of_its_stream_is_still_a_mistake():
    loader = jl.data.ArrayLoader(np.arange(9.0), 2)
    train = jl.TrainLoop(parts.adder())
    data = jl.data.Stream(loader)
    with jl.RunContext([train], data).running(parts.counter()):
        next(data)
        with pytest.raises(ValueError, match="Pass it the `Stream`"):
            train(parts.counter(), loader)
