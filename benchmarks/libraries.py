"""A Linen MLP in NNX and in Equinox, with the same first weights."""

import equinox as eqx
import jax
from flax import nnx
from workloads import loss_fn


def _weights(workload):
    params = workload.params()
    return [(params[f"Dense_{i}"]["kernel"], params[f"Dense_{i}"]["bias"]) for i in range(len(params))]


def in_nnx(workload):
    layers = []
    for kernel, bias in _weights(workload):
        layer = nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = kernel, bias
        layers += [layer, nnx.relu]
    return nnx.Sequential(*layers[:-1]), loss_fn


def in_equinox(workload):
    layers = []
    for kernel, bias in _weights(workload):
        layer = eqx.nn.Linear(*kernel.shape, key=jax.random.key(0))
        layers += [eqx.tree_at(lambda x: (x.weight, x.bias), layer, (kernel.T, bias)), eqx.nn.Lambda(jax.nn.relu)]
    return eqx.nn.Sequential(layers[:-1]), lambda model, batch, ctx: loss_fn(jax.vmap(model), batch)
