"""Checks on training: that its numbers stay finite, and that the state counts its steps."""

import collections
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._engine import StateHandle, Tuning
from jaxloop._state import _finite, _states
from jaxloop._state._finite import Role, Watched
from jaxloop._util import _arrays, _tree
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import Outputs, Skipped, stack_outputs
from jaxloop.step import StepProgram
from jaxloop.types import Output, State

_MOST_SKIPS = 100
_VITAL = (Role.PARAMETER, Role.STATISTIC)
# The rest of a big state takes longer to search than its parameters, and can only give a warning.
_STEPS_BETWEEN_FULL_SEARCHES = 100


class NonFiniteGuard:
    """Raises or, with `warn`, says so once for each stretch of bad steps. A step that was skipped is exempt."""

    def __init__(self, warn: bool, tuning: Tuning) -> None:
        self._warn = warn
        self._tuning = tuning
        self._skips = collections.Counter[str]()
        self._has_warned = False
        self._loop_is_healthy = True
        self._found_good: dict[str, weakref.ref[jax.Array]] = {}
        self._tolerated: set[str] | None = None
        self._last_full_search: int | None = None
        self._structure: Any = None
        self._places: list[tuple[int, Watched]] = []

    def check_losses(self, stacked: Output, steps_before: int, owner: str = "") -> None:
        """Looks at the stacked outputs of the steps after `steps_before`. `owner` names one of several models."""
        loss = stacked.get("loss")
        is_plain = type(loss) is np.ndarray and loss.ndim == 1 and loss.dtype.kind == "f" and "skipped" not in stacked
        if is_plain and all(map(math.isfinite, stacked["loss"].tolist())):
            return  # The usual case, which must cost next to nothing when a call is one step.
        losses = [leaf for leaf in jax.tree.leaves(loss) if leaf.dtype.kind in "fcV"]
        finite = [np.isfinite(loss) for loss in losses]
        skipped = stacked.get("skipped")
        if isinstance(skipped, Skipped):
            is_skipped = np.asarray(skipped.total) != 0
            self._count_skips(is_skipped, steps_before, owner)
            finite = [(flags.T | is_skipped).T for flags in finite]
        bad_rows = [int(np.argwhere(~flags)[0][0]) for flags in finite if not flags.all()]
        if bad_rows:
            row = min(bad_rows)
            step = steps_before + row + 1
            kind = "NaN" if any(np.isnan(loss[row]).any() for loss in losses) else "infinite"
            self._report(f"The loss{owner and f' of {owner}'} is {kind} at step {step}.", step)

    def check_outputs(self, outputs: Outputs, steps_before: int) -> None:
        """Looks at the lists that a loop's own `run` returned. There, any true "skipped" exempts its step."""
        losses = outputs.get("loss")
        skipped = outputs.get("skipped")
        for row, loss in enumerate(losses if isinstance(losses, list) else ()):
            step_outputs = {"loss": loss}
            if isinstance(skipped, list):
                step_outputs["skipped"] = Skipped(np.asarray(skipped[row]))
            self.check_losses(stack_outputs(step_outputs), steps_before + row)

    def _count_skips(self, is_skipped: np.ndarray, steps_before: int, owner: str) -> None:
        for step, flag in enumerate(is_skipped.tolist(), steps_before + 1):
            self._skips[owner] = self._skips[owner] + 1 if flag else 0
            if self._skips[owner] == _MOST_SKIPS:
                self._skips.clear()
                first = step - _MOST_SKIPS + 1
                reason = (
                    f"{_MOST_SKIPS} steps in a row, from step {first} on, were skipped for a loss or a gradient that "
                    "is not finite"
                )
                advice = "Look for bad values in the data, or go back to a lower learning rate."
                raise NonFiniteError(f"{reason}. {advice}", first, reason=reason)

    def begin(self, state: State, program: StepProgram) -> None:
        """Notes which of the model's other variables are not finite from the start, and so are meant to be."""
        if self._tolerated is None:
            others = [each for each in _finite.watched(state, program.params_of) if each.role is Role.MODEL_STATE]
            self._tolerated = {each.path for each in _flagged(others, _finite.bad_flags(others))} if others else set()

    def check_state(
        self, state: StateHandle, program: StepProgram, step: int, buffers: Sequence[jax.Array] = ()
    ) -> Callable[[int], None]:
        """Starts the check on the device. Returns the function that finishes it, given the rank of a scalar output.

        Args:
            buffers: The big leaves in which a step only replaces some rows.
        """
        watched = self._watched(state, program)
        searched = watched
        is_small = self._bytes <= self._tuning.small_state_bytes
        if not is_small:
            candidates = self._candidates(watched, step)
            # A state without `params` counts as all parameters, but a replay buffer is too big to search in each loop.
            whole = state.peek()
            exempt = buffers if program.params_of(whole) is whole else ()
            searched = [each for each in candidates if self._must_search(each, exempt)]
        flags = _finite.bad_flags(searched)

        def finish(scalar_ndim: int) -> None:
            if _on_host(flags).any():
                self._report_state(_flagged(searched, flags), watched, step, scalar_ndim)
            elif not is_small:
                arrays = [each for each in candidates if isinstance(each.leaf, jax.Array)]
                self._found_good = {each.path: weakref.ref(each.leaf) for each in arrays}
            if self._loop_is_healthy:
                self._has_warned = False
            self._loop_is_healthy = True

        return finish

    def _watched(self, state: StateHandle, program: StepProgram) -> list[Watched]:
        """Naming the leaves costs as much as many small steps, so their places are kept while the structure holds."""
        if self._places and state.structure == self._structure:
            return [Watched(each.path, state.leaves[i], each.role) for i, each in self._places]
        watched = _finite.watched(state.peek(), program.params_of)
        self._bytes = _arrays.bytes_of([each.leaf for each in watched])
        self._structure = state.structure
        self._places = []
        place_of = {id(leaf): i for i, leaf in enumerate(state.leaves)}
        is_plain = program.fn is not None and len(place_of) == len(state.leaves)
        if is_plain and all(id(each.leaf) in place_of for each in watched):
            self._places = [(place_of[id(each.leaf)], each._replace(leaf=None)) for each in watched]
        return watched

    def _candidates(self, watched: list[Watched], step: int) -> list[Watched]:
        if self._last_full_search is None or abs(step - self._last_full_search) >= _STEPS_BETWEEN_FULL_SEARCHES:
            self._last_full_search = step
            return watched
        return [each for each in watched if each.role in _VITAL]

    def _must_search(self, array: Watched, exempt: Sequence[jax.Array]) -> bool:
        """An array that was found good before, such as a frozen weight, is not searched again."""
        found_good = self._found_good.get(array.path)
        return not (found_good and found_good() is array.leaf) and not any(array.leaf is other for other in exempt)

    def _report_state(self, bad: list[Watched], watched: list[Watched], step: int, scalar_ndim: int) -> None:
        for role, kind in ((Role.PARAMETER, "NaN"), (Role.STATISTIC, "infinity or NaN")):
            paths = [each.path for each in bad if each.role is role]
            if paths:
                self._report(f"After step {step}, there is {kind} in {_tree.some(paths, separator=', ')}.", step)
                return
        # An optimizer's counters and best values may start as infinity. What it keeps for each weight never does.
        names = tuple("/" + each.path.rpartition("params/")[2] for each in watched if each.role is Role.PARAMETER)
        tolerated = self._tolerated = self._tolerated or set()
        paths = [
            each.path
            for each in bad
            if each.path not in tolerated
            and (each.role is Role.MODEL_STATE or each.leaf.ndim > scalar_ndim or each.path.endswith(names))
        ]
        if paths:
            tolerated.update(paths)
            logging.warning(
                "After step %d, there is infinity or NaN in %s. Training goes on, but what depends on that may have "
                "stopped learning. Look for huge values in the data, or clip the gradients.",
                step,
                _tree.some(paths, separator=", "),
            )

    def _report(self, finding: str, step: int) -> None:
        if not self._warn:
            self._skips.clear()
            raise NonFiniteError(
                f"{finding} Look for bad values in the data, lower the learning rate, or clip the gradients. "
                'To go on regardless, use `TrainLoop(on_nonfinite="warn")`.',
                step,
                reason=finding[0].lower() + finding[1:].removesuffix("."),
                finding=finding,
            )
        if not self._has_warned:
            logging.warning("%s Training goes on.", finding)
        self._has_warned = True
        self._loop_is_healthy = False


def _on_host(flags: jax.Array) -> np.ndarray:
    return _arrays.fetched([flags])[0] if flags.is_fully_replicated else distributed.to_host(flags)


def _flagged(arrays: list[Watched], flags: jax.Array) -> list[Watched]:
    return [array for array, is_bad in zip(arrays, _on_host(flags), strict=True) if is_bad]


def last_countable_step(state: State) -> float:
    """Returns the step after which the state's count would wrap around."""
    step = _states.field(state, "step")
    dtype = jax.dtypes.canonicalize_dtype(int) if isinstance(step, int) else getattr(step, "dtype", None)
    return np.iinfo(dtype).max if isinstance(dtype, np.dtype) and dtype.kind in "iu" else math.inf


def check_step_count(state: State, expected: int, steps: int) -> None:
    """Raises unless the last `steps` steps brought the state's count to `expected`."""
    found = _states.step_of(state)
    if found is not None and found != expected:
        raise ValueError(
            f"`state.step` went from {expected - steps} to {found} in {steps} step(s), but limits and schedules "
            "need it to grow by one with each. Advance it in your step: `apply_gradients` does, or use "
            "`state.replace(step=state.step + 1)`."
        )
