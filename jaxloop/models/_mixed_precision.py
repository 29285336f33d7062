"""The wrapper that runs matrix products in half precision."""

import dataclasses
import functools
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _rewrite
from jaxloop._util import _settings
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._wrapper import Wrapper
from jaxloop.types import Context

_PRODUCTS = ("dot_general", "conv_general_dilated")


class MixedPrecision(Wrapper):
    """Runs the matrix products and convolutions of the model and of `loss_fn` in bfloat16 or float16.

    Weights, normalisation, the loss and all else keep their dtypes. With float16, a train step scales the loss
    dynamically, and skips the steps whose gradients overflow.

    Args:
        model: Any model.
        dtype: bfloat16 or float16.

    Example:
        >>> import flax.linen as nn
        >>> from jaxloop.models import MixedPrecision
        >>> MixedPrecision(nn.Dense(4), "float16").scales_loss
        True
    """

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
            result, updated = apply_inner(variables, inner_ctx, use)
            return result, updated._replace(params=None), inner_ctx.penalties

        rewrite = functools.partial(_rewrite.rewritten, names=_PRODUCTS, rule=self._half_precision_product)
        result, updated, penalties = _rewrite.through(rewrite, forward)
        ctx.penalties.extend(penalties)
        return result, updated._replace(params=variables.params)

    def _half_precision_product(
        self, primitive: core.Primitive, params: dict[str, Any], *operands: jax.Array
    ) -> jax.Array:
        if not all(jnp.issubdtype(operand.dtype, jnp.floating) for operand in operands):
            return primitive.bind(*operands, **params)
        original = jax.eval_shape(functools.partial(primitive.bind, **params), *operands)
        half_operands = [operand.astype(self._dtype) for operand in operands]
        half_params = {**params, "precision": None, "preferred_element_type": self._dtype}
        return primitive.bind(*half_operands, **half_params).astype(original.dtype)
