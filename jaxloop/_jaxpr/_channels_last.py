"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA has a fast CPU kernel only for channels-last layouts. It transposes other convolutions into that form,
but not within a loop, where a gradient's convolutions therefore run ten times slower. So it is done here.
"""

from typing import Any

import jax
import numpy as np

from jaxloop._jaxpr import _rewrite


def channels_last(jaxpr: Any) -> Any:
    """Returns an open or closed jaxpr with every convolution in it made channels-last."""
    return _rewrite.rewritten(jaxpr, ["conv_general_dilated"], _convolve)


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
