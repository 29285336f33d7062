"""Checks on training: that its numbers stay finite, and that the state counts its steps."""

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._engine import StateHandle, Tuning
from jaxloop._state import _finite, _states
from jaxloop._state._finite import Role, Watched
from jaxloop._util import _arrays, _copies, _tree
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import MOST_SKIPS, Outputs, Skipped, stack_outputs
from jaxloop.step import StepProgram
from jaxloop.types import Output, State, is_donated

_KINDS = {_finite.NAN: "NaN", _finite.INFINITY: "infinity"}
_OF_OPTIMIZER = (Role.SECOND_MOMENT, Role.OPTIMIZER_STATE)
# A model's other variables may be big, and can only give a warning.
_STEPS_BETWEEN_FULL_SEARCHES = 100


class NonFiniteGuard:
    """Raises or, with `warn`, says so once for each stretch of bad steps. A step that was skipped is exempt.

    Attributes:
        meant: The paths of the arrays that were not finite when the user's code handed them over, such as masks.
    """

    def __init__(self, warn: bool, tuning: Tuning) -> None:
        self.meant: set[str] = set()
        self._warn = warn
        self._tuning = tuning
        self._skips = collections.Counter[str]()
        self._has_warned = False
        self._loop_is_healthy = True
        self._found_good: dict[str, weakref.ref[jax.Array]] = {}
        self._last_checked: list[weakref.ref[jax.Array]] = []
        self._has_begun = False
        self._is_in_doubt = False
        self._last_full_search: int | None = None
        self._structure: Any = None
        self._places: list[tuple[int, Watched]] = []

    __getstate__ = _copies.resetting(_found_good={}, _last_checked=[])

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
            if self._skips[owner] == MOST_SKIPS:
                self._skips.clear()
                first = step - MOST_SKIPS + 1
                reason = (
                    f"{MOST_SKIPS} steps in a row, from step {first} on, were skipped for a loss or a gradient that "
                    "is not finite"
                )
                advice = "Look for bad values in the data, or go back to a lower learning rate."
                raise NonFiniteError(f"{reason}. {advice}", first, reason=reason)

    def begin(self, state: StateHandle, program: StepProgram, buffers: Sequence[jax.Array] = ()) -> None:
        """Takes the state that a loop's steps start from. `buffers` is as for `check_state`."""
        self.note_given(state, program, [*buffers, *(reference() for reference in self._last_checked)])
        self._has_begun = True
        self._is_in_doubt = True

    def note_given(self, state: StateHandle, program: StepProgram, known: Iterable[object]) -> None:
        """Notes what is not finite among the leaves that the user's code has made, which are all but the `known`."""
        if self._has_warned:
            return  # That code may only have passed on what the steps spoilt.
        known_ids = set(map(id, known))
        if known_ids.issuperset(map(id, state.leaves)):
            return
        leaves = [np.array(leaf) if type(leaf) is float else leaf for leaf in state.leaves]
        roles = [Role.PARAMETER, Role.OPTIMIZER_STATE] + ([] if self._has_begun else [Role.MODEL_STATE])
        watched = _finite.excusing(self.meant, self._watched(StateHandle(leaves, state.structure), program))
        given = [each for each in watched if id(each.leaf) not in known_ids and not is_donated(each.leaf)]
        self.meant.update(each.path for each in self._bad_among(given) if each.role in roles)

    def check_state(
        self, state: StateHandle, program: StepProgram, step: int, buffers: Sequence[jax.Array] = ()
    ) -> Callable[[bool], None]:
        """Starts the check on the device. Returns the function that finishes it, given whether the loop ends there.

        Args:
            buffers: The big leaves in which a step only replaces some rows.
        """
        searched = _finite.excusing(self.meant, self._watched(state, program))
        is_small = self._bytes <= self._tuning.small_state_bytes
        if not is_small:
            candidates = self._candidates(searched, step)
            # A state without `params` counts as all parameters, but a replay buffer is too big to search in each loop.
            whole = state.peek()
            exempt = buffers if program.params_of(whole) is whole else ()
            searched = [each for each in candidates if self._must_search(each, exempt)]
        wait_for_faults = _finite.search(searched, _on_host)
        self._last_checked = [weakref.ref(leaf) for leaf in state.leaves if isinstance(leaf, jax.Array)]

        def finish(ends_loop: bool) -> None:
            found = wait_for_faults()
            is_good = not found.any() or self._report_state(searched, found, step)
            if is_good and not is_small:
                arrays = [each for each in candidates if isinstance(each.leaf, jax.Array)]
                self._found_good = {each.path: weakref.ref(each.leaf) for each in arrays}
            if ends_loop:
                self._is_in_doubt = not is_good
                self._has_warned &= not self._loop_is_healthy
                self._loop_is_healthy = True

        return finish

    def findings(self, state: State, program: StepProgram) -> list[str]:
        """Returns what spoils a state that is about to be saved, such as "infinity in w". All processes must ask."""
        if not self._is_in_doubt:
            return []
        watched = _finite.excusing(self.meant, _finite.watched(state, program.params_of))
        searched = [each for each in watched if each.role is not Role.MODEL_STATE and self._must_search(each, ())]
        with jax.transfer_guard("allow"):
            found = _finite.search(searched, _on_host)()
        return [f"{_KINDS[fault]} in {each.path}" for each, fault in zip(searched, found, strict=True) if fault]

    def _bad_among(self, arrays: list[Watched]) -> list[Watched]:
        """A small state is searched on the host, so that the first step waits for no further compilation."""
        is_small = self._bytes <= self._tuning.small_state_bytes
        bad = []
        on_devices = []
        for each in arrays:
            if isinstance(each.leaf, jax.Array) and not (is_small and each.leaf.is_fully_addressable):
                on_devices.append(each)
            elif _finite.is_bad_on_host(each):
                bad.append(each)
        if on_devices:
            bad += itertools.compress(on_devices, _finite.search(on_devices, _on_host)())
        return bad

    def _watched(self, state: StateHandle, program: StepProgram) -> list[Watched]:
        """Naming the leaves costs as much as many small steps, so their places are kept while the structure holds."""
        if self._places and state.structure == self._structure:
            return [Watched(each.path, state.leaves[i], each.role, each.test) for i, each in self._places]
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
        return [each for each in watched if each.role is not Role.MODEL_STATE]

    def _must_search(self, array: Watched, exempt: Sequence[jax.Array]) -> bool:
        """An array that was found good before, such as a frozen weight, is not searched again."""
        found_good = self._found_good.get(array.path)
        return not (found_good and found_good() is array.leaf) and not any(array.leaf is other for other in exempt)

    def _report_state(self, searched: list[Watched], faults: np.ndarray, step: int) -> bool:
        """Returns whether the state is good all the same."""
        bad = [(each, fault) for each, fault in zip(searched, faults.tolist(), strict=True) if fault]
        vital = [(each, fault) for each, fault in bad if each.role is not Role.MODEL_STATE]
        if vital:
            first, kind = vital[0]
            paths = [each.path for each, fault in vital if (each.role, fault) == (first.role, kind)]
            finding = f"After step {step}, there is {_KINDS[kind]} in {_tree.some(paths, separator=', ')}."
            self._report(finding, step, "optimizer" if first.role in _OF_OPTIMIZER else None)
            return False
        paths = [each.path for each, _ in bad if each.path not in self.meant]
        if paths:
            self.meant.update(paths)
            logging.warning(
                "After step %d, there is infinity or NaN in %s. Training goes on, but what depends on that may have "
                "stopped learning. Look for huge values in the data.",
                step,
                _tree.some(paths, separator=", "),
            )
        return True

    def _report(self, finding: str, step: int, cause: str | None = None) -> None:
        if not self._warn:
            self._skips.clear()
            raise NonFiniteError(
                f"{finding} Look for bad values in the data, lower the learning rate, or clip the gradients. "
                'To go on regardless, use `TrainLoop(on_nonfinite="warn")`.',
                step,
                cause=cause,
                reason=finding[0].lower() + finding[1:].removesuffix("."),
                finding=finding,
            )
        if not self._has_warned:
            logging.warning("%s Training goes on.", finding)
        self._has_warned = True
        self._loop_is_healthy = False


def _on_host(faults: jax.Array) -> np.ndarray:
    return _arrays.fetched([faults])[0] if faults.is_fully_replicated else distributed.to_host(faults)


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
