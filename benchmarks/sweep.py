"""32 small MLPs in one `VmapStep`, against 32 runs in a row and against a hand-written `vmap` in a scan.

python benchmarks/sweep.py [--rounds 11]
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
from absl import app, flags, logging
from workloads import LOOP_STEPS, MLP, Workload, loss_fn

import jaxloop as jl

ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each loop.", lower_bound=1)
MEMBERS = 32
WORKLOAD = Workload("MLP of 2 layers of width 32, batch 32", MLP((32, 32)), (16,), 32, steps=1000)
OPTIMIZER = optax.adam(1e-3)
KEY = jax.random.key(0)


def step_with(key):
    return jl.Step(key, WORKLOAD.model, OPTIMIZER, train=True, loss_fn=loss_fn)


def with_jaxloop(step, batches):
    outer = jl.OuterLoop(jl.TrainLoop(step))
    first = step.initialize_model(batches[0])
    return lambda: outer(first, batches, len(batches), LOOP_STEPS)[1].summary()["loss"]


def by_hand(first_params, batches):
    def update(params, opt_state, batch):
        def loss(params):
            logits = WORKLOAD.model.apply({"params": params}, batch["x"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = OPTIMIZER.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), value

    @jax.jit
    def scan(state, stacked):
        return jax.lax.scan(lambda state, batch: jax.vmap(update, (0, 0, None))(*state, batch), state, stacked)

    def train():
        state = (first_params, jax.vmap(OPTIMIZER.init)(first_params))
        for start in range(0, len(batches), LOOP_STEPS):
            stacked = jax.tree.map(lambda *rows: np.stack(rows), *batches[start : start + LOOP_STEPS])
            state, losses = scan(state, stacked)
        return np.asarray(jnp.mean(losses, 0))

    return train


def main(_):
    batches = WORKLOAD.batches(WORKLOAD.steps)
    with_jaxloop(step_with(KEY), batches)()  # What a process does only once counts for neither side.
    started = time.perf_counter()
    sweep = jl.VmapStep(step_with(KEY), MEMBERS)
    together = with_jaxloop(sweep, batches)
    losses = together()
    middle = time.perf_counter()
    alone = [with_jaxloop(step_with(jax.random.fold_in(KEY, index)), batches)() for index in range(MEMBERS)]
    at_once, in_a_row = middle - started, time.perf_counter() - middle
    print(f"{WORKLOAD.title}, with compilation: {at_once:.1f} s, in a row {in_a_row:.1f} s: {in_a_row / at_once:.1f}x")

    trainers = {"jaxloop": together, "hand": by_hand(sweep.initialize_model(batches[0]).params, batches)}
    np.testing.assert_allclose([alone, trainers["hand"]()], [losses] * 2, rtol=5e-2)
    times = timing.seconds_in_turns(trainers, ROUNDS.value)
    print(f"against a vmap in a scan: {timing.ratio(times['hand'], times['jaxloop'])}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
