"""A real training run for the tests to kill: `python trainer.py DIRECTORY TOTAL [FAULT STEP]`."""

import functools
import os
import pathlib
import resource
import signal
import sys
import time

import jax
import optax

import jaxloop as jl
from jaxloop.checkpoint import _orbax
from tests import parts


@functools.cache
def build(*actions):
    return parts.build(optimizer=optax.adam(optax.cosine_decay_schedule(0.03, 50)), end_actions=actions)


def train(directory, total, *actions, scramble=False, loop_steps=2):
    """Dropout, shuffling, Adam and a schedule, with epochs of three batches."""
    step, evaluate, state = build(*actions)
    state = state.replace(params=jax.tree.map(lambda w: w + 1, state.params)) if scramble else state
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    loops = jl.TrainLoop(step, end_actions=[log]), [jl.EvalLoop(evaluate, end_actions=[log])]
    outer = jl.OuterLoop(*loops, jl.CheckpointSpec(pathlib.Path(directory) / "ck"))
    data = parts.loader(24, shuffle=True, repeat=True)
    return outer(state, data, total, loop_steps, [jl.EvalSpec(parts.loader(8))])[0]


def kill_in_the_next_save():
    """Dies when the files are written, just before a rename would make a checkpoint of them."""

    def on_event(event, arguments):
        if event == "os.rename" and ".orbax-checkpoint-tmp" in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def wait():
    print("waiting", flush=True)
    sys.stdin.readline()


def wait_in_the_next_save():
    _orbax.Saver.wait = lambda self: wait()
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    directory = pathlib.Path(sys.argv[1])
    total = int(sys.argv[2])
    fault = globals()[sys.argv[3]]
    when = int(sys.argv[4])

    def on_step(state, outputs):
        if outputs.step == when:
            # The fault must not hit the save before, which may still be under way.
            previous_save = (when - 1) // 2 * 2
            while previous_save and previous_save not in jl.checkpoint.steps(directory / "ck"):
                time.sleep(0.01)
            fault()

    train(directory, total, on_step)
    print("finished")
