"""The state that an `OuterLoop` is given, or the function that makes it."""

import functools
import inspect
import types

import jax

from jaxloop._jaxpr import _inspect
from jaxloop._state import _hyperparams, _states
from jaxloop._util import _tree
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
    """Returns the shapes and the shardings of what `make` returns. It is only traced, if that shows them.

    The optimizer's injected hyperparameters keep their values, and so does the step, for a resume to compare.
    """
    shapes = _traced_shapes(make, program)
    if shapes is None:
        state = make()
        values = _compared_leaves(state)
        return _tree.map_named(lambda path, leaf: leaf if path in values else _without_values(leaf), state)
    if not _compared_leaves(shapes):
        return shapes
    with program.context():
        computed = jax.device_get(jax.jit(lambda: _compared_leaves(make()))())
    return _tree.map_named(
        lambda path, leaf: _tree.placed_like(computed[path], leaf) if path in computed else leaf, shapes
    )


def _compared_leaves(state: State) -> dict[str, object]:
    constants = _hyperparams.constants(state)
    step = _states.field(state, "step")
    return {**constants, "step": step} if constants and step is not None else constants


def _traced_shapes(make: State, program: StepProgram) -> State | None:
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
    return None


def _without_values(leaf: object) -> object:
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding if leaf.committed else None)
