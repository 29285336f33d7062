"""A model that is built only when the state is initialised."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxloop.models._adapt import as_model
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._wrapper import Wrapper
from jaxloop.types import Context, PyTree


class Lazy(Model):
    """Builds an NNX or Equinox model, or a pytree, inside `initialize_model`: compiled, and already sharded.

    Args:
        build: A function from a random key to the model. Put wrappers around `Lazy`, not inside this function.

    Example:
        >>> import jax
        >>> import jaxloop as jl
        >>> model = jl.models.Lazy(lambda key: {"w": jax.random.normal(key, (3, 2))})
        >>> jl.Step(jax.random.key(0), model).initialize_model((1, 3)).params["w"].shape
        (3, 2)
    """

    def __init__(self, build: Callable[[jax.Array], UserModel]) -> None:
        if not callable(build):
            raise TypeError(f"`Lazy` takes a function from a key to a model; got a {type(build).__name__}.")
        self._build = build

    def init(self, ctx: Context, use: Use) -> Variables:
        """Builds the model from `ctx.key`, and returns its variables. See `Model.init`."""
        return self._build_adapter(ctx.key).init(ctx, use)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """See `Model.apply`."""
        return self._abstract_adapter.apply(variables, ctx, use)

    def bind(self, variables: Variables) -> UserModel:
        """See `Model.bind`."""
        return self._abstract_adapter.bind(variables)

    def merge_params(self, params: PyTree) -> PyTree:
        """See `Model.merge_params`."""
        return self._abstract_adapter.merge_params(params)

    def merge_variables(self, variables: Variables) -> PyTree:
        """See `Model.merge_variables`."""
        return self._abstract_adapter.merge_variables(variables)

    def trainable_mask(self, params: PyTree) -> PyTree:
        """See `Model.trainable_mask`."""
        return self._abstract_adapter.trainable_mask(params)

    def native_params(self, params: PyTree) -> PyTree:
        """See `Model.native_params`."""
        return self._abstract_adapter.native_params(params)

    def _build_adapter(self, key: jax.Array) -> Model:
        # NNX would apply annotations at once, and fail without their mesh. That is the partitioner's job.
        nnx = sys.modules.get("flax.nnx")
        with nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext():
            model = as_model(self._build(key))
        # A step reads `scales_loss` when it is constructed, before anything is built.
        if isinstance(model, Wrapper) or (model.scales_loss and not self.scales_loss):
            raise TypeError(f"Put `Lazy` inside the wrapper: `{type(model).__name__}(Lazy(...), ...)`.")
        return model

    @functools.cached_property
    def _abstract_adapter(self) -> Model:
        """The adapter of a model that was only traced: its structure, with shapes in place of arrays."""
        adapters = []

        def trace() -> None:
            adapter = self._build_adapter(jax.random.key(0))
            # The adapter outlives this trace, so it must keep none of its tracers.
            attributes = vars(adapter)
            attributes.update(jax.tree.map(_shape_if_traced, attributes))
            adapters.append(adapter)

        with jax.disable_jit(False):
            jax.eval_shape(trace)
        return adapters[0]


def _shape_if_traced(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf
