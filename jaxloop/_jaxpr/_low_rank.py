"""Runs a traced program on weights that have a low-rank update, without adding the two up.

A product with such a weight becomes the product with the base, plus two thin ones with the factors. That forms no
gradient of the weight's size, and keeps an update that a base in half precision would round away. A weight is followed
through casts, transposes, slices, scans and `jax.checkpoint`. Any other operation gets the sum.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _evaluate, _explicit
from jaxloop._jaxpr._types import AnyJaxpr
from jaxloop._util import _tree


class LowRank(NamedTuple):
    """Stands for `base + (left * right).sum(-1)`.

    Each factor has the axes of `base`, with a size of one for those that it does not span, and then the rank.
    """

    base: jax.Array
    left: jax.Array
    right: jax.Array

    def update(self) -> jax.Array:
        product = functools.partial(jnp.einsum, "...r,...r->...")
        return _explicit.automatically(product, self.left, self.right, specs=_explicit.spec_of(self.base))

    def summed(self) -> jax.Array:
        return (self.base + self.update()).astype(self.base.dtype)


_Value = jax.Array | LowRank
_Rule = Callable[[core.JaxprEqn, list[_Value]], Sequence[_Value]]


def evaluate(jaxpr: AnyJaxpr, arguments: Sequence[_Value]) -> list[jax.Array]:
    """Returns the results of a program, some of whose arguments are `LowRank`."""
    return _summed(_interpret(jaxpr, arguments))


def _interpret(jaxpr: AnyJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
    return _evaluate.evaluate(jaxpr, arguments, _run, lift=lambda constant: constant)


def _run(equation: core.JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
    if not any(isinstance(value, LowRank) for value in inputs):
        return _on_sums(equation, inputs)
    return _RULES.get(equation.primitive.name, _on_sums)(equation, inputs)


def _summed(values: Sequence[_Value]) -> list[jax.Array]:
    return [value.summed() if isinstance(value, LowRank) else value for value in values]


def _on_sums(equation: core.JaxprEqn, inputs: list[_Value]) -> list[jax.Array]:
    return _evaluate.bind(equation, _summed(inputs))


def _on_base(equation: core.JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
    weight = inputs[0]
    if not (isinstance(weight, LowRank) and _tree.is_inexact(equation.outvars[0].aval)):
        return _on_sums(equation, inputs)
    (base,) = _evaluate.bind(equation, [weight.base])
    return [weight._replace(base=base)]


def _reshard(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """It may also change the types of the mesh's axes, which the factors must follow."""
    base, *factors = inputs[0]
    if jax.typeof(base).sharding.mesh != equation.outvars[0].aval.sharding.mesh:
        factors = jax.reshard(factors, jax.P())
    return [LowRank(*_evaluate.bind(equation, [base]), *factors)]


