"""Times jaxloop against a hand-written loop, in turns in one process, with compilation left out.

python benchmarks/speed.py [--workloads mlp,cnn] [--rounds 21]
"""

import statistics

import contenders
import jax
from absl import app, flags, logging
from timing import check_that_they_train, ratio, seconds_in_turns
from workloads import WORKLOADS

NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "Which workloads to time.")
ROUNDS = flags.DEFINE_integer("rounds", 21, "Timed turns for each loop.", lower_bound=1)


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
