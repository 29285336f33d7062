"""The gradient of a batch's loss and of the model's penalties, in one go or by microbatches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop.step import _loss
from jaxloop.step._microbatches import Microbatches
from jaxloop.types import Batch, Output

Forward = Callable[[Any, Any, Batch, Any], tuple[Output, Any]]
"""`(params, model's other variables, batch, microbatch or None) -> (outputs, those variables)`."""


class Gradients(NamedTuple):
    """`value` is what was differentiated, before any scaling."""

    value: jax.Array
    grads: Any
    outputs: Output
    carried: Any


def whole(forward: Forward, params: Any, carried: Any, batch: Batch, scale: Any) -> Gradients:
    def objective(params: Any) -> Any:
        outputs, after = forward(params, carried, batch, None)
        value = _value(outputs)
        return value if scale is None else value * scale, (outputs, after)

    grads, (outputs, after) = jax.grad(objective, has_aux=True)(params)
    return Gradients(_value(outputs), grads if scale is None else _divided(grads, scale, params), outputs, after)


def accumulated(forward: Forward, params: Any, carried: Any, parts: Microbatches, scale: Any) -> Gradients:
    """Adds up the gradients of the parts' totals, and divides once by the whole weight."""

    def body(carry: Any, batch: Batch, index: Any, rows: int) -> tuple[Any, Output]:
        sums, weight, carried = carry

        def objective(params: Any) -> Any:
            outputs, after = forward(params, carried, batch, index)
            total, own = _total_and_weight(outputs["loss"], rows)
            so_far = weight + (own := _constant(own)).astype(weight.dtype)
            if _loss.PENALTY in outputs:  # It joins the last part, which knows what the sum will be divided by.
                total += jnp.where(index == parts.count - 1, _or_one(so_far), 0) * outputs[_loss.PENALTY]
            # The scale suits a mean. A sum's gradient would overflow in float16.
            factor = 1 if scale is None else scale / _or_one(own)
            return total * factor, (outputs, so_far, after, factor)

        grads, (outputs, so_far, after, factor) = jax.grad(objective, has_aux=True)(params)
        return (jax.tree.map(lambda x, grad: x + grad.astype(x.dtype) / factor, sums, grads), so_far, after), outputs

    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.promote_types(leaf.dtype, "float32")), params)
    (sums, weight, after), outputs = parts.scan(body, (zeros, jnp.zeros((), float), carried))
    return Gradients(_value(outputs), _divided(sums, _or_one(weight), params), outputs, after)


def _value(outputs: Output) -> jax.Array:
    loss = _loss.objective(outputs["loss"])
    return loss + outputs[_loss.PENALTY] if _loss.PENALTY in outputs else loss


def _total_and_weight(loss: Any, rows: int) -> tuple[Any, jax.Array]:
    if isinstance(loss, metrics.Mean):
        return loss.total, loss.weight
    return (loss.total, jnp.zeros(())) if isinstance(loss, metrics.Sum) else (loss * rows, jnp.asarray(rows, float))


@jax.custom_jvp
def _constant(weight: jax.Array) -> jax.Array:
    return weight


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _refuse_a_gradient(primals: Any, tangents: Any) -> Any:
    if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        raise ValueError(
            "The weights of the loss's `Mean` depend on the parameters, and that gradient cannot be added up over "
            "microbatches. Wrap them in `jax.lax.stop_gradient`, or use `microbatches=1`."
        )
    return primals[0], tangents[0]


def _or_one(weight: jax.Array) -> jax.Array:
    return jnp.where(weight != 0, weight, 1)


def _divided(grads: Any, divisor: Any, like: Any) -> Any:
    return jax.tree.map(lambda grad, param: (grad / divisor).astype(param.dtype), grads, like)