def _transpose(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    base, left, right = inputs[0]
    order = equation.params["permutation"]
    return [LowRank(base.transpose(order), left.transpose(*order, base.ndim), right.transpose(*order, base.ndim))]


def _squeeze(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    return [LowRank(*(jax.lax.squeeze(part, equation.params["dimensions"]) for part in inputs[0]))]


def _slice(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    base, left, right = inputs[0]
    params = equation.params
    ranges = list(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * base.ndim))

    def part_of(factor: jax.Array) -> jax.Array:
        return factor[tuple(slice(None) if factor.shape[axis] == 1 else rows for axis, rows in enumerate(ranges))]

    return [LowRank(base[tuple(ranges)], part_of(left), part_of(right))]


def _product(equation: core.JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
    product = _product_in(equation)
    if product is None:
        return _on_sums(equation, inputs)
    side = 1 if isinstance(inputs[1], LowRank) else 0
    weight = inputs[side]
    assert isinstance(weight, LowRank)
    (other,) = _summed([inputs[1 - side]])

    def times(matrix: jax.Array) -> jax.Array:
        return _evaluate.bind(equation, [other, matrix] if side else [matrix, other])[0]

    if product.primitive.name == "dot_general":
        spec = _explicit.spec_of(product.outvars[0].aval)
        correction = _explicit.automatically(
            functools.partial(_dot_with_factors, product, side), other, weight, specs=spec
        )
    elif jnp.finfo(weight.base.dtype).bits < 32:
        correction = times(weight.update().astype(weight.base.dtype))
    else:
        return [times(weight.summed())]  # One convolution costs less than two.
    result = times(weight.base)
    return [(result + correction).astype(result.dtype)]


def _product_in(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    """Looks through a custom derivative around a single product, which is how `MixedPrecision` writes one."""
    if equation.primitive.name != "custom_jvp_call":
        return equation
    inner, _ = _evaluate.opened(equation.params["call_jaxpr"])
    if [each.primitive.name for each in inner.eqns] == ["platform_index", "cond"]:
        inner, _ = _evaluate.opened(inner.eqns[1].params["branches"][-1])  # The default.
    if len(inner.eqns) != 1 or inner.eqns[0].primitive.name not in ("dot_general", "conv_general_dilated"):
        return None
    (product,) = inner.eqns
    is_whole = list(product.invars) == list(inner.invars) and list(product.outvars) == list(inner.outvars)
    return product if is_whole else None


def _dot_with_factors(dot: core.JaxprEqn, side: int, other: jax.Array, weight: LowRank) -> jax.Array:
    """Returns what the update adds to a `dot_general` that has the weight on the left (0) or the right (1)."""
    (left_summed, right_summed), (left_batch, right_batch) = dot.params["dimension_numbers"]
    left_rank, right_rank = (other.ndim, weight.base.ndim) if side else (weight.base.ndim, other.ndim)
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    left_axes = list(range(left_rank))
    right_axes = [shared.get(axis, left_rank + axis) for axis in range(right_rank)]
    result_axes = [*left_batch, *(axis for axis in left_axes + right_axes if axis not in shared.values())]
    other_axes, weight_axes = (left_axes, right_axes) if side else (right_axes, left_axes)

    rank_axis = left_rank + right_rank
    operands: list[object] = [other, other_axes]
    for factor in (weight.left, weight.right):
        spanned = [axis for axis, size in enumerate(weight.base.shape) if factor.shape[axis] == size]
        squeezed = factor.reshape(*(factor.shape[axis] for axis in spanned), factor.shape[-1])
        operands += [squeezed, [*(weight_axes[axis] for axis in spanned), rank_axis]]
    # The factor that is summed over goes first, whatever the sizes: traces for two batches must be alike.
    summed = (left_summed, right_summed)[side]
    first = 1 if any(weight.left.shape[axis] > 1 for axis in summed) else 2
    return jnp.einsum(*operands, result_axes, optimize=[(0, first), (0, 1)], precision=dot.params["precision"])


def _inlined(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    return _interpret(equation.params["jaxpr"], inputs)


def _checkpoint(equation: core.JaxprEqn, inputs: list[_Value]) -> list[jax.Array]:
    params = equation.params
    recomputed = jax.checkpoint(
        lambda inputs: evaluate(params["jaxpr"], inputs),
        prevent_cse=params["prevent_cse"] is not False,
        policy=params["policy"],
    )
    return recomputed(inputs)


def _scan(equation: core.JaxprEqn, inputs: list[_Value]) -> list[jax.Array]:
    params = equation.params
    consts, first_carry, stacks = _evaluate.scan_inputs(equation, inputs)

    def by_layer(stack: _Value) -> _Value:
        if not isinstance(stack, LowRank):
            return stack
        return LowRank(*(jnp.broadcast_to(part, (params["length"], *part.shape[1:])) for part in stack))

    def body(carry: list[jax.Array], layer: list[_Value]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = evaluate(params["jaxpr"], [*consts, *carry, *layer])
        return results[: len(carry)], results[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(body, _summed(first_carry), list(map(by_layer, stacks)), **options)
    return [*carry, *stacked]


_RULES: dict[str, _Rule] = {
    "convert_element_type": _on_base,
    "sharding_constraint": _on_base,
    "reshard": _reshard,
    "transpose": _transpose,
    "squeeze": _squeeze,
    "slice": _slice,
    "dot_general": _product,
    "conv_general_dilated": _product,
    "custom_jvp_call": _product,
    "jit": _inlined,
    "remat2": _checkpoint,
    "checkpoint": _checkpoint,
    "scan": _scan,
}
