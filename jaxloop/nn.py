"""Models as plain functions, for those who want no module classes."""

import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen
import jax

from jaxloop._util import _checks, _tree
from jaxloop.models import L2Regularized, Regularized, Reparametrized, _params, _tracing
from jaxloop.models._module import Module, parameter, parametrized, random_key

__all__ = [
    "Dense",
    "L2Regularized",
    "Module",
    "Regularized",
    "Reparametrized",
    "Sequential",
    "lift",
    "parameter",
    "parametrized",
    "random_key",
]


def Dense(features: int, kernel_init: Any = None, bias_init: Any = None) -> Module:
    """Returns the module `x @ kernel + bias`. By default the kernel is LeCun normal, and the bias is zero."""
    features = _checks.integer("features", features)

    @parametrized
    def dense(x: jax.Array) -> jax.Array:
        kernel = parameter((x.shape[-1], features), kernel_init or jax.nn.initializers.lecun_normal(), "kernel")
        return x @ kernel + parameter((features,), bias_init or jax.nn.initializers.zeros, "bias")

    return dense


def Sequential(*layers: Callable[..., Any]) -> Module:
    """Returns a module that passes each layer's result to the next. A layer is a module or a plain function."""
    for layer in layers or [None]:
        if isinstance(layer, flax.linen.Module) or not callable(layer):
            raise TypeError(f"`Sequential` takes modules and functions, and Flax layers in `lift`; got {layer!r:.60}.")

    @parametrized
    def sequential(*inputs: Any) -> Any:
        return functools.reduce(lambda x, layer: layer(x), layers[1:], layers[0](*inputs))

    return sequential


def lift(layer: flax.linen.Module) -> Module:
    """Turns a Flax Linen layer into a module.

    Its `deterministic` or `use_running_average`, if left open, follows the mode. A `Step` carries BatchNorm's
    statistics; `apply` only reads them, from the entry `batch_stats` of the layer's weights.
    """
    if not isinstance(layer, flax.linen.Module):
        raise TypeError(f"`lift` takes an instance of a Flax Linen module; got {layer!r:.80}.")
    return Module(functools.partial(_call_layer, layer), type(layer).__name__.lower())


def _call_layer(layer: flax.linen.Module, *inputs: Any, **keywords: Any) -> Any:
    run = _tracing.current("A module")
    node = run.calls[-1].node
    modes = {
        name: not run.train for name in ("deterministic", "use_running_average") if getattr(layer, name, 0) is None
    }
    keywords = {**modes, **keywords}
    if not (node.written or (node.source is not None and len(node.source))):
        initialize = functools.partial(_initialized, layer, inputs, keywords)
        if jax.tree.leaves(jax.eval_shape(initialize, jax.random.key(0))):
            node.written.update(run.made(node, "weights", initialize)._entries)
    weights = _params.thawed(node.tree())
    variables = {_params.STATISTICS: weights.pop(_params.STATISTICS, {}), "params": weights}
    # Under `scan` or `vmap`, every trip would draw the same numbers, and new statistics could not get out.
    rngs = {"params": run.next_key()} if run.key is not None and run.is_outermost() else {}
    mutable = [_params.STATISTICS] if run.train and run.is_outermost() else []
    try:
        result, written = layer.apply(variables, *inputs, rngs=rngs, mutable=mutable, **keywords)
    except flax.errors.ScopeCollectionNotFound as error:
        raise ValueError(
            f"{type(layer).__name__} has no statistics. Pass the whole state, not `state.params`."
        ) from error
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            f"{type(layer).__name__} draws random numbers or updates statistics. That needs a `key`, and does not "
            "work under `scan`, `vmap` or `jit` within a module: call it outside, or lift a layer such as Flax's `RNN`."
        ) from error
    if written.get(_params.STATISTICS) and not run.creates:
        node.written[_params.STATISTICS] = _params.frozen(written[_params.STATISTICS])
    return result


def _initialized(layer: flax.linen.Module, inputs: Any, keywords: Any, key: jax.Array) -> _params.Params:
    def blank(leaf: Any) -> Any:
        return jax.numpy.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf

    inputs, keywords = jax.tree.map(blank, (inputs, keywords))
    variables = dict(_tree.unboxed(layer.init(key, *inputs, **keywords)))
    weights = dict(variables.pop("params", {}))
    if others := sorted(set(variables) - {_params.STATISTICS, "intermediates"}):
        raise ValueError(f"`lift` carries weights and BatchNorm statistics, but this layer also has {others}.")
    return _params.frozen({**weights, **{name: x for name, x in variables.items() if name == _params.STATISTICS}})
