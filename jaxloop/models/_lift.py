"""Flax Linen layers as `jaxloop.nn` modules."""

import functools
from typing import Any

import flax.errors
import flax.linen
import jax
import jax.numpy as jnp

from jaxloop._util import _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._module import Module
from jaxloop.models._params import BATCH_STATS, Params
from jaxloop.models._tracing import ModuleRun

_INFERENCE_FLAGS = ("deterministic", "use_running_average")


def lift(layer: flax.linen.Module) -> Module:
    """Turns a Flax Linen layer into a module.

    A `Step` carries BatchNorm's statistics. `apply` only reads them, from the entry `batch_stats` of the layer's
    weights.

    Args:
        layer: The layer. If its `deterministic` or `use_running_average` is None, that follows the mode.

    Example:
        >>> import flax.linen, jax, numpy as np
        >>> from jaxloop import nn
        >>> nn.lift(flax.linen.LayerNorm()).init_parameters(np.ones((2, 3)), key=jax.random.key(0))
        Params(bias=float32[3], scale=float32[3])
    """
    if not isinstance(layer, flax.linen.Module):
        raise TypeError(f"`lift` takes an instance of a Flax Linen module; got {layer!r:.80}.")
    return Module(functools.partial(_call_layer, layer), type(layer).__name__.lower())


def _call_layer(layer: flax.linen.Module, *inputs: Any, **keywords: Any) -> Any:
    run = _tracing.current_run("A module")
    node = run.current_node
    for flag in _INFERENCE_FLAGS:
        if getattr(layer, flag, False) is None:
            keywords.setdefault(flag, not run.train)

    if not (node.written or node.source):
        init = functools.partial(_init_layer, layer, inputs, keywords)
        needs_weights = jax.tree.leaves(jax.eval_shape(init, jax.random.key(0)))
        if needs_weights:
            node.write(run.create(node, "weights", init))

    result, mutated = _apply_layer(layer, run, inputs, keywords)
    if mutated.get(BATCH_STATS) and not run.initializing:
        node.write(_params.from_dicts({BATCH_STATS: mutated[BATCH_STATS]}))
    return result


def _apply_layer(layer: flax.linen.Module, run: ModuleRun, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Returns the layer's result, and the collections that it has changed."""
    weights = _params.to_dicts(run.current_node.params())
    stats = weights.pop(BATCH_STATS, {})
    rngs = {}
    mutable = []
    # Under `scan` or `vmap`, every trip would draw the same numbers, and new statistics could not get out.
    if not run.is_under_transformation():
        if run.key is not None:
            rngs["params"] = run.next_key()
        if run.train:
            mutable.append(BATCH_STATS)
    try:
        return layer.apply({BATCH_STATS: stats, "params": weights}, *inputs, rngs=rngs, mutable=mutable, **keywords)
    except flax.errors.ScopeCollectionNotFound as error:
        raise ValueError(
            f"{type(layer).__name__} has no statistics. Pass the whole state, not `state.params`."
        ) from error
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            f"{type(layer).__name__} draws random numbers or updates statistics. That needs a `key`, and does not "
            "work under `scan`, `vmap` or `jit` within a module: call it outside, or lift a layer such as Flax's `RNN`."
        ) from error


def _init_layer(layer: flax.linen.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], key: jax.Array) -> Params:
    # Weights are made outside the transformation that the inputs may be tracers of.
    inputs, keywords = jax.tree.map(_zeros_if_traced, (inputs, keywords))
    variables = _tree.unboxed(layer.init(key, *inputs, **keywords))
    unsupported = sorted(set(variables) - {"params", BATCH_STATS, "intermediates"})
    if unsupported:
        raise ValueError(f"`lift` carries weights and BatchNorm statistics, but this layer also has {unsupported}.")
    entries = dict(variables.get("params", {}))
    if BATCH_STATS in variables:
        entries[BATCH_STATS] = variables[BATCH_STATS]
    return _params.from_dicts(entries)


def _zeros_if_traced(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return jnp.zeros(leaf.shape, leaf.dtype)
    return leaf
