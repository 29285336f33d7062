"""The loops that are timed. Each maker returns a function that trains afresh and returns each loop's mean loss."""

import functools
import itertools

import jax
import numpy as np
import optax
from workloads import loss_fn

import jaxloop as jl

LOOP_STEPS = 100
OPTIMIZER = optax.adam(1e-3)


def update(model, params, opt_state, batch):
    def objective(params):
        return loss_fn(functools.partial(model.apply, {"params": params}), batch)

    (loss, metrics), grads = jax.value_and_grad(objective, has_aux=True)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, {"loss": loss, **metrics}


def by_hand(workload, batches):
    """Jitted and donating, with no wait per step. Metrics are summed on the device and read once a loop."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        params, opt_state, metrics = update(workload.model, carry[0], carry[1], batch)
        return params, opt_state, carry[2] + jax.numpy.stack([metrics["loss"], metrics["accuracy"]])

    first = workload.params()
    fresh = jax.jit(lambda params: (jax.tree.map(jax.numpy.copy, params), OPTIMIZER.init(params)))

    def train():
        (params, opt_state), data, losses = fresh(first), itertools.cycle(batches), []
        for _ in range(workload.steps // LOOP_STEPS):
            carry = params, opt_state, jax.device_put(np.zeros(2, np.float32))
            for _ in range(LOOP_STEPS):
                carry = step(carry, next(data))
            params, opt_state, totals = carry
            losses.append(float(np.asarray(totals)[0]) / LOOP_STEPS)
        return losses

    return train


def with_jaxloop(workload, batches, partitioner=None, **options):
    """`OuterLoop` with default settings, and an action that reads the summary of each loop."""
    step = jl.Step(jax.random.key(0), workload.model, OPTIMIZER, partitioner, train=True, loss_fn=loss_fn, **options)
    state = step.initialize_model(batches[0])

    def train():
        losses = []
        loop = jl.TrainLoop(step, end_actions=[lambda state, outputs: losses.append(outputs.summary()["loss"])])
        jl.OuterLoop(loop)(state, itertools.cycle(batches), workload.steps, LOOP_STEPS)
        return losses

    return train
