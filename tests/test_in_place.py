"""`donate="auto"` updates a big state in place, and nobody who holds a state can tell."""

import contextlib
import functools
import gc
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._engine import CompiledExecutor
from tests import engine, parts

SHAPE = (130, 131)


def count_as(monkeypatch, size):
    if size != "small":
        engine.tune(monkeypatch, small_state_bytes=0)
    if size == "large":
        engine.tune(monkeypatch, large_state_bytes=0)


@pytest.fixture(params=["small", "medium", "large"])
def size(request, monkeypatch):
    """Has every state count as one of this size."""
    count_as(monkeypatch, request.param)
    return request.param


@pytest.fixture
def large(monkeypatch):
    count_as(monkeypatch, "large")


@pytest.fixture
def copies(monkeypatch):
    """A list that grows with each copy of the weights."""
    made = []
    copy = CompiledExecutor._copies

    def counted(self, arrays, indices):
        shapes = [array.shape for array in arrays]
        assert SHAPE[::-1] not in shapes, "The frozen weights were copied."
        made.extend([1] * shapes.count(SHAPE))
        return copy(self, arrays, indices)

    monkeypatch.setattr(CompiledExecutor, "_copies", counted)
    return made


def new_state():
    return {"step": jnp.int32(0), "weights": jnp.zeros(SHAPE), "frozen": jnp.ones((131, 130))}


def update(state, batch):
    weights = state["weights"] + batch.sum() * state["frozen"].T
    return {**state, "step": state["step"] + 1, "weights": weights}, {"loss": jnp.log(100 - batch.sum())}


STEP = jl.FunctionStep(update)


def fit(state, total=12, actions=(), spec=None, data=None, step=STEP, **options):
    loops = jl.TrainLoop(step, end_actions=list(actions), **options), [jl.EvalLoop(parts.reader())]
    data = data or jl.data.ArrayLoader(np.arange(50, dtype=np.float32), 1)
    return jl.OuterLoop(*loops, spec)(state, data, total, 4, [jl.EvalSpec(parts.numbers(1))])[0]


def assert_is_after(state, steps):
    assert state["step"] == steps
    assert (np.asarray(state["weights"]) == sum(range(steps))).all()


class LiveWeights:
    """Notes how many arrays of the weights' shape there are."""

    keeps_state = False

    def __init__(self):
        self.counts = []
        gc.collect()
        self._before = self._count()

    def _count(self):
        return len({array.unsafe_buffer_pointer() for array in jax.live_arrays() if array.shape == SHAPE})

    def __call__(self, state, outputs):
        self.counts.append(self._count() - self._before)


@functools.cache
def built(partitioner):
    return parts.build("linen", partitioner=partitioner and partitioner())


@pytest.mark.parametrize("partitioner", [None, jl.FSDPPartitioner])
def test_results_do_not_depend_on_donate(size, partitioner):
    step, _, first = built(partitioner)
    results = []
    for donate in (False, "auto", True):
        state = jax.tree.map(jnp.copy, first)
        results.append(fit(state, step=step, data=parts.loader(48, repeat=True), donate=donate))
    parts.assert_same(results[0], results[1])
    parts.assert_same(results[0], results[2])


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
def test_every_state_that_anyone_was_given_stays_valid(size, steps_per_call, tmp_path):
    kept = []

    class KeepingSummary(jl.SummaryAction):
        def __call__(self, state, outputs):
            kept.append(state)

    def keep(state, outputs):
        kept.append(state)

    first = new_state()
    fit(first, actions=[keep], steps_per_call=steps_per_call)
    fit(first, actions=[KeepingSummary(jl.writers.JsonlWriter(tmp_path))], steps_per_call=steps_per_call)
    for actions in ({"begin_actions": [keep]}, {"end_actions": [keep]}):
        fit(first, 3, step=jl.FunctionStep(update, **actions), steps_per_call=steps_per_call)

    assert [int(state["step"]) for state in kept] == [4, 8, 12, 4, 8, 12, 0, 1, 2, 1, 2, 3]
    for state in [first, *kept]:
        assert_is_after(state, int(state["step"]))


