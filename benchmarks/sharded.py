"""Times data parallelism and FSDP against a hand-written sharded loop, on simulated devices.

python benchmarks/sharded.py [--processes 2] [--rounds 11]
"""

import functools
import itertools
import socket
import subprocess
import sys

import contenders
import jax
import numpy as np
import timing
from absl import app, flags, logging
from workloads import MLP, Workload

import jaxloop as jl

PROCESSES = flags.DEFINE_enum("processes", "1", ["1", "2", "4"], "One has eight devices. Several have two each.")
ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each loop.", lower_bound=1)
WORKER = flags.DEFINE_list("worker", None, "The address and the index, for the processes that this script starts.")
WORKLOADS = [
    Workload("MLP 64-64-10, batch 32", MLP((64,)), (64,), 32, steps=300),
    Workload("MLP 784-256-128-10, batch 128", MLP((256, 128)), (784,), 128, steps=200),
]


def by_hand(workload, batches, partitioner):
    """Laid out as `partitioner` does it; donating; never more than eight steps ahead, which jax 0.10 needs."""
    rows, whole = (jax.NamedSharding(partitioner.mesh, spec) for spec in (jax.P("data"), jax.P()))
    layout = partitioner.sharding.params, partitioner.sharding.opt_state

    @functools.partial(jax.jit, donate_argnums=0, in_shardings=(layout, rows), out_shardings=(layout, whole))
    def step(state, batch):
        *state, metrics = contenders.update(workload.model, *state, batch)
        return tuple(state), metrics

    @functools.partial(jax.jit, out_shardings=layout)
    def fresh():
        return (params := workload.params()), contenders.OPTIMIZER.init(params)

    def train():
        state, data, losses = fresh(), itertools.cycle(batches), []
        for _ in range(workload.steps // workload.loop_steps):
            results = []
            for batch in itertools.islice(data, workload.loop_steps):
                # In one process, the call places host arrays itself, which costs less than `jax.device_put`.
                placed = jax.make_array_from_process_local_data(rows, batch) if WORKER.value else batch
                state, metrics = step(state, placed)
                results.append(metrics)
                jax.block_until_ready(results[-9:-8])
            losses.append(np.mean(jax.device_get(results), 0)[0])
        return losses

    return train


def measure():
    for workload, kind in itertools.product(WORKLOADS, (jl.DataParallelPartitioner, jl.FSDPPartitioner)):
        share = jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], workload.batches())
        ours = contenders.with_jaxloop(workload, share, partitioner := kind())
        trainers = {"hand": by_hand(workload, share, partitioner), "jaxloop": ours}
        timing.check_that_they_train(trainers)
        times = timing.seconds_in_turns(trainers, ROUNDS.value)
        if jl.distributed.is_main():
            ratio = timing.ratio(times["hand"], times["jaxloop"])
            print(f"{workload.title}, {kind.__name__}: {ratio} the speed of the hand-written loop", flush=True)


def main(_):
    count = int(PROCESSES.value)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8 if count == 1 else 2)
    if WORKER.value:
        address, index = WORKER.value
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jl.distributed.initialize(address, count, int(index), **options)
    if count == 1 or WORKER.value:
        return measure()
    with socket.create_server(("127.0.0.1", 0)) as server:
        flag = f"--worker=127.0.0.1:{server.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, *sys.argv, f"{flag},{index}"]) for index in range(count)]
    return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
