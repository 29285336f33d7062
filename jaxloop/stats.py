"""What a function costs. Each transformation gives a function of the same arguments that returns a number.

Arguments may be `ShapeDtypeStruct`s; those that are not arrays are constants. Counts are over all devices.
"""

import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
from absl import logging

from jaxloop._adapt._flax_modules import ModuleTracker
from jaxloop._jaxpr import _evaluate
from jaxloop._jaxpr._cost import Cost
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _checks, _tree
from jaxloop.types import PyTree

__all__ = ["count_params", "flop", "latency", "mac", "memory_access", "peak_memory"]

_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}

_Function = Callable[..., Any]
_Input = jax.Array | jax.ShapeDtypeStruct
_Measure = Callable[[core.ClosedJaxpr, list[_Input]], float]


def flop(fn: _Function, unit: str | None = None) -> Callable[..., float]:
    """Counts two for each multiply-add, and one for each other floating-point operation on an element.

    Every iteration of a `scan` counts, and so do the recomputation of a `checkpoint` and the costliest branch of a
    `cond`. Unused results do not. A row of `ragged_dot` counts once, cuDNN's attention counts as plain attention
    without a mask, and a Pallas kernel counts by its `cost_estimate`.

    With a warning, a `while_loop` counts one iteration, and callbacks, other kernels, FFTs and matrix decompositions
    count nothing. A run gives no MFU for a step with such kernels, or with a matrix product inside a `while_loop`.

    Args:
        fn: A function that JAX can trace, or a model that can be called.
        unit: "K", "M", "G" or "T", to divide the count by that power of 1,000.

    Returns:
        A function of `fn`'s arguments that gives the count, without running `fn`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxloop import stats
        >>> matrix = jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
        >>> stats.flop(jnp.matmul, unit="G")(matrix, matrix)
        2.0
    """
    return _transform(fn, unit, functools.partial(_count, "flop"))


def mac(fn: _Function, unit: str | None = None) -> Callable[..., float]:
    """Counts the multiply-adds of matrix products and convolutions.

    Args:
        fn: As for `flop`.
        unit: As for `flop`.
    """
    return _transform(fn, unit, functools.partial(_count, "mac"))


def memory_access(fn: _Function, unit: str | None = None) -> Callable[..., float]:
    """Counts the bytes that each operation reads and writes. Fusion by the compiler makes the real number smaller.

    Args:
        fn: As for `flop`.
        unit: As for `flop`.
    """
    return _transform(fn, unit, functools.partial(_count, "bytes"))


def peak_memory(fn: _Function, unit: str | None = None) -> Callable[..., float]:
    """Adds up the bytes of the arguments, the results, and the temporaries that this backend's compiler plans.

    Args:
        fn: As for `flop`. It is compiled, but not run.
        unit: As for `flop`.
    """
    return _transform(fn, unit, _planned_bytes)


def latency(fn: _Function, num_iters: int = 100, warmup_iters: int = 10) -> Callable[..., float]:
    """Compiles a function and times it, waiting for the device after each call.

    Args:
        fn: As for `flop`.
        num_iters: How many calls to time.
        warmup_iters: How many calls to make before those.

    Returns:
        A function of `fn`'s arguments that gives the mean seconds of a call. Shapes stand for arrays of zeros.
    """
    num_iters = _checks.integer("num_iters", num_iters)
    warmup_iters = _checks.integer("warmup_iters", warmup_iters, minimum=0)

    def mean_seconds(traced: core.ClosedJaxpr, inputs: list[_Input]) -> float:
        arrays = [_zeros_if_shape(value) for value in inputs]
        arguments = jax.block_until_ready(jax.tree.map(jnp.asarray, (traced.consts, arrays)))
        compiled = _jit(traced).lower(*arguments).compile()
        for _ in range(warmup_iters):
            jax.block_until_ready(compiled(*arguments))
        started = time.perf_counter()
        for _ in range(num_iters):
            jax.block_until_ready(compiled(*arguments))
        return (time.perf_counter() - started) / num_iters

    return _transform(fn, None, mean_seconds)