@pytest.mark.parametrize("hook", ["begin", "run", "end", "__call__"])
@pytest.mark.parametrize("kind", [jl.TrainLoop, jl.EvalLoop])
def test_a_subclass_of_a_loop_may_keep_states(large, kind, hook):
    kept = []

    def keeping(self, state, *arguments, **options):
        result = getattr(kind, hook)(self, state, *arguments, **options)
        kept.extend([state, result[0]])
        return result

    subclass = type("Keeping", (kind,), {hook: keeping})
    train = (subclass if kind is jl.TrainLoop else jl.TrainLoop)(STEP)
    evaluate = (subclass if kind is jl.EvalLoop else jl.EvalLoop)(parts.reader())
    jl.OuterLoop(train, [evaluate])(new_state, parts.numbers(12), 12, 4, [jl.EvalSpec(parts.numbers(1))])
    assert len(kept) == 6
    for state in kept:
        assert_is_after(state, int(state["step"]))


def test_a_loop_alone_and_a_run_of_ones_own_leave_states_valid(size):
    loop = jl.TrainLoop(STEP)
    data = iter(parts.numbers(8))
    alone = [new_state()]
    for _ in range(2):
        alone.append(loop(alone[-1], data, 4)[0])

    stream = jl.data.Stream(parts.numbers(8))
    in_run = [new_state()]
    with jl.RunContext([loop], stream).running(in_run[0]):
        for _ in range(2):
            in_run.append(loop(in_run[-1], stream, 4)[0])
    for states in (alone, in_run):
        for state, steps in zip(states, [0, 4, 8], strict=True):
            assert_is_after(state, steps)


def test_a_monitor_may_keep_its_snapshots(large):
    kept = []

    class Keeper:
        def deadline(self, clock):
            return {"steps": clock.steps + 2}

        def poll(self, clock):
            return jl.run.Request.CALLBACK

        def handle(self, agreed, snapshot):
            kept.append(snapshot())

    loop = jl.TrainLoop(STEP)
    stream = jl.data.Stream(parts.numbers(8))
    state = new_state()
    with jl.RunContext([loop], stream, monitors=[Keeper()], keeps_state=False).running(state):
        loop(state, stream, 8)
    assert len({snapshot.clock.steps for snapshot in kept}) >= 4
    for snapshot in kept:
        assert_is_after(snapshot.state, snapshot.clock.steps)


def test_the_runs_own_snapshot_is_refused_once_it_was_overwritten(large, monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)

    class Impatient:
        def deadline(self, clock):
            return {"steps": clock.steps + 2}

        def poll(self, clock):
            if clock.steps >= 4:
                run.snapshot()
            return jl.run.Request.NONE

        def handle(self, agreed, snapshot):
            pass

    loop = jl.TrainLoop(STEP)
    stream = jl.data.Stream(parts.numbers(8))
    run = jl.RunContext([loop], stream, monitors=[Impatient()])
    state = new_state()
    with pytest.raises(RuntimeError, match="overwritten the latest state"), run.running(state):
        loop(state, stream, 8)


def test_an_action_is_told_a_valid_state_after_an_error(size):
    def data():
        yield from parts.numbers(7)
        raise OSError

    ended = []
    action = parts.Seen(interval=100)
    action.on_run_end = lambda run: ended.append(run.state)
    with pytest.raises(OSError):
        fit(new_state(), actions=[action], data=data(), steps_per_call=2)
    assert_is_after(ended[0], int(ended[0]["step"]))


def test_a_subclass_of_a_loop_may_promise_to_keep_nothing(large, copies):
    class Timed(jl.TrainLoop):
        keeps_state = False

        def __call__(self, *arguments):
            return super().__call__(*arguments)

    assert_is_after(jl.OuterLoop(Timed(STEP))(new_state, parts.numbers(12), 12, 4)[0], 12)
    assert not copies


def test_a_large_state_is_copied_once_with_built_in_actions(large, copies, tmp_path, said):
    live = LiveWeights()
    actions = [jl.SummaryAction(jl.writers.JsonlWriter(tmp_path)), jl.ProgressAction(), live]
    assert_is_after(fit(new_state(), actions=actions, spec=jl.CheckpointSpec(tmp_path / "saved", keep=None)), 12)
    assert (len(copies), said("keeps_state")) == (1, [])
    for steps in (4, 8, 12):
        assert_is_after(jl.checkpoint.restore(tmp_path / "saved", new_state(), step=steps), steps)


