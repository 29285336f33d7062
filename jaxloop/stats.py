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
import jax.numpy as jnp
from absl import logging

from jaxloop._jaxpr import _evaluate
from jaxloop._jaxpr._cost import Cost
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _checks, _tree
from jaxloop._util._flax_modules import ModuleTracker

__all__ = ["count_params", "flop", "latency", "mac", "memory_access", "peak_memory"]

_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_Fn = Callable[..., Any]
_Measure = Callable[..., float]


def flop(fn: _Fn, unit: str | None = None) -> _Measure:
    """Counts two for each multiply-add, and one for each other floating-point operation on an element."""
    return _measuring(fn, unit, functools.partial(_counted, "flop"))


def mac(fn: _Fn, unit: str | None = None) -> _Measure:
    """Counts the multiply-adds of matrix products and convolutions."""
    return _measuring(fn, unit, functools.partial(_counted, "mac"))


def memory_access(fn: _Fn, unit: str | None = None) -> _Measure:
    """Counts the bytes that each operation reads and writes. The compiler's fusing makes them fewer."""
    return _measuring(fn, unit, functools.partial(_counted, "bytes"))


def peak_memory(fn: _Fn, unit: str | None = None) -> _Measure:
    """Adds up the bytes of the arguments, the results, and the temporaries that this backend's compiler plans."""

    def measure(traced: Any, arrays: list[Any]) -> int:
        compiled = _jitted(traced, keep_unused=True).lower(*jax.tree.map(shape_of, (traced.consts, arrays))).compile()
        memory = compiled.memory_analysis()
        devices = max((len(sharding.device_set) for sharding in jax.tree.leaves(compiled.output_shardings)), default=1)
        return devices * (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)

    return _measuring(fn, unit, measure)


def latency(fn: _Fn, num_iters: int = 100, warmup_iters: int = 10) -> _Measure:
    """Compiles `fn`, and gives the mean seconds of a call, each waited for. Shapes stand for zeros."""
    timed, warmups = _checks.integer("num_iters", num_iters), _checks.integer("warmup_iters", warmup_iters, minimum=0)

    def measure(traced: Any, arrays: list[Any]) -> float:
        real = [
            jnp.zeros(x.shape, x.dtype, device=x.sharding) if type(x) is jax.ShapeDtypeStruct else x for x in arrays
        ]
        arguments = jax.block_until_ready(jax.tree.map(jnp.asarray, (traced.consts, real)))
        compiled = _jitted(traced).lower(*arguments).compile()
        for _ in range(warmups):
            jax.block_until_ready(compiled(*arguments))
        started = time.perf_counter()
        for _ in range(timed):
            jax.block_until_ready(compiled(*arguments))
        return (time.perf_counter() - started) / timed

    return _measuring(fn, None, measure)


def count_params(tree: Any, unit: str | None = None) -> float:
    """Counts the values in a tree's arrays or shapes, other than random keys; of a state, in its `params`."""
    nnx: Any = sys.modules.get("flax.nnx")
    module = nnx.Module if nnx else ()
    nodes = jax.tree.leaves(tree.params if hasattr(tree, "opt_state") else tree, lambda x: isinstance(x, module))
    arrays = _evaluate.arrays_of([nnx.state(x, nnx.Param) if isinstance(x, module) else x for x in nodes])[0]
    if nodes and not arrays and not hasattr(tree, "opt_state"):
        raise TypeError(f"A {type(tree).__name__} holds no arrays. Pass the parameters, as `init` returns them.")
    return _scaling(unit)(sum(math.prod(x.shape) for x in arrays if not _tree.is_key(x)))


def _scaling(unit: str | None) -> Callable[[float], float]:
    divisor = None if unit is None else _UNITS[_checks.one_of("unit", unit, list(_UNITS))]
    return lambda count: count / divisor if divisor else count


def _measuring(fn: _Fn, unit: str | None, measure: Callable[[Any, list[Any]], float]) -> _Measure:
    scaled = _scaling(unit)
    if not callable(fn):
        raise TypeError(f"This takes the function itself, as in `flop(fn)(x)`; got {_tree.describe(fn)}.")

    def measured(*arguments: Any, **keywords: Any) -> float:
        # A model that is given as the function has weights too, and NNX lets only a copy change under a trace.
        arrays, rebuilt = _evaluate.arrays_of((fn, arguments, keywords))

        def call(arrays: Sequence[Any]) -> Any:
            fn, arguments, keywords = rebuilt(arrays)
            return _evaluate.arrays_of(ModuleTracker().entered(fn)(*arguments, **keywords))[0]

        with jax.disable_jit(False):
            return scaled(measure(jax.make_jaxpr(call)(arrays), arrays))

    return measured


def _counted(what: str, traced: Any, arrays: list[Any]) -> int:
    cost = Cost(traced)
    if cost.doubts:
        logging.warning("This count may be too low: %s.", "; ".join(sorted(cost.doubts)))
    return cost.totals[what]


def _jitted(traced: Any, **options: Any) -> Any:
    return jax.jit(lambda consts, arrays: jax.core.eval_jaxpr(traced.jaxpr, consts, *arrays), **options)
