import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts


def loss_fn(w, batch, ctx):
    masked = jax.nn.softmax(jnp.where(jnp.arange(3) > 0, w, -jnp.inf)).sum()  # A harmless infinity.
    logged = jnp.log(batch["log"])
    rooted = jnp.sqrt(batch["root"] * w[0] ** 2)
    return logged + rooted + masked + (batch["x"] @ w) ** 2


def new_step(optimizer=None, **options):
    return jl.Step(jax.random.key(0), jnp.ones(3), optimizer or optax.sgd(1e-3), train=True, loss_fn=loss_fn, **options)


def batches(bad_step, name, value):
    for step in itertools.count(1):
        batch = {"x": np.ones((8, 3), np.float32), "log": np.ones(8, np.float32), "root": np.ones(8, np.float32)}
        if step == bad_step:
            batch[name][5] = value
        yield batch


def failure(step, data, spec=None, **options):
    with pytest.raises(jl.NonFiniteError) as caught:
        state = step.initialize_model(next(batches(0, "x", 0)))
        jl.OuterLoop(jl.TrainLoop(step, **options), None, spec)(state, data, 300, 150)
    return caught.value


CAUSES = [
    ("x", np.nan, "batch", "NaN in batch/x, row 5"),
    ("log", -1, "forward", 'logged = jnp.log(batch["log"])'),
    ("root", 0, "gradient", "rooted = jnp.sqrt("),
]


@pytest.mark.parametrize("bad_step", [37, 100, 150])
@pytest.mark.parametrize(("name", "value", "cause", "text"), CAUSES)
def test_a_nan_is_traced_to_its_step_and_cause(bad_step, name, value, cause, text):
    error = failure(new_step(), batches(bad_step, name, value))
    assert (error.step, error.cause) == (bad_step, cause)
    assert text in str(error)
    assert cause == "batch" or error.line.startswith(__file__)


@pytest.mark.parametrize(("name", "value", "cause", "text"), CAUSES)
@pytest.mark.parametrize("how", ["microbatches", "sharded", "stepwise"])
def test_also_in_other_kinds_of_step(how, name, value, cause, text):
    options = {"microbatches": {"microbatches": 2}, "sharded": {"partitioner": jl.DataParallelPartitioner()}}
    step = new_step(**options.get(how, {}))
    if how == "stepwise":
        step.compile(keep_unused=True)
    error = failure(step, batches(7, name, value))
    assert (error.step, error.cause, text in str(error)) == (7, cause, True)


def test_the_optimizer_and_the_parameters_as_causes():
    error = failure(new_step(optax.sgd(lambda count: 1e-3 / (4 - count))), batches(0, "x", 0))
    assert (error.step, error.cause) == (5, "optimizer")
    step = new_step()
    state = step.initialize_model(batch := next(batches(0, "x", 0))).replace(params=jnp.array([1, jnp.nan, 1]))
    with pytest.raises(jl.NonFiniteError, match="parameters were bad before it, with NaN in state/params, row 1"):
        jl.TrainLoop(step)(state, [batch])


def test_what_is_left_under_donation():
    assert "batch/x, row 5" in str(failure(new_step(), batches(37, "x", np.nan), donate=True))
    error = failure(new_step(), batches(37, "log", -1), donate=True)
    assert (error.step, error.cause) == (37, None)
    assert "donate=True" in error.__notes__[0]


def test_replay(tmp_path):
    assert "debug.replay" in str(failure(new_step(), batches(37, "root", 0), jl.CheckpointSpec(tmp_path)))
    state, outputs = jl.debug.replay(new_step(), tmp_path)
    assert (state.step, np.isfinite(outputs["loss"]), np.isnan(state.params).tolist()) == (
        37,
        True,
        [True, False, False],
    )

    with pytest.raises(jl.NonFiniteError):
        loop = jl.TrainLoop(parts.adder(), end_actions=[jl.CheckpointAction(tmp_path / "own")])
        loop(parts.counter(), [*parts.numbers(4), np.full(1, np.inf, np.float32)])
    seen = jl.debug.replay(
        jl.FunctionStep(lambda state, x: (state, [float(state["total"]), float(x[0])])), tmp_path / "own"
    )
    assert seen[1] == [6, np.inf]


