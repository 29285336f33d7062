"""Starts two processes on this machine, with two simulated devices each, that train one model. Run again, it resumes.

python examples/multi_process.py [--workdir DIR]

On a cluster, every process runs `train`, after `jl.distributed.initialize()` without arguments.
"""

import socket
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/multi_process", "Where the log and the checkpoints go.")
COORDINATOR = flags.DEFINE_string("coordinator", None, "Set for the processes that this script starts.")
PROCESS = flags.DEFINE_integer("process", None, "Likewise.")


def loss_fn(model, batch, ctx):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def train():
    x = np.random.default_rng(0).normal(size=(2001, 8))
    train_data, test_data = jl.data.random_split(jax.random.key(1), {"x": x, "y": x.argmax(1)}, [1600, 401])
    key = jax.random.key(0)
    model = nn.Dense(8)
    partitioner = jl.FSDPPartitioner()
    train_step = jl.Step(key, model, optax.adam(0.03), partitioner, train=True, loss_fn=loss_fn)
    eval_step = jl.Step(key, model, partitioner=partitioner, loss_fn=loss_fn)

    actions = [jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value)), jl.ProgressAction()]
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(train_step, end_actions=actions),
        [jl.EvalLoop(eval_step, end_actions=actions)],
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"),
    )
    # The global batch has 64 rows. Each process loads only its local part.
    _, outputs = outer_loop(
        train_step.initialize_model(test_data),
        jl.data.ArrayLoader(train_data, 64, shuffle=True, repeat=True),
        train_total_steps=400,
        train_loop_steps=200,
        eval_specs=[jl.EvalSpec(jl.data.ArrayLoader(test_data, 64))],
    )
    if jl.distributed.is_main():
        result = outputs.evals["eval"]
        print(f"accuracy {result.summary()['accuracy']:.4f} on {result.num_examples} examples")


def main(_):
    if PROCESS.value is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        address = COORDINATOR.value
        jl.distributed.initialize(
            address, 2, PROCESS.value, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        return train()
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, *sys.argv, f"--coordinator=127.0.0.1:{server.getsockname()[1]}"]
    processes = [subprocess.Popen([*command, f"--process={index}"]) for index in range(2)]
    return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
