"""Models that are pytrees: Equinox modules, and plain containers of arrays."""

import dataclasses
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._state import _eval_weights, _states
from jaxloop._util import _copies, _tree
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._modes import InferenceLayers
from jaxloop.types import Context, PyTree

_Buffers = dict[str, jax.Array]
"""The arrays that are not floating-point, by path."""


class PytreeModel(Model):
    """Floating-point arrays are the parameters. Other arrays are carried, and other leaves are static."""

    def __init__(self, tree: PyTree) -> None:
        self._equinox = _equinox_if_used(tree)
        self._equinox_state = None
        if self._equinox:
            self._template, self._equinox_state = _split_off_state(self._equinox, tree)
        else:
            self._template = jax.tree.map(_array_if_float, tree)
        self._buffers = {
            path: leaf
            for path, leaf in _tree.named_leaves(self._template)
            if _tree.is_array(leaf) and not _tree.is_inexact(leaf)
        }
        named = _tree.named_leaves(self._template)
        flags = [path.rpartition("/") for path, leaf in named if self._equinox and leaf is True]
        self._inference_layers = InferenceLayers(
            [layer for layer, _, name in flags if name == "inference"],
            [path for path, leaf in named if _tree.is_inexact(leaf)],
            others_train=any(path.rpartition("/")[2] == "inference" and leaf is False for path, leaf in named),
            train_call="`eqx.nn.inference_mode(model, False)`",
        )

    __deepcopy__ = _copies.sharing_handles

    @property
    def has_batch_norm_in_state(self) -> bool:
        return self._equinox is not None and bool(_tree.nodes_of(self._equinox.nn.BatchNorm, self._template))

    def init(self, ctx: Context, use: Use) -> Variables:
        params = jax.tree.map(lambda leaf: leaf if _tree.is_inexact(leaf) else None, self._template)
        state = ctx.model_state
        if state is None:
            state = self._equinox_state
        if state is None:
            state = {}
        variables = Variables(params, batch_stats={}, model_state=self._pack(self._buffers, state))
        # The copies keep the user's arrays valid when the state is donated.
        return jax.tree.map(jnp.array, variables)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        buffers, state = self._unpack(variables.model_state)
        ctx = dataclasses.replace(ctx, model_state=state)
        model = self._build(variables.params, buffers, ctx.train)
        pinned = self._inference_layers.pinned(ctx.frozen_paths) if ctx.train else []
        if pinned:
            flags = {f"{layer}/inference".lstrip("/") for layer in pinned}
            model = _tree.map_named(lambda path, leaf: path in flags or leaf, model)
        result = use(model, ctx)
        if ctx.train and not ctx.updated and jax.tree.leaves(self._equinox_state):
            raise ValueError(
                "The model has an Equinox `State`, but `loss_fn` did not hand the new one back, so its statistics "
                "would never change. Call `ctx.update(new_state)`; to keep them fixed, pass the old one."
            )
        return result, variables._replace(model_state=self._pack(buffers, ctx.model_state))

    def bind(self, variables: Variables) -> UserModel:
        buffers, state = self._unpack(variables.model_state)
        model = self._build(variables.params, buffers, train=False)
        if self._equinox_state is None:
            return model
        return model, state

    def merge_variables(self, variables: Variables) -> PyTree:
        buffers, state = self._unpack(variables.model_state)
        model = with_buffers(variables.params, {"buffers": buffers})
        if self._equinox_state is None:
            return _eval_weights.beside(model, {"model_state": state})
        return model, state

    def _pack(self, buffers: _Buffers, state: PyTree) -> PyTree:
        """Returns `Variables.model_state`. Without buffers, that is the user's state as it is."""
        if self._buffers:
            return {"buffers": buffers, "state": state}
        return state

    def _unpack(self, model_state: PyTree) -> tuple[_Buffers, PyTree]:
        if self._buffers:
            return model_state["buffers"], _with_new_containers(model_state["state"])
        return {}, _with_new_containers(model_state)

    def _build(self, params: PyTree, buffers: _Buffers, train: bool) -> UserModel:
        arrays = {**dict(_tree.named_leaves(params)), **buffers}

        def fill(path: str, leaf: Any) -> Any:
            if path in arrays:
                return arrays[path]
            if _tree.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
                raise ValueError(f"The state has no {path}, which the model needs. Is it another model's?")
            return leaf

        model = _tree.map_named(fill, self._template)
        if self._equinox:
            return self._equinox.nn.inference_mode(model, not train)
        return model


def with_buffers(params: PyTree, model_state: PyTree) -> PyTree:
    """Puts the arrays that are no parameters back into their places, which hold None in `params`."""
    buffers = _states.field(model_state, "buffers")
    if not isinstance(buffers, dict):
        return params
    named = _tree.named_leaves(params, _is_none)
    leaves = [buffers.get(path) if leaf is None else leaf for path, leaf in named]
    return jax.tree.unflatten(jax.tree.structure(params, _is_none), leaves)


def _is_none(node: object) -> bool:
    return node is None


def _array_if_float(leaf: Any) -> Any:
    return jnp.array(leaf, float) if isinstance(leaf, float) else leaf


def _with_new_containers(state: PyTree) -> PyTree:
    """An Equinox `State` becomes invalid once it is updated, and `loss_fn` may change a dict in place."""
    return jax.tree.map(lambda leaf: leaf, state)


def _equinox_if_used(tree: PyTree) -> ModuleType | None:
    """Returns the Equinox package if `tree` holds one of its modules."""
    eqx = sys.modules.get("equinox")
    if eqx and _tree.nodes_of(eqx.Module, tree):
        return eqx
    return None


def _split_off_state(eqx: ModuleType, tree: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the model and its `State`, or None, given a model or the pair from `make_with_state`."""
    if isinstance(tree, tuple) and len(tree) == 2 and isinstance(tree[1], eqx.nn.State):
        model, state = tree
        return model, _with_new_containers(state)
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex)):
        # `make_with_state` replaces each marker with a string.
        if isinstance(node, eqx.nn.StateIndex) and not isinstance(node.marker, str):
            raise ValueError(
                "This Equinox model has stateful layers. Build it with `eqx.nn.make_with_state`, and give `Step` "
                "the `(model, state)` pair that it returns."
            )
    return tree, None
