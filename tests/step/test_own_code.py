"""Overrides, wrappers and actions around a step get all that the step gets by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

# Two rows each: 18 zeros and 2 ones. By elements the mean is 0.1, and by rows 0.5.
UNEVEN = [np.zeros((2, 9), np.float32), np.ones((2, 1), np.float32)]
WITH_A_NAN = [UNEVEN[0], np.full((2, 1), np.nan, np.float32), UNEVEN[1]]


def new_step(cls=jl.Step, rate=0.0, **options):
    return cls(jax.random.key(0), 1.0, optax.sgd(rate), train=True, loss_fn=lambda w, x, ctx: w * x, **options)


def summary_of(step, batches, **options):
    return jl.TrainLoop(step)(new_step(**options).initialize_model((2, 1)), batches)[1].summary()


def overriding_run(change):
    class Own(jl.Step):
        def run(self, state, batch):
            state, outputs = super().run(state, batch)
            assert all(isinstance(value, jax.Array) for value in outputs.values())
            return state, change(outputs)

    return Own


def times_one(outputs):
    return jax.tree.map(lambda x: x * 1, outputs)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (times_one, {"loss": 0.1}),
        (lambda outputs: {"loss": jax.lax.select(True, 2 * outputs["loss"], 0.0)}, {"loss": 0.2}),
        (lambda outputs: {"renamed": outputs["loss"]}, {"renamed": 0.1}),
        (lambda outputs: {"nested": outputs}, {"nested/loss": 0.1}),
    ],
)
def test_an_overridden_run_keeps_the_weights(change, expected, said):
    assert summary_of(new_step(overriding_run(change)), UNEVEN) == pytest.approx(expected)
    assert not said("weights are lost")


def test_also_with_microbatches_and_a_skip():
    step = new_step(overriding_run(times_one), microbatches=2, skip_nonfinite=True)
    assert summary_of(step, WITH_A_NAN) == pytest.approx({"loss": 0.1, "skipped": 1})


def test_also_under_a_cond_whose_other_branch_is_plain():
    class Guarded(jl.Step):
        def run(self, state, batch):
            idle = state.replace(step=state.step + 1), {"loss": 0.0}
            return jax.lax.cond(batch.sum() >= 0, super().run, lambda *_: idle, state, batch)

    assert summary_of(new_step(Guarded), UNEVEN) == pytest.approx({"loss": 0.1})


def test_weights_that_cannot_be_followed_are_reported_once(said):
    step = new_step(overriding_run(lambda outputs: {"other": outputs["loss"] * 1}))
    assert summary_of(step, [*UNEVEN, np.ones((4, 2), np.float32)]) == {"other": 0.75}
    assert len(said("averages ['loss'] under those names, so their weights are lost")) == 1


class ChangesInEnd(jl.Step):
    def end(self, state, outputs):
        return state, times_one(outputs)


class ReadsInEnd(jl.Step):
    def end(self, state, outputs):
        return state, {name: value.item() for name, value in outputs.items()}


class OverridesCall(jl.Step):
    def __call__(self, state, batch):
        return super().__call__(state, batch)


@pytest.mark.parametrize(
    ("cls", "wrap"),
    [
        (jl.Step, lambda step: jl.FunctionStep(step.run)),
        (jl.Step, lambda step: jl.FunctionStep(step)),
        (jl.Step, lambda step: lambda state, batch: step(state, batch)),
        (ChangesInEnd, lambda step: step),
        (ReadsInEnd, lambda step: step),
        (OverridesCall, lambda step: step),
    ],
    ids=["run", "call", "function", "end", "end on the host", "__call__"],
)
def test_a_wrapped_step_keeps_its_weights_and_skips_one_nan_batch(cls, wrap):
    step = wrap(new_step(cls, skip_nonfinite=True))
    assert summary_of(step, WITH_A_NAN) == pytest.approx({"loss": 0.1, "skipped": 1})


def test_an_inner_jit_keeps_them_in_every_trace():
    step = jl.FunctionStep(jax.jit(new_step(skip_nonfinite=True).run))
    state = new_step().initialize_model((2, 1))
    for _ in range(2):
        outputs = jax.eval_shape(lambda state: step.program().fn(state, UNEVEN[0], 0)[1], state)
        assert (type(outputs["loss"]), type(outputs["skipped"])) == (jl.outputs.Averaged, jl.outputs.Skipped)


def test_an_output_that_is_only_called_skipped_exempts_nothing():
    step = jl.FunctionStep(lambda state, batch: (state, {"loss": batch.mean(), "skipped": jnp.ones((), int)}))
    with pytest.raises(jl.NonFiniteError):
        jl.TrainLoop(step)({}, WITH_A_NAN[1:2])


def test_direct_callers_get_arrays():
    step = new_step(skip_nonfinite=True)
    state = step.initialize_model((2, 1))
    for call in (step, step.run, jl.FunctionStep(step.run)):
        _, outputs = call(state, UNEVEN[1])
        assert all(isinstance(value, jax.Array) for value in outputs.values())
        assert outputs == {"loss": 1, "skipped": 0}


def test_an_override_may_reach_run_through_a_helper():
    def helper(step, state, batch):
        return jl.Step.run(step, state, batch)

    class Indirect(jl.Step):
        def run(self, state, batch):
            return helper(self, state, batch)

    step = new_step(Indirect, rate=1.0, ema_decay=0.5)
    state, _ = step(step.initialize_model((2, 1)), UNEVEN[1])
    assert (state.params, state.extras["ema"]) == (0, 0.5)


def test_a_step_alone_returns_what_its_actions_changed():
    def fn(state, batch):
        outputs = {"loss": batch.mean(), "group": {"rows": batch, "gone": 0, "kept": 1}, "sum": jl.metrics.Sum(batch)}
        return parts.add(state, batch)[0], outputs

    def before(state, outputs):
        state["total"] += 10

    def after(state, outputs):
        state["total"] += 100
        outputs["loss"] *= 2
        outputs["group/rows"] *= 3
        outputs["new"] = outputs.summary()["loss"]
        del outputs["group/gone"]

    state, outputs = jl.FunctionStep(fn, begin_actions=[before], end_actions=[after])(parts.counter(), np.ones(2))
    assert (state["total"], outputs["loss"].item(), outputs["new"], outputs["sum"].total) == (112, 2, 2, 2)
    assert jax.tree.map(lambda leaf: leaf.tolist(), outputs["group"]) == {"rows": [3, 3], "kept": 1}


def test_a_request_to_stop_holds_the_changed_outputs():
    def stop(state, outputs):
        outputs["loss"] += 1
        raise jl.StopTraining

    with pytest.raises(jl.StopTraining) as caught:
        parts.adder(end_actions=[stop])(parts.counter(), np.ones(2))
    assert (caught.value.state["step"], caught.value.outputs) == (1, {"loss": 2})
