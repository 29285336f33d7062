"""Compares the steps that a resume makes again with what the log said of them before."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from absl import logging

from jaxloop.types import History


class RepeatCheck:
    """Warns once if a train loop's loss is not what it was. It ends where the rows no longer cover the same steps.

    Args:
        rows: The old log's steps and values, after the step at which the run resumes.
        prefix: That of the train loop's names.
        read_history: Returns the run's history.
    """

    def __init__(
        self, rows: Iterable[tuple[int, Mapping[str, Any]]], prefix: str, read_history: Callable[[], History]
    ) -> None:
        self._prefix = prefix
        self._read_history = read_history
        self._expected = collections.deque((step, losses) for step, row in rows if (losses := self._losses_in(row)))

    def see(self, step: int, scalars: Mapping[str, Any]) -> None:
        losses = self._losses_in(scalars) if self._expected else None
        if not losses:
            return
        old_step, old_losses = self._expected.popleft()
        if old_step != step:
            self._expected.clear()
            return
        for name in sorted(losses.keys() & old_losses.keys()):
            if losses[name] != old_losses[name]:
                self._expected.clear()
                if _is_same_launch(self._read_history()):
                    _warn(step, name, old_losses[name], losses[name])
                return

    def _losses_in(self, row: Mapping[str, Any]) -> dict[str, float]:
        names = [name for name in row if name.startswith(self._prefix) and name.endswith("/loss")]
        return {name: float(row[name]) for name in names if not isinstance(row[name], str) and math.isfinite(row[name])}


def was_cut_off(history: History) -> bool:
    """Whether the last attempt may have logged steps that it did not save."""
    return bool(history.attempts) and history.attempts[-1].ending in (None, "hung", "failed")


def _is_same_launch(history: History) -> bool:
    if len(history.attempts) < 2:
        return False
    before, now = history.attempts[-2:]
    has_same_step = before.programs == now.programs or bool(set(before.programs) & set(now.programs))
    return has_same_step and before.setup == now.setup


def _warn(step: int, name: str, old: float, new: float) -> None:
    logging.warning(
        "This resume is not exact: at step %d, %s is %r, but it was %r before the restart. The likely causes are data "
        "that is shuffled or augmented without a seed, a key made from the time, an action or a hook that keeps "
        "something without `get_state`, or GPU kernels without `--xla_gpu_deterministic_ops`. "
        "`testing.check_resume` reproduces such a fault.",
        step,
        name,
        new,
        old,
    )
