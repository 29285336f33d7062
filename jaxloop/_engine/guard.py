"""Checks on training: that its numbers stay finite, and that the state counts its steps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._util import _arrays, _states, _tree
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import Skipped
from jaxloop.types import State

_MOST_SKIPS = 100


class NonFiniteGuard:
    """Raises or, with `warn`, says so once for each stretch of bad steps. With `skips`, skipped steps are exempt."""

    def __init__(self, warn: bool, skips: bool) -> None:
        self._skips, self._in_a_row = skips, 0
        self._warn = warn
        self._said = False
        self._healthy = True

    def check_losses(self, stacked: dict[str, Any], steps_before: int) -> None:
        leaves = [leaf for leaf in jax.tree.leaves(stacked.get("loss")) if leaf.dtype.kind in "fcV"]
        checks = list(map(np.isfinite, leaves))
        if (self._skips or isinstance(stacked.get("skipped"), Skipped)) and (
            skipped := jax.tree.leaves(stacked.get("skipped"))[:1]
        ):
            exempt = self._count_skips(skipped[0], steps_before)
            checks = [(finite.T | exempt).T for finite in checks]
        rows = [np.argwhere(~finite)[0][0] for finite in checks if not finite.all()]
        if rows:
            row = int(min(rows))
            kind = "NaN" if any(np.isnan(leaf[row]).any() for leaf in leaves) else "infinite"
            self._report(f"The loss is {kind} at step {steps_before + row + 1}.", steps_before + row + 1)

    def _count_skips(self, skipped: np.ndarray, steps_before: int) -> np.ndarray:
        """Returns which steps were skipped."""
        for step, flag in enumerate(skipped.tolist(), steps_before + 1):
            self._in_a_row = self._in_a_row + 1 if flag else 0
            if self._in_a_row == _MOST_SKIPS:
                first, self._in_a_row = step - _MOST_SKIPS + 1, 0
                raise NonFiniteError(
                    f"{_MOST_SKIPS} steps in a row, from step {first} on, were skipped for a loss or a gradient that "
                    "is not finite. Look for bad values in the data, or go back to a lower learning rate.",
                    first,
                )
        return skipped != 0

    def check_params(self, state: State, step: int, known: jax.Array | None = None) -> Callable[[], None]:
        """Starts the check on the device, unless its result is `known`. Returns the function that finishes it."""
        flags = _states.has_nans(_states.inexact_params(state)) if known is None else known

        def finish() -> None:
            if paths := flagged_params(state, flags):
                self._report(f"After step {step}, there is NaN in {_tree.some(paths, separator=', ')}.", step)
            self._said, self._healthy = self._said and not self._healthy, True

        return finish

    def _report(self, finding: str, step: int) -> None:
        if not self._warn:
            error = NonFiniteError(
                f"{finding} Look for bad values in the data, lower the learning rate, or clip the gradients. "
                'To go on regardless, use `TrainLoop(on_nonfinite="warn")`.',
                step,
            )
            error._finding = finding
            raise error
        if not self._said:
            logging.warning("%s Training goes on.", finding)
        self._said, self._healthy = True, False


def check_step_count(state: State, expected: int, steps: int) -> None:
    """Raises unless the last `steps` steps brought the state's count to `expected`."""
    found = _states.step_of(state)
    if found is not None and found != expected:
        raise ValueError(
            f"`state.step` went from {expected - steps} to {found} in {steps} step(s), but limits and schedules "
            "need it to grow by one with each. Advance it in your step: `apply_gradients` does, or use "
            "`state.replace(step=state.step + 1)`."
        )


def flagged_params(state: Any, flags: Any) -> list[str]:
    """Turns the result of `has_nans(inexact_params(state))` into paths. Waits for the device."""
    flags = _arrays.fetched([flags])[0] if flags.is_fully_replicated else distributed.to_host(flags)
    if not flags.any():
        return []
    paths = [path for path, leaf in _tree.named_leaves(_states.params_of(state)) if _tree.is_inexact(leaf)]
    return [path or "params" for path, bad in zip(paths, flags, strict=True) if bad]
