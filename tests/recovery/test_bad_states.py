"""A state that has overflowed ends the run or is rolled back, and never takes a good checkpoint's place."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._engine import Tuning
from tests import parts

KEY = jax.random.key(0)
MASK = np.array([0, -np.inf], np.float32)


@pytest.fixture(params=["small", "big"])
def any_size(request, monkeypatch):
    if request.param == "big":
        monkeypatch.setattr("jaxloop.loop._loop.Tuning", functools.partial(Tuning, small_state_bytes=0))


def linear(optimizer, model=0.0):
    """The loss and the gradient are the batch."""

    def loss_fn(model, x, ctx):
        w = jax.tree.leaves(model)[-1]
        return x * (1 + (w - jax.lax.stop_gradient(w)).sum())

    return jl.Step(KEY, model, optimizer, train=True, loss_fn=loss_fn)


def ones(count, **bad):
    return [np.full(1, bad.get(f"step_{step}", 1), np.float32) for step in range(1, count + 1)]


def fit(step, data, directory, loop_steps=2, spec=(), **options):
    outer = jl.OuterLoop(jl.TrainLoop(step, **options), [], jl.CheckpointSpec(directory, **{"keep": 1, **dict(spec)}))
    return outer(lambda: step.initialize_model((1,)), data, train_loop_steps=loop_steps)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_last_step_that_makes_the_weights_infinite(tmp_path, sign, any_size):
    step = linear(optax.sgd(1e10), {"w": np.zeros(2)})
    with pytest.raises(jl.NonFiniteError, match="After step 6, there is infinity in w") as caught:
        fit(step, ones(6, step_6=sign * 1e30), tmp_path)
    assert (caught.value.step, caught.value.cause) == (6, "optimizer")
    assert jl.checkpoint.steps(tmp_path) == [4]
    state, outputs = fit(step, ones(6, step_6=sign * 1e30), tmp_path, on_nonfinite="rollback")
    assert (outputs.step, state.params["w"].tolist()) == (5, pytest.approx([-5e10] * 2))


@pytest.mark.parametrize("sign", [1, -1])
def test_also_in_a_state_without_params(sign):
    step = jl.FunctionStep(lambda w, x: (w + 1e10 * x[0], None))
    with pytest.raises(jl.NonFiniteError, match="After step 2, there is infinity"):
        jl.TrainLoop(step)(0.0, ones(2, step_2=sign * 1e30))


@pytest.mark.parametrize("mode", ["raise", "warn"])
@pytest.mark.parametrize("what", ["weights", "moment"])
@pytest.mark.parametrize("loop_steps", [1, 100])
def test_no_good_checkpoint_gives_way_to_a_bad_one(tmp_path, mode, what, loop_steps):
    step = linear(optax.sgd(1e10) if what == "weights" else optax.adam(0.1))
    with pytest.raises(jl.NonFiniteError) if mode == "raise" else contextlib.nullcontext() as caught:
        fit(step, ones(9, step_4=1e30), tmp_path, loop_steps, {"interval": jl.Every(steps=1)}, on_nonfinite=mode)
    assert mode == "warn" or caught.value.step == 4
    assert jl.checkpoint.steps(tmp_path) == [3]


def test_nor_does_one_that_is_saved_by_hand(tmp_path):
    step = linear(optax.adam(0.1))
    state, _ = step(step.initialize_model((1,)), np.full(1, 1e30))
    with pytest.raises(jl.NonFiniteError, match="infinity in opt_state/0/nu"):
        jl.checkpoint.save(tmp_path, state)


@pytest.mark.parametrize("options", [{}, {"steps_per_call": 1}, {"donate": True}], ids=str)
@pytest.mark.parametrize("loop_steps", [20, 1000])
def test_an_overflow_of_adam_is_rolled_back(tmp_path, options, loop_steps, any_size):
    step = linear(optax.adam(0.1), 1.0)
    count = 40 if loop_steps == 20 else 400
    state, outputs = fit(
        step, ones(count, step_25=1e30), tmp_path / "a", loop_steps, on_nonfinite="rollback", **options
    )
    assert [repair.step for repair in outputs.history.rollbacks] == [25]
    parts.assert_same(state, fit(step, ones(count - 1), tmp_path / "twin", loop_steps, **options)[0])


@pytest.mark.parametrize("optimizer", [optax.adam, optax.rmsprop, optax.adagrad, optax.adafactor])
def test_an_optimizers_overflow_is_raised(optimizer):
    step = linear(optimizer(0.1), {"w": np.ones(2)})
    with pytest.raises(jl.NonFiniteError) as caught:
        jl.TrainLoop(step)(step.initialize_model((1,)), ones(5, step_3=1e30))
    assert caught.value.step == 3


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
def test_a_mask_and_an_optimizers_scalars_stay_allowed_also_after_a_resume(tmp_path, steps_per_call, said, any_size):
    optimizer = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(accumulation_size=99))
    step = linear(optimizer, {"mask": MASK, "top": -MASK, "w": np.ones(2)})
    for count in (4, 8):
        fit(step, ones(count), tmp_path, spec={"interval": jl.Every(steps=3)}, steps_per_call=steps_per_call)
        assert jl.checkpoint.steps(tmp_path) == [count]
    assert not said("infinity")
    with pytest.raises(jl.NonFiniteError, match="infinity in opt_state/0/0/nu/w") as caught:
        fit(step, ones(12, step_11=1e30), tmp_path, steps_per_call=steps_per_call)
    assert (caught.value.step, caught.value.cause) == (11, "optimizer")


@pytest.mark.parametrize("wrap", [jl.FunctionStep, lambda fn: fn])
def test_what_began_infinite_may_become_so_again_after_a_resume(tmp_path, wrap):
    def update(state, x):
        least = jnp.where(state["step"] == 5, jnp.inf, jnp.minimum(state["least"], x[0]))
        return {"step": state["step"] + 1, "least": least, "logits": jnp.asarray(MASK)}, None

    for count in (4, 6):
        outer = jl.OuterLoop(jl.TrainLoop(wrap(update)), [], jl.CheckpointSpec(tmp_path, keep=1))
        state, _ = outer({"step": 0, "least": float("inf"), "logits": np.zeros(2, "f4")}, ones(count), count, 2)
    assert (state["least"], jl.checkpoint.steps(tmp_path)) == (np.inf, [6])


@pytest.mark.parametrize("place", ["step", "loop"])
def test_an_action_may_put_in_a_mask(tmp_path, place):
    def prune(state, outputs):
        state["params"]["gates"] = jnp.asarray(MASK)

    def count(state, x):
        return {"step": state["step"] + 1, "params": {"gates": state["params"]["gates"] + 1}}, None

    step = jl.FunctionStep(count, end_actions=[prune] if place == "step" else [])
    loop = jl.TrainLoop(step, end_actions=[prune] if place == "loop" else [])
    outer = jl.OuterLoop(loop, [], jl.CheckpointSpec(tmp_path, keep=None))
    outer({"step": 0, "params": {"gates": np.zeros(2)}}, ones(4), 4, 2)
    assert jl.checkpoint.steps(tmp_path) == [2, 4]


def test_a_run_of_ones_own_may_have_a_mask():
    class Own(jl.TrainLoop):
        def run(self, state, dataset, num_steps=None):
            return {"step": state["step"] + 1, "params": state["params"] + next(iter(dataset))}, {}

    loop = Own(parts.adder())
    assert loop({"step": 0, "params": MASK}, ones(1))[0]["params"].tolist() == [1, -np.inf]
    with pytest.raises(jl.NonFiniteError, match="infinity"):
        Own(parts.adder())({"step": 0, "params": np.zeros(2)}, [MASK])
