"""The speed of one run of a loop."""

import time

from jaxloop.outputs import Outputs
from jaxloop.run import RunContext

_PURPOSES = ("input", "compile", "action", "save")


class LoopStats:
    """Measures from when it is made. So it leaves out the steps that a resumed loop took before the restart."""

    def __init__(self, run: RunContext, trains: bool, counts_tokens: bool) -> None:
        self._run = run
        self._trains = trains
        self._counts_tokens = counts_tokens
        self._began = run.clock
        self._started = time.perf_counter()
        self._spent_before = run.timer.read()
        self._work_before = run.timer.seconds_at_peak() or 0.0
        if trains:
            self._started -= run.timer.take_early_seconds()

    def write_to(self, outputs: Outputs) -> None:
        seconds = time.perf_counter() - self._started
        clock = self._run.clock
        done = {"steps": outputs.num_steps, "examples": outputs.num_examples, "tokens": outputs.num_tokens}
        if self._trains and 0 < clock.steps - self._began.steps < outputs.num_steps:
            done = {unit: getattr(clock, unit) - getattr(self._began, unit) for unit in done}
        outputs.stats["steps_per_sec"] = done["steps"] / seconds
        outputs.stats["examples_per_sec"] = done["examples"] / seconds
        if self._counts_tokens:
            outputs.stats["tokens_per_sec"] = done["tokens"] / seconds
        work = self._run.timer.seconds_at_peak()
        if self._trains and work:
            outputs.stats["mfu"] = (work - self._work_before) / seconds
        outputs.stats["seconds"] = seconds
        spent = self._run.timer.read()
        for purpose in _PURPOSES:
            outputs.stats[f"{purpose}_seconds"] = spent[purpose] - self._spent_before[purpose]
