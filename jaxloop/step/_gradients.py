"""The gradient of a batch's loss and of the model's penalties, in one go or by microbatches."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop.step import _loss
from jaxloop.step._microbatches import Microbatches
from jaxloop.step._split_loss import ForwardFn, Mutables, SplitLoss
from jaxloop.types import Batch, Output, PyTree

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
        """Adds up each microbatch's part of the whole batch's gradient."""
        loss = SplitLoss(self.forward, params, self.mutables, microbatches)
        known = loss.first_pass(params)
        scale = 1 if self.loss_scale is None else self.loss_scale

        def add_microbatch(carry: tuple[PyTree, Mutables], batch: Batch, index: jax.Array) -> tuple[PyTree, PyTree]:
            def scaled_objective(
                params: PyTree, mutables: Mutables, batch: Batch
            ) -> tuple[jax.Array, Mutables, PyTree]:
                part = loss.run(params, mutables, batch, index)
                value = loss.objective(params, part, index, microbatches.share_of(batch), known)
                return value * scale, part.mutables, (part.totals, part.others)

            sums, mutables = carry
            grads, mutables, results = self._differentiate(scaled_objective, params, mutables, batch)
            share = microbatches.share_of(batch)
            sums = jax.tree.map(lambda so_far, grad: so_far + share * grad.astype(so_far.dtype), sums, grads)
            return (sums, mutables), results

        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.promote_types(leaf.dtype, "float32")), params)
        (sums, mutables), results = microbatches.scan(add_microbatch, (zeros, self.mutables))
        outputs = loss.outputs(params, results)
        return Gradients(_loss.objective(outputs), _divided(sums, scale, like=params), outputs, mutables)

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


def _divided(grads: PyTree, divisor: jax.Array | int, like: PyTree) -> PyTree:
    return jax.tree.map(lambda grad, param: (grad / divisor).astype(param.dtype), grads, like)