def test_an_action_that_never_mentions_the_state_costs_no_copy(large, copies, said):
    class Logger:
        def __call__(self, state, outputs):
            outputs.summary()

        def method(self, state, outputs):
            outputs.summary()

    assert_is_after(fit(new_state, actions=[lambda state, outputs: None, Logger(), Logger().method]), 12)
    assert not (copies or said("keeps_state"))


def keepers(kept):
    def by_closure(state, outputs):
        kept.append((lambda: state)())

    def by_locals(state, outputs):
        kept.append(locals()["state"])

    return [by_closure, by_locals, lambda *given: kept.append(given[0]), functools.partial(by_closure)]


@pytest.mark.parametrize("index", range(4))
def test_an_action_may_reach_the_state_in_any_way(size, index):
    kept = []
    fit(new_state, 5, step=jl.FunctionStep(update, end_actions=[keepers(kept)[index]]))
    for steps, state in enumerate(kept, 1):
        assert_is_after(state, steps)


def test_a_nan_is_traced_when_an_action_follows_each_step(tmp_path):
    data = np.arange(50, dtype=np.float32)
    data[10] = 200
    step = jl.FunctionStep(update, end_actions=[lambda state, outputs: None])
    with pytest.raises(jl.errors.NonFiniteError, match=r"Step 11 .*test_in_place.py"):
        fit(new_state(), spec=jl.CheckpointSpec(tmp_path), data=jl.data.ArrayLoader(data, 1), step=step)
    assert_is_after(jl.checkpoint.restore(tmp_path, new_state()), 10)


def test_the_copies_for_an_action_are_explained_once(large, copies, said):
    def plot_weights(state, outputs):
        assert state["weights"].shape == SHAPE

    fit(new_state, actions=[plot_weights])
    [warning] = said("keeps_state")
    assert "`plot_weights`" in warning
    assert len(copies) == 2

    plot_weights.keeps_state = True
    fit(new_state, actions=[plot_weights])
    assert (len(copies), len(said("keeps_state"))) == (4, 1)


@pytest.mark.parametrize(("make", "donate", "most"), [(False, "auto", 2), (True, "auto", 1), (False, True, 1)])
def test_how_many_large_states_a_run_holds(large, make, donate, most, tmp_path):
    fit(new_state, 4, spec=jl.CheckpointSpec(tmp_path))
    for spec in (None, jl.CheckpointSpec(tmp_path, interval=None)):
        live = LiveWeights()
        assert_is_after(fit(new_state if make else new_state(), actions=[live], spec=spec, donate=donate), 12)
        assert max(live.counts) == most


def test_frozen_weights_are_neither_copied_nor_freed(size, tmp_path):
    first = new_state()
    assert fit(first, 4, spec=jl.CheckpointSpec(tmp_path))["frozen"] is first["frozen"]
    fit({**new_state(), "frozen": first["frozen"]}, spec=jl.CheckpointSpec(tmp_path), donate=True)
    assert not first["frozen"].is_deleted()


@pytest.mark.parametrize("partitioner", [None, jl.FSDPPartitioner])
def test_a_resume_only_traces_the_function(size, partitioner, tmp_path):
    step, _, first = built(partitioner)
    is_traced = []

    def make():
        state = step.initialize_model(parts.arrays(1))
        is_traced.append(isinstance(jax.tree.leaves(state.params)[0], jax.core.Tracer))
        return state

    run = functools.partial(fit, step=step)
    run(make, 6, spec=jl.CheckpointSpec(tmp_path), data=parts.loader(48, repeat=True))
    resumed = run(make, spec=jl.CheckpointSpec(tmp_path), data=parts.loader(48, repeat=True))
    unbroken = run(first, data=parts.loader(48, repeat=True))
    assert is_traced[0] is False and all(is_traced[1:]) and is_traced[1:]
    parts.assert_same(resumed, unbroken)
    for ours, theirs in zip(jax.tree.leaves(resumed), jax.tree.leaves(unbroken), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@pytest.mark.parametrize("library", list(parts.LIBRARIES))
def test_a_function_may_be_called_again_after_a_run_overwrote_its_result(large, library):
    step, _, first = parts.build(library, optimizer=optax.sgd(0.1))
    extra = {"model_state": {"mean": np.zeros(4, np.float32)}} if library == "pytree" else {}

    def make():
        return step.initialize_model(parts.arrays(1), **extra)

    fit(make, 2, step=step, data=parts.loader(48))
    parts.assert_same(make(), first)


def test_a_function_that_needs_values_is_called_on_a_resume(tmp_path):
    def make():
        return {**new_state(), "step": int(jnp.zeros(()))}

    fit(make, 4, spec=jl.CheckpointSpec(tmp_path))
    assert_is_after(fit(make, spec=jl.CheckpointSpec(tmp_path)), 12)


def test_a_function_with_arguments_is_refused():
    with pytest.raises(TypeError, match=r"must need no arguments.*lambda: step.initialize_model"):
        fit(lambda batch: new_state())


def test_a_state_that_was_given_up_is_explained(large):
    state = new_state()
    fit(lambda: state)
    with pytest.raises(RuntimeError, match="a loop overwrote it"):
        fit(state)


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match=r"donate.*auto"):
        jl.TrainLoop(STEP, donate="always")


