"""Flax Linen modules."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import DenyList, unfreeze

from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, Variables
from jaxloop.types import Context, PyTree


class LinenModel(Model):
    """`loss_fn` gets the module bound to its variables. Collections of the user's own go into `model_state`."""

    takes_init_fn = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.apply_fn = module.apply

    def init(self, ctx: Context, use: Use) -> Variables:
        collections = ctx.linen_variables
        if collections is None:
            collections = nn.init(lambda bound: use(bound, ctx), self.module)(_rngs(ctx))
        elif not isinstance(collections, Mapping) or (collections and "params" not in collections):
            raise TypeError('`init_fn` must return what `module.init` does: a dict with the key "params".')
        carried = {name: tree for name, tree in unfreeze(dict(collections)).items() if not _is_sown(tree)}
        params = carried.pop("params", {})
        batch_stats = carried.pop("batch_stats", {})
        return Variables(params, batch_stats, model_state=carried)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        collections = _collections(variables)
        ctx = dataclasses.replace(ctx, model_state=dict(variables.model_state), linen_variables=collections)
        # Evaluation may not write statistics, so Flax reports a BatchNorm that was left in train mode.
        read_only = "params" if ctx.train else ("params", "batch_stats")
        call = nn.apply(lambda bound: use(bound, ctx), self.module, mutable=DenyList(read_only))
        result, mutated = call(collections, rngs=_rngs(ctx))
        if ctx.updated:
            mutated = {**mutated, **ctx.model_state}
        mutated = unfreeze(dict(mutated))
        batch_stats = mutated.get("batch_stats", variables.batch_stats)
        model_state = {name: mutated.get(name, old) for name, old in variables.model_state.items()}
        return result, Variables(variables.params, batch_stats, model_state)

    def bind(self, variables: Variables) -> nn.Module:
        return self.module.bind(_collections(variables))


def _collections(variables: Variables) -> dict[str, PyTree]:
    collections = {"params": _tree.unboxed(variables.params)}
    if variables.batch_stats:
        collections["batch_stats"] = variables.batch_stats
    return {**collections, **variables.model_state}


def _rngs(ctx: Context) -> dict[str, jax.Array]:
    # Linen draws from the "params" stream for any name that has none of its own.
    return {"params": ctx.key, **ctx.rngs}


def _is_sown(collection: PyTree) -> bool:
    """Whether `Module.sow` made this collection. It grows with every call, so it cannot be carried."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: not isinstance(node, Mapping))
    return bool(leaves) and all(type(leaf) is tuple for leaf in leaves)
