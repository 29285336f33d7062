"""Decides whether a call overwrites the state that it is given, or a copy of it."""

import weakref
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import jax
from absl import logging

from jaxloop._adapt import _overrides
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._handle import Leaves, StateHandle
from jaxloop._engine._tuning import Tuning
from jaxloop._util import _text

Donate = bool | Literal["auto"]


class Ownership:
    """The arrays that nobody but the run holds, so that a call may overwrite them. It keeps no array alive."""

    def __init__(self) -> None:
        self._arrays: dict[int, weakref.ref[jax.Array]] = {}
        self._undeclared_holder: object = None
        self._has_warned = False

    @property
    def owns_any(self) -> bool:
        return bool(self._arrays)

    def claim(self, arrays: Iterable[jax.Array]) -> None:
        """Notes that these arrays, and no others, are the run's alone."""
        self._arrays = {id(array): weakref.ref(array) for array in arrays}

    def owns(self, leaf: object) -> bool:
        reference = self._arrays.get(id(leaf))
        return reference is not None and reference() is leaf

    def share(self) -> None:
        """Notes that someone else may now hold the state. It stays valid: the next call copies it first."""
        self._arrays = {}
        self._undeclared_holder = None

    def show_to(self, part: object, *methods: str) -> None:
        """Shares the state with an action, a monitor, a loop or a step, unless that declares `keeps_state = False`.

        Args:
            methods: The part's methods that get the state. A subclass that overrides one must declare anew.
        """
        if not self._arrays:
            return
        keeps_state = _overrides.declared(part, "keeps_state", methods)
        if keeps_state is not False:
            self.share()
        if keeps_state is None:
            self._undeclared_holder = part

    def explain_copy(self, size: int) -> None:
        """Warns, once, if the state is copied only because a part has not said whether it keeps it."""
        holder = self._undeclared_holder
        if holder is None or self._has_warned:
            return
        self._has_warned = True
        logging.warning(
            "The train loop copies %s of state whenever `%s` has seen it, in case that keeps it. If it does not, set "
            "its attribute `keeps_state = False`, or pass `donate=True` to the loop. If it does, set "
            "`keeps_state = True`.",
            _text.size(size),
            getattr(holder, "__name__", type(holder).__name__),
        )


class _Replay(NamedTuple):
    """A state that was not overwritten, and the calls that lead on from it.

    Attributes:
        calls: A list that later replays share, and add to. The first `num_calls` are this one's.
        began: When the intact state was set aside.
        batch_bytes: The memory of the calls' batches.
    """

    executor: Executor
    intact: StateHandle
    calls: list[Steps]
    num_calls: int
    began: float
    batch_bytes: int

    def followed_by(self, steps: Steps) -> "_Replay":
        calls = self.calls if len(self.calls) == self.num_calls else self.calls[: self.num_calls]
        is_new_chunk = not calls or calls[-1].chunk is not steps.chunk
        batch_bytes = self.batch_bytes + (steps.chunk.nbytes if is_new_chunk else 0)
        calls.append(steps)
        return _Replay(self.executor, self.intact, calls, len(calls), self.began, batch_bytes)

    def leaves(self) -> Leaves:
        calls = self.calls[: self.num_calls]
        rewritten = {i for steps in calls for i in self.executor.rewritten(self.intact, steps.chunk)}
        state = StateHandle(self.executor.copied(self.intact.leaves, sorted(rewritten)), self.intact.structure)
        for steps in calls:
            call = self.executor.call_in_place(state, steps)
            call.fetch()
            state = call.state
        return state.leaves


class Donation:
    """Makes the calls of an executor as the loop's `donate` says. With "auto", the state's size decides:

    - A small state is copied for each call, so the last good state and the cause of a NaN are always at hand.
    - A medium one is updated in place. It is copied now and then, and a `Replay` leads from there to later states.
    - A large one is updated in place, and copied only if someone else may hold it.

    Args:
        may_replay: Whether this process can repeat a call by itself.
        has_short_calls: Whether the host looks at each step, and keeps no state. Copying a small state would then
            cost more than its step, so it is treated like a medium one.
    """

    def __init__(
        self,
        executor: Executor,
        donate: Donate,
        ownership: Ownership,
        tuning: Tuning,
        *,
        may_replay: bool,
        has_short_calls: bool,
    ) -> None:
        self._executor = executor
        self._donate = donate
        self._ownership = ownership
        self._tuning = tuning
        self._may_replay = may_replay
        self._last_result: Callable[[], StateHandle | None] = lambda: None
        self._last_rewritten: list[int] = []
        self._most_to_copy = 0 if has_short_calls else tuning.small_state_bytes

    @property
    def is_in_place(self) -> bool:
        """Whether the next call may overwrite the state that it is given."""
        executor = self._executor
        if self._donate != "auto":
            return self._donate
        if not executor.can_donate or executor.rewritten_bytes <= self._most_to_copy:
            return False
        return self.is_large or (executor.is_pure and self._may_replay)

    @property
    def is_large(self) -> bool:
        return self._executor.rewritten_bytes > self._tuning.large_state_bytes

    @property
    def risks_state(self) -> bool:
        """Whether a call that is interrupted may leave no way back to a valid state."""
        return self.is_in_place and (self.is_large or self._donate is True)

    def call(self, state: StateHandle, steps: Steps) -> Call:
        executor = self._executor
        if not self.is_in_place:
            return executor.call(state, steps)

        rewritten = executor.rewritten(state, steps.chunk)
        to_copy = self._not_ours(state, rewritten)
        replay = None
        if self.risks_state:
            if to_copy:
                self._ownership.explain_copy(executor.rewritten_bytes)
        elif to_copy or not isinstance(state.replay, _Replay) or self._is_too_long(state.replay):
            to_copy = rewritten
            intact = StateHandle(state.leaves, state.structure)  # Without its own replay, which can now be freed.
            replay = _Replay(executor, intact, [], 0, self._tuning.now(), 0).followed_by(steps)
        else:
            replay = state.replay.followed_by(steps)

        given = StateHandle(executor.copied(state.leaves, to_copy), state.structure) if to_copy else state
        call = executor.call_in_place(given, steps, replay)
        self._ownership.claim([call.state.leaves[i] for i in rewritten])
        self._last_result = weakref.ref(call.state)
        self._last_rewritten = rewritten
        return call

    def _not_ours(self, state: StateHandle, rewritten: list[int]) -> list[int]:
        """Returns which of the arrays that the call rewrites it may not overwrite."""
        # What the last call returned is the run's alone, unless it has been shared since, and holds no array twice.
        if state is self._last_result() and self._ownership.owns_any and rewritten is self._last_rewritten:
            return []
        indices = set(_repeated(state.leaves, rewritten))
        if self._donate == "auto":
            indices.update(i for i in rewritten if not self._ownership.owns(state.leaves[i]))
        return sorted(indices)

    def _is_too_long(self, replay: _Replay) -> bool:
        if self._tuning.now() - replay.began > self._tuning.replay_seconds:
            return True
        return replay.batch_bytes > self._tuning.replay_bytes


def _repeated(leaves: Leaves, rewritten: list[int]) -> list[int]:
    """Returns where an array that is overwritten stands in the state a second time. It must be copied."""
    seen = {id(leaves[i]) for i in set(range(len(leaves))).difference(rewritten)}
    repeated = []
    for i in rewritten:
        if id(leaves[i]) in seen:
            repeated.append(i)
        seen.add(id(leaves[i]))
    return repeated
