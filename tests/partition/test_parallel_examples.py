"""The examples of parallelism, each against plain code on one device, and resumed from a run of its script."""

import itertools
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl import flags

from tests import parts

STEPS = 23


def load(name):
    example = types.SimpleNamespace(**runpy.run_path(parts.ROOT / f"examples/{name}.py"))
    flags.FLAGS.remove_flag_values(["workdir", "steps"])
    return example


def batches_of(example):
    return itertools.islice(example.make_data(), STEPS)


def with_adam(example, loss_fn):
    weights, optimizer, losses = example.make_weights(jax.random.key(0)), optax.adam(1e-2), []
    opt_state = optimizer.init(weights)
    gradient = jax.jit(jax.value_and_grad(loss_fn))
    for batch in batches_of(example):
        loss, grads = gradient(weights, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        weights = optax.apply_updates(weights, updates)
        losses.append(loss)
    return weights, losses


def layer_by_layer(example):
    def loss_fn(weights, batch):
        x = batch["x"]
        for kernel, bias in zip(weights["stages"]["kernel"], weights["stages"]["bias"], strict=True):
            x = x + jax.nn.gelu(x @ kernel + bias)
        return ((x - batch["y"]) ** 2).mean()

    return with_adam(example, loss_fn)


def token_by_token(example):
    def of_row(weights, x, y):
        gates = jax.nn.softmax(x @ weights["router"])
        choice = gates.argmax(-1)
        earlier = jnp.tril(choice[:, None] == choice, -1).sum(1)
        up, down = weights["experts"]["up"][choice], weights["experts"]["down"][choice]
        answers = jax.vmap(lambda token, up, down: jax.nn.gelu(token @ up) @ down)(x, up, down)
        result = x + (gates.max(-1) * (earlier < example.CAPACITY))[:, None] * answers
        imbalance = example.EXPERTS * gates.mean(0)[choice].mean()
        return ((result - y) ** 2).mean() + example.BALANCE * imbalance

    return with_adam(example, lambda weights, batch: jax.vmap(of_row, (None, 0, 0))(weights, *batch.values()).mean())


def replica_by_replica(example):
    count, losses = example.REPLICAS, []
    shared = example.MODEL.init(jax.random.key(0), np.zeros((1, example.WIDTH)))["params"]
    replicas, opt_states = [shared] * count, [example.INNER.init(shared)] * count
    velocity = jax.tree.map(jnp.zeros_like, shared)
    inner_step = jax.jit(example.inner_step)
    for step, batch in enumerate(batches_of(example), 1):
        shares = [{name: np.split(rows, count)[i] for name, rows in batch.items()} for i in range(count)]
        replicas, opt_states, own_losses = zip(*map(inner_step, replicas, opt_states, shares), strict=True)
        losses.append(np.mean(own_losses))
        if step % example.INNER_STEPS == 0:
            drift = jax.tree.map(lambda start, *ends: start - sum(ends) / count, shared, *replicas)
            velocity = jax.tree.map(lambda v, d: 0.9 * v + d, velocity, drift)
            shared = jax.tree.map(lambda w, v, d: w - 0.7 * (d + 0.9 * v), shared, velocity, drift)
            replicas = [shared] * count
    return jax.tree.map(lambda *leaves: np.stack(leaves), *replicas), losses


@pytest.mark.parametrize(
    ("name", "reference", "shares"),
    [
        ("pipeline", layer_by_layer, [1, 1]),
        ("experts", token_by_token, [2, 2, 8]),
        ("diloco", replica_by_replica, [1] * 4),
    ],
)
def test_an_example_matches_one_device_and_resumes_exactly(name, reference, shares, tmp_path, said):
    example = load(name)
    state, outputs = example.train(tmp_path / "whole", STEPS)
    params = state["params"] if isinstance(state, dict) else state.params
    weights, losses = reference(example)
    parts.assert_close((params, np.array(outputs["loss"])), (weights, np.array(losses)), 1e-4)
    assert losses[-1] < 0.9 * losses[0]
    assert [len(leaf.addressable_data(0)) for leaf in jax.tree.leaves(params)] == shares
    assert not said()

    assert "step 13: loss" in parts.python(f"examples/{name}.py", "--workdir", tmp_path / "cut", "--steps=13").stdout
    parts.assert_same(example.train(tmp_path / "cut", STEPS)[0], state)
    assert said("Resuming from step 13")
