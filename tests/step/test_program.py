"""What a step hands to a loop."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.outputs import Averaged
from jaxloop.step import StepProgram
from tests import parts


def test_a_program_runs_traces_and_counts():
    seen = parts.Seen()
    step = jl.Step(
        jax.random.key(0), 1.0, optax.sgd(1.0), train=True, loss_fn=lambda w, x, ctx: w * x, end_actions=[seen]
    )
    state = step.initialize_model((2, 3))
    batch = np.full((2, 3), 2.0, np.float32)
    program = step.program()
    assert (program.trains, program.unfused_reason, program.preprocess, program.counts_by_shape) == (
        True,
        None,
        None,
        True,
    )
    assert (program.count_examples(batch), program.params_of(state), program.end_actions.actions) == (2, 1, [seen])

    _, (_, shapes) = program.trace(state, batch)
    assert (type(shapes["loss"]), program.counters.traces) == (Averaged, 0)
    for new, outputs in (program.call(state, batch), jax.jit(program.fn)(state, batch, 0)):
        assert (new.params, type(outputs["loss"]), outputs["loss"].total, outputs["loss"].weight) == (
            -1,
            Averaged,
            12,
            6,
        )
    assert (program.counters.traces, seen.states) == (2, [])
    assert program.counters.work_of_last_call(batch).flops == step.num_flops > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.trains = False


def test_compile_gives_a_new_cache_and_keeps_the_counters():
    step = parts.adder()
    before = step.program()
    before.counters.add_calls(3)
    assert step.program().cache is before.cache
    step.compile(keep_unused=True)
    after = step.program()
    assert after.cache is not before.cache
    assert (after.jit_options, after.counters.calls) == ({"keep_unused": True}, 3)
    assert "`compile()`" in after.unfused_reason


@pytest.mark.parametrize("hook", ["begin", "end"])
def test_a_hook_on_the_instance_is_a_reason_not_to_fuse(hook):
    step = parts.adder()
    setattr(step, hook, lambda state, other: (state, other))
    assert f"its `{hook}` is overridden" in step.program().unfused_reason
    assert step.program().fn is not None


def test_a_partitioner_without_a_placement_is_a_reason_not_to_fuse():
    class Own(jl.SingleDevicePartitioner):
        def make_placement(self):
            return None

    assert "`Own.make_placement()` returns None" in parts.adder(partitioner=Own()).program().unfused_reason


def test_a_step_that_can_only_be_called_runs_its_own_actions_and_preprocessing():
    class Wrapped(jl.FunctionStep):
        def preprocess_batch(self, batch):
            return np.array([float(batch)])

        def __call__(self, state, batch):
            return super().__call__(state, batch)

    seen = parts.Seen()
    step = Wrapped(parts.add, end_actions=[seen])
    for program, reason in ((step.program(), "`__call__`"), (StepProgram.of(step.__call__), "plain function")):
        assert (program.fn, program.preprocess, program.end_actions.actions) == (None, None, [])
        assert reason in program.unfused_reason
        assert program.call(parts.counter(), "7")[1] == {"loss": 7}
    assert seen.steps == [1, 1]
    with pytest.raises(TypeError, match="must be a step"):
        StepProgram.of(jl.FunctionStep)


def test_inputs_are_saved_and_loaded(tmp_path):
    parts.adder().program().save_inputs(tmp_path, 4, {"step": 3, "total": 1.5}, {"x": np.arange(2.0)})
    state, batch = parts.adder().program().load_inputs(tmp_path)
    assert (state, batch["x"].tolist()) == ({"step": 3, "total": 1.5}, [0, 1])
    with pytest.raises(ValueError, match="NaN parameters"):
        parts.adder().program().save_inputs(tmp_path, 4, {"step": 3, "total": np.nan}, np.ones(1))


def test_the_initializer_gives_shapes_without_running():
    step = jl.Step(jax.random.key(0), np.zeros(3, np.float32), loss_fn=lambda w, x, ctx: x @ w)
    init, batch = step.initializer((5, 3))
    assert (jax.eval_shape(init, batch).params.shape, batch.shape, step.num_params) == ((3,), (5, 3), None)
