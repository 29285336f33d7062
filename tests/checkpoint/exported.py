"""Runs exported models with their own libraries alone. The script prints the logits for each `library=file`."""

import json
import sys

import equinox as eqx
import jax
from flax import nnx

from jaxloop.checkpoint import import_weights
from tests import parts

X = parts.arrays(6, seed=3)["x"]
KEY = jax.random.key(99)


def linen(file):
    model = parts.LinenNet()
    return model.apply(import_weights(file, model.init(KEY, X)), X)


def in_nnx(file):
    model = parts.NnxNet(KEY)
    nnx.update(model, import_weights(file, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))))
    model.eval()
    return model(X)


def equinox(file):
    model, state = import_weights(file, eqx.nn.make_with_state(parts.EquinoxNet)(KEY))
    return parts.equinox_forward(eqx.nn.inference_mode(model), state, X, KEY)[0]


def pytree(file):
    like = {"params": parts.LIBRARIES["pytree"][0](KEY), "model_state": {"mean": X[0]}}
    tree = import_weights(file, like)
    return (X - tree["model_state"]["mean"]) @ tree["params"]["w"] + tree["params"]["b"]


if __name__ == "__main__":
    runners = {"linen": linen, "nnx": in_nnx, "equinox": equinox, "pytree": pytree}
    pairs = [argument.split("=") for argument in sys.argv[1:]]
    print(json.dumps([runners[library](file).tolist() for library, file in pairs]))
