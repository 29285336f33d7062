"""Times how long a save holds up training, in jaxloop and with a bare asynchronous Orbax `save()`.

python benchmarks/save_stall.py [--megabytes 200] [--rounds 9]

The stall lasts from the end of one step, over the save, until the device has finished the next step. That step only
adds one to each value. So work that a save queues on the device counts too. Each earlier save has finished by then.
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

MEGABYTES = flags.DEFINE_integer("megabytes", 200, "The size of the state.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 9, "Timed saves on each side.", lower_bound=1)
ARRAYS = 50


def new_state(megabytes):
    keys = jax.random.split(jax.random.key(0), ARRAYS)
    rows = megabytes * 250 // ARRAYS
    return {"step": jnp.int32(0), "params": [jax.random.normal(key, (rows, 1000)) for key in keys]}


def update(state, batch):
    return jax.tree.map(lambda leaf: leaf + 1, state), None


class BareSaves:
    """A hand loop with a state of its own, since an array remembers its copy on the host."""

    def __init__(self, directory, megabytes, donate):
        self.directory = directory
        self.state = jax.block_until_ready(new_state(megabytes))
        self.update = jax.jit(update, donate_argnums=0 if donate else ())
        self.checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def stall(self):
        started = time.perf_counter()
        self.checkpointer.save(self.directory, args=ocp.args.PyTreeSave(self.state))
        self.state, _ = jax.block_until_ready(self.update(self.state, None))
        seconds = time.perf_counter() - started
        self.checkpointer.wait_until_finished()
        shutil.rmtree(self.directory)
        return seconds


def stalls(megabytes, rounds, donate="auto"):
    """Returns the median seconds of jaxloop's stall and of bare Orbax's, which take turns."""
    ours, bare, ended = [], [], []

    def after_loop(state, outputs):
        jax.block_until_ready(state)
        if ended:
            ours.append(time.perf_counter() - ended[-1])
            while jl.checkpoint.steps(f"{directory}/ours") != [len(ours)]:
                time.sleep(0.05)
            time.sleep(0.3)  # The step before is still being deleted.
            bare.append(by_hand.stall())
        ended.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as directory:
        by_hand = BareSaves(f"{directory}/bare", megabytes, donate)
        loop = jl.TrainLoop(jl.FunctionStep(update), end_actions=[after_loop], donate=donate)
        spec = jl.CheckpointSpec(f"{directory}/ours", keep=1)
        jl.OuterLoop(loop, None, spec)(new_state(megabytes), itertools.repeat(np.ones(1)), rounds + 2, 1)
        by_hand.checkpointer.close()
    return statistics.median(ours[1:]), statistics.median(bare[1:])  # The first of each compiles and imports.


def main(_):
    for donate in ("auto", False, True):
        ours, bare = stalls(MEGABYTES.value, ROUNDS.value, donate)
        print(f"donate={donate}: jaxloop {ours * 1e3:.0f} ms, bare Orbax {bare * 1e3:.0f} ms: {ours / bare:.2f}x")


if __name__ == "__main__":
    logging.set_verbosity(logging.ERROR)
    app.run(main)
