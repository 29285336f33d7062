"""Flax Linen modules."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import DenyList, unfreeze

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, Variables
from jaxloop.types import Context


class LinenModel(Model):
    takes_init_fn = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.apply_fn = module.apply

    def init(self, ctx: Context, use: Use) -> Variables:
        found = ctx.linen_variables
        if found is None:
            found = nn.init(lambda bound: use(bound, ctx), self.module)(_rngs(ctx))
        if not isinstance(found, Mapping) or (found and "params" not in found and ctx.linen_variables is not None):
            raise TypeError('`init_fn` must return what `module.init` does: a dict with the key "params".')
        rest = {name: tree for name, tree in unfreeze(dict(found)).items() if not _is_sown(tree)}
        return Variables(rest.pop("params", {}), rest.pop("batch_stats", {}), rest)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        collections = _collections(variables)
        ctx = dataclasses.replace(ctx, model_state=dict(variables.model_state), linen_variables=collections)
        # Evaluation may not write statistics, so Flax reports a BatchNorm that was left in train mode.
        mutable = DenyList("params" if ctx.train else ("params", "batch_stats"))
        call = nn.apply(lambda bound: use(bound, ctx), self.module, mutable=mutable)
        result, written = call(collections, rngs=_rngs(ctx))
        written = unfreeze({**written, **(ctx.model_state if ctx.updated else {})})
        model_state = {name: written.get(name, old) for name, old in variables.model_state.items()}
        batch_stats = written.get("batch_stats", variables.batch_stats)
        return result, Variables(variables.params, batch_stats, model_state)

    def bind(self, variables: Variables) -> nn.Module:
        return self.module.bind(_collections(variables))


def _collections(variables: Variables) -> dict[str, Any]:
    stats = {"batch_stats": variables.batch_stats} if variables.batch_stats else {}
    return {"params": _tree.unboxed(variables.params), **stats, **variables.model_state}


def _rngs(ctx: Context) -> dict[str, jax.Array]:
    # Linen draws from the "params" stream for any name that has none of its own.
    return {"params": ctx.key, **ctx.rngs}


def _is_sown(collection: Any) -> bool:
    """Whether `Module.sow` made this collection. It grows with every call, so it cannot be carried."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: not isinstance(node, Mapping))
    return bool(leaves) and all(type(leaf) is tuple for leaf in leaves)
