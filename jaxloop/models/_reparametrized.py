"""Wrappers that compute a model's weights from other trainable values."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._util import _checks, _select, _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._module import Module, parameter
from jaxloop.models._params import Params
from jaxloop.models._tracing import Run
from jaxloop.models._wrappers import ForModulesToo, chosen


@jax.tree_util.register_pytree_with_keys_class
class _Derived:
    """Takes a weight's place. `base` keeps the weight's path, and the transform's own weights come below that."""

    def __init__(self, base: Any, own: Params, depth: int) -> None:
        self.base, self._own, self._depth = base, own, depth

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __repr__(self) -> str:
        return repr(Params({"base": self.base, **self._own._entries}))

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        own, names = self._own.tree_flatten_with_keys()
        return [(jax.tree_util.DictKey(_tree.Unnamed("_base")), self.base), *own], (names, self._depth)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "_Derived":
        base, *own = children
        return cls(base, Params.tree_unflatten(static[0], own), static[1])


class Reparametrized(ForModulesToo):
    """Gives the model `transform(w)` in place of each chosen weight `w`.

    Args:
        model: Any model.
        transform: A function or a `jaxloop.nn` module from a weight to one of the same shape. Inside it,
            `nn.parameter` makes further trainable values, anew for each weight, with paths such as
            `"Dense_0/kernel/scale"`.
        where: A regular expression that is searched in each parameter's path, or a predicate on it. None for all.
    """

    def __init__(self, model: Any, transform: Callable[[jax.Array], Any], where: _select.Where = None) -> None:
        super().__init__(model)
        self._transform = transform if isinstance(transform, Module) else Module(transform)
        self._where = where

    def _chosen(self, params: Any) -> set[str]:
        return chosen(self._where, params)

    def _prepared(self, params: Any, key: jax.Array) -> Any:
        depth = _depth(params) + 1
        paths, key = self._chosen(params), jax.random.fold_in(key, 2**31 + depth)
        nodes, structure = jax.tree.flatten(params, _tree.is_box)
        for i, (path, weight) in enumerate(_tree.named_leaves(params)):
            if path in paths:
                run = Run(key=jax.random.fold_in(key, i), creates=True)
                result, own = self._transform._run(run, None, functools.partial(self._transform, weight))
                if getattr(result, "shape", None) != weight.shape:
                    raise ValueError(
                        f"`transform` turns {path}, {_tree.describe(weight)}, into {_tree.describe(result)}. "
                        "It must keep the shape."
                    )
                nodes[i] = _Derived(nodes[i], own, depth)
        return jax.tree.unflatten(structure, nodes)

    def _weights(self, params: Any) -> Any:
        def computed(node: _Derived) -> Any:
            if not jax.tree.leaves(node.base):
                raise ValueError(
                    "These are only the trained weights. For the average, use `merge(state, use_ema=True)`."
                )
            return jax.tree.map(lambda base: self._transform.apply(node._own, base).astype(base.dtype), node.base)

        if not _depth(params):
            raise ValueError(f"The parameters are not those of this {type(self).__name__}. Initialise them with it.")
        return _map_outermost(computed, params)

    def trainable_mask(self, params: Any) -> Any:
        inner = self._inner.trainable_mask(_map_outermost(lambda node: node.base, params))
        return _map_outermost(_with_own_trained, params, inner)

    def _around(self, module: Module) -> Module:
        return _Recomputed(module, self)


