"""Decides whether a call overwrites the state that it is given, or a copy of it."""

import functools
import weakref
from collections.abc import Iterable
from typing import Literal

import jax
from absl import logging

from jaxloop._adapt import _overrides
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._handle import Leaves, Replay, StateHandle
from jaxloop._engine._tuning import Tuning
from jaxloop._util import _text

Donate = bool | Literal["auto"]


class Ownership:
    """The arrays that nobody but the run holds, so that a call may overwrite them. It keeps no array alive."""

    def __init__(self) -> None:
        self._arrays: dict[int, weakref.ref[jax.Array]] = {}
        self._undeclared_holder: object = None
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def claim(self, leaves: Iterable[object]) -> None:
        """Notes that these arrays, and no others, are the run's alone."""
        self._arrays = {id(leaf): weakref.ref(leaf) for leaf in leaves if isinstance(leaf, jax.Array)}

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


class Donation:
    """Makes the calls of an executor as the loop's `donate` says. With "auto", the state's size decides:

    - A small state is copied for each call, so the last good state and the cause of a NaN are always at hand.
    - A medium one is updated in place. It is copied now and then, and a `Replay` leads from there to later states.
    - A large one is updated in place, and copied only if someone else may hold it.

    Args:
        may_replay: Whether this process can repeat a call by itself.
    """

    def __init__(
        self, executor: Executor, donate: Donate, ownership: Ownership, tuning: Tuning, *, may_replay: bool
    ) -> None:
        self._executor = executor
        self._donate = donate
        self._ownership = ownership
        self._tuning = tuning
        self._may_replay = may_replay

    @property
    def is_in_place(self) -> bool:
        """Whether the next call may overwrite the state that it is given."""
        executor = self._executor
        if self._donate != "auto":
            return self._donate
        if not executor.can_donate or executor.rewritten_bytes <= self._tuning.small_state_bytes:
            return False
        return self.is_large or (executor.is_pure and self._may_replay)

    @property
    def is_large(self) -> bool:
        return self._executor.rewritten_bytes > self._tuning.large_state_bytes

    def call(self, state: StateHandle, steps: Steps) -> Call:
        executor = self._executor
        if not self.is_in_place:
            return executor.call(state, steps)

        rewritten = executor.rewritten(state, steps.chunk)
        shared = []
        if self._donate == "auto":
            shared = [i for i in rewritten if not self._ownership.owns(state.leaves[i])]
        replay = None
        if self._donate == "auto" and not self.is_large:
            if shared or self._needs_new_copy(state.replay):
                shared = rewritten
            replay = self._replay_of(state, steps, rewritten, is_copied=bool(shared))
        elif shared:
            self._ownership.explain_copy(executor.rewritten_bytes)

        leaves = executor.copied(state.leaves, sorted({*shared, *_repeated(state.leaves, rewritten)}))
        call = executor.call_in_place(StateHandle(leaves, state.structure), steps, replay)
        self._ownership.claim(call.state.leaves[i] for i in rewritten)
        return call

    def _needs_new_copy(self, replay: Replay | None) -> bool:
        if replay is None:
            return True
        if self._tuning.now() - replay.began > self._tuning.replay_seconds:
            return True
        return replay.batch_bytes > self._tuning.replay_bytes

    def _replay_of(self, state: StateHandle, steps: Steps, rewritten: list[int], is_copied: bool) -> Replay:
        executor = self._executor
        structure = state.structure

        def repeat(leaves: Leaves) -> Leaves:
            call = executor.call_in_place(StateHandle(leaves, structure), steps)
            call.fetch()
            return call.state.leaves

        copy = functools.partial(executor.copied, indices=rewritten)
        if state.replay is None or is_copied:
            intact = StateHandle(state.leaves, structure)  # Without its own replay, which can now be freed.
            return Replay(intact, repeat, copy, self._tuning.now(), steps.chunk.nbytes)
        new_bytes = 0 if steps.row else steps.chunk.nbytes
        return Replay(state, repeat, copy, state.replay.began, state.replay.batch_bytes + new_bytes)


def _repeated(leaves: Leaves, rewritten: list[int]) -> list[int]:
    """Returns where an array that is overwritten stands in the state a second time. It must be copied."""
    seen = {id(leaves[i]) for i in set(range(len(leaves))).difference(rewritten)}
    repeated = []
    for i in rewritten:
        if id(leaves[i]) in seen:
            repeated.append(i)
        seen.add(id(leaves[i]))
    return repeated