def test_jit_says_what_changed(said):
    @jl.debug.jit(static_argnames="mode")
    def fn(batch, mode):
        return batch["x"] * 2

    split = jax.NamedSharding(jl.partition.make_mesh(data=8), jax.P("data"))
    wide = np.ones(8, np.int32)
    for x, mode in [
        (np.ones(2), "a"),
        (jnp.ones(2), "a"),
        (wide, "a"),
        (wide, "b"),
        (jax.device_put(wide, split), "b"),
        (wide, "a"),
    ]:
        assert (fn({"x": x}, mode) == 2).all()
    assert [message.partition("because ")[2] for message in said("fn was compiled in")] == [
        "",
        "batch/x went from float32[2] to int32[8].",
        "mode went from 'a' to 'b'.",
        "batch/x went from int32[8] to int32[8] sharded ('data',) over {'data': 8}.",
    ]


def test_jit_on_methods(said):
    @dataclasses.dataclass
    class Scaler:
        factor: int

        @jl.debug.jit(static_argnums=2)
        def apply(self, x, repeats):
            return jnp.repeat(self.factor * x, repeats)

    one, other = Scaler(2), Scaler(3)
    assert [x.apply(1, 2).tolist() for x in (one, one, other)] == [[2, 2], [2, 2], [3, 3]]
    assert len(said("Scaler.apply was compiled")) == 2


def test_the_environment_variables(monkeypatch, said):
    monkeypatch.setenv("JAXLOOP_LOG_COMPILES", "1")
    jl.TrainLoop(parts.adder())(parts.counter(), [np.ones(2), np.ones(2), np.ones(1)])
    _, second = said("The train step was compiled in")
    assert "batch went from float32[2] to float32[1]" in second
    monkeypatch.setenv("JAXLOOP_DISABLE_JIT", "1")
    step = jl.FunctionStep(lambda state, x: {"x": float(x[0])}, train=False)
    assert jl.EvalLoop(step)({}, parts.numbers(2))[1]["x"] == [0, 1]
    assert jl.debug.jit(lambda x: float(x))(jnp.ones(())) == 1


def test_the_compilation_cache_serves_the_next_launch(tmp_path):
    script = f"""
import jax, jaxloop as jl
from tests import parts
jax.numpy.ones(2) + 1
jl.debug.use_compilation_cache({str(tmp_path)!r})
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jl.TrainLoop(parts.adder())(parts.counter(), parts.numbers(3))
"""
    first, second = (parts.python("-c", script).stdout for _ in range(2))
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second


def plain_failure(fn, state, name, value, **options):
    with pytest.raises(jl.NonFiniteError) as caught:
        jl.TrainLoop(jl.FunctionStep(fn), **options)(state, batches(7, name, value), 100)
    return caught.value


def test_a_mask_is_not_blamed():
    def attend(state, batch):
        return state, {"loss": jax.nn.softmax(jnp.where(jnp.arange(3) < 2, batch["x"], -jnp.inf))[:, 0].mean()}

    assert "infinity in batch/x, row 5" in str(plain_failure(attend, {}, "x", np.inf))


def test_a_nan_is_followed_through_a_state_of_any_kind():
    def delayed(state, batch):
        loss, grad = jax.value_and_grad(
            lambda w: jnp.sqrt(batch["root"] * w**2).sum() + jnp.log(w * batch["log"]).sum()
        )(state["w"])
        return {"w": state["w"] - 1e-4 * state["m"], "m": grad, "unused": state["unused"] * 1e20}, {"nll": loss}

    error = plain_failure(delayed, {"w": 1.0, "m": 0.0, "unused": 1.0}, "root", 0, steps_per_call=10)
    assert (error.step, error.cause) == (7, "gradient")
    assert plain_failure(delayed, {"w": 1.0, "m": 0.0, "unused": 1.0}, "log", np.nan).cause == "batch"
    error = plain_failure(delayed, {"w": 1.0, "m": 0.0, "unused": 1.0}, "root", 0, steps_per_call=1)
    assert (error.step, error.cause) == (7, "gradient")
