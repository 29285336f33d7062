"""The speed of one run of a loop."""

from jaxloop.loop._loop_state import LoopInfo
from jaxloop.loop._timer import Timer
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock

_PURPOSES = ("input", "compile", "action", "save")


class LoopStats:
    """Measures from when it is made. So it leaves out the steps that a resumed loop took before the restart."""

    def __init__(self, loop: LoopInfo, timer: Timer, clock: Clock) -> None:
        self._loop = loop
        self._timer = timer
        self._began = clock
        self._started = timer.now()
        self._spent_before = timer.read()
        self._work_before = timer.seconds_at_peak() or 0.0
        if loop.trains:
            self._started -= timer.take_early_seconds()

    def write_to(self, outputs: Outputs, clock: Clock) -> None:
        seconds = self._timer.now() - self._started
        done = {"steps": outputs.num_steps, "examples": outputs.num_examples, "tokens": outputs.num_tokens}
        if self._loop.trains and 0 < clock.steps - self._began.steps < outputs.num_steps:
            done = {unit: getattr(clock, unit) - getattr(self._began, unit) for unit in done}
        outputs.stats["steps_per_sec"] = done["steps"] / seconds
        outputs.stats["examples_per_sec"] = done["examples"] / seconds
        if self._loop.counts_tokens:
            outputs.stats["tokens_per_sec"] = done["tokens"] / seconds
        work = self._timer.seconds_at_peak()
        if self._loop.trains and work:
            outputs.stats["mfu"] = (work - self._work_before) / seconds
        outputs.stats["seconds"] = seconds
        spent = self._timer.read()
        for purpose in _PURPOSES:
            outputs.stats[f"{purpose}_seconds"] = spent[purpose] - self._spent_before[purpose]
