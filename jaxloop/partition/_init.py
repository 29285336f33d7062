"""Runs the function that makes a first state."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxloop import distributed
from jaxloop._jaxpr import _inspect
from jaxloop._jaxpr._types import ClosedJaxpr
from jaxloop.types import Batch, State

InitFn = Callable[[Batch], State]


class TracedInit(NamedTuple):
    """An `InitFn`, traced for an example batch.

    Attributes:
        program: Its closed jaxpr.
        shapes: The state that it returns, as `ShapeDtypeStruct`s.
        batch: The example batch.
    """

    program: ClosedJaxpr
    shapes: State
    batch: Batch

    @classmethod
    def of(cls, init_fn: InitFn, batch: Batch) -> "TracedInit":
        program, shapes = jax.make_jaxpr(init_fn, return_shape=True)(batch)
        return cls(program, shapes, batch)

    def placed_shapes(self) -> State:
        """Returns `shapes`, with the sharding of each leaf that is a copy of an array that the function closes over."""
        leaves, structure = jax.tree.flatten(self.shapes)
        for i, constant in _inspect.copied_constants(self.program).items():
            if isinstance(constant, jax.Array) and not isinstance(constant, jax.core.Tracer):
                leaves[i] = jax.ShapeDtypeStruct(leaves[i].shape, leaves[i].dtype, sharding=constant.sharding)
        return jax.tree.unflatten(structure, leaves)

    def run(self, shardings: State | None = None) -> State:
        """Compiles the program and returns its state, laid out by a tree of `shardings` if there is one."""

        # Weights that the function closes over go in as arguments: as constants, they would be compiled in.
        def init(weights: list[jax.Array], batch_leaves: list[jax.Array]) -> State:
            leaves = jax.core.eval_jaxpr(self.program.jaxpr, weights, *batch_leaves)
            return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

        weights = list(self.program.consts)
        batch_leaves = jax.tree.leaves(self.batch)
        if shardings is None:
            return jax.jit(init)(weights, batch_leaves)
        weights = [distributed.uncommitted(weight) for weight in weights]
        return jax.jit(init, out_shardings=shardings)(weights, batch_leaves)
