"""The state that an `OuterLoop` is given, or the function that makes it."""

import functools
import inspect
import types

import jax

from jaxloop._jaxpr import _inspect
from jaxloop.step import StepProgram
from jaxloop.types import State

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial, jax.stages.Wrapped)


def is_function(state: State) -> bool:
    """Whether it is a function that makes the state. A model can be called too, but is a state."""
    if not isinstance(state, _FUNCTIONS) or not jax.tree_util.all_leaves([state]):
        return False
    try:
        inspect.signature(state).bind()
    except TypeError as error:
        raise TypeError(
            f"A function in place of the state must need no arguments, but this one is {error}. "
            "Write `lambda: step.initialize_model(batch)`."
        ) from None
    return True


def shapes_of(make: State, program: StepProgram) -> State:
    """Returns the shapes and the shardings of what `make` returns. It is only traced, if that shows them."""
    partitioner = program.partitioner
    if program.fn is not None and partitioner is not None:
        try:
            if partitioner.mesh is not None and partitioner.make_placement() is not None:
                return partitioner.abstract_state(lambda _: make(), None)
            traced, shapes = jax.make_jaxpr(make, return_shape=True)()
            is_committed = any(getattr(constant, "committed", False) for constant in traced.consts)
            if not is_committed and not _inspect.chooses_devices(traced.jaxpr):
                return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
        except Exception:  # It needs values, as one that reads a file does. A fault of its own shows below.
            pass
    return jax.tree.map(_without_values, make())


def _without_values(leaf: object) -> object:
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding if leaf.committed else None)
