"""Counts the work in a traced program, with every trip of its loops."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.interpreters import partial_eval

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp cos cosh cumlogsumexp cummax cummin
    cumprod cumsum digamma div erf erf_inv erfc exp exp2 expm1 floor integer_pow lgamma log log1p logistic max min mul
    neg pow rem round rsqrt sign sin sinh sqrt square sub tan tanh""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(["argmax", "argmin", "reduce", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"])
_FREE = frozenset(["jaxloop_sow", "name", "reshape", "sharding_constraint", "squeeze", "stop_gradient"])
_SLICES = frozenset(["dynamic_slice", "gather", "slice"])
_UNCOUNTED = frozenset(
    """cholesky eig eigh ffi_call fft io_callback lu pallas_call pure_callback qr ragged_dot_general svd
    triangular_solve""".split()  # noqa: SIM905
)


class Cost:
    """The totals of a closed jaxpr, over all devices.

    Attributes:
        totals: "flop", "mac" and "bytes".
        doubts: Why those may be too low.
    """

    def __init__(self, traced: Any) -> None:
        self.doubts: set[str] = set()
        self.totals = self._of(partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))[0])

    def _of(self, jaxpr: Any) -> collections.Counter[str]:
        totals = collections.Counter[str]()
        for equation in jaxpr.eqns:
            totals.update(self._of_equation(equation))
        return totals

    def _of_equation(self, equation: Any) -> dict[str, int]:
        name, params = equation.primitive.name, equation.params
        if name in _UNCOUNTED or name.startswith("dot_product_attention"):
            self.doubts.add(f"the arithmetic within `{name}` is not counted")
            return _primitive(equation)
        is_call = not name.startswith(("reduce", "scatter", "select_and"))
        if not (inner := [self._of(jaxpr) for jaxpr in core.jaxprs_in_params(params) if is_call]):
            return _primitive(equation)
        if name == "cond":
            return functools.reduce(collections.Counter.__or__, inner)
        if name == "while":
            self.doubts.add("the trip count of a `while_loop` is unknown, so it counts as one trip")
        times = params["length"] if name == "scan" else 1
        if name == "shard_map":
            manual = params.get("newly_manual_axes") or params.get("manual_axes") or params["mesh"].axis_names
            times = math.prod(params["mesh"].shape[axis] for axis in manual)
        return {key: times * total for key, total in sum(inner, collections.Counter[str]()).items()}


class Work:
    """The FLOPs of one step, which are counted only if someone asks."""

    def __init__(self, trace: Callable[[], Any]) -> None:
        self._trace = trace

    @functools.cached_property
    def cost(self) -> Cost:
        return Cost(self._trace())

    @functools.cached_property
    def flops(self) -> int:
        """Gives 0 for a step that runs only under its partitioner's own transformations."""
        try:
            return self.cost.totals["flop"]
        except Exception as error:
            logging.warning("The step's FLOPs cannot be counted: %.200r", error)
            return 0


def _primitive(equation: Any) -> dict[str, int]:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = (
        [x.aval for x in side if hasattr(x.aval, "shape")] for side in (equation.invars, equation.outvars)
    )
    mac = flop = 0
    if name == "dot_general":
        mac = outputs[0].size * math.prod(inputs[0].shape[axis] for axis in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        mac = _convolution(params, *(x.shape for x in (*inputs, *outputs)))
    elif inputs and outputs and any(jnp.issubdtype(x.dtype, jnp.inexact) for x in inputs):
        if name in _ELEMENTWISE:
            flop = outputs[0].size
        elif name in _REDUCTIONS:
            flop = max(inputs[0].size - outputs[0].size, 0)
        elif name.startswith("reduce_window"):
            flop = outputs[0].size * (math.prod(params["window_dimensions"]) - 1)
        elif name in ("scatter-add", "scatter_add"):
            flop = inputs[2].size
    moved = [] if name in _FREE else outputs * 2 if name in _SLICES else inputs + outputs
    moved = inputs[1:2] * 2 if name == "dynamic_update_slice" else moved
    moved = inputs[1:] + inputs[2:] if name.startswith("scatter") else moved
    return {"flop": flop + 2 * mac, "mac": mac, "bytes": sum(x.size * x.dtype.itemsize for x in moved)}


def _convolution(params: dict[str, Any], inputs: Any, kernel: Any, output: Any) -> int:
    """Counts the products with real inputs: not with padding, nor with the zeros in a gradient's dilation."""
    (_, _, *space), (_, into, *window), (batch, feature, *out_space) = params["dimension_numbers"]
    total = output[batch] * output[feature] * kernel[into]
    for i, (axis, window_axis, out_axis) in enumerate(zip(space, window, out_space, strict=True)):
        starts = np.arange(output[out_axis]) * params["window_strides"][i] - params["padding"][i][0]
        dilation = params["lhs_dilation"][i]
        taps = (starts + tap * params["rhs_dilation"][i] for tap in range(kernel[window_axis]))
        total *= sum(int(((at >= 0) & (at % dilation == 0) & (at // dilation < inputs[axis])).sum()) for at in taps)
    return int(total)
