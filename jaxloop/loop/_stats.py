"""The speed of one run of a loop."""

import time

from jaxloop.outputs import Outputs
from jaxloop.run import Timer

_PURPOSES = ("input", "compile", "action", "save")


class LoopStats:
    """Measures from when it is made."""

    def __init__(self, timer: Timer, trains: bool) -> None:
        self._timer = timer
        self._started = time.perf_counter()
        self._spent_before = timer.read()
        if trains:
            self._started -= timer.take_early_seconds()

    def write_to(self, outputs: Outputs) -> None:
        seconds = time.perf_counter() - self._started
        spent = self._timer.read()
        outputs.stats["steps_per_sec"] = outputs.num_steps / seconds
        outputs.stats["examples_per_sec"] = outputs.num_examples / seconds
        outputs.stats["seconds"] = seconds
        for purpose in _PURPOSES:
            outputs.stats[f"{purpose}_seconds"] = spent[purpose] - self._spent_before[purpose]
