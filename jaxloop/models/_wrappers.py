"""Wrappers that change how any model is trained, and leave its parameter tree as it is."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._jaxpr import _rewrite
from jaxloop._util import _select, _settings, _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._adapt import as_model
from jaxloop.models._base import Model, Use, Variables
from jaxloop.models._module import Module
from jaxloop.types import Context, TrainState


class Wrapper(Model):
    """Passes everything on to the model within."""

    def __init__(self, model: Any) -> None:
        self._inner = as_model(model)
        self.takes_init_fn, self.scales_loss = self._inner.takes_init_fn, self._inner.scales_loss

    def init(self, ctx: Context, use: Use) -> Variables:
        variables = self._inner.init(ctx, use)
        return variables._replace(params=self._prepared(variables.params, ctx.key))

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        result, after = self._inner.apply(variables._replace(params=self._weights(variables.params)), ctx, use)
        return result, after._replace(params=variables.params)

    def bind(self, variables: Variables) -> Any:
        return self._inner.bind(variables._replace(params=self._weights(variables.params)))

    def merge(self, params: Any, *, use_ema: bool = False) -> Any:
        """Returns plain weights for the model without any wrapper, from a state or its `params`.

        `use_ema` takes the state's averaged weights.
        """
        if use_ema:
            if "ema" not in getattr(params, "extras", ()):
                raise ValueError("`use_ema=True` needs the state of a train step that has `ema_decay`.")
            averaged = dict(_tree.named_leaves(params.extras["ema"]))
            params = _tree.map_named(lambda path, x: averaged.get(path, x).astype(x.dtype), params.params)
        return self.merge_params(params.params if isinstance(params, TrainState) else params)

    def merge_params(self, params: Any) -> Any:
        return self._inner.merge_params(self._weights(params))

    def _prepared(self, params: Any, key: jax.Array) -> Any:
        """Returns this wrapper's first parameters, given the inner model's."""
        return params

    def _weights(self, params: Any) -> Any:
        """Returns the inner model's parameters, given this wrapper's."""
        return params

    def trainable_mask(self, params: Any) -> Any:
        return self._inner.trainable_mask(params)


class ForModulesToo(Wrapper):
    """Around a `jaxloop.nn` module, it gives a module."""

    def __new__(cls, model: Any = None, *arguments: Any, **keywords: Any) -> Any:
        wrapper = super().__new__(cls)
        if not isinstance(model, Module):
            return wrapper
        wrapper.__init__(model, *arguments, **keywords)  # type: ignore[misc]
        return wrapper._around(model)

    def _around(self, module: Module) -> Module:
        raise NotImplementedError


class Regularized(ForModulesToo):
    """Adds a penalty on the weights to what a train step differentiates. It is reported as `penalty`.

    Args:
        model: Any model.
        penalty: A function of one weight array, whose results are added up: `lambda w: 1e-4 * abs(w)`.
        where: A regular expression that is searched in each parameter's path, or a predicate on it. None for all.
    """

    def __init__(self, model: Any, penalty: Callable[[jax.Array], Any], where: _select.Where = None) -> None:
        super().__init__(model)
        if not callable(penalty):
            raise TypeError(
                f"`penalty` must be a function of a weight; got {penalty!r}. For a scale, use `L2Regularized`."
            )
        self._penalty, self._where = penalty, where

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        ctx._penalties.append(self._total(variables.params))
        return super().apply(variables, ctx, use)

    def _prepared(self, params: Any, key: jax.Array) -> Any:
        chosen(self._where, params)
        return params

    def _total(self, params: Any) -> jax.Array:
        paths = chosen(self._where, params)
        weights = (w.astype(jnp.promote_types(w.dtype, "float32")) for p, w in _tree.named_leaves(params) if p in paths)
        return functools.reduce(jnp.add, (jnp.sum(self._penalty(weight)) for weight in weights))

    def _around(self, module: Module) -> Module:
        return _Penalized(module, self._total)


class L2Regularized(Regularized):
    """`Regularized` with the penalty `scale * 0.5 * sum(w**2)`."""

    def __init__(self, model: Any, scale: float, where: _select.Where = None) -> None:
        if not isinstance(scale, jax.Array) and not (isinstance(scale, numbers.Real) and 0 <= float(scale) < math.inf):
            raise ValueError(f"`scale` must be a number of 0 or more; got {scale!r}.")
        super().__init__(model, lambda weight: scale * 0.5 * jnp.sum(jnp.real(weight * weight.conj())), where)


class _Penalized(Module):
    """It has no weights of its own, so the module within is shared with its other uses."""

    def __init__(self, inner: Module, total: Callable[[Any], jax.Array]) -> None:
        super().__init__(inner, inner._name)
        self._inner, self._total, self._places = inner, total, inner._places

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        result, run = self._inner(*inputs, **keywords), _tracing.current("A module")
        with run.outermost():
            run.note_penalty(self, self._total(_params.split(run.nodes[self._core()].reached(set()))[0]))
        return result

    def _core(self) -> Module:
        return self._inner._core()

    def merge_params(self, params: Any) -> Any:
        return self._inner.merge_params(params)


class Frozen(Wrapper):
    """Keeps some parameters as they are: they get no gradient, no optimizer state and no weight decay.

    They stay in `state.params`. BatchNorm statistics still move.
    """

    def __init__(self, model: Any, where: _select.Where) -> None:
        super().__init__(model)
        self._where = where

    def trainable_mask(self, params: Any) -> Any:
        paths = chosen(self._where, params)
        return _tree.map_named(lambda path, trained: trained and path not in paths, self._inner.trainable_mask(params))


class MixedPrecision(Wrapper):
    """Runs the matrix products and convolutions of the model and of `loss_fn` in bfloat16 or float16.

    Weights, normalisation, the loss and all else keep their dtypes. With float16, a train step scales the loss
    dynamically, and skips the steps whose gradients overflow.
    """

    def __init__(self, model: Any, dtype: Any = jnp.bfloat16) -> None:
        super().__init__(model)
        if dtype not in (jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
            raise ValueError(f"`dtype` must be bfloat16 or float16; got {dtype!r}.")
        self._dtype = jnp.dtype(dtype)
        self.scales_loss |= self._dtype == jnp.float16

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        if _settings.jit_is_off():  # Tracing would hide the values from a breakpoint.
            return super().apply(variables, ctx, use)
        inner = dataclasses.replace(ctx, _penalties=[])

        def run() -> Any:
            result, after = self._inner.apply(variables, inner, use)
            return result, after._replace(params=None), inner._penalties

        narrowed = functools.partial(
            _rewrite.rewritten, names=("dot_general", "conv_general_dilated"), rule=self._narrow
        )
        result, after, penalties = _rewrite.through(narrowed, run)
        ctx._penalties.extend(penalties)
        return result, after._replace(params=variables.params)

    def _narrow(self, primitive: Any, params: dict[str, Any], *operands: jax.Array) -> jax.Array:
        result = jax.eval_shape(functools.partial(primitive.bind, **params), *operands)
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
            return primitive.bind(*operands, **params)
        narrow = {**params, "precision": None, "preferred_element_type": self._dtype}
        return primitive.bind(*(x.astype(self._dtype) for x in operands), **narrow).astype(result.dtype)


def chosen(where: _select.Where, params: Any) -> set[str]:
    return set(_select.select(where, (path for path, _ in _tree.named_leaves(params))))
