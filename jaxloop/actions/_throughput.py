"""The speed of several loops together."""

import collections

from jaxloop.outputs import Outputs

_RATES = ("steps_per_sec", "examples_per_sec", "tokens_per_sec", "mfu")


class Throughput:
    """Averages the rates in the loops' `stats` over their time. A restart begins anew, since it has its own speed."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._last_step: int | None = None

    def add(self, outputs: Outputs) -> None:
        """Counts a loop, unless it was the last one added."""
        if outputs.step == self._last_step or "seconds" not in outputs.stats:
            return
        self._last_step = outputs.step
        seconds = outputs.stats["seconds"]
        self._totals["seconds"] += seconds
        for name in _RATES:
            if name in outputs.stats:
                self._totals[name] += outputs.stats[name] * seconds

    def rates(self) -> dict[str, float]:
        return {name: self._totals[name] / self._totals["seconds"] for name in _RATES if name in self._totals}
