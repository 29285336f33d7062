"""Wrappers that add a penalty on the weights to the training objective."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._state import _select
from jaxloop._util import _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._module import Module
from jaxloop.models._wrapper import ComposableWrapper, matching_paths
from jaxloop.types import Context, PyTree


class Regularized(ComposableWrapper):
    """Adds a penalty on the weights to what a train step differentiates. It is reported as `penalty`.

    Args:
        model: Any model.
        penalty: A function of one weight array, whose results are added up: `lambda w: 1e-4 * abs(w)`.
        where: A regular expression that is searched in each parameter's path, or a predicate on it. None for all.

    Example:
        >>> import jax, numpy as np, optax
        >>> import jaxloop as jl
        >>> model = jl.models.Regularized({"w": -3.0}, penalty=abs)
        >>> step = jl.Step(jax.random.key(0), model, optax.sgd(1), train=True, loss_fn=lambda m, x, ctx: m["w"] * x)
        >>> state, outputs = step(step.initialize_model((1,)), np.zeros(1))
        >>> float(outputs["penalty"]), float(state.params["w"])
        (3.0, -2.0)
    """

    def __init__(
        self, model: UserModel | Model, penalty: Callable[[jax.Array], jax.Array], where: _select.Where = None
    ) -> None:
        super().__init__(model)
        if not callable(penalty):
            raise TypeError(
                f"`penalty` must be a function of a weight; got {penalty!r}. For a scale, use `L2Regularized`."
            )
        self._penalty = penalty
        self._where = where

    def init_params(self, params: PyTree, key: jax.Array) -> PyTree:
        """Returns `params`, after checking that `where` selects some of them."""
        matching_paths(self._where, params)
        return params

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Adds the penalty to `ctx.penalties`, and applies the inner model. See `Model.apply`."""
        ctx.penalties.append(self._total_penalty(variables.params))
        return super().apply(variables, ctx, use)

    def _total_penalty(self, params: PyTree) -> jax.Array:
        paths = matching_paths(self._where, params)
        terms = []
        for path, weight in _tree.named_leaves(params):
            if path in paths:
                # A long sum in half precision would lose most of its terms.
                widened = weight.astype(jnp.promote_types(weight.dtype, "float32"))
                terms.append(jnp.sum(self._penalty(widened)))
        return functools.reduce(jnp.add, terms)

    def _as_module(self, module: Module) -> Module:
        return _RegularizedModule(module, self._total_penalty)


class L2Regularized(Regularized):
    """`Regularized` with the penalty `scale * 0.5 * sum(w**2)`.

    Args:
        model: Any model.
        scale: The strength of the penalty; 0 or more.
        where: As for `Regularized`.
    """

    def __init__(self, model: UserModel | Model, scale: float, where: _select.Where = None) -> None:
        is_valid_number = isinstance(scale, numbers.Real) and 0 <= float(scale) < math.inf
        if not (is_valid_number or isinstance(scale, jax.Array)):
            raise ValueError(f"`scale` must be a number of 0 or more; got {scale!r}.")

        def penalty(weight: jax.Array) -> jax.Array:
            return scale * 0.5 * jnp.sum(jnp.real(weight * weight.conj()))

        super().__init__(model, penalty, where)


class _RegularizedModule(Module):
    """Has no weights of its own, so the inner module shares its weights with its other uses."""

    def __init__(self, inner: Module, total_penalty: Callable[[PyTree], jax.Array]) -> None:
        super().__init__(inner, inner._name)
        self._inner = inner
        self._total_penalty = total_penalty
        self._selectors = inner._selectors

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        result = self._inner(*inputs, **keywords)
        run = _tracing.current_run("A module")
        with run.outermost_trace():
            node = run.nodes[self._owner()]
            weights, _ = _params.split_stats(node.params_with_shared(seen=set()))
            run.add_penalty(self, self._total_penalty(weights))
        return result

    def _owner(self) -> Module:
        return self._inner._owner()

    def _merge_params(self, params: PyTree) -> PyTree:
        return self._inner._merge_params(params)
