"""Times how long a save holds up training, against how long a bare asynchronous Orbax `save()` blocks.

python benchmarks/save_stall.py [--rounds 9]

The stall is the time from the end of one loop to the start of the next. Work that the save has queued on the device,
its checksums, is waited for within that time. Each earlier save has finished before a round starts.
"""

import itertools
import shutil
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import jaxloop as jl
from jaxloop.checkpoint import _checksum

ROUNDS = flags.DEFINE_integer("rounds", 9, "Timed saves on each side.", lower_bound=1)


def new_state():
    """200 MB in 50 arrays."""
    keys = jax.random.split(jax.random.key(0), 50)
    return {"step": jnp.int32(0), "params": [jax.random.normal(key, (1000, 1000)) for key in keys]}


def update(state, batch):
    return jax.tree.map(lambda leaf: leaf + 1, state), None


def stalls(directory, donate):
    """Returns the seconds of each of our saves, and of the bare one that follows it."""
    ours, bare, ended, checksums = [], [], [], []
    checkpointer, on_device = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler()), _checksum._on_device

    def before_loop(state, outputs):
        if not ended:
            return
        jax.block_until_ready(checksums)
        ours.append(time.perf_counter() - ended[-1])
        while jl.checkpoint.steps(f"{directory}/ours") != [len(ours)]:
            time.sleep(0.05)
        time.sleep(0.3)
        started = time.perf_counter()
        checkpointer.save(f"{directory}/bare", args=ocp.args.PyTreeSave(state))
        bare.append(time.perf_counter() - started)
        checkpointer.wait_until_finished()
        shutil.rmtree(f"{directory}/bare")

    def after_loop(state, outputs):
        jax.block_until_ready(state)
        ended.append(time.perf_counter())

    _checksum._on_device = lambda arrays: checksums.append(on_device(arrays)) or checksums[-1]
    loop = jl.TrainLoop(jl.FunctionStep(update), [before_loop], [after_loop], donate=donate)
    spec = jl.CheckpointSpec(f"{directory}/ours", keep=1)
    jl.OuterLoop(loop, None, spec)(new_state(), itertools.repeat(np.ones(1)), ROUNDS.value + 2, 1)
    _checksum._on_device = on_device
    checkpointer.close()
    return ours[1:], bare[1:]  # The first of each compiles and imports.


def main(_):
    for donate in (False, True):
        with tempfile.TemporaryDirectory() as directory:
            ours, bare = map(statistics.median, stalls(directory, donate))
        print(f"donate={donate}: jaxloop {ours * 1e3:.0f} ms, bare Orbax {bare * 1e3:.0f} ms: {ours / bare:.2f}x")


if __name__ == "__main__":
    logging.set_verbosity(logging.ERROR)
    app.run(main)
