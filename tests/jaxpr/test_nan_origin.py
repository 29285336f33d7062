"""Which of the user's lines is blamed for a NaN."""

import jax
import jax.numpy as jnp
import optax

from jaxloop._jaxpr import _nan_origin


def origin_of(fn, *inputs):
    traced = jax.make_jaxpr(fn)(*inputs)
    return _nan_origin.origins(traced, inputs, meant=())[0].origin


def root(x):
    return jnp.sqrt(x)


def test_the_line_within_the_function_is_blamed():
    origin = origin_of(root, jnp.array(-1.0))
    assert (origin.operation, origin.line) == ("sqrt", f"{__file__}:{root.__code__.co_firstlineno + 1}")


def test_a_line_that_only_started_the_trace_is_not_blamed():
    def origin_in_library(*inputs):
        # One line traces and follows, as does a user's line that calls a loop.
        return _nan_origin.origins(jax.make_jaxpr(optax.l2_loss)(*inputs), inputs, meant=())[0].origin

    origin = origin_in_library(jnp.array(1e30))
    assert origin.operation in ("integer_pow", "square", "mul")
    assert origin.line is None
