"""Decides whether a call overwrites the state, and copies first what someone else may hold."""

import collections
import time
from typing import Literal

import jax
from absl import logging

from jaxloop._state import _states
from jaxloop._util import _arrays, _text
from jaxloop.loop._executor import Call, CallInputs, Carry, Executor
from jaxloop.run import RunContext
from jaxloop.types import State

Donate = bool | Literal["auto"]

# A replay starts from a new copy of the state after this long, or once its batches take this much memory.
_REPLAY_SECONDS = 3.0
_REPLAY_BYTES = 64 * 2**20


class Replay:
    """A recent state that was not overwritten, and the calls since, from which later states can be computed again."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._calls: collections.deque[CallInputs] = collections.deque()
        self._starts: collections.deque[int] = collections.deque()
        self._started = 0.0
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return not self._calls or self._bytes > _REPLAY_BYTES or time.monotonic() - self._started > _REPLAY_SECONDS

    def add(self, call: CallInputs) -> None:
        if call.carry is not None:
            self._starts.append(call.steps_before)
            self._started = time.monotonic()
            self._bytes = 0
        if not self._calls or call.chunk is not self._calls[-1].chunk:
            self._bytes += call.chunk.nbytes
        self._calls.append(call)

    def forget_before(self, step: int) -> None:
        """Lets go of all that is not needed for the states from `step` on."""
        while len(self._starts) > 1 and self._starts[1] <= step:
            self._starts.popleft()
        while self._calls and self._calls[0].steps_before < self._starts[0]:
            self._calls.popleft()

    def carry_at(self, step: int) -> Carry:
        """Returns the state with which the call after `step` began, in new arrays; None if that is too long ago."""
        starts = [start for start in self._starts if start <= step]
        carry = None
        for call in self._calls if starts else ():
            if call.steps_before == starts[-1]:
                carry = self._with_own_arrays(call.carry)
            if starts[-1] <= call.steps_before < step:
                repeated = self.executor.call(carry, call.chunk, call.row, call.steps, donate=True)
                repeated.fetch()
                carry = repeated.carry
        return carry

    def _with_own_arrays(self, carry: Carry) -> Carry:
        """Copies what the calls overwrite, which leaves out frozen weights."""
        rewritten = {i for call in self._calls for i in self.executor.rewritten(carry, call.chunk)}
        return [_copy(leaf) if i in rewritten else leaf for i, leaf in enumerate(carry)]


class Updater:
    """Makes the calls of a loop. With "auto", what it does depends on how much of the state a step rewrites.

    - A small state is never overwritten. Each call returns a new one.
    - A medium one is updated in place, with a `Replay` for the last good state and for the cause of a NaN.
    - A large one is updated in place, and nothing more is held.
    """

    def __init__(self, name: str, donate: Donate) -> None:
        self._name = name
        self._donate = donate
        self._replay: Replay | None = None
        self._is_last_result = _states.recognizer(None)
        self._has_warned = False

    def overwrites(self, executor: Executor, run: RunContext) -> bool:
        """Whether the next call will update the state in place."""
        if self._donate != "auto":
            return self._donate
        if not executor.can_donate or executor.rewritten_bytes <= _states.SMALL_STATE_BYTES:
            return False
        return executor.rewritten_bytes > _states.LARGE_STATE_BYTES or (executor.is_pure and not run.coordinator.active)

    def call(self, executor: Executor, run: RunContext, inputs: CallInputs, index: int, donate: bool) -> Call:
        """Dispatches the steps. `donate` is what `overwrites` returned."""
        carry, chunk, row, steps, _ = inputs
        if not donate or self._donate != "auto":
            self._replay = None
            return executor.call(carry, chunk, row, steps, index, donate)

        leaves, structure = jax.tree.flatten(carry)
        rewritten = executor.rewritten(carry, chunk)
        if executor.rewritten_bytes > _states.LARGE_STATE_BYTES:
            self._replay = None
        else:
            self._note_call(executor, run, inputs, all(run.ownership.owns(leaves, i) for i in rewritten))
        shared = [i for i in rewritten if isinstance(leaves[i], jax.Array) and not run.ownership.owns(leaves, i)]
        if shared and self._replay is None:
            self._warn_of_copies(executor, run.ownership.holder)
        for i in shared:
            leaves[i] = _copy(leaves[i])
        call = executor.call(jax.tree.unflatten(structure, leaves), chunk, row, steps, index, donate=True)
        run.ownership.claim(jax.tree.leaves(call.carry), rewritten)
        self._is_last_result = _states.recognizer(call.carry)
        return call

    def carry_at(self, step: int) -> Carry:
        """Computes an overwritten carry again. Returns None if there is no replay that goes back so far."""
        return self._replay and self._replay.carry_at(step)

    def state_at(self, step: int) -> State | None:
        """The same, in the user's form."""
        carry = self.carry_at(step)
        return None if self._replay is None or carry is None else self._replay.executor.state(carry)

    def forget_before(self, step: int) -> None:
        """Notes that no state before this step will be asked for."""
        if self._replay is not None:
            self._replay.forget_before(step)

    def forget_if_changed(self, carry: Carry) -> None:
        """Drops the replay if the state is not the one that the last call returned."""
        if self._replay is not None and not self._is_last_result(carry):
            self._replay = None

    def forget(self) -> None:
        """Lets go of the replay."""
        self._replay = None

    def _note_call(self, executor: Executor, run: RunContext, inputs: CallInputs, is_owned: bool) -> None:
        if self._replay is None or self._replay.executor is not executor:
            self._replay = Replay(executor)
        if self._replay.is_full or not is_owned:
            run.ownership.release()
            self._replay.add(inputs)
        else:
            self._replay.add(inputs._replace(carry=None))

    def _warn_of_copies(self, executor: Executor, holder: object) -> None:
        if holder is None or self._has_warned:
            return
        self._has_warned = True
        logging.warning(
            "The loop %r copies %s of state whenever `%s` has seen it, in case that keeps it. If it does not, set its "
            "attribute `keeps_state = False`, or pass `donate=True` to the loop. If it does, set `keeps_state = True`.",
            self._name,
            _text.size(executor.rewritten_bytes),
            getattr(holder, "__name__", type(holder).__name__),
        )


def _copy(array: jax.Array) -> jax.Array:
    if _arrays.is_in_host_memory(array):
        return jax.device_put(_arrays.in_device_memory(array), array.sharding, may_alias=False)
    return _compiled_copy(array)


@_arrays.jit
def _compiled_copy(array: jax.Array) -> jax.Array:
    return array.copy()
