"""Rolls a run back when its loss jumps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxloop._state import _spikes
from jaxloop._util import _checks
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.errors import Rollback
from jaxloop.outputs import Outputs
from jaxloop.types import Run, State

_STEPS_AT_ONCE = 1024
# Once a loss has all but vanished, Adam makes it swing by large factors, which do no harm.
_LEAST_SHARE_OF_FIRST = 1e-3
# The first updates of a healthy run may well raise its loss a hundredfold.
_LEAST_FIRST_PEAK = 1e3


class SpikeAction(Action):
    """Raises `errors.Rollback` for the first step whose loss lies far above those before it.

    Attach it to the train loop. It looks at every step when a round ends, so the steps stay fused. It passes over NaN
    and infinity: for those, use `TrainLoop(on_nonfinite="rollback")`.

    Until the window is half full, and within a steep descent, it takes a leap to 100 times the last few values; in the
    first 8 steps, to 1,000 times those before and after. A rise by less than a thousandth of the run's first values is
    no spike.

    Once the rollbacks are used up, the run stops with the state before the next bad step. To train on, raise
    `max_rollbacks` and pass `CheckpointSpec(ignore_stop=True)`. A bad example comes back in the next epoch: mend it
    where it is, since removing it would shift the saved position. An experiment tracker cannot take back the rows that
    were rolled back.

    Args:
        monitor: The name of a scalar output of each step. For a `VmapStep`, the median of the members counts.
        window: How many steps before to compare with.
        sigmas: How many standard deviations above their mean a spike lies. If they are all positive, it must also lie
            that far out on a logarithmic scale.
        skip_batches: How many batches to leave out, from that step on.
        max_rollbacks: After that many in the whole run, the next spike ends it.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda total, x: (total + x.sum(), {"loss": x.mean()}))
        >>> data = [np.ones(1)] * 80 + [np.full(1, 1e6)] + [np.ones(1)] * 20
        >>> total, outputs = jl.OuterLoop(jl.TrainLoop(step, end_actions=[jl.SpikeAction()]))(0.0, data)
        >>> float(total), outputs.history.rollbacks[0].step
        (100.0, 81)
    """

    keeps_state = False
    rolls_back = True

    def __init__(
        self,
        monitor: str = "loss",
        *,
        window: int = 128,
        sigmas: float = 6.0,
        skip_batches: int = 1,
        max_rollbacks: int = 5,
    ) -> None:
        super().__init__()
        self._monitor = monitor
        self.state_subject = monitor
        self._window = _checks.integer("window", window, minimum=4)
        self._sigmas = _checks.positive("sigmas", sigmas)
        self._skip_batches = _checks.integer("skip_batches", skip_batches)
        self._max_rollbacks = _checks.integer("max_rollbacks", max_rollbacks, minimum=0)
        self._recent = np.empty(0)
        self._first_steps = np.empty(0)
        self._last_step = 0
        self._least_rise: float | None = None

    def on_run_begin(self, run: Run) -> None:
        """Forgets the values of an earlier run, unless this one goes on from there."""
        if run.clock.steps < self._last_step:
            self.set_state({"recent": [], "step": run.clock.steps, "least_rise": None})

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        values = self._values_in(outputs)
        steps = np.arange(outputs.step - len(values), outputs.step)[np.isfinite(values)] + 1
        values = values[np.isfinite(values)]
        known = np.concatenate([np.full(self._window - len(self._recent), np.nan), self._recent, values])
        windows = np.lib.stride_tricks.sliding_window_view(known, self._window)[:-1]
        so_far = known[~np.isnan(known)]
        if self._least_rise is None and len(self._recent) < 2 * _spikes.FEWEST_VALUES <= len(so_far):
            self._check_first_values(so_far, np.append(self._first_steps, steps))
        for index in self._far_out(values, windows):
            before = known[: self._window + index]
            usual = min(np.nanmean(windows[index]), np.nanmax(windows[index][-_spikes.FEWEST_VALUES :]))
            if values[index] - usual > self._least_rise_after(before[~np.isnan(before)]):
                raise self._rollback(steps[index], values[index], usual)
        if len(so_far) >= self._window // 2:
            self._least_rise = self._least_rise_after(so_far)
        self._first_steps = np.append(self._first_steps, steps)[: _spikes.FEWEST_VALUES]
        self._recent = np.concatenate([self._recent, values])[-self._window :]
        self._last_step = outputs.step

    def on_nonfinite(self, rollback: Rollback, outputs: Outputs) -> None:
        """A NaN often follows a spike, whose batch is then the one to leave out."""
        try:
            self(None, outputs)
        except Rollback as spike:
            if spike.step < rollback.step:
                raise

    def get_state(self) -> dict[str, Any]:
        """Returns the window."""
        saved = {"recent": self._recent, "step": self._last_step, "least_rise": self._least_rise}
        return saved if self._least_rise is not None else {**saved, "first_steps": self._first_steps}

    def set_state(self, saved: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._recent = np.array(saved["recent"], float)[-self._window :]
        self._last_step = saved["step"]
        self._least_rise = saved["least_rise"]
        steps_of_recent = np.arange(self._last_step - len(self._recent), self._last_step) + 1
        self._first_steps = np.array(saved.get("first_steps", steps_of_recent), float)

    def _check_first_values(self, values: np.ndarray, steps: np.ndarray) -> None:
        """Too few values come before these, so they are judged by the next ones too. The very first sets the scale."""
        later = abs(values[_spikes.FEWEST_VALUES : 2 * _spikes.FEWEST_VALUES]).max()
        for index in range(1, _spikes.FEWEST_VALUES):
            usual = max(abs(values[:index]).max(), later)
            if values[index] > _LEAST_FIRST_PEAK * usual > 0:
                raise self._rollback(steps[index], values[index], usual)

    def _least_rise_after(self, values: np.ndarray) -> float:
        if self._least_rise is not None:
            return self._least_rise
        return _LEAST_SHARE_OF_FIRST * float(np.median(abs(values[: self._window // 2])))

    def _rollback(self, step: float, value: float, usual: float) -> Rollback:
        reason = f"{self._monitor} jumped to {value:.4g}, from about {usual:.4g}"
        return Rollback(int(step), self._skip_batches, reason=reason, max_rollbacks=self._max_rollbacks)

    def _far_out(self, values: np.ndarray, windows: np.ndarray) -> Iterator[int]:
        for start in range(0, len(values), _STEPS_AT_ONCE):
            part = slice(start, start + _STEPS_AT_ONCE)
            with np.errstate(over="ignore"):
                suspects = start + np.flatnonzero(_spikes.may_be_spike(values[part], windows[part], self._sigmas))
                spikes = [i for i in suspects.tolist() if _spikes.is_spike(values[i], windows[i], self._sigmas)]
            yield from spikes

    def _values_in(self, outputs: Outputs) -> np.ndarray:
        if outputs.clock is not None and not outputs.trains:
            raise ValueError(f"A `SpikeAction` watches training, but is on the loop {outputs.name!r}. Move it.")
        if self._monitor not in outputs:
            raise ValueError(f"`SpikeAction` monitors {self._monitor!r}, but the outputs are {', '.join(outputs)}.")
        entries = outputs[self._monitor]
        values = np.array(entries if isinstance(entries, list) else [entries], float)
        if outputs.num_members:
            values = np.ma.median(np.ma.masked_invalid(values), 1).filled(np.nan)
        if values.shape != (outputs.num_steps or len(values),):
            raise ValueError(
                f"`SpikeAction` needs one number for each of the {outputs.num_steps} steps, but {self._monitor!r} has "
                f"the shape {values.shape}. Return its mean."
            )
        return values
