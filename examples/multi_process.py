"""Starts two processes on this machine, with two simulated devices each, that train one model. Run again, it resumes.

    python examples/multi_process.py [--workdir DIR]

After some lines from JAX about its connections, process 0 prints:

    accuracy 0.9551 on 401 examples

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

NUM_PROCESSES = 2


def loss_fn(model, batch, ctx):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def train():
    x = np.random.default_rng(0).normal(size=(2001, 8))
    examples = {"x": x, "y": x.argmax(axis=1)}
    train_set, test_set = jl.data.random_split(jax.random.key(1), examples, sizes=[1600, 401])
    # The global batch has 64 rows. Each process loads only its own part.
    train_loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True, repeat=True)
    test_loader = jl.data.ArrayLoader(test_set, batch_size=64)

    key = jax.random.key(0)
    model = nn.Dense(8)
    partitioner = jl.FSDPPartitioner()
    train_step = jl.Step(key, model, optax.adam(0.03), partitioner=partitioner, train=True, loss_fn=loss_fn)
    eval_step = jl.Step(key, model, partitioner=partitioner, loss_fn=loss_fn)
    state = train_step.initialize_model(test_set)

    actions = [jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value)), jl.ProgressAction()]
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, end_actions=actions),
        eval_loops=[jl.EvalLoop(eval_step, end_actions=actions)],
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"),
    )
    state, outputs = outer_loop(
        state,
        train_dataset=train_loader,
        train_total_steps=400,
        train_loop_steps=200,
        eval_specs=[jl.EvalSpec(test_loader)],
    )
    if jl.distributed.is_main():
        result = outputs.evals["eval"]
        print(f"accuracy {result.summary()['accuracy']:.4f} on {result.num_examples} examples")


def join_the_job():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jl.distributed.initialize(
        coordinator_address=COORDINATOR.value,
        num_processes=NUM_PROCESSES,
        process_id=PROCESS.value,
        coordinator_bind_address=COORDINATOR.value,
        cluster_detection_method="deactivate",
    )


def start_the_processes():
    """Does a cluster's part: runs this script once for each process. Returns the worst exit status."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    command = [sys.executable, *sys.argv, f"--coordinator=127.0.0.1:{free_port}"]
    processes = [subprocess.Popen([*command, f"--process={index}"]) for index in range(NUM_PROCESSES)]
    return max(abs(process.wait()) for process in processes)


def main(_):
    if PROCESS.value is None:
        sys.exit(start_the_processes())
    join_the_job()
    train()


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
