"""Pipeline parallelism on eight simulated devices: four stages, each with its own layer, in two copies.

    python examples/pipeline.py [--workdir DIR]

It prints:

    Of the kernels (4, 16, 16), each device holds (1, 16, 16).
    step 300: loss 0.202
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from jax.sharding import PartitionSpec as P

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/pipeline", "Where the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 300, "How many updates to make.", lower_bound=1)
STAGES, MICROBATCHES, WIDTH = 4, 8, 16


def make_weights(key):
    """The stages' weights are stacked along a first axis, which a rule splits."""
    kernels = jax.random.normal(key, (STAGES, WIDTH, WIDTH)) / WIDTH
    return {"stages": {"kernel": kernels, "bias": jnp.zeros((STAGES, WIDTH))}}


def make_data():
    inputs = np.random.default_rng(0).normal(size=(2048, WIDTH))
    return jl.data.ArrayLoader({"x": inputs, "y": abs(inputs)}, batch_size=64, shuffle=True, repeat=True)


@jax.shard_map(in_specs=(P("stage"), P("data")), out_specs=P("data"))
def pipeline(weights, x):
    """Runs on each device. At each tick, a stage works on one microbatch, and hands the result to the next stage."""
    stage = jax.lax.axis_index("stage")
    to_next = [(index, index + 1) for index in range(STAGES - 1)]

    def tick(received, fed):
        given = jnp.where(stage == 0, fed, received)
        result = given + jax.nn.gelu(given @ weights["kernel"][0] + weights["bias"][0])
        return jax.lax.ppermute(result, "stage", to_next), result

    microbatches = x.reshape(MICROBATCHES, -1, WIDTH)
    feed = jnp.pad(microbatches, [(0, STAGES - 1), (0, 0), (0, 0)])  # Further ticks empty the pipeline.
    nothing = jax.lax.pcast(jnp.zeros_like(feed[0]), "stage", to="varying")
    _, results = jax.lax.scan(tick, nothing, feed)
    of_last_stage = jnp.where(stage == STAGES - 1, results[STAGES - 1 :], 0)
    return jax.lax.psum(of_last_stage, "stage").reshape(x.shape)


def loss_fn(weights, batch, ctx):
    return (pipeline(weights["stages"], batch["x"]) - batch["y"]) ** 2


def train(directory, steps):
    mesh = jl.partition.make_mesh(data=2, stage=STAGES)
    partitioner = jl.SPMDPartitioner(mesh, data_axis="data", rules=[("^stages/", P("stage"))])
    key = jax.random.key(0)
    step = jl.Step(key, make_weights(key), optax.adam(1e-2), partitioner=partitioner, train=True, loss_fn=loss_fn)
    state = step.initialize_model({"x": (64, WIDTH), "y": (64, WIDTH)})
    outer_loop = jl.OuterLoop(jl.TrainLoop(step), checkpoint_spec=jl.CheckpointSpec(directory))
    return outer_loop(state, make_data(), train_total_steps=steps, train_loop_steps=50)


def main(_):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    state, outputs = train(WORKDIR.value, STEPS.value)
    kernels = state.params["stages"]["kernel"]
    print(f"Of the kernels {kernels.shape}, each device holds {kernels.addressable_data(0).shape}.")
    print(f"step {outputs.step}: loss {outputs.summary()['loss']:.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
