"""Small real models and data that the tests share."""

import json
import os
import pathlib
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxloop as jl
from tests import compilation

ROOT = pathlib.Path(__file__).parent.parent


def arrays(rows=50, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32) + 1
    return {"x": x, "y": (x[:, 0] > x[:, 1]).astype(np.int32)}


def loader(rows=50, batch_size=8, **options):
    return jl.data.ArrayLoader(arrays(rows), batch_size, **options)


class LinenNet(nn.Module):
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(nn.Dense(8, use_bias=False)(x))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(nn.tanh(x)))


class NnxNet(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.layers = nnx.List([nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)])
        self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(jnp.tanh(self.norm(self.layers[0](x)))))


class EquinoxNet(eqx.Module):
    layers: list
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.layers = [eqx.nn.Linear(4, 8, use_bias=False, key=first), jnp.tanh, eqx.nn.Linear(8, 2, key=second)]
        self.norm = eqx.nn.BatchNorm(8, axis_name="batch", momentum=0.8, mode="batch")
        self.dropout = eqx.nn.Dropout(0.2)

    def __call__(self, x, state, key):
        x, state = self.norm(self.layers[0](x), state)
        return self.layers[2](self.dropout(self.layers[1](x), key=key)), state


def equinox_forward(model, state, x, key):
    call = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    return call(x, state, jax.random.split(key, (x.shape[0],)))


def scored(logits, batch):
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"], "logits": jl.metrics.Collect(logits)}


def linen_loss(model, batch, ctx):
    return scored(model(batch["x"], ctx.train), batch)


def nnx_loss(model, batch, ctx):
    return scored(model(batch["x"]), batch)


def equinox_loss(model, batch, ctx):
    logits, state = equinox_forward(model, ctx.model_state, batch["x"], ctx.key)
    ctx.update(state)
    return scored(logits, batch)


def pytree_loss(model, batch, ctx):
    x = batch["x"]
    if ctx.train:
        ctx.update({"mean": 0.8 * ctx.model_state["mean"] + 0.2 * x.mean(0)})
        x = jnp.where(jax.random.bernoulli(ctx.key, 0.95, x.shape), x, 1)
    return scored((x - ctx.model_state["mean"]) @ model["w"] + model["b"], batch)


LIBRARIES = {
    "linen": (lambda key: LinenNet(), linen_loss),
    "nnx": (NnxNet, nnx_loss),
    "equinox": (eqx.nn.make_with_state(EquinoxNet), equinox_loss),
    "pytree": (lambda key: {"w": jax.random.normal(key, (4, 2)) / 10, "b": np.zeros(2, np.float32)}, pytree_loss),
}


def build(library="linen", *, seed=0, lazy=False, optimizer=None, partitioner=None, **options):
    """Returns a train step, an eval step and a state. Every model has dropout and running statistics."""
    key = jax.random.key(seed)
    make, loss_fn = LIBRARIES[library]
    model = jl.models.Lazy(make) if lazy else make(key)
    train = jl.Step(key, model, optimizer or optax.adam(0.03), partitioner, True, loss_fn=loss_fn, **options)
    extra = {"model_state": {"mean": np.zeros(4, np.float32)}} if library == "pytree" else {}
    return train, jl.Step(key, model, None, partitioner, loss_fn=loss_fn), train.initialize_model(arrays(1), **extra)


def counter():
    return {"step": 0, "total": 0.0}


def add(state, batch):
    return {"step": state["step"] + 1, "total": state["total"] + batch.sum()}, {"loss": batch.mean()}


def adder(**options):
    """A train step that sums what it sees, so that a lost or repeated batch shows."""
    return jl.FunctionStep(add, **options)


def reader(**options):
    return jl.FunctionStep(lambda state, batch: {"value": batch.mean()}, train=False, **options)


def numbers(count, start=0):
    return [np.array([i], np.float32) for i in range(start, start + count)]


def logged_run(directory, writer, total, *actions):
    """Logs every 10 steps, and saves every 20."""
    log, spec = jl.SummaryAction(writer), jl.CheckpointSpec(directory / "checkpoints", interval=2, keep=None)
    loops = jl.TrainLoop(adder(), end_actions=[log, *actions]), [jl.EvalLoop(reader(), end_actions=[log])]
    data = jl.data.ArrayLoader(np.arange(100.0), 1)
    return jl.OuterLoop(*loops, spec)(counter(), data, total, 10, [jl.EvalSpec(numbers(2))])[1]


class Seen(jl.Action):
    def __init__(self, interval=1):
        super().__init__(interval)
        self.states, self.outputs = [], []

    def __call__(self, state, outputs):
        self.states.append(state)
        self.outputs.append(outputs)

    @property
    def steps(self):
        return [int(state["step"] if isinstance(state, dict) else state.step) for state in self.states]


def host(tree):
    def array(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [array(leaf) for leaf in jax.tree.leaves(tree)]


def assert_same(one, other):
    for a, b in zip(host(one), host(other), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def assert_close(one, other, tolerance=1e-5):
    for a, b in zip(host(one), host(other), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def read_log(directory):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (pathlib.Path(directory) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def environment(defaults=False):
    """Returns that of a child process. With `defaults`, it shares no compilations, and XLA optimises as usual."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    return compilation.with_defaults(variables) if defaults else variables


def python(*arguments, cwd=ROOT, check=True, defaults=False):
    """Runs a new interpreter. The time limit only ends one that hangs."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(defaults), capture_output=True, text=True, timeout=900)
    assert not check or done.returncode == 0, done.stderr
    return done
