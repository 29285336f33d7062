"""Gives an optimizer what it needs besides the gradient: the loss, or a function that computes it again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxloop._jaxpr import _explicit
from jaxloop.step._gradients import Gradients
from jaxloop.types import PyTree

# What optax's optimizers take: most, the line searches, SAM, Sophia, and a chain of several of those.
_SIGNATURES = (
    ("value",),
    ("value", "grad", "value_fn"),
    ("grad_fn",),
    ("obj_fn",),
    ("value", "grad", "value_fn", "grad_fn", "obj_fn"),
)


def supplied(
    optimizer: optax.GradientTransformation, gradients: Gradients, gradients_at: Callable[[PyTree], Gradients]
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer that needs no extra arguments. `gradients_at(params)` uses the same batch and keys.

    A chain hides its parts' signatures, and some parts refuse an argument that they do not know. So each is tried.
    """

    def unsplit_gradients_at(params: PyTree) -> Gradients:
        return _explicit.replicated(gradients_at(_explicit.like(params, gradients.grads)))

    value_fn = _differentiable_value(unsplit_gradients_at)
    available: dict[str, Any] = {
        "value": gradients.value,
        "grad": _explicit.replicated(gradients.grads),
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda params, index=0: unsplit_gradients_at(params).grads,
    }
    inner = optax.with_extra_args_support(optimizer)

    def update_with(names: tuple[str, ...], grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        extra = {name: available[name] for name in names}
        if any(map(callable, extra.values())):  # They run the model, which must see the mesh's Explicit axes.
            return _explicit.like(inner.update(*_explicit.replicated((grads, state, params)), **extra), (params, state))
        specs = jax.tree.map(_explicit.spec_of, (params, state)) if _explicit.is_on() else None
        return _explicit.automatically(
            lambda given, extra: inner.update(*given, **extra), (grads, state, params), extra, specs=specs
        )

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **unused: Any) -> tuple[PyTree, PyTree]:
        errors = []
        for names in _SIGNATURES:
            try:
                return update_with(names, grads, state, params)
            except (TypeError, ValueError) as error:
                errors.append(error)
        # An error that is not about the arguments comes from the call that got furthest.
        failure = next((error for error in errors if not _is_about_arguments(error, available)), errors[0])
        failure.add_note(f"A step can give an optimizer {', '.join(available)}. For anything else, override `run`.")
        raise failure

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _is_about_arguments(error: Exception, names: dict[str, Any]) -> bool:
    return "argument" in str(error) or any(f"{name} must" in str(error) for name in names)


def _differentiable_value(gradients_at: Callable[[PyTree], Gradients]) -> Callable[[PyTree], jax.Array]:
    """Its derivative is the step's own gradient, with the microbatches and the loss scale."""

    @jax.custom_jvp
    def value(params: PyTree) -> jax.Array:
        return gradients_at(params).value

    @value.defjvp
    def value_and_slope(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
        found = gradients_at(*primals)
        slope = jnp.real(optax.tree.vdot(found.grads, *tangents))
        return found.value, slope.astype(found.value.dtype)

    return lambda params: value(params)  # optax reads the signature.
