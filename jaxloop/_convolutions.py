"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA has a fast CPU kernel only for channels-last layouts. It transposes other convolutions into that form,
but not within a loop, where a gradient's convolutions therefore run ten times slower. So it is done here.
"""

import functools
from typing import Any

import jax
import jax.extend.core as core
import numpy as np

_NAME = "conv_general_dilated"


def channels_last(jaxpr: Any) -> Any:
    """Returns an open or closed jaxpr with every convolution in it made channels-last."""
    if not _has_convolution(jaxpr):
        return jaxpr
    if not isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(jaxpr=channels_last(jaxpr.jaxpr))
    return jaxpr.replace(eqns=[_rewritten(equation) for equation in jaxpr.eqns])


def _has_convolution(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name == _NAME or any(map(_has_convolution, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _rewritten(equation: Any) -> Any:
    if equation.primitive.name != _NAME:
        return equation.replace(params={name: _within(value) for name, value in equation.params.items()})
    convolve = jax.jit(functools.partial(_convolve, equation.primitive, equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def _within(param: Any) -> Any:
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return channels_last(param)
    return tuple(map(_within, param)) if type(param) is tuple else param


def _convolve(primitive: Any, params: dict[str, Any], inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    (batch, feature, *space), (out, into, *window), (out_batch, out_feature, *out_space) = params["dimension_numbers"]
    last = inputs.ndim - 1
    image = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    result = primitive.bind(
        inputs.transpose(batch, *space, feature),
        kernel.transpose(*window, into, out),
        **{**params, "dimension_numbers": numbers},
    )
    return result.transpose(np.argsort([out_batch, *out_space, out_feature]))
