"""Times jaxloop against a hand-written loop, in turns in one process, with compilation left out.

python benchmarks/speed.py [--workloads mlp,cnn] [--rounds 21]
"""

import statistics
import time

import contenders
import jax
import numpy as np
from absl import app, flags, logging
from workloads import WORKLOADS

NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "Which workloads to time.")
ROUNDS = flags.DEFINE_integer("rounds", 21, "Timed turns for each loop.", lower_bound=1)


def seconds_in_turns(trainers, rounds):
    """Returns each trainer's times. Who goes first changes from round to round."""
    times = {name: [] for name in trainers}
    for turn in range(rounds):
        for name in list(trainers)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            trainers[name]()
            times[name].append(time.perf_counter() - started)
    return times


def check_that_they_train(trainers):
    """Runs each once, which also compiles it. All start from the same weights, so their losses must agree."""
    curves = [train() for train in trainers.values()]
    for name, losses in zip(trainers, curves, strict=True):
        if not (losses[-1] < losses[0] and np.isclose(losses[0], curves[0][0], rtol=1e-2)):
            raise RuntimeError(f"{name} does not train like the others: its losses are {losses[0]} ... {losses[-1]}.")


def ratio(slow, fast):
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main(_):
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS.value} rounds")
    for name in NAMES.value:
        workload = WORKLOADS[name]
        batches = workload.batches()
        trainers = {
            "hand": contenders.by_hand(workload, batches),
            "jaxloop": contenders.with_jaxloop(workload, batches),
        }
        check_that_they_train(trainers)
        times = seconds_in_turns(trainers, ROUNDS.value)
        each = ", ".join(f"{who} {statistics.median(t) / workload.steps * 1e6:,.1f} us" for who, t in times.items())
        print(f"{workload.title}: {each} a step; speed-up {ratio(times['hand'], times['jaxloop'])}", flush=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
