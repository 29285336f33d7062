"""The gradient of a batch's loss and of the model's penalties, in one go or by microbatches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop.step import _loss
from jaxloop.step._microbatches import Microbatches
from jaxloop.types import Batch, Output, PyTree

# The model's variables that are not trained, by the name of their field in `TrainState`.
Mutables: TypeAlias = dict[str, PyTree]
# `(params, mutables, batch, the microbatch's index or None) -> (outputs, mutables)`.
ForwardFn: TypeAlias = Callable[[PyTree, Mutables, Batch, jax.Array | None], tuple[Output, Mutables]]
# `(params, batch) -> (the scalar to differentiate, whatever else was computed)`.
Objective: TypeAlias = Callable[[PyTree, Batch], tuple[jax.Array, PyTree]]
# `(objective, params, batch) -> (grads, whatever else the objective computed)`.
GradientFn: TypeAlias = Callable[[Objective, PyTree, Batch], tuple[PyTree, PyTree]]

# Flax's FP8 layers keep their scales in this collection, and give the new ones as their "gradient".
_OVERWRITTEN = "_overwrite_with_gradient"


class Gradients(NamedTuple):
    """The result of the forward and the backward pass. `value` is what was differentiated, before any scaling."""

    value: jax.Array
    grads: PyTree
    outputs: Output
    mutables: Mutables


class _Sums(NamedTuple):
    """What is carried from one microbatch to the next."""

    grads: PyTree
    weight: jax.Array
    mutables: Mutables


def backpropagate(objective: Objective, params: PyTree, batch: Batch) -> tuple[PyTree, PyTree]:
    """The default `GradientFn`."""
    return jax.grad(objective, has_aux=True)(params, batch)


@dataclasses.dataclass(frozen=True)
class Backward:
    """Wraps the stage that computes a gradient in the loss's scale and in microbatches.

    Attributes:
        forward: The model with its loss.
        gradient_fn: That stage.
        mutables: The model's other variables before the step.
        loss_scale: None for a model that needs none.
    """

    forward: ForwardFn
    gradient_fn: GradientFn
    mutables: Mutables
    loss_scale: jax.Array | None

    def of_batch(self, batch: Batch, params: PyTree) -> Gradients:
        def scaled_objective(params: PyTree, mutables: Mutables, batch: Batch) -> tuple[jax.Array, Mutables, Output]:
            outputs, new_mutables = self.forward(params, mutables, batch, None)
            value = _loss.objective(outputs)
            if self.loss_scale is not None:
                value *= self.loss_scale
            return value, new_mutables, outputs

        grads, new_mutables, outputs = self._differentiate(scaled_objective, params, self.mutables, batch)
        value = _loss.objective(outputs)
        if self.loss_scale is not None:
            grads = _divided(grads, self.loss_scale, like=params)
        return Gradients(value, grads, outputs, new_mutables)

    def of_microbatches(self, microbatches: Microbatches, params: PyTree) -> Gradients:
        """Adds up the gradients of the microbatches' totals, and divides once by the weight of them all."""

        def add_microbatch(
            whole: Output | None, sums: _Sums, batch: Batch, index: jax.Array, rows: int
        ) -> tuple[_Sums, Output]:
            def scaled_total(params: PyTree, mutables: Mutables, batch: Batch) -> tuple[jax.Array, Mutables, PyTree]:
                outputs, new_mutables = self.forward(params, mutables, batch, index)
                total, weight = _total_and_weight(outputs["loss"], rows)
                weight = _without_gradient(weight)
                weight_so_far = sums.weight + weight.astype(sums.weight.dtype)
                if whole is not None:
                    total += _added_totals(outputs, rows, whole, microbatches.rows)
                if _loss.PENALTY in outputs:
                    # It joins the last microbatch, which knows what the sum will be divided by.
                    is_last = index == microbatches.count - 1
                    total += jnp.where(is_last, _loss.nonzero(weight_so_far), 0) * outputs[_loss.PENALTY]
                # The scale suits a mean. A sum's gradient would overflow in float16.
                factor = 1 if self.loss_scale is None else self.loss_scale / _loss.nonzero(weight)
                return total * factor, new_mutables, (outputs, weight_so_far, factor)

            grads, mutables, (outputs, weight, factor) = self._differentiate(scaled_total, params, sums.mutables, batch)
            summed = jax.tree.map(lambda so_far, grad: so_far + grad.astype(so_far.dtype) / factor, sums.grads, grads)
            return _Sums(summed, weight, mutables), outputs

        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.promote_types(leaf.dtype, "float32")), params)
        start = _Sums(zeros, jnp.zeros((), float), self.mutables)
        sums, outputs = microbatches.scan(functools.partial(add_microbatch, None), start)
        if _loss.added_keys(outputs):
            # Each loss is divided by a weight of its own. Of the first pass, the compiler keeps only what gives those.
            sums, outputs = microbatches.scan(functools.partial(add_microbatch, outputs), start)
        value = _loss.objective(outputs)
        grads = _divided(sums.grads, _loss.nonzero(sums.weight), like=params)
        return Gradients(value, grads, outputs, sums.mutables)

    def _differentiate(
        self,
        fn: Callable[[PyTree, Mutables, Batch], tuple[jax.Array, Mutables, PyTree]],
        params: PyTree,
        mutables: Mutables,
        batch: Batch,
    ) -> tuple[PyTree, Mutables, PyTree]:
        """Returns the gradient of `fn`'s first result in place of that result."""
        model_state = mutables["model_state"]
        scales = model_state.get(_OVERWRITTEN) if isinstance(model_state, dict) else None

        def objective(inputs: tuple[PyTree, PyTree], batch: Batch) -> tuple[jax.Array, tuple[Mutables, PyTree]]:
            params, scales = inputs
            value, new_mutables, others = fn(params, _with_scales(mutables, scales), batch)
            return value, (new_mutables, others)

        (grads, new_scales), (new_mutables, others) = self.gradient_fn(objective, (params, scales), batch)
        # For a complex weight, the direction of steepest ascent is the conjugate of what JAX returns.
        grads = jax.tree.map(lambda grad: grad.conj() if jnp.iscomplexobj(grad) else grad, grads)
        return grads, _with_scales(new_mutables, new_scales), others


