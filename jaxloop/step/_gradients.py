"""The gradient of a batch's loss and of the model's penalties, in one go or by microbatches."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop._adapt import _results
from jaxloop._util import _tree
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
    """The result of the forward and the backward pass.

    `value` is what was differentiated, before any scaling. `of_rows` has each row's gradient, for `dpsgd`.
    """

    value: jax.Array
    grads: PyTree
    outputs: Output
    mutables: Mutables
    of_rows: PyTree = None


@dataclasses.dataclass(frozen=True)
class Backward:
    """Wraps the stage that computes a gradient in the loss's scale and in microbatches.

    Attributes:
        forward: The model with its loss.
        gradient_fn: That stage, if it is the user's.
        mutables: The model's other variables before the step.
        loss_scale: None for a model that needs none.
        adds_up_last: Whether the devices add up the gradients of all microbatches at once. Each then holds a whole one.
    """

    forward: ForwardFn
    gradient_fn: GradientFn | None
    mutables: Mutables
    loss_scale: jax.Array | None
    adds_up_last: bool = False

    def of_batch(self, batch: Batch, params: PyTree, index: jax.Array | None = None) -> Gradients:
        """`index` sets the keys of a part of a batch apart from those of the others."""

        def scaled_objective(params: PyTree, mutables: Mutables, batch: Batch) -> tuple[jax.Array, Mutables, Output]:
            outputs, new_mutables = self.forward(params, mutables, batch, index)
            value = _loss.objective(outputs)
            if self.loss_scale is not None:
                value *= self.loss_scale
            return value, new_mutables, outputs

        grads, new_mutables, outputs = self._differentiate(scaled_objective, params, self.mutables, batch)
        value = _loss.objective(outputs)
        if self.loss_scale is not None:
            grads = _divided(grads, self.loss_scale, like=params)
        return Gradients(value, grads, outputs, new_mutables)

    def of_microbatches(self, microbatches: Microbatches, params: PyTree, loss: SplitLoss | None = None) -> Gradients:
        """Adds up each microbatch's part of the whole batch's gradient."""
        loss = loss or SplitLoss(self.forward, params, self.mutables, microbatches)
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
        (sums, mutables), results = microbatches.scan(
            add_microbatch, (zeros, self.mutables), adds_up_last=self.adds_up_last
        )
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
        scales = scales_of(mutables)

        def objective(inputs: tuple[PyTree, PyTree], batch: Batch) -> tuple[jax.Array, tuple[Mutables, PyTree]]:
            params, scales = inputs
            value, new_mutables, others = fn(params, with_scales(mutables, scales), batch)
            return value, (new_mutables, others)

        if self.gradient_fn is None:
            (grads, new_scales), (new_mutables, others) = jax.grad(objective, has_aux=True)((params, scales), batch)
        elif scales is None:
            new_scales = None
            grads, (new_mutables, others) = self._by_user(
                self.gradient_fn, lambda params, batch: objective((params, None), batch), params, batch
            )
        else:
            raise ValueError(
                "Flax's FP8 layers update their scales by the gradient, which `gradient_fn` replaces. Drop one."
            )
        # For a complex weight, the direction of steepest ascent is the conjugate of what JAX returns.
        grads = jax.tree.map(lambda grad: grad.conj() if jnp.iscomplexobj(grad) else grad, grads)
        return grads, with_scales(new_mutables, new_scales), others

    def _by_user(
        self, gradient_fn: GradientFn, objective: Objective, params: PyTree, batch: Batch
    ) -> tuple[PyTree, PyTree]:
        """The user's code sees no scaled loss and no scaled gradient. Only the backward pass between them is scaled."""
        scale = self.loss_scale
        forms = []

        def unscaled(params: PyTree, batch: Batch) -> tuple[jax.Array, PyTree]:
            if scale is None:
                value, aux = objective(params, batch)
            else:
                value, aux = objective(jax.tree.map(lambda leaf: _with_slope(leaf, 1 / scale), params), batch)
                value = _with_slope(value / scale, scale)
            forms.append(_form_of(aux))
            return value, aux

        grads, aux = _results.pair(gradient_fn(unscaled, params, batch), "`gradient_fn`", "(grads, aux)")
        if _form_of(aux) not in forms:
            raise TypeError(
                "`gradient_fn` must return `(grads, aux)`, with the `aux` that `objective(params, batch)` gave. "
                "If you call that under `vmap` or `scan`, take `aux` from one more call, on the whole batch."
            )
        if changes := _tree.differences("params", params, grads):
            raise TypeError(f"The gradients from `gradient_fn` must be like the parameters: {_tree.some(changes)}.")
        return grads if scale is None else jax.tree.map(lambda grad: grad * scale, grads), aux


def _form_of(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(jnp.shape, leaves))


@jax.custom_jvp
def _with_slope(value: jax.Array, slope: jax.Array) -> jax.Array:
    return value


_with_slope.defjvps(lambda tangent, result, value, slope: (tangent * slope).astype(result.dtype), None)


def scales_of(mutables: Mutables) -> PyTree:
    model_state = mutables["model_state"]
    return model_state.get(_OVERWRITTEN) if isinstance(model_state, dict) else None


def with_scales(mutables: Mutables, scales: PyTree) -> Mutables:
    if scales is None:
        return mutables
    return {**mutables, "model_state": {**mutables["model_state"], _OVERWRITTEN: scales}}


def _divided(grads: PyTree, divisor: jax.Array | int, like: PyTree) -> PyTree:
    return jax.tree.map(lambda grad, param: (grad / divisor).astype(param.dtype), grads, like)
