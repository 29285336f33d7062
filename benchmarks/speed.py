"""Times jaxloop and its alternatives in turns, in one process, with compilation left out.

python benchmarks/speed.py [--cases mlp,cnn] [--rounds 11] [--peers]
"""

import statistics
import tempfile

import cases
import jax
from absl import app, flags, logging
from timing import ratio, seconds_in_turns

CASES = cases.WITH_READY_LOADER | cases.WITH_SLOW_LOADER
NAMES = flags.DEFINE_list("cases", list(CASES), "What to time.")
ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each loop.", lower_bound=1)
PEERS = flags.DEFINE_bool("peers", False, "Time Keras and REAX too.")


def main(_):
    if unknown := [name for name in NAMES.value if name not in CASES]:
        raise app.UsageError(f"There is no case {unknown[0]!r}. Choose from: {', '.join(CASES)}.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS.value} rounds, with the range")
    for name in NAMES.value:
        with tempfile.TemporaryDirectory() as scratch:
            case = CASES[name](cases.Options(scratch, peers=PEERS.value))
            times = seconds_in_turns(case.loops, ROUNDS.value)
        times = {who: [seconds / case.steps[who] for seconds in own] for who, own in times.items()}
        print(case.title)
        for who, own in times.items():
            compared = "" if who == "jaxloop" else f"  {ratio(own, times['jaxloop'])} jaxloop's time"
            print(f"  {who:<15}{statistics.median(own) * 1e6:>9,.1f} us a step{compared}", flush=True)
        if "loader alone" in times:
            slower = list(map(max, times["step alone"], times["loader alone"]))
            for who in ("jaxloop", "with prefetch"):
                print(f"  {who} takes {ratio(times[who], slower)} the time of the slower", flush=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
