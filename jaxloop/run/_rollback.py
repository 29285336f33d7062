"""Where a rollback goes back to, what it leaves out, and how a run ends that has had too many."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from absl import logging

from jaxloop import distributed
from jaxloop._state import _states
from jaxloop.distributed import Coordinator
from jaxloop.errors import Rollback
from jaxloop.run._monitor import Request
from jaxloop.run._snapshot import Snapshot, is_donated
from jaxloop.schedule import Clock
from jaxloop.types import History, Repair, State


def agreed_repair(rollback: Rollback, earlier: Sequence[Repair], coordinator: Coordinator) -> Repair:
    """The earliest step that any process names counts."""
    own = [rollback.step, rollback.skip_batches, rollback.max_rollbacks, rollback.reason]
    step, skip_batches, most, reason = min(coordinator.gather("rolling back", own))
    has_had_enough = sum(bool(repair.skip_batches) for repair in earlier) >= most
    return Repair(step=step, skip_batches=0 if has_had_enough else skip_batches, reason=reason)


def check_step(step: int, history: History, clock: Clock, first_state: State) -> None:
    first_step = history.attempts[0].first_step if history.attempts else clock.steps
    if not is_donated(first_state):
        first_step = max(first_step, _states.step_of(first_state) or 0)
    if not first_step < step <= clock.steps + 1:
        raise ValueError(
            f"A `Rollback` names step {step}, but the run has made the steps {first_step + 1} to {clock.steps}. "
            "Give the global step, counted from 1."
        )


def target(saved: Snapshot | None, origin: Snapshot | None, first_state: State, bad_step: int) -> Snapshot:
    """Returns what to restore: a checkpoint with its place in the data, or else the start of the run."""
    if saved is not None and saved.position is not None and saved.clock.steps < bad_step:
        return saved
    # A bare checkpoint, which the run was started from, takes the first state's place.
    state = first_state if saved is None else saved.state
    if origin is None or is_donated(state):
        raise RuntimeError(
            f"There is no checkpoint before step {bad_step}, and the run has not kept its start. Give the action "
            "`rolls_back = True`, so that this is seen to before the first step."
        )
    step = _states.step_of(state)
    if step is None or step == origin.clock.steps:
        return dataclasses.replace(origin, state=state)
    if origin.clock.steps or step >= bad_step:
        raise ValueError(f"The run began at step {origin.clock.steps}, but `first_state` is at step {step}.")
    return dataclasses.replace(origin, state=state, clock=Clock(steps=step))


def announce(repair: Repair, clock: Clock) -> None:
    if distributed.is_main():
        plan = f"without {repair.skip_batches} batch(es)" if repair.skip_batches else f"up to step {repair.step - 1}"
        logging.warning(
            "Step %d is bad: %s. The run goes on from step %d, %s.", repair.step, repair.reason, clock.steps, plan
        )


def gaps_of(repairs: Sequence[Repair]) -> dict[int, int]:
    """Returns how many batches are left out after each step. A repair moves the later gaps to earlier steps.

    After one batch at step 10, that is `{9: 1}`. After two more at step 5, it is `{4: 2, 7: 1}`.
    """
    gaps: dict[int, int] = {}
    for repair in repairs:
        last_good = repair.step - 1
        moved = collections.Counter({last_good: repair.skip_batches})
        for step, count in gaps.items():
            moved[step if step <= last_good else max(last_good, step - repair.skip_batches)] += count
        gaps = {step: count for step, count in moved.items() if count}
    return gaps


class GiveUp:
    """A monitor that ends the run just before a bad step."""

    uses_snapshots = False
    keeps_state = False

    def __init__(self, repair: Repair, max_rollbacks: int, stop: Callable[[str], None]) -> None:
        self._step = repair.step - 1
        self._reason = f"at step {repair.step}, {repair.reason}, and `max_rollbacks={max_rollbacks}` is used up"
        self._stop = stop

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return {"steps": self._step}

    def poll(self, clock: Clock) -> Request:
        if clock.steps < self._step:
            return Request.NONE
        self._stop(self._reason)
        return Request.STOP

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        pass
