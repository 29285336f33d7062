"""Ends a run that has stopped improving."""

import math
from collections.abc import Callable
from typing import Any

from jaxloop import checkpoint
from jaxloop._util import _checks, _copies
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.errors import StopTraining
from jaxloop.outputs import Outputs, by_member
from jaxloop.types import Run, State

_REASON = "early stopping on"


class EarlyStoppingAction(Action):
    """Raises `StopTraining` once a metric has failed to improve `patience` times in a row.

    Attach it to one loop as an end action, usually to the evaluation. A run with checkpoints saves each new best
    step, and keeps the last of those.

    Args:
        monitor: The metric's name in that loop's summary, such as `"loss"` or `"eval/loss"`.
        mode: "min" if lower is better, "max" if higher is. Only a loss or an error may do without.
        patience: How many results in a row without an improvement stop the run. NaN is never an improvement.
            A `Mean` that had no weight is no result.
        min_delta: A result is an improvement only if it beats the best by more than this.

    Attributes:
        best: The best value so far, or None.
        best_step: The step at which it was seen.

    Example:
        >>> import jaxloop as jl
        >>> stopper = jl.EarlyStoppingAction("loss", patience=1)
        >>> stopper(None, jl.Outputs({"loss": [0.5]}, name="eval", step=100))
        >>> stopper(None, jl.Outputs({"loss": [0.6]}, name="eval", step=200))
        Traceback (most recent call last):
        jaxloop.errors.StopTraining: loss did not improve 1 times in a row; the best was 0.5, at step 100
    """

    keeps_state = False
    compares_results = True

    def __init__(self, monitor: str, mode: str | None = None, patience: int = 3, min_delta: float = 0) -> None:
        super().__init__()
        if not min_delta >= 0:  # Written so that NaN is refused too.
            raise ValueError(f"`min_delta` must be 0 or more; got {min_delta}.")
        self._monitor = monitor
        self._mode = _checks.mode_of("mode", mode, monitor)
        self.state_subject = f"{self._mode} {monitor}"
        self._patience = _checks.integer("patience", patience)
        self._min_delta = min_delta
        self._keep_step: Callable[[str, int], None] | None = None
        self._is_best_saved = False
        self._reset()

    __getstate__ = _copies.resetting(_keep_step=None)

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self._misses = 0
        self._last_step = 0
        self._loop_name: str | None = None
        self._reasons: set[str] = set()

    def on_run_begin(self, run: Run) -> None:
        """Starts afresh if the run begins at an earlier step than the last result seen."""
        if run.clock.steps < self._last_step:
            self._reset()
        self._keep_step = run.keep_step
        self._is_best_saved = False
        if run.checkpoint_dir is None or self.best_step is None:
            return
        reasons = checkpoint.reasons_to_keep(run.checkpoint_dir).get(self.best_step)
        self._is_best_saved = reasons is not None
        if reasons is None:
            return
        if not any(reason.startswith(_REASON) for reason in reasons):
            self._keep_best()  # The release that saved it kept no such note.
        elif self._reason() in reasons:
            self._reasons.add(self._reason())

    def on_run_end(self, run: Run) -> None:
        """Lets go of the run."""
        self._keep_step = None

    def get_state(self) -> dict[str, Any]:
        """Returns the best result so far, and the number of results since then."""
        return {"best": self.best, "best_step": self.best_step, "misses": self._misses, "step": self._last_step}

    def set_state(self, saved: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.best = saved["best"]
        self.best_step = saved["best_step"]
        self._misses = saved["misses"]
        self._last_step = saved["step"]

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        self._check_same_loop(outputs)
        value = self._monitored_value(outputs)
        self._last_step = outputs.step
        if value is None:
            return
        if self._is_improvement(value):
            self.best = value
            self.best_step = outputs.step
            self._misses = 0
            self._is_best_saved = self._keep_step is not None
            self._keep_best()
            return
        self._misses += 1
        if self._misses >= self._patience:
            self._misses = 0  # A run that is continued anyway gets its full patience again.
            reason = f"{self._monitor} did not improve {self._patience} times in a row"
            if self.best is not None:
                reason += f"; the best was {self.best:.6g}, at step {self.best_step}"
            if self._is_best_saved:
                reason += f", which `checkpoint.restore(directory, state, step={self.best_step})` loads"
            raise StopTraining(reason)

    def _keep_best(self) -> None:
        """A note that was made before the loop's name was known moves on too."""
        if self._keep_step is not None and self.best_step is not None:
            self._reasons.add(self._reason())
            for reason in sorted(self._reasons):
                self._keep_step(reason, self.best_step)

    def _reason(self) -> str:
        prefix = f"{self._loop_name}/" if self._loop_name else ""
        return f"{_REASON} {prefix}{self._monitor.removeprefix(prefix)}"

    def _check_same_loop(self, outputs: Outputs) -> None:
        if self._loop_name not in (None, outputs.name):
            raise ValueError(
                f"One EarlyStoppingAction is attached to the loops {self._loop_name!r} and {outputs.name!r}, whose "
                "results it would mix. Attach it to one."
            )
        self._loop_name = outputs.name

    def _monitored_value(self, outputs: Outputs) -> float | None:
        value = outputs.value_of(self._monitor)
        return None if value is None else float(by_member({"value": value}, outputs.num_members)["value"])

    def _is_improvement(self, value: float) -> bool:
        if math.isnan(value):
            return False
        if self.best is None:
            return True
        if self._mode == "min":
            return self.best - value > self._min_delta
        return value - self.best > self._min_delta