class LoRA(Reparametrized):
    """Adds `alpha / rank * lora_a @ lora_b` to each chosen matrix, and freezes all other parameters.

    `merge(state)` returns plain weights. A weight with more axes counts as the squarest matrix that it reshapes to.

    Args:
        model: Any model.
        rank: The inner size of the product.
        where: As for `Reparametrized`. Vectors that match are passed over.
        alpha: By default, the rank.
        also_train: Parameters that are not frozen, such as a new head.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> "LoRA":
        return object.__new__(cls)  # Within another module, nothing would be frozen.

    def __init__(
        self,
        model: Any,
        rank: int,
        where: _select.Where,
        *,
        alpha: float | None = None,
        also_train: _select.Where = None,
    ) -> None:
        rank = _checks.integer("rank", rank)
        scale = 1.0 if alpha is None else _checks.positive("alpha", alpha) / rank

        def adapted(weight: jax.Array) -> jax.Array:
            rows = min((math.prod(weight.shape[:i]) for i in range(1, weight.ndim)), key=lambda n: n + weight.size // n)
            a = parameter((rows, rank), jax.nn.initializers.lecun_normal(), "lora_a")
            b = parameter((rank, weight.size // rows), jax.nn.initializers.zeros, "lora_b")
            return weight + scale * jnp.reshape(a @ b, weight.shape)

        super().__init__(model, adapted, where)
        self._also_train = also_train

    def _chosen(self, params: Any) -> set[str]:
        matrices = (path for path, leaf in _tree.named_leaves(params) if leaf.ndim > 1)
        return set(_select.select(self._where, matrices))

    def trainable_mask(self, params: Any) -> Any:
        free = set() if self._also_train is None else chosen(self._also_train, params)
        flags = _tree.map_named(lambda path, trained: trained and path in free, super().trainable_mask(params))
        return _map_outermost(lambda node: _with_own_trained(node, node.base), flags)


class _Recomputed(Module):
    """Runs the module within on computed weights, which it does not share with that module's other uses."""

    def __init__(self, inner: Module, wrapper: Reparametrized) -> None:
        super().__init__(self._call, inner._name)
        self._inner, self._wrapper = inner, wrapper

    def _call(self, *inputs: Any, **keywords: Any) -> Any:
        run, inner = _tracing.current("A module"), self._inner
        node, body = run.calls[-1].node, functools.partial(inner, *inputs, **keywords)

        def nested(**changes: Any) -> Run:
            with run.outermost():
                key = None if run.key is None else run.next_key()
            return dataclasses.replace(run, key=key, nodes={}, calls=[], **changes)

        if node.source is None and not node.written:
            weights, statistics = _params.split(inner._run(nested(penalties={}), None, body)[1])
            prepared = run.made(node, inner._name, functools.partial(self._wrapper._prepared, weights))
            node.written.update(_params.joined(prepared, statistics)._entries)
        stored = node.tree()
        result, after = inner._run(within := nested(), self._inner_params(stored), body)
        run.is_nested |= within.is_nested
        node.written.update(_params.joined(_params.split(stored)[0], _params.split(after)[1])._entries)
        self._places[inner._core()] = self._inner_params
        for module, find in inner._places.items():
            self._places[module] = lambda params, find=find: find(self._inner_params(params))  # type: ignore[misc]
        return result

    def merge(self, params: Any, *, use_ema: bool = False) -> Any:
        """Returns plain weights for the module within."""
        return self._wrapper.merge(params, use_ema=use_ema)

    def merge_params(self, params: Any) -> Any:
        return self._wrapper.merge_params(params)

    def _inner_params(self, params: Any) -> Any:
        weights, statistics = _params.split(params)
        run = _tracing._current.get()
        with run.outermost() if run else contextlib.nullcontext():
            return _params.joined(self._wrapper._weights(weights), statistics)


def _depth(params: Any) -> int:
    """Counts the reparametrisations that have been applied. The last one is the outermost wrapper's."""
    nodes = [x for x in jax.tree.leaves(params, lambda x: isinstance(x, _Derived)) if isinstance(x, _Derived)]
    return max((max(node._depth, _depth([node.base, node._own])) for node in nodes), default=0)


def _map_outermost(fn: Callable[..., Any], params: Any, *others: Any) -> Any:
    """Replaces the outermost wrapper's nodes with `fn(node, *others)`. Other leaves come from the last tree."""
    depth = _depth(params)

    def is_own(node: Any) -> bool:
        return isinstance(node, _Derived) and node._depth == depth

    return jax.tree.map(lambda *nodes: fn(*nodes) if is_own(nodes[0]) else nodes[-1], params, *others, is_leaf=is_own)


def _with_own_trained(node: _Derived, base: Any) -> _Derived:
    return _Derived(base, jax.tree.map(lambda _: True, node._own), node._depth)
