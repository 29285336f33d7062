"""Updates that a careless trainer gets wrong without a word."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from jaxloop import partition
from jaxloop.models import Frozen
from tests import parts

KEY = jax.random.key(0)
ONES = np.ones(4, np.float32)


def descending(optimizer, model=None, **options):
    """A step whose gradient is always 1."""
    return jl.Step(KEY, model or {"w": 0.0}, optimizer, train=True, loss_fn=lambda m, x, ctx: m["w"] * x, **options)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_complex_weights_descend(microbatches):
    def loss_fn(model, x, ctx):
        return abs(model["w"] - (1 + 1j)) ** 2 * x

    step = jl.Step(KEY, {"w": jnp.array(0j)}, optax.sgd(0.1), train=True, loss_fn=loss_fn, microbatches=microbatches)
    state, _ = jl.TrainLoop(step)(step.initialize_model(ONES), [ONES] * 30)
    assert complex(state.params["w"]) == pytest.approx(1 + 1j, abs=0.01)


@pytest.mark.parametrize("load", ["warm_start", "replace"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("optimizer", [optax.contrib.schedule_free_adamw(1e-3), optax.contrib.prodigy()])
def test_an_optimizer_starts_from_the_weights_that_were_loaded(tmp_path, optimizer, frozen, load):
    def step_at(w):
        model = {"w": w, "other": 1.0}
        return descending(optimizer, Frozen(model, "other") if frozen else model)

    expected = step_at(5.0).initialize_model(ONES)
    jl.checkpoint.save(tmp_path, expected)
    state = step_at(0.0).initialize_model(ONES)
    state = jl.checkpoint.warm_start(tmp_path, state) if load == "warm_start" else state.replace(params=expected.params)
    loop = jl.TrainLoop(step_at(0.0))
    parts.assert_same(loop(state, [ONES] * 3)[0], loop(expected, [ONES] * 3)[0])


class Halving(jl.TrainLoop):
    def end(self, state, outputs):
        state.opt_state.hyperparams["learning_rate"] /= 2
        return state, outputs


def with_rate(directory, rate, total, loop=jl.TrainLoop, lazy=False, partitioner=None):
    step = descending(optax.inject_hyperparams(optax.sgd)(rate), partitioner=partitioner)
    outer = jl.OuterLoop(loop(step), checkpoint_spec=jl.CheckpointSpec(directory))
    state = (lambda: step.initialize_model(ONES)) if lazy else step.initialize_model(ONES)
    return float(outer(state, jl.data.ArrayLoader(np.ones(8), 8, repeat=True), total, 2)[0].params["w"])


@pytest.mark.parametrize("partitioner", [None, partition.FSDPPartitioner])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_rate_that_the_script_changed_counts(tmp_path, said, lazy, partitioner):
    options = {"lazy": lazy, "partitioner": partitioner and partitioner()}
    with_rate(tmp_path, 1.0, 2, **options)
    assert with_rate(tmp_path, 0.25, 4, **options) == -2.5
    assert with_rate(tmp_path, 0.25, 6, **options) == -3
    assert len(said("learning_rate")) == len(said("to 0.25, but the checkpoint has 1.0")) == 1


def test_a_rate_that_the_run_changed_is_restored(tmp_path, said):
    with_rate(tmp_path, 1.0, 2, Halving)
    assert with_rate(tmp_path, 1.0, 4, Halving) == -3
    assert not said("learning_rate")
    assert with_rate(tmp_path, 2.0, 6, Halving) == -3.5
    assert len(said("so it stands")) == 1


def test_a_schedule_is_no_changed_rate(tmp_path, said):
    schedule = optax.linear_schedule(1.0, 0.0, 4)
    with_rate(tmp_path, schedule, 2)
    assert with_rate(tmp_path, schedule, 4) == -2.5
    assert not said("learning_rate")


def test_a_checkpoint_that_does_not_say_how_it_began_keeps_its_rate_with_a_warning(tmp_path, said):
    step = descending(optax.inject_hyperparams(optax.sgd)(1.0))
    jl.checkpoint.save(tmp_path, jl.TrainLoop(step)(step.initialize_model(ONES), [ONES] * 2)[0])
    other = descending(optax.inject_hyperparams(optax.sgd)(0.25))
    assert other.restore_model(other.initialize_model(ONES), tmp_path).opt_state.hyperparams["learning_rate"] == 1
    assert with_rate(tmp_path, 0.25, 4) == -4
    assert len(said("so it stands")) == 2


@pytest.mark.parametrize(
    "optimizer", [optax.MultiSteps(optax.sgd(1), 4), optax.chain(optax.apply_every(4), optax.sgd(0.25))]
)
def test_the_average_waits_for_an_optimizer_that_accumulates(optimizer):
    step = descending(optimizer, ema_decay=0.5)
    state, _ = jl.TrainLoop(step)(step.initialize_model(ONES), [ONES] * 8)
    assert (state.params["w"], state.extras["ema"]["w"]) == (-2, -1.25)


def by_rank(params):
    return traverse_util.path_aware_map(lambda path, weight: weight.ndim > 1, params)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Frozen(model, "layers/0")])
@pytest.mark.parametrize("kind", ["path_aware_map", "nnx.state", "labels"])
def test_masks_work_as_their_libraries_teach(tmp_path, kind, wrap):
    model = parts.NnxNet(KEY)
    mask = by_rank if kind == "path_aware_map" else jax.tree.map(lambda w: w.ndim > 1, nnx.state(model, nnx.Param))
    optimizer = optax.adamw(0.5, weight_decay=1.0, mask=mask)
    if kind == "labels":
        optimizer = optax.partition({True: optax.adamw(0.5, weight_decay=1.0), False: optax.adam(0.5)}, mask)
    step = jl.Step(KEY, wrap(model), optimizer, train=True, loss_fn=lambda model, x, ctx: 0 * model(x).sum())
    first = step.initialize_model((8, 4))
    state, _ = step(first, np.ones((8, 4)))
    parts.assert_close(state.params["layers"][1]["kernel"], first.params["layers"][1]["kernel"] / 2)
    parts.assert_same(state.params["norm"], first.params["norm"])
    assert (state.params["layers"][0]["kernel"] == first.params["layers"][0]["kernel"]).all() == (
        step.model is not model
    )
    jl.checkpoint.save(tmp_path, state)
    parts.assert_same(jl.checkpoint.restore(tmp_path, first), state)


def with_a_huge_input(count=6):
    batches = [parts.arrays(8, seed) for seed in range(count)]
    batches[3]["x"][0, 0] = 1e20
    return batches


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_statistic_that_overflows_ends_the_run_and_is_never_saved(tmp_path, library, steps_per_call):
    train, _, state = parts.build(library)
    outer = jl.OuterLoop(jl.TrainLoop(train, steps_per_call=steps_per_call), [], jl.CheckpointSpec(tmp_path))
    with pytest.raises(jl.errors.NonFiniteError) as caught:
        outer(state, with_a_huge_input(), 6, 3)
    assert caught.value.step == 4
    assert all(np.isfinite(leaf).all() for leaf in parts.host(jl.checkpoint.restore(tmp_path, state)))


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_statistic_that_overflows_is_skipped(library, microbatches):
    train, _, state = parts.build(library, skip_nonfinite=True, microbatches=microbatches)
    state, outputs = jl.TrainLoop(train)(state, with_a_huge_input())
    assert outputs["skipped"] == [0, 0, 0, 1, 0, 0]
    assert all(np.isfinite(leaf).all() for leaf in parts.host(state))


def test_other_variables_are_reported_unless_they_began_so(said):
    def loss_fn(model, x, ctx):
        ctx.update({**ctx.model_state, "squares": ctx.model_state["squares"] + (x**2).sum()})
        return model * 0

    step = jl.Step(KEY, 0.0, optax.sgd(1), train=True, loss_fn=loss_fn)
    state = step.initialize_model(ONES, model_state={"squares": 0.0, "unset": np.nan, "mask": -np.inf})
    jl.TrainLoop(step)(state, [ONES * 1e30])
    assert len(said()) == len(said("in model_state/squares.")) == 1


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
def test_a_nan_beside_a_train_state_is_no_bad_parameter(tmp_path, steps_per_call):
    inner = descending(optax.sgd(1))

    def update(state, x):
        return {**state, "agent": inner.run(state["agent"], x)[0]}, None

    state = {"agent": inner.initialize_model(ONES), "last_return": np.nan}
    loop = jl.TrainLoop(jl.FunctionStep(update), steps_per_call=steps_per_call)
    state, _ = jl.OuterLoop(loop, [], jl.CheckpointSpec(tmp_path))(state, [ONES] * 4, 4, 2)
    assert jl.checkpoint.steps(tmp_path) == [2, 4]
    with pytest.raises(jl.errors.NonFiniteError, match="agent/params/w"):
        loop(state, [ONES, ONES * np.nan])


def test_one_unit_is_not_taken_for_a_loss():
    step = jl.Step(KEY, nn.Dense(1), optax.sgd(0.1), train=True)
    with pytest.raises(TypeError, match="looks like predictions"):
        step(step.initialize_model((1, 4)), np.ones((2, 4)))


def test_an_evaluation_from_a_mistyped_path_is_refused(tmp_path):
    _, evaluate, state = parts.build()
    with pytest.raises(FileNotFoundError, match="chekpoints"):
        evaluate.restore_model(state, tmp_path / "chekpoints")


@pytest.mark.parametrize("steps_per_call", ["auto", 1, None])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_layout_made_by_hand_is_kept(said, when, steps_per_call):
    mesh = partition.make_mesh(data=2, model=4)
    columns = NamedSharding(mesh, P(None, "model"))
    weight = jnp.ones((4, 8))
    model = {"w": jax.device_put(weight, columns) if when == "before" else weight}
    options = {"train": True, "loss_fn": lambda model, x, ctx: (x @ model["w"]) ** 2}
    step = jl.Step(KEY, model, optax.adam(0.1), partition.SPMDPartitioner(mesh), **options)
    x = np.ones((8, 4), np.float32)
    state = step.initialize_model(x)
    if when == "after":
        state = state.replace(params=jax.device_put(state.params, columns))
    state, _ = jl.TrainLoop(step, steps_per_call=steps_per_call)(state, [x] * 2) if steps_per_call else step(state, x)
    assert state.params["w"].sharding == state.opt_state[0].mu["w"].sharding == columns
    assert not said()

    other = jl.Step(KEY, model, optax.adam(0.1), partition.DataParallelPartitioner(mesh), **options)
    for _ in range(2):
        assert other(state, x)[0].params["w"].is_fully_replicated
    assert len(said()) == len(said("state/params/w was laid out as")) == 1


@pytest.mark.parametrize("placed", ["params", "batch"])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_arrays_that_were_put_on_the_device_cost_no_compilation(placed, in_a_loop):
    compiled = []

    def listen(event, seconds, fun_name="", **_):
        if "jaxpr_to_mlir" in event and "step" in fun_name:
            compiled.append(fun_name)

    step = descending(optax.adam(0.1))
    state = step.initialize_model(ONES)
    batch = jax.device_put(ONES, jax.devices()[0]) if placed == "batch" else ONES
    if placed == "params":
        state = state.replace(params=jax.device_put(state.params, jax.devices()[0]))
    loop = jl.TrainLoop(step)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(3):
            state, _ = loop(state, [batch] * 2) if in_a_loop else step(state, batch)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiled) == 1


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
def test_the_step_count_does_not_wrap_around(tmp_path, steps_per_call):
    step = descending(optax.sgd(1))
    state = dataclasses.replace(step.initialize_model(ONES), step=jnp.int32(2**31 - 3))
    outer = jl.OuterLoop(jl.TrainLoop(step, steps_per_call=steps_per_call), [], jl.CheckpointSpec(tmp_path))
    with pytest.raises(OverflowError, match="overflows after step 2,147,483,647"):
        outer(state, [ONES] * 9)
    assert jl.checkpoint.restore(tmp_path, state).step == 2**31 - 1


@pytest.mark.parametrize("before", [[], [optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))]])
@pytest.mark.parametrize("optimizer", [optax.inject_hyperparams(optax.sgd)(0.1), optax.adam(0.1)])
def test_complex_weights_descend_also_if_the_optimizer_conjugates(before, optimizer):
    def loss_fn(model, x, ctx):
        return abs(model["w"] - (1 + 1j)) ** 2

    step = jl.Step(KEY, {"w": jnp.zeros((), "complex64")}, optax.chain(*before, optimizer), train=True, loss_fn=loss_fn)
    state, outputs = jl.TrainLoop(step)(step.initialize_model(ONES), [ONES] * 100)
    assert abs(state.params["w"] - (1 + 1j)) < 0.02
    assert all(isinstance(value, float) for value in outputs.summary().values())


def test_an_anchor_that_was_set_on_purpose_stays():
    def pull(grads, anchor, params):
        return jax.tree.map(jnp.subtract, params, anchor), anchor

    optimizer = optax.chain(optax.GradientTransformation(lambda params: params, pull), optax.sgd(0.5))
    step = descending(optimizer, {"w": 0.0})
    state = step.initialize_model(ONES).replace(opt_state=optimizer.init({"w": jnp.array(5.0)}))
    assert jl.TrainLoop(step)(state, [ONES] * 2)[0].params["w"] == 3.75
