"""DiLoCo on eight simulated devices: replicas train apart with AdamW, and meet now and then for a Nesterov step.

    python examples/diloco.py [--workdir DIR]

It prints:

    step 300: loss 0.054, after 30 outer steps
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from jax.sharding import PartitionSpec as P

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/diloco", "Where the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 300, "How many inner steps to take.", lower_bound=1)
REPLICAS, INNER_STEPS, WIDTH = 8, 10, 16
MODEL = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(WIDTH)])
INNER = optax.adamw(3e-3)
OUTER = optax.sgd(0.7, momentum=0.9, nesterov=True)


def make_data():
    inputs = np.random.default_rng(0).normal(size=(4096, WIDTH))
    return jl.data.ArrayLoader({"x": inputs, "y": abs(inputs)}, batch_size=128, shuffle=True, repeat=True)


def for_each_replica(weights):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * REPLICAS), weights)


def init(key, batch):
    """`params` and `opt_state` have a first axis of replicas. `shared` is where they last met."""
    shared = MODEL.init(key, batch["x"])["params"]
    params = for_each_replica(shared)
    opt_state = jax.vmap(INNER.init)(params)
    return {"step": 0, "params": params, "opt_state": opt_state, "shared": shared, "outer": OUTER.init(shared)}


def loss_fn(weights, batch):
    return ((MODEL.apply({"params": weights}, batch["x"]) - batch["y"]) ** 2).mean()


def inner_step(weights, opt_state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(weights, batch)
    updates, opt_state = INNER.update(grads, opt_state, weights)
    return optax.apply_updates(weights, updates), opt_state, loss


def outer_step(state):
    """Only here do weights travel between the devices."""
    drift = jax.tree.map(lambda shared, own: shared - own.mean(0), state["shared"], state["params"])
    updates, outer = OUTER.update(drift, state["outer"])
    shared = optax.apply_updates(state["shared"], updates)
    return {**state, "params": for_each_replica(shared), "shared": shared, "outer": outer}


def update(state, batch):
    shares = jax.tree.map(lambda leaf: leaf.reshape(REPLICAS, -1, WIDTH), batch)
    params, opt_state, losses = jax.vmap(inner_step)(state["params"], state["opt_state"], shares)
    state = {**state, "step": state["step"] + 1, "params": params, "opt_state": opt_state}
    state = jax.lax.cond(state["step"] % INNER_STEPS == 0, outer_step, lambda state: state, state)
    return state, {"loss": losses.mean()}


def train(directory, steps):
    mesh = jl.partition.make_mesh(replica=REPLICAS)
    partitioner = jl.SPMDPartitioner(mesh, data_axis="replica", rules=[("kernel|bias", P("replica"))])
    step = jl.FunctionStep(update, partitioner=partitioner, init_fn=init)
    state = step.initialize_model({"x": (128, WIDTH), "y": (128, WIDTH)})
    outer_loop = jl.OuterLoop(jl.TrainLoop(step), checkpoint_spec=jl.CheckpointSpec(directory))
    return outer_loop(state, make_data(), train_total_steps=steps, train_loop_steps=50)


def main(_):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    _, outputs = train(WORKDIR.value, STEPS.value)
    print(f"step {outputs.step}: loss {outputs.summary()['loss']:.3f}, after {outputs.step // INNER_STEPS} outer steps")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
