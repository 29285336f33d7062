"""Times loops in turns, so that a busy machine slows all of them alike."""

import statistics
import time

import numpy as np
from workloads import LOOP_STEPS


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
    """Runs each once, which also compiles it. All start from the same weights, so their first losses must agree."""
    curves = [train() for train in trainers.values()]
    for name, losses in zip(trainers, curves, strict=True):
        first = trainers[name](LOOP_STEPS, 1)[0] if name == "Keras" else losses[0]
        if not (losses[-1] < losses[0] and np.isclose(first, curves[0][0], rtol=1e-2)):
            raise RuntimeError(f"{name} does not train like the others: its losses are {first} ... {losses[-1]}.")


def ratio(slow, fast):
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
