"""Picks the adapter for a model."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, Variables
from jaxloop.models._linen import LinenModel
from jaxloop.models._module import Module
from jaxloop.models._module_model import ModuleModel
from jaxloop.models._pytree import PytreeModel, holds
from jaxloop.types import Context


def as_model(model: Any) -> Model:
    """Returns the `Model` for a Linen, NNX, Equinox or `jaxloop.nn` module, or for a pytree of arrays."""
    if isinstance(model, Model):
        return model
    if isinstance(model, Module):
        return ModuleModel(model)
    if isinstance(model, type):
        raise TypeError(
            f"The model is the class {model.__name__}, not an instance. Construct it first, or pass "
            f"`models.Lazy(lambda key: {model.__name__}(...))`."
        )
    if isinstance(model, nn.Module):
        return LinenModel(model)
    # A user with an NNX model has imported NNX; the others need not pay for that.
    if (nnx := sys.modules.get("flax.nnx")) and holds(model, nnx.Module):
        from jaxloop.models._nnx import NnxModel

        return NnxModel(model)
    if holds(model, nn.Module):
        raise TypeError("The model is a container of Linen modules. Make them submodules of one module.")
    if jax.tree_util.all_leaves([model]) and not (_tree.is_array(model) or isinstance(model, float)):
        raise TypeError(
            f"The model is a {type(model).__name__}, which holds no arrays. Pass a Linen, NNX or Equinox "
            "module or a pytree of arrays; for a function that builds one, `models.Lazy(function)`."
        )
    return PytreeModel(model)


class Lazy(Model):
    """Builds an NNX or Equinox model, or a pytree, inside `initialize_model`: compiled, and already sharded.

    Args:
        build: A function from a random key to the model.
    """

    def __init__(self, build: Callable[[jax.Array], Any]) -> None:
        if not callable(build):
            raise TypeError(f"`Lazy` takes a function from a key to a model; got a {type(build).__name__}.")
        self._build = build

    def init(self, ctx: Context, use: Use) -> Variables:
        return self._built(ctx.key).init(ctx, use)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        return self._skeleton.apply(variables, ctx, use)

    def bind(self, variables: Variables) -> Any:
        return self._skeleton.bind(variables)

    def _built(self, key: jax.Array) -> Model:
        # NNX would apply annotations at once, and fail without their mesh. That is the partitioner's job.
        nnx = sys.modules.get("flax.nnx")
        with nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext():
            model = as_model(self._build(key))
        if hasattr(model, "_inner"):
            raise TypeError(f"Put `Lazy` inside the wrapper: `{type(model).__name__}(Lazy(...), ...)`.")
        return model

    @functools.cached_property
    def _skeleton(self) -> Model:
        """The adapter of a model that was only traced: its structure, with shapes in place of arrays."""
        found = []

        def forget(leaf: Any) -> Any:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf

        def trace() -> None:
            adapter = self._built(jax.random.key(0))
            vars(adapter).update(jax.tree.map(forget, vars(adapter)))
            found.append(adapter)

        with jax.disable_jit(False):
            jax.eval_shape(trace)
        return found[0]
