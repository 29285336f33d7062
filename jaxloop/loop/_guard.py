"""Checks on training: that its numbers stay finite, and that the state counts its steps."""

import weakref
from collections.abc import Callable, Sequence

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._util import _arrays, _states, _tree
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import Outputs, Skipped, stack_outputs
from jaxloop.types import Output, State

_MOST_SKIPS = 100


class NonFiniteGuard:
    """Raises or, with `warn`, says so once for each stretch of bad steps. A step that was skipped is exempt."""

    def __init__(self, warn: bool) -> None:
        self._warn = warn
        self._skips_in_a_row = 0
        self._has_warned = False
        self._loop_is_healthy = True
        self._found_good: dict[int, weakref.ref[jax.Array]] = {}

    def check_losses(self, stacked: Output, steps_before: int) -> None:
        """Looks at the stacked outputs of the steps after `steps_before`."""
        losses = [leaf for leaf in jax.tree.leaves(stacked.get("loss")) if leaf.dtype.kind in "fcV"]
        finite = [np.isfinite(loss) for loss in losses]
        skipped = stacked.get("skipped")
        if isinstance(skipped, Skipped):
            is_skipped = np.asarray(skipped.total) != 0
            self._count_skips(is_skipped, steps_before)
            finite = [(flags.T | is_skipped).T for flags in finite]
        bad_rows = [int(np.argwhere(~flags)[0][0]) for flags in finite if not flags.all()]
        if bad_rows:
            row = min(bad_rows)
            step = steps_before + row + 1
            kind = "NaN" if any(np.isnan(loss[row]).any() for loss in losses) else "infinite"
            self._report(f"The loss is {kind} at step {step}.", step)

    def check_outputs(self, outputs: Outputs, steps_before: int) -> None:
        """Looks at the lists that a loop's own `run` returned. There, any true "skipped" exempts its step."""
        losses = outputs.get("loss")
        skipped = outputs.get("skipped")
        for row, loss in enumerate(losses if isinstance(losses, list) else ()):
            step_outputs = {"loss": loss}
            if isinstance(skipped, list):
                step_outputs["skipped"] = Skipped(np.asarray(skipped[row]))
            self.check_losses(stack_outputs(step_outputs), steps_before + row)

    def _count_skips(self, is_skipped: np.ndarray, steps_before: int) -> None:
        for step, flag in enumerate(is_skipped.tolist(), steps_before + 1):
            self._skips_in_a_row = self._skips_in_a_row + 1 if flag else 0
            if self._skips_in_a_row == _MOST_SKIPS:
                self._skips_in_a_row = 0
                first = step - _MOST_SKIPS + 1
                raise NonFiniteError(
                    f"{_MOST_SKIPS} steps in a row, from step {first} on, were skipped for a loss or a gradient that "
                    "is not finite. Look for bad values in the data, or go back to a lower learning rate.",
                    first,
                )

    def check_params(
        self, params: object, step: int, known: jax.Array | None = None, exempt: Sequence[jax.Array] = ()
    ) -> Callable[[], None]:
        """Starts the check on the device. Returns the function that finishes it.

        Args:
            known: The result, if a call has computed it: a flag for each inexact leaf.
            exempt: Leaves that are not searched. Nor are those that were found good before, such as frozen weights.
        """
        leaves = []
        searched = None
        flags = known
        if flags is None:
            leaves = [leaf for leaf in jax.tree.leaves(params) if _tree.is_inexact(leaf)]
            searched = [i for i, leaf in enumerate(leaves) if self._must_search(i, leaf, exempt)]
            flags = _states.has_nans([leaves[i] for i in searched])

        def finish() -> None:
            paths = _flagged_paths(params, flags, searched)
            if paths:
                self._report(f"After step {step}, there is NaN in {_tree.some(paths, separator=', ')}.", step)
            else:
                self._found_good = {
                    i: weakref.ref(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)
                }
            if self._loop_is_healthy:
                self._has_warned = False
            self._loop_is_healthy = True

        return finish

    def _must_search(self, index: int, leaf: object, exempt: Sequence[jax.Array]) -> bool:
        found_good = self._found_good.get(index)
        return not (found_good and found_good() is leaf) and not any(leaf is other for other in exempt)

    def _report(self, finding: str, step: int) -> None:
        if not self._warn:
            raise NonFiniteError(
                f"{finding} Look for bad values in the data, lower the learning rate, or clip the gradients. "
                'To go on regardless, use `TrainLoop(on_nonfinite="warn")`.',
                step,
                finding=finding,
            )
        if not self._has_warned:
            logging.warning("%s Training goes on.", finding)
        self._has_warned = True
        self._loop_is_healthy = False


def _flagged_paths(params: object, flags: jax.Array, searched: list[int] | None) -> list[str]:
    """Waits for the flags. `searched` says which of the inexact leaves they are for; None stands for all."""
    is_bad = _arrays.fetched([flags])[0] if flags.is_fully_replicated else distributed.to_host(flags)
    if not is_bad.any():
        return []
    paths = [path for path, leaf in _tree.named_leaves(params) if _tree.is_inexact(leaf)]
    if searched is not None:
        paths = [paths[i] for i in searched]
    return [path or "params" for path, bad in zip(paths, is_bad, strict=True) if bad]


def check_step_count(state: State, expected: int, steps: int) -> None:
    """Raises unless the last `steps` steps brought the state's count to `expected`."""
    found = _states.step_of(state)
    if found is not None and found != expected:
        raise ValueError(
            f"`state.step` went from {expected - steps} to {found} in {steps} step(s), but limits and schedules "
            "need it to grow by one with each. Advance it in your step: `apply_gradients` does, or use "
            "`state.replace(step=state.step + 1)`."
        )
