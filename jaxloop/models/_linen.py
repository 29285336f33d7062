"""Flax Linen modules."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from flax.core import DenyList, unfreeze

from jaxloop._state import _eval_weights
from jaxloop._util import _tree
from jaxloop.models import _flax_calls, _linen_init
from jaxloop.models._base import Model, Use, Variables
from jaxloop.types import Context, PyTree

# A model may make these collections while it runs, and needs none of them in the next step.
_TRANSIENT = ("intermediates", "perturbations", "cache")


class LinenModel(Model):
    """`loss_fn` gets the module bound to its variables. Collections of the user's own go into `model_state`."""

    takes_init_fn = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.apply_fn = module.apply
        self._sown: set[tuple[str, str]] = set()

    def init(self, ctx: Context, use: Use) -> Variables:
        collections = ctx.linen_variables
        if collections is None:
            with _linen_init.without_updates():
                collections = nn.init(lambda bound: use(bound, ctx), self.module)(_rngs(ctx))
        elif not isinstance(collections, Mapping) or (collections and "params" not in collections):
            raise TypeError('`init_fn` must return what `module.init` does: a dict with the key "params".')
        carried = {name: tree for name, tree in unfreeze(dict(collections)).items() if not _is_sown(tree)}
        params = carried.pop("params", {})
        batch_stats = carried.pop("batch_stats", {})
        return Variables(params, batch_stats, model_state=carried)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        carried = self._without_sown(variables.model_state)
        num_penalties = len(ctx.penalties)
        with _flax_calls.intercepted(nn.Module, "sow", self._note_sow):
            result, mutated = self._call(variables._replace(model_state=carried), ctx, use)
        if not _tree.same_structure(carried, self._without_sown(carried)):
            # Only now has it shown that values of the last step were added to. Nothing uses that trace.
            del ctx.penalties[num_penalties:]
            return self.apply(variables, ctx, use)
        if ctx.train:
            self._check_no_new_collections(mutated, variables)
        batch_stats = mutated.get("batch_stats", variables.batch_stats)
        model_state = {}
        for name, old in variables.model_state.items():
            new = mutated.get(name, old)
            is_sown = any(collection == name for collection, _ in self._sown)
            model_state[name] = _in_form_of(old, new) if is_sown else new
        return result, Variables(variables.params, batch_stats, model_state)

    def bind(self, variables: Variables) -> nn.Module:
        return self.module.bind(_collections(variables))

    def merge_variables(self, variables: Variables) -> PyTree:
        return _eval_weights.beside(variables.params, {"batch_stats": variables.batch_stats, **variables.model_state})

    def _call(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, dict[str, PyTree]]:
        collections = _collections(variables)
        ctx = dataclasses.replace(ctx, model_state=dict(variables.model_state), linen_variables=collections)
        # Evaluation may not write statistics, so Flax reports a BatchNorm that was left in train mode.
        read_only = "params" if ctx.train else ("params", "batch_stats")
        call = nn.apply(lambda bound: use(bound, ctx), self.module, mutable=DenyList(read_only))
        result, mutated = call(collections, rngs=_rngs(ctx))
        if ctx.updated:
            mutated = {**mutated, **ctx.model_state}
        return result, unfreeze(dict(mutated))

    def _note_sow(
        self, sow: Callable[..., bool], module: nn.Module, col: str, name: str, *rest: Any, **kw: Any
    ) -> bool:
        self._sown.add((col, name))
        return sow(module, col, name, *rest, **kw)

    def _without_sown(self, collections: PyTree) -> PyTree:
        """Each call sows afresh, as it does when only the parameters are passed to `apply`."""
        if not self._sown:
            return collections
        flat = traverse_util.flatten_dict(collections)
        return traverse_util.unflatten_dict(
            {path: flat[path] for path in flat if (path[0], path[-1]) not in self._sown}
        )

    def _check_no_new_collections(self, mutated: dict[str, PyTree], variables: Variables) -> None:
        known = _collections(variables)
        new = [name for name, tree in self._without_sown(mutated).items() if name not in known and tree]
        new = [name for name in new if name not in ("batch_stats", *_TRANSIENT) and not _is_sown(mutated[name])]
        if new:
            raise ValueError(
                f"The model makes the collection {new[0]!r}, which the state lacks, so its variables would start anew "
                "in every step. Initialise the state with the train step, or have `init_fn` return them. For a value "
                "of one step, use `sow`."
            )


def _in_form_of(old: PyTree, new: PyTree) -> PyTree:
    """Returns the new values that fit the state. What is sown may change its shape with the batch."""
    values = dict(_tree.named_leaves(new))

    def fitting(path: str, leaf: jax.Array) -> jax.Array:
        return values[path] if _tree.describe(values.get(path)) == _tree.describe(leaf) else leaf

    return _tree.map_named(fitting, old)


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
