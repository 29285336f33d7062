"""`deterministic=True` reaches the compiler, and only from the outermost `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

ONES = np.ones(8, np.float32)


def new_step(partitioner=None, deterministic=True):
    options = {"loss_fn": lambda w, x, ctx: (w - x) ** 2, "deterministic": deterministic}
    return jl.Step(jax.random.key(0), 0.0, optax.sgd(0.25), partitioner, True, **options)


class Records(jl.SingleDevicePartitioner):
    def partition(self, fn, **jit_options):
        self.options = jit_options
        return super().partition(fn, **jit_options)


def test_every_kind_of_step_has_the_options_and_stays_fused():
    expected = new_step().program().compiler_options
    assert expected["xla_gpu_deterministic_ops"]
    plain = new_step(deterministic=False)
    for step in (
        jl.FunctionStep(parts.add, deterministic=True),
        jl.MultiStep({"a": plain}, deterministic=True),
        jl.VmapStep(plain, 2, deterministic=True),
        jl.VmapStep(jl.MultiStep({"a": plain, "b": new_step()}), 2),
    ):
        assert (step.program().compiler_options, step.program().unfused_reason) == (expected, None)
    assert jl.VmapStep(jl.MultiStep({"a": plain}), 2).program().compiler_options == {}
    with pytest.raises(TypeError, match="`deterministic` must be True or False; got 'yes'"):
        new_step(deterministic="yes")


def test_they_are_passed_on_beside_those_of_compile():
    step = new_step(Records())
    state = step.initialize_model(ONES)
    step(state, ONES)
    assert step.partitioner.options == {"compiler_options": step.program().compiler_options}
    own = {"xla_gpu_deterministic_ops": False}
    step.compile(compiler_options=own)
    assert step.partitioner.options == {"compiler_options": {**step.program().compiler_options, **own}}


@pytest.mark.parametrize("partitioner", [None, jl.DataParallelPartitioner()], ids=["one device", "a mesh"])
def test_it_works_alone(partitioner):
    step = new_step(partitioner)
    assert step(step.initialize_model(ONES), ONES)[0].params == 0.5


def test_it_works_inside_a_transformation():
    step = new_step()
    state = step.initialize_model(ONES)
    assert step(state, ONES)[0].params == 0.5
    assert jax.jit(step)(state, ONES)[0].params == 0.5
    assert jax.jit(lambda: step(state, ONES))()[0].params == 0.5
    assert jax.lax.scan(step, state, jnp.ones((2, 8)))[0].params == 0.75
    assert jax.vmap(step, (None, 0))(state, jnp.ones((2, 8)))[0].params.tolist() == [0.5, 0.5]
    assert jl.TrainLoop(jl.FunctionStep(step))(state, [ONES])[0].params == 0.5
