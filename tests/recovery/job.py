"""python -m tests.recovery.job DIRECTORY FAULT [INDEX PORT]: a run that meets a fault on its first launch."""

import pathlib
import sys
import threading
import time
import traceback

import jax

import jaxloop as jl
from jaxloop.actions import _watchdog
from tests.recovery import runs
from tests.recovery.clock import PATIENCE, Clock

directory, fault = pathlib.Path(sys.argv[1]), sys.argv[2]
partitioner = None
if len(sys.argv) > 3:
    address = f"127.0.0.1:{sys.argv[4]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[3]), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    partitioner = jl.DataParallelPartitioner()
is_last = jax.process_index() == jax.process_count() - 1
has_asked = False
clock = Clock()
# The watchdog's own save either ends, or hangs like the one before it.
_watchdog._LEAST_SECONDS_TO_SAVE = 0 if fault == "save" else 600


def run_waits_for_a_save():
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    waits = (jl.checkpoint.Store.wait.__code__, jl.checkpoint.Store.wait_until_started.__code__)
    return any(frame.f_code in waits for frame, _ in frames)


def hang_in(place):
    if fault != place:
        return
    while place == "save" and not run_waits_for_a_save():
        time.sleep(0.01)
    clock.start()
    if is_last:
        threading.Event().wait()


class Data(runs.Batches):
    def __iter__(self):
        for index, batch in enumerate(super().__iter__()):
            if index == 35:
                hang_in("loader")
            yield batch


def action(state, outputs):
    global has_asked
    if outputs.step == 30:
        hang_in("action")
        if fault == "save":
            jl.checkpoint.Store._make_room = lambda *arguments: hang_in("save")
        if fault == "rollback" and is_last and not has_asked:
            has_asked = True
            raise jl.Rollback(24)


bad = {23: 1, 33: 100, 44: float("nan")} if fault in ("rollback", "twin") else {}
actions = [action, jl.SpikeAction(window=16), jl.WatchdogAction(PATIENCE)]
options = {"actions": actions, "partitioner": partitioner, "on_nonfinite": "rollback"}
state, _ = runs.fit(directory, Data(bad, is_twin=fault == "twin"), spec={"interval": 2}, **options)
print(jl.distributed.to_host(state.params).tolist())
