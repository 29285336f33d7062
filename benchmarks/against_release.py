"""Times this tree and an earlier commit in turns, on the cases of `speed.py` whose loader never waits.

python benchmarks/against_release.py [--commit c678631] [--cases mlp,cnn] [--rounds 7]

Each side has a process of its own, and only one of them works at a time. Both run this tree's benchmark code.
A ratio above 1 means that this tree is slower.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import pathlib
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time

from absl import app, flags, logging

ROOT = pathlib.Path(__file__).resolve().parent.parent
# A shorter turn would mostly time the scheduler, so a quick loop is repeated.
MIN_TURN_SECONDS = 0.3

COMMIT = flags.DEFINE_string("commit", "c678631", "What to compare with.")
NAMES = flags.DEFINE_list("cases", None, "What to time; by default, all.")
LOOPS = flags.DEFINE_list("loops", None, "Which loops of each case to time; by default, all.")
ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed turns for each loop on each side.", lower_bound=1)

# In a worker, the case that is being timed. Workers import jaxloop late, once they know from where.
_case = None


def import_from(tree):
    """Makes this worker use the jaxloop in `tree`. Returns the names of the cases."""
    logging.set_verbosity(logging.WARNING)
    sys.path.insert(0, str(tree))
    import cases

    import jaxloop

    if pathlib.Path(jaxloop.__file__).parent != tree / "jaxloop":
        raise RuntimeError(f"jaxloop was imported from {jaxloop.__file__}, not from {tree}.")
    return list(cases.WITH_READY_LOADER)


def prepare(name, scratch):
    """Compiles a case in this worker. Returns its title, and the names of its loops."""
    global _case
    import cases

    _case = cases.WITH_READY_LOADER[name](cases.Options(scratch, baselines=False))
    return _case.title, list(_case.loops)


def take_turn(who):
    """Runs a loop of this worker's case. Returns its seconds for a step."""
    steps = 0
    started = time.perf_counter()
    while not steps or time.perf_counter() - started < MIN_TURN_SECONDS:
        _case.loops[who]()
        steps += _case.steps[who]
    return (time.perf_counter() - started) / steps


def unpack(commit, directory):
    archive = subprocess.run(["git", "archive", commit, "jaxloop"], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        raise app.UsageError(
            f"git could not read the commit {commit!r}. A shallow clone needs `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")


def compare(who, ours, theirs):
    """Times one loop in both workers, and prints the result. Who goes first changes from round to round."""
    times = {ours: [], theirs: []}
    for turn in range(ROUNDS.value):
        order = [theirs, ours] if turn % 2 else [ours, theirs]
        for worker in order:
            times[worker].append(worker.submit(take_turn, who).result())
    ratios = [new / old for new, old in zip(times[ours], times[theirs], strict=True)]
    new, old = (statistics.median(times[worker]) * 1e6 for worker in (ours, theirs))
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"  {who:<15}{new:>9,.1f} us a step, against {old:>7,.1f}: {spread}", flush=True)


def main(_):
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        earlier = pathlib.Path(scratch, "earlier")
        unpack(COMMIT.value, earlier)
        workers = []
        for tree in (ROOT, earlier):
            worker = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers.append(stack.enter_context(worker))
            known = worker.submit(import_from, tree).result()
        names = NAMES.value or known
        if unknown := [name for name in names if name not in known]:
            raise app.UsageError(f"There is no case {unknown[0]!r}. Choose from: {', '.join(known)}.")
        print(f"This tree's time over that of {COMMIT.value}; medians of {ROUNDS.value} rounds, with the range")
        for name in names:
            for worker in workers:
                title, loops = worker.submit(prepare, name, scratch).result()
            print(title)
            for who in [who for who in loops if who in (LOOPS.value or loops)]:
                compare(who, *workers)


if __name__ == "__main__":
    app.run(main)