def _with_scales(mutables: Mutables, scales: PyTree) -> Mutables:
    if scales is None:
        return mutables
    return {**mutables, "model_state": {**mutables["model_state"], _OVERWRITTEN: scales}}


def _added_totals(outputs: Output, rows: int, whole: Output, all_rows: int) -> jax.Array:
    """Returns a microbatch's part of the added losses, scaled for the division by the weight of the main loss."""
    _, divisor = _total_and_weight(whole["loss"], all_rows)
    result = jnp.zeros(())
    for key in _loss.added_keys(outputs):
        total, own_weight = _total_and_weight(outputs[key], rows)
        _without_gradient(own_weight)
        _, weight = _total_and_weight(whole[key], all_rows)
        result += total * (_loss.nonzero(divisor) / _loss.nonzero(weight))
    return result


def _total_and_weight(loss: _loss.Loss, rows: int) -> tuple[jax.Array, jax.Array]:
    if isinstance(loss, metrics.Mean):
        return loss.total, loss.weight
    if isinstance(loss, metrics.Sum):
        return loss.total, jnp.zeros(())  # A sum is divided by nothing.
    return loss * rows, jnp.asarray(rows, float)


@jax.custom_jvp
def _without_gradient(weight: jax.Array) -> jax.Array:
    """The identity, which raises if its argument depends on the parameters."""
    return weight


@functools.partial(_without_gradient.defjvp, symbolic_zeros=True)
def _refuse_a_gradient(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        raise ValueError(
            "The weights of the loss's `Mean` depend on the parameters, and that gradient cannot be added up over "
            "microbatches. Wrap them in `jax.lax.stop_gradient`, or use `microbatches=1`."
        )
    return primals[0], tangents[0]


def _divided(grads: PyTree, divisor: jax.Array, like: PyTree) -> PyTree:
    return jax.tree.map(lambda grad, param: (grad / divisor).astype(param.dtype), grads, like)
