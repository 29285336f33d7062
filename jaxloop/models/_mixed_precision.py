"""The wrapper that runs matrix products in half precision."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _rewrite
from jaxloop._util import _settings
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._wrapper import Wrapper
from jaxloop.types import Context

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")

_Product = Callable[..., jax.Array]
_Arrays = tuple[jax.Array, ...]


class MixedPrecision(Wrapper):
    """Runs the matrix products and convolutions of the model and of `loss_fn` in bfloat16 or float16.

    The operands are narrowed, and the sums are kept in float32. Weights, normalisation, the loss and all else keep
    their dtypes. So does a product that has a `precision`, is inside `full_precision()`, or sums over nothing, as
    rotary angles do; without a `precision` of its own, it gets the highest. With float16, a train step scales the loss
    dynamically, and skips the steps whose gradients overflow. The state holds trained weights in float32, even if the
    model has them, and gets them, in half precision.

    It reaches `ragged_dot`, and products inside `scan`, `checkpoint` and `shard_map`, but not the backward rule of a
    `custom_vjp`. It is off under `jax.disable_jit()`. It chooses no kernels: for cuDNN's attention, cast the queries,
    keys and values yourself. The loss scale of float16, which is the output `loss_scale`, starts at 2**15. An overflow
    halves it, and 2,000 good steps in a row double it.

    Args:
        model: Any model.
        dtype: bfloat16 or float16.

    Example:
        >>> import flax.linen as nn
        >>> from jaxloop.models import MixedPrecision
        >>> MixedPrecision(nn.Dense(4), "float16").scales_loss
        True
    """

    trains_in_float32 = True

    def __init__(self, model: UserModel | Model, dtype: jax.typing.DTypeLike = jnp.bfloat16) -> None:
        super().__init__(model)
        if dtype not in (jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
            raise ValueError(f"`dtype` must be bfloat16 or float16; got {dtype!r}.")
        self._dtype = jnp.dtype(dtype)
        if self._dtype == jnp.float16:
            self.scales_loss = True

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Traces the inner model and the loss, and runs the trace with its products rewritten. See `Model.apply`."""
        apply_inner = super().apply
        if _settings.jit_is_off():  # Tracing would hide the values from a breakpoint.
            return apply_inner(variables, ctx, use)

        def forward() -> tuple[Any, Variables, list[jax.Array]]:
            # Penalties that are made under this trace can leave it only as results.
            inner_ctx = dataclasses.replace(ctx, penalties=[])
            # A default that was set for the whole program would pass for the wish of each product.
            with jax.default_matmul_precision(None):
                result, updated = apply_inner(variables, inner_ctx, use)
            return result, updated._replace(params=None), inner_ctx.penalties

        rewrite = functools.partial(_rewrite.rewritten, names=_PRODUCTS, rule=self._half_precision_product)
        result, updated, penalties = _rewrite.through(rewrite, forward)
        ctx.penalties.extend(penalties)
        return result, updated._replace(params=variables.params)

    def _half_precision_product(
        self, primitive: core.Primitive, params: dict[str, Any], *operands: jax.Array
    ) -> jax.Array:
        if not _may_be_narrowed(primitive.name, params, operands[:2]):
            precision = params["precision"] or (jax.lax.Precision.HIGHEST,) * 2
            return primitive.bind(*operands, **{**params, "precision": precision})
        original = jax.eval_shape(functools.partial(primitive.bind, **params), *operands)
        left, right, *group_sizes = operands  # Only a ragged product has a third operand.

        def product(dtype: jax.typing.DTypeLike, *operands: jax.Array, **changes: Any) -> jax.Array:
            return primitive.bind(*operands, **params | changes | {"precision": None, "preferred_element_type": dtype})

        summed_in_float32: _Product = functools.partial(product, jnp.dtype("float32"))
        if primitive.name != "conv_general_dilated" and self._dtype == jnp.bfloat16:
            numbers = params.get("dimension_numbers")  # A ragged product has others.
            summed_in_float32 = functools.partial(_fenced_on_cpu, summed_in_float32, numbers)
        wide_product = jax.custom_jvp(summed_in_float32)
        narrow_product = functools.partial(product, self._dtype)
        # Left to itself, JAX would multiply the float32 cotangents in float32.
        wide_product.defjvp(functools.partial(_narrow_jvp, wide_product, narrow_product), symbolic_zeros=True)
        return wide_product(left.astype(self._dtype), right.astype(self._dtype), *group_sizes).astype(original.dtype)


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `MixedPrecision` narrows nothing: products in it get `precision="highest"`.

    Example:
        >>> import jaxloop as jl
        >>> def route(x, weights):
        ...     with jl.models.full_precision():
        ...         return x @ weights
    """
    return jax.default_matmul_precision("highest")


def _may_be_narrowed(name: str, params: dict[str, Any], operands: tuple[jax.Array, ...]) -> bool:
    if params["precision"] not in (None, (jax.lax.Precision.DEFAULT,) * 2):
        return False
    if not all(jnp.issubdtype(operand.dtype, jnp.floating) and operand.dtype.itemsize > 1 for operand in operands):
        return False
    if name != "dot_general":
        return True
    (summed_axes, _), _ = params["dimension_numbers"]
    num_terms = math.prod(operands[0].shape[axis] for axis in summed_axes)
    # Rotary angles are also written as a column times a row.
    is_outer_product = not summed_axes or (num_terms == 1 and any(operand.size > 1 for operand in operands))
    return not is_outer_product


def _fenced_on_cpu(product: _Product, numbers: jax.lax.DotDimensionNumbers | None, *operands: jax.Array) -> jax.Array:
    """With jax 0.10, a CPU fails on a product of bfloat16 into float32 once XLA has folded a transpose into it."""

    def fenced(left: jax.Array, *others: jax.Array) -> jax.Array:
        changes = {}
        if numbers is not None:  # Or XLA would itself move the left operand's summed axes last, within the fence.
            (summed, right_summed), (batch, right_batch) = numbers
            order = [axis for axis in range(left.ndim) if axis not in summed] + list(summed)
            summed, batch = (tuple(map(order.index, axes)) for axes in (summed, batch))
            left, changes = left.transpose(order), {"dimension_numbers": ((summed, right_summed), (batch, right_batch))}
        return jax.lax.optimization_barrier(product(*jax.lax.optimization_barrier((left, *others)), **changes))

    return jax.lax.platform_dependent(*operands, cpu=fenced, default=product)


def _narrow_jvp(wide: _Product, narrow: _Product, operands: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    left, right, *group_sizes = operands
    left_tangent, right_tangent, *_ = tangents
    terms = []
    if not isinstance(left_tangent, jax.custom_derivatives.SymbolicZero):
        terms.append(narrow(left_tangent, right, *group_sizes))
    if not isinstance(right_tangent, jax.custom_derivatives.SymbolicZero):
        terms.append(narrow(left, right_tangent, *group_sizes))
    return wide(*operands), functools.reduce(jnp.add, terms).astype("float32")
