"""Counts the work in a traced program, with every trip of its loops."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.core import ShapedArray
from jax.interpreters import partial_eval

from jaxloop._jaxpr._types import ClosedJaxpr, Params

Totals = collections.Counter[str]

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
    """The totals of a traced program, over all devices. Work whose result is not used is left out.

    Attributes:
        totals: The counts of "flop", "mac" (multiply-accumulates) and "bytes"; and "recomputed", the FLOPs that
            `jax.checkpoint` repeats.
        doubts: Why those may be too low.
    """

    def __init__(self, traced: ClosedJaxpr) -> None:
        used_outputs = [True] * len(traced.jaxpr.outvars)
        pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, used_outputs)
        self.doubts: set[str] = set()
        self.totals = self._count_jaxpr(pruned)

    def _count_jaxpr(self, jaxpr: core.Jaxpr) -> Totals:
        totals = Totals()
        for equation in jaxpr.eqns:
            counts = dict(self._count_equation(equation))
            if "rematted_computation" in str(equation.source_info.name_stack):
                counts["recomputed"] = counts.get("flop", 0)
            totals.update(counts)
        return totals

    def _count_equation(self, equation: core.JaxprEqn) -> dict[str, int]:
        name = equation.primitive.name
        if name in _UNCOUNTED or name.startswith("dot_product_attention"):
            self.doubts.add(f"the arithmetic within `{name}` is not counted")
            return _count_primitive(equation)
        if name.startswith(("reduce", "scatter", "select_and")):
            return _count_primitive(equation)  # The jaxpr in these only combines two scalars.
        bodies = [self._count_jaxpr(jaxpr) for jaxpr in core.jaxprs_in_params(equation.params)]
        if not bodies:
            return _count_primitive(equation)
        if name == "cond":
            return functools.reduce(operator.or_, bodies)  # The maximum over the branches.
        if name == "while":
            self.doubts.add("the trip count of a `while_loop` is unknown, so it counts as one trip")
        repeats = _repeats(name, equation.params)
        return {kind: repeats * total for kind, total in sum(bodies, Totals()).items()}


class Work:
    """The FLOPs of one step. They are counted only if someone asks.

    Args:
        trace: Returns the step's traced program.
    """

    def __init__(self, trace: Callable[[], ClosedJaxpr]) -> None:
        self._trace = trace

    @functools.cached_property
    def cost(self) -> Cost:
        return Cost(self._trace())

    @functools.cached_property
    def flops(self) -> int:
        """The count, or 0 for a step that can be traced only under its partitioner's own transformations."""
        try:
            return self.cost.totals["flop"]
        except Exception as error:
            logging.warning("The step's FLOPs cannot be counted: %.200r", error)
            return 0

    @property
    def recomputed_flops(self) -> int:
        return self.cost.totals["recomputed"] if self.flops else 0


def _repeats(name: str, params: Params) -> int:
    """Returns how often a primitive runs its body, on all devices together."""
    if name == "scan":
        return params["length"]
    if name == "shard_map":
        mesh = params["mesh"]
        manual_axes = params.get("newly_manual_axes") or params.get("manual_axes") or mesh.axis_names
        return math.prod(mesh.shape[axis] for axis in manual_axes)
    return 1


def _count_primitive(equation: core.JaxprEqn) -> dict[str, int]:
    name = equation.primitive.name
    inputs = _arrays_among(equation.invars)
    outputs = _arrays_among(equation.outvars)
    macs = _count_macs(name, equation.params, inputs, outputs)
    other_flops = _count_other_flops(name, equation.params, inputs, outputs)
    moved_bytes = sum(array.size * array.dtype.itemsize for array in _moved(name, inputs, outputs))
    return {"flop": 2 * macs + other_flops, "mac": macs, "bytes": moved_bytes}


def _arrays_among(variables: Sequence[core.Var | core.Literal]) -> list[ShapedArray]:
    types: list = [variable.aval for variable in variables]
    return [kind for kind in types if hasattr(kind, "shape")]


def _count_macs(name: str, params: Params, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> int:
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return outputs[0].size * math.prod(inputs[0].shape[axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        return _count_convolution(params, inputs[0], inputs[1], outputs[0])
    return 0


def _count_other_flops(name: str, params: Params, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> int:
    if not outputs or not any(jnp.issubdtype(array.dtype, jnp.inexact) for array in inputs):
        return 0
    if name in _ELEMENTWISE:
        return outputs[0].size
    if name in _REDUCTIONS:
        return max(inputs[0].size - outputs[0].size, 0)
    if name.startswith("reduce_window"):
        return outputs[0].size * (math.prod(params["window_dimensions"]) - 1)
    if name in ("scatter-add", "scatter_add"):
        updates = inputs[2]
        return updates.size
    return 0


def _moved(name: str, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> list[ShapedArray]:
    """Returns the arrays that a primitive reads and writes. A slice or an update touches only its own part."""
    if name in _FREE:
        return []
    if name in _SLICES:
        return outputs + outputs
    if name == "dynamic_update_slice":
        update = inputs[1]
        return [update, update]
    if name.startswith("scatter"):
        _, indices, *updates = inputs
        return [indices, *updates, *updates]
    return inputs + outputs


def _count_convolution(params: Params, image: ShapedArray, kernel: ShapedArray, output: ShapedArray) -> int:
    """Counts the products with real inputs: not with padding, nor with the zeros in a gradient's dilation."""
    image_spec, kernel_spec, output_spec = params["dimension_numbers"]
    _, _, *image_space = image_spec
    _, kernel_input, *kernel_space = kernel_spec
    output_batch, output_feature, *output_space = output_spec

    total = output.shape[output_batch] * output.shape[output_feature] * kernel.shape[kernel_input]
    spatial_axes = zip(image_space, kernel_space, output_space, strict=True)
    for i, (image_axis, kernel_axis, output_axis) in enumerate(spatial_axes):
        low_padding, _ = params["padding"][i]
        window_starts = np.arange(output.shape[output_axis]) * params["window_strides"][i] - low_padding
        dilation = params["lhs_dilation"][i]
        products = 0
        for tap in range(kernel.shape[kernel_axis]):
            positions = window_starts + tap * params["rhs_dilation"][i]
            is_inside = (positions >= 0) & (positions // dilation < image.shape[image_axis])
            is_real = is_inside & (positions % dilation == 0)
            products += int(is_real.sum())
        total *= products
    return int(total)
