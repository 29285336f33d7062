"""Flax NNX modules. Their variables are kept as plain nested dicts, as Linen's are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.core import meta

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, Variables
from jaxloop.types import Context

_KINDS = (nnx.Param, nnx.BatchStat, ...)


class NnxModel(Model):
    def __init__(self, module: Any) -> None:
        self._graph, *parts = nnx.split(module, *_KINDS)
        # `split` shares its variables with the user's module; `tree.map` makes new ones.
        self._parts = [dict(nnx.to_flat_state(jax.tree.map(lambda leaf: leaf, part))) for part in parts]

    def init(self, ctx: Context, use: Use) -> Variables:
        if ctx.model_state is not None:
            raise TypeError("An NNX model holds its own state, so `model_state` has no use. Add an `nnx.Variable`.")
        return jax.tree.map(jnp.copy, Variables(*map(_nested, self._parts)))

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        module = self._build(variables, ctx)
        result = use(module, ctx)
        _, stats, rest = (dict(nnx.to_flat_state(part)) for part in nnx.state(module, *_KINDS))
        return result, Variables(
            variables.params,
            _carried(variables.batch_stats, self._parts[1], stats),
            _carried(variables.model_state, self._parts[2], rest),
        )

    def bind(self, variables: Variables) -> Any:
        return self._build(variables, None)

    def _build(self, variables: Variables, ctx: Context | None) -> Any:
        flat = {}
        for part, tree in zip(self._parts, _tree.unboxed(variables), strict=True):
            for index, (path, template) in enumerate(part.items()):
                value = _lookup(tree, path)
                if ctx is not None and isinstance(template, nnx.RngKey):
                    value = _fresh_key(ctx.rngs.get(template.tag, ctx.key), index, value.shape)
                flat[path] = _holding(template, value)
        module = nnx.merge(self._graph, nnx.from_flat_state(flat), copy=True)
        for top in jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, nnx.Module)):
            if isinstance(top, nnx.Module):
                top.train() if ctx is not None and ctx.train else top.eval()
        return module


def _holding(template: Any, value: Any) -> Any:
    if not isinstance(template, nnx.Variable):
        return value
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(value))


def _value(variable: Any) -> Any:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _nested(flat: dict[Any, Any]) -> dict[Any, Any]:
    def boxed(variable: Any) -> Any:
        metadata = variable.get_metadata() if isinstance(variable, nnx.Variable) else {}
        names, rules = metadata.get("out_sharding"), dict(metadata.get("sharding_rules") or ())
        names = tuple(rules.get(name, name) for name in getattr(names, "spec", names) or ())
        return meta.Partitioned(_value(variable), names) if names else _value(variable)

    return traverse_util.unflatten_dict({path: boxed(variable) for path, variable in flat.items()})


def _lookup(tree: Any, path: tuple[Any, ...]) -> Any:
    try:
        for key in path:
            tree = tree[key]
    except KeyError:
        name = "/".join(map(str, path))
        raise ValueError(f"The state has no {name}, which the model needs. Is it another model's?") from None
    return tree


def _carried(old: Any, templates: dict[Any, Any], new: dict[Any, Any]) -> Any:
    """Returns `old` with the values of `new`. Random streams stay as they were: each step reseeds them."""
    flat = {
        path: _lookup(old, path)
        if isinstance(template, nnx.RngState) or path not in new
        else _rebox(_lookup(old, path), _value(new[path]))
        for path, template in templates.items()
    }
    return traverse_util.unflatten_dict(flat)


def _rebox(old: Any, value: Any) -> Any:
    return old.replace_boxed(value) if _tree.is_box(old) else value


def _fresh_key(key: jax.Array, index: int, shape: tuple[int, ...]) -> jax.Array:
    # Two folds keep these apart from the keys that `loss_fn` gets by splitting `ctx.key`.
    key = jax.random.fold_in(jax.random.fold_in(key, 2**31), index)
    return jax.random.split(key, math.prod(shape)).reshape(shape) if shape else key
