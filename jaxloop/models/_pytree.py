"""Models that are pytrees: Equinox modules, and plain containers of arrays."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, Variables
from jaxloop.types import Context


class PytreeModel(Model):
    """Floating-point arrays are the parameters. Other arrays are carried, and other leaves are static."""

    def __init__(self, tree: Any) -> None:
        self._equinox = _equinox_in(tree)
        self._state = None
        if self._equinox:
            tree, self._state = _without_state(self._equinox, tree)
        else:
            tree = jax.tree.map(lambda leaf: jnp.array(leaf, float) if isinstance(leaf, float) else leaf, tree)
        self._tree = tree
        self._buffers = {
            path: leaf for path, leaf in _tree.named_leaves(tree) if _tree.is_array(leaf) and not _tree.is_inexact(leaf)
        }

    def init(self, ctx: Context, use: Use) -> Variables:
        params = jax.tree.map(lambda leaf: leaf if _tree.is_inexact(leaf) else None, self._tree)
        state = self._state if ctx.model_state is None else ctx.model_state
        packed = self._pack(self._buffers, {} if state is None else state)
        return jax.tree.map(jnp.array, Variables(params, {}, packed))

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        buffers, state = self._unpack(variables.model_state)
        ctx = dataclasses.replace(ctx, model_state=state)
        result = use(self._build(variables.params, buffers, ctx.train), ctx)
        if ctx.train and not ctx.updated and jax.tree.leaves(self._state):
            raise ValueError(
                "The model has an Equinox `State`, but `loss_fn` did not hand the new one back, so its statistics "
                "would never change. Call `ctx.update(new_state)`; to keep them fixed, pass the old one."
            )
        return result, variables._replace(model_state=self._pack(buffers, ctx.model_state))

    def bind(self, variables: Variables) -> Any:
        buffers, state = self._unpack(variables.model_state)
        model = self._build(variables.params, buffers, train=False)
        return model if self._state is None else (model, state)

    def _pack(self, buffers: dict[str, Any], state: Any) -> Any:
        return {"buffers": buffers, "state": state} if self._buffers else state

    def _unpack(self, packed: Any) -> tuple[dict[str, Any], Any]:
        buffers, state = (packed["buffers"], packed["state"]) if self._buffers else ({}, packed)
        return buffers, jax.tree.map(lambda leaf: leaf, state)

    def _build(self, params: Any, buffers: dict[str, Any], train: bool) -> Any:
        arrays = {**dict(_tree.named_leaves(params)), **buffers}

        def fill(path: str, leaf: Any) -> Any:
            if (_tree.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)) and path not in arrays:
                raise ValueError(f"The state has no {path}, which the model needs. Is it another model's?")
            return arrays.get(path, leaf)

        model = _tree.map_named(fill, self._tree)
        return self._equinox.nn.inference_mode(model, not train) if self._equinox else model


def _equinox_in(tree: Any) -> Any:
    """Returns the Equinox package if `tree` holds one of its modules."""
    eqx = sys.modules.get("equinox")
    return eqx if eqx and contains_instance(tree, eqx.Module) else None


def contains_instance(tree: Any, kind: type) -> bool:
    return any(isinstance(node, kind) for node in jax.tree.leaves(tree, lambda node: isinstance(node, kind)))


def _without_state(eqx: Any, tree: Any) -> tuple[Any, Any]:
    if isinstance(tree, tuple) and len(tree) == 2 and isinstance(tree[1], eqx.nn.State):
        return tree[0], jax.tree.map(lambda leaf: leaf, tree[1])
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, eqx.nn.StateIndex))
    if any(isinstance(node, eqx.nn.StateIndex) and not isinstance(node.marker, str) for node in nodes):
        raise ValueError(
            "This Equinox model has stateful layers. Build it with `eqx.nn.make_with_state`, and give `Step` "
            "the `(model, state)` pair that it returns."
        )
    return tree, None