def count_params(tree: PyTree, unit: str | None = None) -> float:
    """Counts the values in a tree's arrays or shapes, other than random keys.

    Args:
        tree: Any pytree. Of a train state only the `params` count, and of an NNX module only its `nnx.Param`s.
        unit: As for `flop`.

    Example:
        >>> import numpy as np
        >>> from jaxloop import stats
        >>> stats.count_params({"kernel": np.ones((3, 4)), "bias": np.ones(4)})
        16
    """
    is_train_state = hasattr(tree, "opt_state")
    nodes = _leaves_with_nnx_params(tree.params if is_train_state else tree)
    arrays, _ = _evaluate.arrays_of(nodes)
    if nodes and not arrays and not is_train_state:
        raise TypeError(f"A {type(tree).__name__} holds no arrays. Pass the parameters, as `init` returns them.")
    count = sum(math.prod(array.shape) for array in arrays if not _tree.is_key(array))
    return _converter(unit)(count)


def _leaves_with_nnx_params(tree: PyTree) -> list[PyTree]:
    """Returns the leaves of a tree, with each NNX module replaced by its parameters."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return jax.tree.leaves(tree)
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [nnx.state(node, nnx.Param) if isinstance(node, nnx.Module) else node for node in nodes]


def _converter(unit: str | None) -> Callable[[float], float]:
    """Returns the function that expresses a count in `unit`. Without one, an integer stays exact."""
    if unit is None:
        return lambda count: count
    divisor = _UNITS[_checks.one_of("unit", unit, list(_UNITS))]
    return lambda count: count / divisor


def _transform(fn: _Function, unit: str | None, measure: _Measure) -> Callable[..., float]:
    """Returns a function that traces `fn` on its arguments, and measures the trace."""
    in_unit = _converter(unit)
    if not callable(fn):
        raise TypeError(f"This takes the function itself, as in `flop(fn)(x)`; got {_tree.describe(fn)}.")

    def measured(*args: Any, **kwargs: Any) -> float:
        # A model that is given as the function has weights too.
        inputs, rebuild = _evaluate.arrays_of((fn, args, kwargs))

        def call(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            own_fn, own_args, own_kwargs = rebuild(arrays)
            # NNX lets only a copy change under a trace.
            own_fn = ModuleTracker().track(own_fn)
            outputs, _ = _evaluate.arrays_of(own_fn(*own_args, **own_kwargs))
            return outputs

        with jax.disable_jit(False):
            traced = jax.make_jaxpr(call)(inputs)
            return in_unit(measure(traced, inputs))

    return measured


def _count(quantity: str, traced: core.ClosedJaxpr, inputs: list[_Input]) -> int:
    cost = Cost(traced)
    if cost.doubts:
        logging.warning("This count may be too low: %s.", "; ".join(sorted(cost.doubts)))
    return cost.totals[quantity]


def _planned_bytes(traced: core.ClosedJaxpr, inputs: list[_Input]) -> int:
    shapes = jax.tree.map(shape_of, (traced.consts, inputs))
    compiled = _jit(traced, keep_unused=True).lower(*shapes).compile()
    memory: Any = compiled.memory_analysis()
    bytes_per_device = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    shardings = jax.tree.leaves(compiled.output_shardings)
    num_devices = max((len(sharding.device_set) for sharding in shardings), default=1)
    return num_devices * bytes_per_device


def _zeros_if_shape(value: _Input) -> jax.Array:
    if isinstance(value, jax.ShapeDtypeStruct):
        return jnp.zeros(value.shape, value.dtype, device=value.sharding)
    return value


def _jit(traced: core.ClosedJaxpr, keep_unused: bool = False) -> jax.stages.Wrapped:
    """The constants become arguments, so that the compiler does not fold them into the program."""

    def run(consts: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *inputs)

    return jax.jit(run, keep_unused=keep_unused)
