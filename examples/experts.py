"""A mixture of eight experts on eight simulated devices, with the experts split over an Explicit axis.

    python examples/experts.py [--workdir DIR]

It prints:

    Of 8 experts, each device holds 2.
    step 300: loss 0.327, with 10.3% of the tokens dropped
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from jax.sharding import PartitionSpec as P

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/experts", "Where the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 300, "How many updates to make.", lower_bound=1)
EXPERTS, TOKENS, WIDTH, HIDDEN = 8, 16, 8, 32
CAPACITY = 4  # The most tokens of one row that an expert takes. Further ones skip the layer.
BALANCE = 0.01


def make_weights(key):
    router_key, up_key, down_key = jax.random.split(key, 3)
    up = jax.random.normal(up_key, (EXPERTS, WIDTH, HIDDEN)) / WIDTH**0.5
    down = jax.random.normal(down_key, (EXPERTS, HIDDEN, WIDTH)) / HIDDEN**0.5
    return {"router": jax.random.normal(router_key, (WIDTH, EXPERTS)), "experts": {"up": up, "down": down}}


def make_data():
    inputs = np.random.default_rng(0).normal(size=(1024, TOKENS, WIDTH))
    return jl.data.ArrayLoader({"x": inputs, "y": abs(inputs)}, batch_size=16, shuffle=True, repeat=True)


def loss_fn(weights, batch, ctx):
    """The axes are: r for rows, t for tokens, e for experts, s for an expert's slots, and d and h for widths."""
    x = batch["x"]
    gates = jax.nn.softmax(x @ weights["router"])
    chosen = gates.argmax(-1, keepdims=True) == jnp.arange(EXPERTS)
    place_in_queue = chosen.cumsum(1) * chosen
    routes = (place_in_queue[..., None] == jnp.arange(1, CAPACITY + 1)).astype(x.dtype)

    slots = jnp.einsum("rtes,rtd->resd", routes, x, out_sharding=P("data", "expert"))
    hidden = jax.nn.gelu(jnp.einsum("resd,edh->resh", slots, weights["experts"]["up"]))
    answers = jnp.einsum("resh,ehd->resd", hidden, weights["experts"]["down"])
    y = x + jnp.einsum("rtes,resd->rtd", routes * gates[..., None], answers, out_sharding=P("data"))

    error = ((y - batch["y"]) ** 2).mean((1, 2))
    imbalance = EXPERTS * (chosen.mean(1) * gates.mean(1)).sum(-1)
    return error + BALANCE * imbalance, {"dropped": 1 - routes.sum((2, 3))}


def train(directory, steps):
    mesh = jax.make_mesh((2, 4), ("data", "expert"))
    partitioner = jl.SPMDPartitioner(mesh, data_axis="data", rules=[("^experts/", P("expert"))], explicit=True)
    key = jax.random.key(0)
    step = jl.Step(key, make_weights(key), optax.adam(1e-2), partitioner=partitioner, train=True, loss_fn=loss_fn)
    state = step.initialize_model({"x": (16, TOKENS, WIDTH), "y": (16, TOKENS, WIDTH)})
    outer_loop = jl.OuterLoop(jl.TrainLoop(step), checkpoint_spec=jl.CheckpointSpec(directory))
    return outer_loop(state, make_data(), train_total_steps=steps, train_loop_steps=50)


def main(_):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    state, outputs = train(WORKDIR.value, STEPS.value)
    up = state.params["experts"]["up"]
    summary = outputs.summary()
    print(f"Of {len(up)} experts, each device holds {len(up.addressable_data(0))}.")
    print(f"step {outputs.step}: loss {summary['loss']:.3f}, with {summary['dropped']:.1%} of the tokens dropped")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
