"""Flax NNX modules. Their variables are kept as plain nested dicts, as Linen's are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.core import meta

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.types import Context, PyTree

# One filter for each field of `Variables`.
_FILTERS = (nnx.Param, nnx.BatchStat, ...)

_Path = tuple[Any, ...]
_FlatState = dict[_Path, Any]
"""An `nnx.Variable`, or a bare array, for each path."""


class NnxModel(Model):
    """`loss_fn` gets a new copy of the module for each trace, in train or eval mode."""

    def __init__(self, module: UserModel) -> None:
        self._graph, *states = nnx.split(module, *_FILTERS)
        # `split` shares its variables with the user's module; `tree.map` makes new ones.
        copies = jax.tree.map(lambda leaf: leaf, states)
        self._templates = Variables(*map(_flatten, copies))

    def init(self, ctx: Context, use: Use) -> Variables:
        if ctx.model_state is not None:
            raise TypeError("An NNX model holds its own state, so `model_state` has no use. Add an `nnx.Variable`.")
        variables = Variables(*map(_to_nested_dict, self._templates))
        return jax.tree.map(jnp.copy, variables)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        module = self._build(variables, ctx)
        result = use(module, ctx)
        after = Variables(*map(_flatten, nnx.state(module, *_FILTERS)))
        batch_stats = _updated(variables.batch_stats, self._templates.batch_stats, after.batch_stats)
        model_state = _updated(variables.model_state, self._templates.model_state, after.model_state)
        return result, Variables(variables.params, batch_stats, model_state)

    def bind(self, variables: Variables) -> UserModel:
        return self._build(variables, None)

    def _build(self, variables: Variables, ctx: Context | None) -> UserModel:
        flat = {}
        for templates, tree in zip(self._templates, _tree.unboxed(variables), strict=True):
            for index, (path, template) in enumerate(templates.items()):
                value = _lookup(tree, path)
                if ctx is not None and isinstance(template, nnx.RngKey):
                    value = _fresh_key(ctx.rngs.get(template.tag, ctx.key), index, value.shape)
                flat[path] = _with_value(template, value)
        model = nnx.merge(self._graph, nnx.from_flat_state(flat), copy=True)
        _set_mode(model, train=ctx is not None and ctx.train)
        return model


def _set_mode(model: UserModel, train: bool) -> None:
    """The model is one module, or a container of several."""
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if not isinstance(node, nnx.Module):
            continue
        if train:
            node.train()
        else:
            node.eval()


def _flatten(state: PyTree) -> _FlatState:
    return dict(nnx.to_flat_state(state))


def _value_of(variable: Any) -> PyTree:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _with_value(template: Any, value: PyTree) -> Any:
    """Returns a variable of the template's type and metadata that holds `value`."""
    if not isinstance(template, nnx.Variable):
        return value
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(value))


def _to_nested_dict(flat: _FlatState) -> PyTree:
    return traverse_util.unflatten_dict({path: _boxed(variable) for path, variable in flat.items()})


def _boxed(variable: Any) -> PyTree:
    """Returns a variable's value, in Linen's kind of box if it has a sharding annotation."""
    if not isinstance(variable, nnx.Variable):
        return variable
    metadata = variable.get_metadata()
    sharding = metadata.get("out_sharding")
    axis_names = getattr(sharding, "spec", sharding) or ()
    rules = dict(metadata.get("sharding_rules") or ())
    mesh_axes = tuple(rules.get(name, name) for name in axis_names)
    value = variable.get_raw_value()
    return meta.Partitioned(value, mesh_axes) if mesh_axes else value


def _lookup(tree: PyTree, path: _Path) -> PyTree:
    try:
        for key in path:
            tree = tree[key]
    except KeyError:
        name = "/".join(map(str, path))
        raise ValueError(f"The state has no {name}, which the model needs. Is it another model's?") from None
    return tree


def _updated(old: PyTree, templates: _FlatState, new: _FlatState) -> PyTree:
    """Returns `old` with the values of `new`. Random streams stay as they were: each step reseeds them."""
    flat = {}
    for path, template in templates.items():
        previous = _lookup(old, path)
        if isinstance(template, nnx.RngState) or path not in new:
            flat[path] = previous
        elif _tree.is_box(previous):
            flat[path] = previous.replace_boxed(_value_of(new[path]))
        else:
            flat[path] = _value_of(new[path])
    return traverse_util.unflatten_dict(flat)


def _fresh_key(key: jax.Array, index: int, shape: tuple[int, ...]) -> jax.Array:
    # Two folds keep these apart from the keys that `loss_fn` gets by splitting `ctx.key`.
    key = jax.random.fold_in(jax.random.fold_in(key, 2**31), index)
    if not shape:
        return key
    return jax.random.split(key, math.prod(shape)).reshape(shape)
