"""Counts the work in a traced program, with every trip of its loops."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.core import ShapedArray
from jax.interpreters import partial_eval

from jaxloop._jaxpr._evaluate import manual_axes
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
_KERNELS = frozenset(["core_map", "mpmd_map", "pallas_call"])
_CALLBACKS = frozenset(["io_callback", "pure_callback"])

# Any library can add a primitive, so those that hide no matrix product are listed, and all others are doubted.
_LAX = frozenset(value.name for value in vars(jax.lax).values() if isinstance(value, core.Primitive)) - {"fft"}
_PLAIN = _LAX | _ELEMENTWISE | _FREE | _CALLBACKS
_PLAIN_PREFIXES = tuple(
    """addupdate all_ check debug_ device_put empty free_ref freeze get inspect_sharding layout_constraint new_ref
    optimization_barrier pbroadcast ppermute precv preduced psend psum pvary ragged_all_to_all random_ reduce reshard
    scatter select_ stack swap tile unreduced_ unstack vary_ zeros_like""".split()  # noqa: SIM905
)


class Cost:
    """The totals of a traced program, over all devices. Work whose result is not used is left out.

    Attributes:
        totals: The counts of "flop", "mac" (multiply-accumulates) and "bytes"; and "recomputed", the FLOPs that
            `jax.checkpoint` repeats.
        doubts: Why those may be too low.
        is_complete: False if the devices may do matrix products, or work of that size, that the totals lack.
    """

    def __init__(self, traced: ClosedJaxpr) -> None:
        used_outputs = [True] * len(traced.jaxpr.outvars)
        pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, used_outputs)
        self.doubts: set[str] = set()
        self.is_complete = True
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
        if name in _KERNELS:
            return self._count_kernel(equation)
        if name.startswith(("reduce", "scatter", "select_and")):
            return self._count_primitive(equation)  # The jaxpr in these only combines two scalars.
        bodies = [self._count_jaxpr(jaxpr) for jaxpr in core.jaxprs_in_params(equation.params)]
        if not bodies:
            return self._count_primitive(equation)
        if name == "cond":
            return functools.reduce(operator.or_, bodies)  # The maximum over the branches.
        if name == "while":
            self.doubts.add("the trip count of a `while_loop` is unknown, so it counts as one trip")
            if any(body["mac"] for body in bodies):
                self.is_complete = False
        repeats = _repeats(name, equation.params)
        return {kind: repeats * total for kind, total in sum(bodies, Totals()).items()}

    def _count_kernel(self, equation: core.JaxprEqn) -> dict[str, int]:
        """Takes a Pallas kernel's word, and all of its FLOPs for multiply-adds."""
        estimate = equation.params.get("cost_estimate")
        if estimate is None:
            self.doubts.add("a Pallas kernel has no `cost_estimate`, so it is not counted")
            self.is_complete = False
            return {}
        flops = estimate.flops + estimate.transcendentals
        return {"flop": flops, "mac": estimate.flops // 2, "bytes": estimate.bytes_accessed}

    def _count_primitive(self, equation: core.JaxprEqn) -> dict[str, int]:
        name = equation.primitive.name
        inputs = _arrays_among(equation.invars)
        outputs = _arrays_among(equation.outvars)
        macs = _count_macs(name, equation.params, inputs, outputs)
        if macs is None or name in _CALLBACKS:
            self.doubts.add(f"the arithmetic within `{name}` is not counted")
        if macs is None:
            self.is_complete = False
            macs = 0
        other_flops = _count_other_flops(name, equation.params, inputs, outputs)
        moved_bytes = sum(array.size * array.dtype.itemsize for array in _moved(name, inputs, outputs))
        return {"flop": 2 * macs + other_flops, "mac": macs, "bytes": moved_bytes}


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

    @property
    def is_complete(self) -> bool:
        """Whether the count covers the step's work, so that an MFU may be derived from it."""
        return self.flops > 0 and self.cost.is_complete


def _repeats(name: str, params: Params) -> int:
    """Returns how often a primitive runs its body, on all devices together."""
    if name == "scan":
        return params["length"]
    if name == "shard_map":
        return math.prod(params["mesh"].shape[axis] for axis in manual_axes(params))
    return 1


def _arrays_among(variables: Sequence[core.Var | core.Literal]) -> list[ShapedArray]:
    types: list = [variable.aval for variable in variables]
    return [kind for kind in types if hasattr(kind, "shape")]


def _count_macs(name: str, params: Params, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> int | None:
    """Returns None if the primitive's work is not known."""
    if name in ("dot_general", "scaled_dot"):
        (contracted_axes, _), _ = params["dimension_numbers"]
        return outputs[0].size * math.prod(inputs[0].shape[axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        return _count_convolution(params, inputs[0], inputs[1], outputs[0])
    if name == "ragged_dot_general":
        return _count_ragged_product(params, inputs[0], inputs[1])
    if name.startswith("scaled_matmul"):
        return outputs[0].size * inputs[0].shape[-1]
    if name.startswith("dot_product_attention"):
        return _count_attention(name, params, inputs)
    if name in _PLAIN or name.startswith(_PLAIN_PREFIXES):
        return 0
    if name == "ffi_call" or _has_floats(inputs):
        return None
    return 0  # Such as the bookkeeping of random keys.


def _has_floats(arrays: list[ShapedArray]) -> bool:
    return any(jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays)


def _count_other_flops(name: str, params: Params, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> int:
    if not outputs or not _has_floats(inputs):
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


def _count_ragged_product(params: Params, left: ShapedArray, right: ShapedArray) -> int:
    """Each value on the left belongs to one group, and meets each column of that group."""
    numbers = params["ragged_dot_dimension_numbers"]
    (_, contracted_axes), (_, batch_axes) = numbers.dot_dimension_numbers
    other_axes = {*contracted_axes, *batch_axes, *numbers.rhs_group_dimensions}
    columns = math.prod(size for axis, size in enumerate(right.shape) if axis not in other_axes)
    return left.size * columns


def _count_attention(name: str, params: Params, inputs: list[ShapedArray]) -> int | None:
    """Counts cuDNN's attention as the products that it stands for. A window lowers the count, and a mask does not."""
    query, key, value = inputs[:3]
    if key.shape[0] != query.shape[0]:
        return None  # The keys are in pages, of which only the data says how many are read.
    heads_come_first = params["layout"] == 1
    num_keys = key.shape[-2 if heads_come_first else -3]
    num_keys = min(num_keys, params.get("sliding_window_length") or num_keys)
    forward = math.prod(query.shape[:-1]) * num_keys * (query.shape[-1] + value.shape[-1])
    return 2 * forward if "bwd" in name else forward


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
