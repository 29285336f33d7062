"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA has a fast CPU kernel only for channels-last layouts. It transposes other convolutions into that form,
but not within a loop, where a gradient's convolutions therefore run ten times slower. So it is done here.
"""

import jax
import jax.extend.core as core
import numpy as np

from jaxloop._jaxpr import _rewrite
from jaxloop._jaxpr._types import Params


def channels_last(jaxpr: _rewrite.JaxprT) -> _rewrite.JaxprT:
    """Returns an open or closed jaxpr with every convolution in it made channels-last."""
    return _rewrite.rewritten(jaxpr, ["conv_general_dilated"], _convolve)


def _convolve(primitive: core.Primitive, params: Params, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    input_spec, kernel_spec, output_spec = params["dimension_numbers"]
    input_batch, input_feature, *input_space = input_spec
    kernel_output, kernel_input, *kernel_space = kernel_spec
    output_batch, output_feature, *output_space = output_spec

    last = inputs.ndim - 1
    nhwc = (0, last, *range(1, last))
    hwio = (last, last - 1, *range(last - 1))
    result = primitive.bind(
        inputs.transpose(input_batch, *input_space, input_feature),
        kernel.transpose(*kernel_space, kernel_input, kernel_output),
        **{**params, "dimension_numbers": jax.lax.ConvDimensionNumbers(nhwc, hwio, nhwc)},
    )
    return result.transpose(np.argsort([output_batch, *output_space, output_feature]))
