import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)


def linear(loss_fn=lambda w, x, ctx: w * x, **options):
    step = jl.Step(KEY, 0.0, optax.sgd(1.0), train=True, loss_fn=loss_fn, **options)
    return step, step.initialize_model(np.ones(2))


class Square(nn.Module):
    @nn.compact
    def __call__(self, x, width=1):
        return (nn.Dense(width)(x) ** 2).mean()


class ByHand(jl.Step):
    def run(self, state, batch):
        loss, grads = jax.value_and_grad(lambda params: state.apply_fn({"params": params}, batch))(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}


def test_the_three_ways_agree():
    arguments = (KEY, Square(), optax.adam(0.1), None, True)
    steps = jl.Step(*arguments), jl.Step(*arguments, loss_fn=lambda m, batch, ctx: m(batch)), ByHand(*arguments)
    runs = [jl.TrainLoop(step)(step.initialize_model((1, 4)), [parts.arrays()["x"]] * 5) for step in steps]
    for state, outputs in runs:
        parts.assert_close(state, runs[0][0])
        assert outputs["loss"] == pytest.approx(runs[0][1]["loss"])
        assert outputs["loss"][-1] < outputs["loss"][0]


def test_run_is_pure_under_scan_and_vmap():
    step, state = linear()
    batches = jnp.array([[1.0, 3.0], [4.0, 6.0]])
    final, outputs = jax.lax.scan(step.run, state, batches)
    assert (final.step, final.params, outputs["loss"].tolist()) == (2, -7, [0, -10])
    assert jax.vmap(step.run, (None, 0))(state, batches)[0].params.tolist() == [-2, -5]
    assert step(state, batches[0])[0].params == -2
    assert state.params == 0


def test_a_weighted_loss_is_what_gets_differentiated():
    step, state = linear(lambda w, x, ctx: jl.metrics.Mean(w * x, x > 0))
    state, outputs = jl.TrainLoop(step)(state, [np.array([4.0, -1.0]), np.array([-1.0, -1.0])])
    assert state.params == -4
    assert outputs.summary() == {"loss": 0}


def test_the_optimizer_gets_the_loss():
    def update(grads, state, params, *, value):
        return value, state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    step = jl.Step(KEY, 1.0, optimizer, train=True, loss_fn=lambda w, x, ctx: w * x)
    assert step(step.initialize_model((1,)), np.array([5.0]))[0].params == 6


@pytest.mark.parametrize(
    "spec",
    [
        (3, 4),
        [3, 4],
        ((3, 4), jnp.float32),
        ((3, 4), "float32"),
        jax.ShapeDtypeStruct((3, 4), np.float32),
        np.ones((3, 4)),
    ],
)
def test_specs(spec):
    step = jl.Step(KEY, Square())
    assert step.initialize_model(spec, width=2).params["Dense_0"]["kernel"].shape == (4, 2)
    assert step.num_params == 10


@pytest.mark.parametrize("base", [KEY, jax.random.PRNGKey(0), {"params": KEY, "noise": jax.random.key(1)}])
def test_evaluation_draws_differ_by_batch_and_step_and_repeat(base):
    def loss_fn(model, batch, ctx):
        return jax.random.uniform(ctx.rngs.get("noise", ctx.key)), {"index": ctx.batch_index}

    step = jl.Step(base, {}, loss_fn=loss_fn)
    state, loop = step.initialize_model((1,)), jl.EvalLoop(step, steps_per_call=2)
    first, later = (loop(s, parts.numbers(5))[1] for s in (state, state.replace(step=state.step + 1)))
    assert first["index"] == [0, 1, 2, 3, 4]
    assert len({*first["loss"], *later["loss"]}) == 10
    with jax.disable_jit():
        assert loop(state, parts.numbers(5))[1] == first


def test_hooks_and_actions_without_a_loop():
    class Hooked(jl.FunctionStep):
        def preprocess_batch(self, batch):
            return np.array([float(batch)])

        def begin(self, state, batch):
            return state, 2 * batch

        def end(self, state, outputs):
            return state, {**outputs, "note": "done"}

    before, after = parts.Seen(2), parts.Seen(jl.Every(steps=2))
    step, state = Hooked(parts.add, begin_actions=[before], end_actions=[after]), parts.counter()
    for text in "12345":
        state, outputs = step(state, text)
    assert outputs == {"loss": 10, "note": "done"}
    assert (before.steps, after.steps, after.outputs[1]["loss"]) == ([1, 3], [2, 4], 8)
    assert jl.TrainLoop(step)(parts.counter(), ["1", "2"])[1] == {"loss": [2, 4], "note": ["done"] * 2}


def test_compile_passes_its_options_to_jit():
    step, state = linear()
    step.compile(donate_argnums=0)
    assert step(state, np.ones(2))[0].params == -1
    assert state.params.is_deleted()
    with pytest.raises(TypeError, match="donate_argnum"):
        step.compile(donate_argnum=0)


def test_without_jit_the_loss_sees_concrete_values_step_by_step(capsys):
    seen = []

    def loss_fn(w, x, ctx):
        seen.append((int(ctx.step), float(x[0])))
        print(w * x)
        return w * x

    step, state = linear(loss_fn)
    with jax.disable_jit():
        jl.OuterLoop(jl.TrainLoop(step))(state, parts.numbers(3, start=7), 3)
    assert seen == [(0, 7), (1, 8), (2, 9)]
    assert "-135." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: None, "it returned None"),
        (lambda x: {"loss": x}, "it returned a dict"),
        (lambda x: (x, x), r"it returned \(float32\[2\], float32\[2\]\)"),
        (lambda x: (x, {}, {}), "`loss_fn` must return"),
        (lambda x: x > 0, r"it returned bool\[2\]"),
        (lambda x: (x, {"name": "text"}), "'name' is a str"),
        (lambda x: (x, {"loss": x}), "named .loss."),
    ],
)
def test_a_loss_fn_that_returns_the_wrong_thing(result, message):
    step, state = linear(lambda w, x, ctx: result(w * x))
    with pytest.raises((TypeError, ValueError), match=message):
        step(state, np.ones(2))


def test_predictions_are_not_taken_for_a_loss():
    step = jl.Step(KEY, nn.Dense(3), optax.sgd(1), train=True)
    with pytest.raises(TypeError, match="Pass a `loss_fn`"):
        step(step.initialize_model((2, 4)), np.ones((2, 4)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jl.Step(KEY, Square(), train=True), "needs an optimizer"),
        (lambda: jl.Step(KEY, Square(), optax.adam, train=True), r"optax\.adam\(1e-3\)"),
        (lambda: jl.Step(0, Square()), r"jax\.random\.key"),
        (lambda: jl.Step(KEY, Square(), los_fn=None), "los_fn"),
        (lambda: jl.Step(KEY, Square(), loss_fn=lambda model, batch: 0), r"\(model, batch, ctx\)"),
        (lambda: jl.Step(KEY, Square()).initialize_model((1, 4), widht=2), "widht"),
        (lambda: linear()[0].initialize_model((1,), trian=True), "no use for trian"),
        (lambda: linear()[0](jl.TrainState.create(params=1.0), np.ones(1)), "no optimizer state"),
        (lambda: linear()[0]({"step": 0}, np.ones(1)), "FunctionStep"),
        (lambda: jl.FunctionStep(lambda state, batch: state)({"a": 0, "b": 0}, 1), r"\(state, outputs\)"),
        (lambda: jl.FunctionStep(parts.add, train=False)(parts.counter(), 1), "only its outputs"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
