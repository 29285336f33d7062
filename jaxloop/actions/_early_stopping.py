"""Ends a run that has stopped improving."""

import math
from typing import Any

from jaxloop._util import _checks
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.errors import StopTraining
from jaxloop.outputs import Outputs
from jaxloop.types import Run, State


class EarlyStoppingAction(Action):
    """Raises `StopTraining` once a metric has failed to improve `patience` times in a row.

    Args:
        monitor: A name in the summary of the loop that this is attached to: `"loss"` or `"eval/loss"`.
        mode: "min" or "max".
        patience: How many results in a row may be no better than the best. NaN is never better.
        min_delta: By how much a result must beat the best.

    Attributes:
        best: The best value so far, or None.
        best_step: The step at which it was seen.
    """

    def __init__(self, monitor: str, mode: str = "min", patience: int = 3, min_delta: float = 0) -> None:
        super().__init__()
        if not min_delta >= 0:
            raise ValueError(f"`min_delta` must be 0 or more; got {min_delta}.")
        self._monitor = monitor
        self._sign = 1 if _checks.one_of("mode", mode, ("min", "max")) == "min" else -1
        self._patience = _checks.integer("patience", patience)
        self._min_delta = min_delta
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self._misses = 0
        self._step = 0
        self._loop: str | None = None

    def on_run_begin(self, run: Run) -> None:
        """Forgets a run that lies ahead of this one."""
        if run.clock.steps < self._step:
            self._reset()

    def get_state(self) -> dict[str, Any]:
        """Returns the best result, and how many have missed it."""
        return {"best": self.best, "best_step": self.best_step, "misses": self._misses, "step": self._step}

    def set_state(self, saved: dict[str, Any]) -> None:
        """Undoes `get_state`."""
        self.best, self.best_step = saved["best"], saved["best_step"]
        self._misses, self._step = saved["misses"], saved["step"]

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        value = self._read(outputs)
        self._step = outputs.step
        if not math.isnan(value) and (self.best is None or self._sign * (self.best - value) > self._min_delta):
            self.best, self.best_step, self._misses = value, outputs.step, 0
            return
        self._misses += 1
        if self._misses >= self._patience:
            best = "" if self.best is None else f"; the best was {self.best:.6g}, at step {self.best_step}"
            self._misses = 0  # A run that goes on regardless gets its patience anew.
            raise StopTraining(f"{self._monitor} did not improve {self._patience} times in a row{best}")

    def _read(self, outputs: Outputs) -> float:
        if self._loop not in (None, outputs.name):
            raise ValueError(
                f"One EarlyStoppingAction is attached to the loops {self._loop!r} and {outputs.name!r}, whose "
                "results it would mix. Attach it to one."
            )
        self._loop = outputs.name
        prefixed = outputs.summary(f"{outputs.name}/")
        values = {**prefixed, **outputs.summary()}
        if self._monitor not in values:
            raise ValueError(
                f"EarlyStoppingAction monitors {self._monitor!r}, but the loop that it is attached to "
                f"reports only: {', '.join(prefixed) or 'nothing'}."
            )
        return float(values[self._monitor])
