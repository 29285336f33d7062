"""The loops that are timed. Each maker returns a function that trains afresh and returns each loop's mean loss."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import loss_fn

import jaxloop as jl

LOOP_STEPS = 100
OPTIMIZER = optax.adam(1e-3)


def objective(model, params, batch):
    return loss_fn(functools.partial(model.apply, {"params": params}), batch)


def update(model, params, opt_state, batch):
    (loss, metrics), grads = jax.value_and_grad(objective, 1, has_aux=True)(model, params, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, jnp.stack([loss, metrics["accuracy"]])


def starter(workload):
    first = workload.params()
    return functools.partial(jax.jit(lambda params: (jax.tree.map(jnp.copy, params), OPTIMIZER.init(params))), first)


def by_hand(workload, batches):
    """Jitted and donating, with no wait per step. Metrics are summed on the device and read once a loop."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        params, opt_state, metrics = update(workload.model, carry[0], carry[1], batch)
        return params, opt_state, carry[2] + metrics

    fresh = starter(workload)

    def train():
        (params, opt_state), data, losses = fresh(), itertools.cycle(batches), []
        for _ in range(workload.steps // LOOP_STEPS):
            carry = params, opt_state, jax.device_put(np.zeros(2, np.float32))
            for _ in range(LOOP_STEPS):
                carry = step(carry, next(data))
            params, opt_state, totals = carry
            losses.append(float(np.asarray(totals)[0]) / LOOP_STEPS)
        return losses

    return train


def limit(workload, batches):
    """One scan over batches that are on the device."""
    stacked, fresh = jax.tree.map(lambda *rows: jnp.stack(rows), *batches), starter(workload)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, stacked):
        def step(state, i):
            *state, metrics = update(workload.model, *state, jax.tree.map(lambda x: x[i % len(x)], stacked))
            return tuple(state), metrics

        return jax.lax.scan(step, state, jnp.arange(workload.steps))

    return lambda: np.asarray(run(fresh(), stacked)[1])[:, 0].reshape(-1, LOOP_STEPS).mean(1)


def with_jaxloop(workload, batches, partitioner=None, *, model=None, data=itertools.cycle, extras=None, **options):
    """`OuterLoop` with default settings, and an action that reads the summary of each loop.

    `extras()` returns further actions, and a `CheckpointSpec` or None.
    """
    model, own_loss = model or (workload.model, loss_fn)
    step = jl.Step(jax.random.key(0), model, OPTIMIZER, partitioner, train=True, loss_fn=own_loss, **options)
    state = step.initialize_model(batches[0])

    def train():
        losses, (actions, spec) = [], extras() if extras else ([], None)
        loop = jl.TrainLoop(step, end_actions=[lambda _, outputs: losses.append(outputs.summary()["loss"]), *actions])
        jl.OuterLoop(loop, None, spec)(state, data(batches), workload.steps, LOOP_STEPS)
        return losses

    return train


def with_train_loop(workload, batches, *, data=itertools.cycle):
    """`TrainLoop` alone, which reads no batch beyond the call that it is in."""
    step = jl.Step(jax.random.key(0), workload.model, OPTIMIZER, train=True, loss_fn=loss_fn)
    first, loop = step.initialize_model(batches[0]), jl.TrainLoop(step)

    def train():
        state, iterator, losses = first, data(batches), []
        for _ in range(workload.steps // LOOP_STEPS):
            state, outputs = loop(state, iterator, LOOP_STEPS)
            losses.append(outputs.summary()["loss"])
        return losses

    return train


def evaluators(workload, batches):
    """Returns a hand-written evaluation, which sums on the device and reads once, and `EvalLoop`."""
    data = batches * (workload.steps // len(batches))
    step = jl.Step(jax.random.key(0), workload.model, loss_fn=loss_fn)
    state, loop = step.initialize_model(batches[0]), jl.EvalLoop(step)

    @functools.partial(jax.jit, donate_argnums=0)
    def add(totals, params, batch):
        loss, metrics = objective(workload.model, params, batch)
        return totals + jnp.stack([loss, metrics["accuracy"]])

    def hand():
        totals = jax.device_put(np.zeros(2, np.float32))
        for batch in data:
            totals = add(totals, state.params, batch)
        return float(np.asarray(totals)[0]) / len(data)

    return {"hand": hand, "jaxloop": lambda: loop(state, data)[1].summary()["loss"]}