def test_what_is_left_after_a_nan(size, copies, tmp_path):
    data = np.arange(50, dtype=np.float32)
    data[10] = 200
    with pytest.raises(jl.errors.NonFiniteError) as raised:
        fit(
            new_state(), spec=jl.CheckpointSpec(tmp_path, interval=jl.Every(steps=4)), data=jl.data.ArrayLoader(data, 1)
        )
    assert raised.value.step == 11
    saved = jl.checkpoint.steps(tmp_path)[-1]
    assert 8 <= saved <= 10
    assert_is_after(jl.checkpoint.restore(tmp_path, new_state()), saved)
    if size == "large":
        assert "TrainLoop(donate=False)" in "".join(raised.value.__notes__)
    else:
        assert "test_in_place.py" in str(raised.value)


def test_the_last_good_state_is_saved_after_a_nan_unless_it_is_large(size, tmp_path):
    data = np.arange(50, dtype=np.float32)
    data[8] = 200
    spec = jl.CheckpointSpec(tmp_path, interval=jl.Every(steps=1000))
    with pytest.raises(jl.errors.NonFiniteError):
        fit(new_state(), spec=spec, data=jl.data.ArrayLoader(data, 1))
    assert jl.checkpoint.steps(tmp_path) == ([] if size == "large" else [8])
    if size != "large":
        assert_is_after(jl.checkpoint.restore(tmp_path, new_state()), 8)


@pytest.mark.parametrize("failing", ["action", "loader"])
def test_a_failure_outside_the_step_loses_nothing(size, failing, tmp_path):
    def data():
        yield from parts.numbers(8 if failing == "loader" else 50)
        raise OSError

    def action(state, outputs):
        if failing == "action" and outputs.step == 8:
            raise OSError

    action.keeps_state = False
    with contextlib.suppress(OSError):
        fit(new_state, actions=[action], spec=jl.CheckpointSpec(tmp_path, interval=jl.Every(steps=1000)), data=data())
    assert_is_after(jl.checkpoint.restore(tmp_path, new_state()), 8)


def test_running_out_of_memory_in_a_step_names_what_fills_it():
    def loss_fn(weights, x, ctx):
        square = jnp.sin(jnp.outer(weights, weights) * x.sum())
        return (square @ square).sum()

    step = jl.Step(jax.random.key(0), jnp.ones(2**23), optax.adam(0.1), train=True, loss_fn=loss_fn)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as caught:
        jl.OuterLoop(jl.TrainLoop(step))(step.initialize_model((1,)), parts.numbers(3), 3)
    sizes, changes = caught.value.__notes__[0].split("Change")
    assert re.search(
        r"parameters +33.6 MB\noptimizer +67.1 MB\n.*temporaries +[\d.]+ TB\ncopies +100.7 MB", sizes, re.S
    )
    assert changes.splitlines()[1].startswith("Use more `microbatches`")


def test_a_state_that_does_not_fit_gets_the_same_message():
    step = jl.Step(
        jax.random.key(0), nn.Dense(2**26), optax.adam(0.1), train=True, loss_fn=lambda model, x, ctx: model(x)
    )
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"parameters +281.5 TB\noptimizer +563.0 TB"):
        step.initialize_model((1, 2**20))
