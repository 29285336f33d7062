"""Models as plain functions, for those who want no module classes.

`@parametrized` turns a function into a module. Inside it, `parameter` makes a weight, `random_key` gives a key, and
other modules are called like functions. A module that returns the loss can be the model of a `Step` without a
`loss_fn`; a batch that is a tuple becomes its arguments.

- One module object shares its weights among all its uses. One that is made inside a function is new on each call.
- Weights are matched to calls by their order, so a module must make the same calls each time it runs.
- Modules work under `jit`, `vmap`, `scan` and `checkpoint`. If a module itself uses one of those, it is an error to
  draw a key or to update statistics inside it. Draw the key outside, and split it.
"""

from collections.abc import Callable
from typing import Any

import flax.linen
import jax

from jaxloop._util import _checks
from jaxloop.models import L2Regularized, Module, Regularized, Reparametrized, lift, parameter, random_key

__all__ = [
    "Dense",
    "L2Regularized",
    "Module",
    "Regularized",
    "Reparametrized",
    "Sequential",
    "lift",
    "parameter",
    "parametrized",
    "random_key",
]

_Initializer = Callable[[jax.Array, tuple[int, ...]], jax.typing.ArrayLike]


def parametrized(fn: Callable[..., Any]) -> Module:
    """Turns a function into a module.

    Args:
        fn: The function. It may call `parameter`, `random_key`, other modules and plain functions.

    Example:
        >>> import jax, numpy as np
        >>> from jaxloop import nn
        >>> @nn.parametrized
        ... def residual(x):
        ...     return x + nn.Dense(x.shape[-1])(x)
        >>> residual.init_parameters(np.ones((1, 3)), key=jax.random.key(0))
        Params(dense=Params(bias=float32[3], kernel=float32[3, 3]))
    """
    return Module(fn)


def Dense(features: int, kernel_init: _Initializer | None = None, bias_init: _Initializer | None = None) -> Module:
    """Returns the module `x @ kernel + bias`.

    Args:
        features: The size of the result's last axis.
        kernel_init: A function of a key and a shape. By default, LeCun normal.
        bias_init: A function of a key and a shape. By default, zeros.
    """
    features = _checks.integer("features", features)

    @parametrized
    def dense(x: jax.Array) -> jax.Array:
        kernel = parameter((x.shape[-1], features), kernel_init or jax.nn.initializers.lecun_normal(), "kernel")
        bias = parameter((features,), bias_init or jax.nn.initializers.zeros, "bias")
        return x @ kernel + bias

    return dense


def Sequential(*layers: Callable[..., Any]) -> Module:
    """Returns a module that passes each layer's result to the next.

    Args:
        *layers: One or more modules or plain functions. The first may take several arguments.

    Example:
        >>> import jax, numpy as np
        >>> from jaxloop import nn
        >>> net = nn.Sequential(nn.Dense(8), jax.nn.relu, nn.Dense(2))
        >>> x = np.ones((5, 3))
        >>> params = net.init_parameters(x, key=jax.random.key(0))
        >>> list(params), net.apply(params, x).shape
        (['dense0', 'dense1'], (5, 2))
    """
    for layer in layers or [None]:
        if isinstance(layer, flax.linen.Module) or not callable(layer):
            raise TypeError(f"`Sequential` takes modules and functions, and Flax layers in `lift`; got {layer!r:.60}.")
    first, *rest = layers

    @parametrized
    def sequential(*inputs: Any) -> Any:
        x = first(*inputs)
        for layer in rest:
            x = layer(x)
        return x

    return sequential
