"""The loops that are timed. Each maker returns a function that trains afresh and returns each loop's mean loss."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import loss_fn

import jaxloop as jl

OPTIMIZER = optax.adam(1e-3)


class MeanLoss:
    """An action that notes each loop's mean loss. Like the built-in ones, it says that it keeps no state."""

    keeps_state = False

    def __init__(self, losses):
        self.losses = losses

    def __call__(self, state, outputs):
        self.losses.append(outputs.summary()["loss"])


class FixedCycle(itertools.cycle):
    """Batches that say, as an `ArrayLoader` does, that they do not depend on the training."""

    is_fixed = True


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
        for _ in range(workload.steps // workload.loop_steps):
            carry = params, opt_state, jax.device_put(np.zeros(2, np.float32))
            for _ in range(workload.loop_steps):
                carry = step(carry, next(data))
            params, opt_state, totals = carry
            losses.append(float(np.asarray(totals)[0]) / workload.loop_steps)
        return losses

    return train


def reading_each_step(workload, batches, data=FixedCycle):
    """Returns a hand loop and `OuterLoop`, which both read the loss on the host after every step."""
    update_state = jax.jit(lambda state, batch: update(workload.model, *state, batch), donate_argnums=0)
    fresh = starter(workload)
    seen = []

    def hand():
        state = fresh()
        losses = []
        for batch in itertools.islice(itertools.cycle(batches), workload.steps):
            params, opt_state, metrics = update_state(state, batch)
            state = params, opt_state
            losses.append(float(np.asarray(metrics)[0]))
        return np.reshape(losses, (-1, workload.loop_steps)).mean(1)

    def read_loss(state, outputs):
        seen.append(float(outputs["loss"]))

    return {"hand": hand, "jaxloop": with_jaxloop(workload, batches, data=data, end_actions=[read_loss])}


def with_replay_buffer(workload, batches, rows):
    """Returns a hand loop and `OuterLoop`. A step writes its batch into a buffer, and trains on a sample of that."""

    @jax.jit
    def fresh():
        params = workload.params()
        buffer = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), batches[0])
        return {"step": jnp.int32(0), "params": params, "opt_state": OPTIMIZER.init(params), "buffer": buffer}

    def step(state, batch):
        written = state["step"] * workload.batch_size
        places = (written + jnp.arange(workload.batch_size)) % rows
        buffer = jax.tree.map(lambda old, new: old.at[places].set(new), state["buffer"], batch)
        key = jax.random.fold_in(jax.random.key(0), state["step"])
        chosen = jax.random.randint(key, places.shape, 0, jnp.minimum(written + workload.batch_size, rows))
        sample = jax.tree.map(lambda column: column[chosen], buffer)
        params, opt_state, metrics = update(workload.model, state["params"], state["opt_state"], sample)
        state = {"step": state["step"] + 1, "params": params, "opt_state": opt_state, "buffer": buffer}
        return state, {"loss": metrics[0]}

    donating = jax.jit(step, donate_argnums=0)
    function_step = jl.FunctionStep(step)

    def hand():
        state = fresh()
        data = itertools.cycle(batches)
        losses = []
        for _ in range(workload.steps // workload.loop_steps):
            results = []
            for batch in itertools.islice(data, workload.loop_steps):
                state, outputs = donating(state, batch)
                results.append(outputs["loss"])
            losses.append(np.mean([np.asarray(loss) for loss in results]))
        return losses

    def ours():
        losses = []
        loop = jl.TrainLoop(function_step, end_actions=[MeanLoss(losses)])
        jl.OuterLoop(loop)(fresh(), FixedCycle(batches), workload.steps, workload.loop_steps)
        return losses

    return {"hand": hand, "jaxloop": ours}


def limit(workload, batches):
    """One scan over batches that are on the device."""
    stacked, fresh = jax.tree.map(lambda *rows: jnp.stack(rows), *batches), starter(workload)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, stacked):
        def step(state, i):
            *state, metrics = update(workload.model, *state, jax.tree.map(lambda x: x[i % len(x)], stacked))
            return tuple(state), metrics

        return jax.lax.scan(step, state, jnp.arange(workload.steps))

    return lambda: np.asarray(run(fresh(), stacked)[1])[:, 0].reshape(-1, workload.loop_steps).mean(1)


def with_jaxloop(
    workload, batches, partitioner=None, *, model=None, data=FixedCycle, extras=None, steps_per_call="auto", **options
):
    """`OuterLoop` with default settings, and an action that reads the summary of each loop.

    `extras()` returns further actions, and a `CheckpointSpec` or None.
    """
    model, own_loss = model or (workload.model, loss_fn)
    step = jl.Step(jax.random.key(0), model, OPTIMIZER, partitioner, train=True, loss_fn=own_loss, **options)
    state = step.initialize_model(batches[0])

    def train():
        losses, (actions, spec) = [], extras() if extras else ([], None)
        loop = jl.TrainLoop(step, end_actions=[MeanLoss(losses), *actions], steps_per_call=steps_per_call)
        jl.OuterLoop(loop, None, spec)(state, data(batches), workload.steps, workload.loop_steps)
        return losses

    return train


def steps_alone(workload, batches):
    """Returns a `jax.jit` that does not donate, and a `Step`, each called in a Python loop."""
    jitted = jax.jit(lambda state, batch: update(workload.model, *state, batch))
    fresh = starter(workload)
    step = jl.Step(jax.random.key(0), workload.model, OPTIMIZER, train=True, loss_fn=loss_fn)
    first = step.initialize_model(batches[0])

    def by_jit(state, batch):
        params, opt_state, metrics = jitted(state, batch)
        return (params, opt_state), metrics

    def train(call, make_state, loss_of):
        state = make_state()
        data = itertools.cycle(batches)
        losses = []
        for _ in range(workload.steps // workload.loop_steps):
            for batch in itertools.islice(data, workload.loop_steps):
                state, outputs = call(state, batch)
            losses.append(float(loss_of(outputs)))
        return losses

    return {
        "hand": functools.partial(train, by_jit, fresh, lambda metrics: np.asarray(metrics)[0]),
        "jaxloop": functools.partial(train, step, lambda: first, lambda outputs: outputs["loss"]),
    }


def with_train_loop(workload, batches, *, data=itertools.cycle):
    """`TrainLoop` alone, which reads no batch beyond the call that it is in."""
    step = jl.Step(jax.random.key(0), workload.model, OPTIMIZER, train=True, loss_fn=loss_fn)
    first, loop = step.initialize_model(batches[0]), jl.TrainLoop(step)

    def train():
        state, iterator, losses = first, data(batches), []
        for _ in range(workload.steps // workload.loop_steps):
            state, outputs = loop(state, iterator, workload.loop_steps)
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
