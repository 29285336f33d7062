"""The wrapper that computes a model's weights from other trainable values."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxloop._state import _select
from jaxloop._util import _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._base import Model, UserModel
from jaxloop.models._derived import Derived, map_outermost, mask_of, max_depth
from jaxloop.models._module import Module, chain_selectors
from jaxloop.models._params import Params
from jaxloop.models._tracing import ModuleRun
from jaxloop.models._wrapper import ComposableWrapper, matching_paths
from jaxloop.types import PyTree, TrainState


class Reparametrized(ComposableWrapper):
    """Gives the model `transform(w)` in place of each chosen weight `w`.

    Args:
        model: Any model.
        transform: A function or a `jaxloop.nn` module from a weight to one of the same shape. Inside it,
            `nn.parameter` makes further trainable values, anew for each weight, with paths such as
            `"Dense_0/kernel/scale"`.
        where: A regular expression that is searched in each parameter's path, or a predicate on it. None for all.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import jaxloop as jl
        >>> model = jl.models.Reparametrized({"variance": 0.0}, jnp.exp)
        >>> state = jl.Step(jax.random.key(0), model).initialize_model((1,))
        >>> float(model.merge(state)["variance"])
        1.0
    """

    _note: str | None = None

    def __init__(
        self, model: UserModel | Model, transform: Callable[[jax.Array], jax.Array], where: _select.Where = None
    ) -> None:
        super().__init__(model)
        self._transform = transform if isinstance(transform, Module) else Module(transform)
        self._where = where

    def init_params(self, params: PyTree, key: jax.Array) -> PyTree:
        """Puts the transform's own weights beside each chosen weight. See `Wrapper.init_params`."""
        paths = self._chosen_paths(params)
        depth = max_depth(params) + 1
        # The fold keeps these keys apart from the inner model's, and from those of other reparametrisations.
        key = jax.random.fold_in(key, 2**31 + depth)
        nodes, structure = jax.tree.flatten(params, _tree.is_box)
        for index, (path, weight) in enumerate(_tree.named_leaves(params)):
            if path in paths:
                own = self._init_transform(path, weight, jax.random.fold_in(key, index))
                nodes[index] = Derived(nodes[index], own, depth, self._note)
        return jax.tree.unflatten(structure, nodes)

    def inner_params(self, params: PyTree) -> PyTree:
        """Returns `params` with each chosen weight transformed. See `Wrapper.inner_params`."""
        return self._replace_derived(self._transformed, params)

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns the inner model's mask, with True for the transform's own weights."""
        bases = map_outermost(lambda node: node.base, params)
        return map_outermost(mask_of, params, self.inner.trainable_mask(bases))

    def _chosen_paths(self, params: PyTree) -> set[str]:
        return matching_paths(self._where, params)

    def _init_transform(self, path: str, weight: jax.Array, key: jax.Array) -> Params:
        run = ModuleRun(key=key, initializing=True)
        result, own = self._transform._run(run, None, functools.partial(self._transform, weight))
        if getattr(result, "shape", None) != weight.shape:
            raise ValueError(
                f"`transform` turns {path}, {_tree.describe(weight)}, into {_tree.describe(result)}. "
                "It must keep the shape."
            )
        return own

    def _replace_derived(self, fn: Callable[[Derived], PyTree], params: PyTree) -> PyTree:
        if not max_depth(params):
            raise ValueError(f"The parameters are not those of this {type(self).__name__}. Initialise them with it.")

        def replace(node: Derived) -> PyTree:
            if not jax.tree.leaves(node.base):
                raise ValueError(
                    "These are only the trained weights. For the average, use `merge(state, use_ema=True)`."
                )
            return fn(node)

        return map_outermost(replace, params)

    def _transformed(self, node: Derived) -> PyTree:
        # The base may be in a box that holds its sharding annotation.
        return jax.tree.map(lambda base: self._transform.apply(node._own, base).astype(base.dtype), node.base)

    def _as_module(self, module: Module) -> Module:
        return _ReparametrizedModule(module, self)


class _ReparametrizedModule(Module):
    """Runs the inner module on computed weights, which it does not share with that module's other uses."""

    def __init__(self, inner: Module, wrapper: Reparametrized) -> None:
        super().__init__(self._call_inner, inner._name)
        self._inner = inner
        self._wrapper = wrapper

    def merge(self, params: TrainState | PyTree, *, use_ema: bool = False) -> PyTree:
        """Returns plain weights for the inner module. See `Wrapper.merge`."""
        return self._wrapper.merge(params, use_ema=use_ema)

    def _merge_params(self, params: PyTree) -> PyTree:
        return self._wrapper.merge_params(params)

    def _call_inner(self, *inputs: Any, **keywords: Any) -> Any:
        run = _tracing.current_run("A module")
        node = run.current_node
        call = functools.partial(self._inner, *inputs, **keywords)
        if node.source is None and not node.written:
            self._initialize(run, call)

        stored = node.params()
        inner_params = self._inner_params(stored)
        inner_run = run.nested()
        result, updated = self._inner._run(inner_run, inner_params, call)
        if inner_run.saw_transformation:
            run.note_transformation()

        weights, _ = _params.split_stats(stored)
        _, new_stats = _params.split_stats(updated)
        node.write(_params.join_stats(weights, new_stats))

        self._selectors[self._inner._owner()] = self._inner_params
        for module, select in self._inner._selectors.items():
            self._selectors[module] = chain_selectors(self._inner_params, select)
        return result

    def _initialize(self, run: ModuleRun, call: Callable[[], Any]) -> None:
        node = run.current_node
        # The penalties of this extra call are dropped, since the real call follows.
        _, inner_params = self._inner._run(run.nested(keep_penalties=False), None, call)
        weights, stats = _params.split_stats(inner_params)
        weights = run.create(node, self._inner._name, functools.partial(self._wrapper.init_params, weights))
        node.write(_params.join_stats(weights, stats))

    def _inner_params(self, params: PyTree) -> PyTree:
        weights, stats = _params.split_stats(params)
        run = _tracing.active_run.get()
        with run.outermost_trace() if run else contextlib.nullcontext():
            return _params.join_stats(self._wrapper.inner_params(weights), stats)
