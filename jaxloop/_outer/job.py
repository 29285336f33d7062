"""The parts of one call of an `OuterLoop`, and how they are set to the point where it starts."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from absl import logging

from jaxloop._engine.executors import is_compiled
from jaxloop._engine.feed import Feed
from jaxloop._engine.meter import Meter
from jaxloop._engine.session import Session, Unfinished
from jaxloop._engine.source import ForeignMark, Mark, Source, is_endless
from jaxloop._outer import ledger
from jaxloop._outer.evaluation import EvalSpec, Evaluation, Turn
from jaxloop._outer.resume import Restored
from jaxloop._util import _datasets, _json, _states
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.data import _prefetch
from jaxloop.distributed import Coordinator
from jaxloop.errors import StopTraining
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.schedule import Clock, Every
from jaxloop.types import State


@dataclasses.dataclass
class Memory:
    """What an `OuterLoop` keeps, so that a second call goes on where the first ended.

    Attributes:
        clock: None unless the last call ended in good order.
        is_last_state: Tells whether a state is the very one that it returned.
    """

    clock: Clock | None = None
    feed: Feed | None = None
    turns: dict[str, Turn] = dataclasses.field(default_factory=dict)
    outputs: Outputs | None = None
    is_last_state: Callable[[State], bool] = lambda state: False


@dataclasses.dataclass
class Job:
    """What an `OuterLoop` was made and called with."""

    train_loop: Loop | None
    evals: Sequence[tuple[EvalLoop, EvalSpec]]
    spec: CheckpointSpec | None
    dataset: Any
    limits: dict[str, Any]
    loop_steps: int | None
    memory: Memory

    def __post_init__(self) -> None:
        self.loops: list[Loop] = [loop for loop in (self.train_loop, *(loop for loop, _ in self.evals)) if loop]
        self.lists = [listed for loop in self.loops for listed in loop._action_lists()]
        self.evaluations: list[Evaluation] = []
        self.meter = Meter()
        epochs = self.limits.get("epochs", 0)
        if epochs > 1 and isinstance(self.dataset, Iterator):
            kind = type(_prefetch.unwrapped(self.dataset)).__name__
            raise ValueError(
                f"`train_epochs={epochs}` reads the data again, but a {kind} can be read only once. "
                "Pass a list, a loader, or a function that returns a new iterator."
            )
        by_epochs = any(every.unit == "epochs" for listed in self.lists for every in listed.schedules()) or any(
            getattr(interval, "epochs", None) for interval in [self.spec and self.spec.interval, *self._intervals()]
        )
        if self.train_loop and by_epochs and not Source(self.dataset, self.limits.get("epochs"), Mark()).counts_epochs:
            raise ValueError("`Every(epochs=...)` needs `train_epochs`, or an `ArrayLoader` as `train_dataset`.")

    def continues(self, state: State) -> bool:
        """Whether `state` is where the last call ended."""
        clock, step = self.memory.clock, _states.step_of(state)
        if clock is None or self.train_loop is None:
            return False
        # A state that counts no steps might be a new one, which must not replace a checkpoint.
        return (self.spec is None or self.memory.is_last_state(state)) if step is None else step == clock.steps

    def is_shared(self, state: State) -> bool:
        """Whether the other processes of a job take part. They always do in a checkpoint."""
        return Coordinator().active and (self.spec is not None or any(loop._is_shared(state) for loop in self.loops))

    def start(self, state: State, restored: Restored | None = None) -> Session:
        """Sets loops, actions and data to where `restored`, or else `state`, is, and returns the session."""
        memory, saved = self.memory, restored.manifest.run if restored and restored.manifest else None
        continues = self.continues(state) and (restored is None or restored.step == getattr(memory.clock, "steps", 0))
        state = restored.state if restored and not continues else state
        last_clock, memory.clock = memory.clock, None
        if last_clock and continues and not saved:
            clock = last_clock
        else:
            clock = (
                Clock(**saved["clock"]) if saved else Clock(restored.step if restored else _states.step_of(state) or 0)
            )
            self._reset(clock)
        turns = {loop.name: Turn(memory.turns.get(loop.name, Turn(clock)).asked) for loop, _ in self.evals}
        memory.turns, self.evaluations = turns, [Evaluation(loop, spec, turns[loop.name]) for loop, spec in self.evals]
        session = Session(
            self.lists, state, clock, self.limits, self._expected_steps(), self.is_shared(state), self.meter
        )
        if saved:
            self._apply(session, saved)
        if self.train_loop is not None:
            mark = _own_mark(saved["data"]) if saved else None
            memory.feed = session.feed = self._feed(clock, mark, continues, restored is not None)
            session.loop_ends = self._loop_ends(self.train_loop)
        return session

    def _reset(self, clock: Clock) -> None:
        self.memory.turns, self.memory.outputs = {}, None
        for listed in self.lists:
            listed.last, listed.skipped = clock, []
        for loop in self.loops:
            loop.loop_count = 0
            if is_compiled(loop.step):
                loop.step._counters._calls = 0

    def _apply(self, session: Session, saved: dict[str, Any]) -> None:
        assert self.spec is not None
        ledger.apply(saved["loops"], self.loops, self.evaluations)
        self.memory.outputs = saved["outputs"] and Outputs.from_state(saved["outputs"])
        if loop := saved["unfinished"]:
            session.unfinished = Unfinished(Clock(**loop["began"]), Accumulator())
            session.unfinished.record.set_state(loop["record"])
        if saved["stop"] is not None and not self.spec.ignore_stop:
            reason = (saved["stop"] or "an action asked").partition(_STAYS_STOPPED)[0]
            session.stop = StopTraining(reason + _STAYS_STOPPED)

    def _feed(self, clock: Clock, mark: Mark | None, continues: bool, restored: bool) -> Feed:
        """Keeps the last call's feed, with what it read ahead, wherever that is at the right place."""
        old, is_iterator = self.memory.feed, isinstance(self.dataset, Iterator)
        if old and old.source and old.mark and _is_same(old.source.dataset, self.dataset):
            in_place = mark is None or (old.mark.epoch, old.mark.taken) == (mark.epoch, mark.taken)
            if in_place and (continues or (is_iterator and not (mark and mark.holder))):
                old.source.epochs = self.limits.get("epochs")
                with contextlib.suppress(KeyboardInterrupt, SystemExit):  # It has ended the last call already.
                    old.raise_interruption()
                return old
            if mark and is_iterator and not mark.holder and self.spec and self.spec.fast_forward:
                raise ValueError(
                    f"The checkpoint is at batch {mark.taken} of `train_dataset`, but this iterator is at batch "
                    f"{old.mark.taken}, and cannot go back. Pass a new one."
                )
        if mark is None and clock.steps and (restored or not is_iterator):
            logging.warning(
                "Step %d %s no data position, so `train_dataset` is read from its start%s.",
                clock.steps,
                "comes from a checkpoint that holds" if restored else "comes with",
                "" if continues else ", and epochs, examples and seconds count from zero",
            )
        options = {"with_states": True, "fast_forward": self.spec.fast_forward} if self.spec else {}
        return Feed(Source(self.dataset, self.limits.get("epochs"), mark or Mark(clock.epochs), **options))

    def _intervals(self) -> list[Any]:
        return [spec.eval_loop_interval for _, spec in self.evals]

    def _loop_ends(self, loop: Loop) -> list[Every]:
        if self.loop_steps is not None:
            return [Every(steps=self.loop_steps)]
        if "epochs" in self.limits:
            return [Every(epochs=1)]
        evaluations = [interval for interval in self._intervals() if isinstance(interval, Every)]
        return evaluations + loop._begin_actions.schedules() + loop._end_actions.schedules()

    def _expected_steps(self) -> int | None:
        length, limits = _datasets.length_of(self.dataset), self.limits
        if length is None or ("epochs" not in limits and ("steps" in limits or is_endless(self.dataset))):
            return limits.get("steps")
        return min(length * limits.get("epochs", 1), limits.get("steps", math.inf))


_STAYS_STOPPED = ". That was decided earlier; to train on, use `CheckpointSpec(ignore_stop=True)`"


def _own_mark(marks: list[Any]) -> Mark:
    if len(marks) == jax.process_count():
        return Mark(**_json.decode(marks[jax.process_index()]))
    return ForeignMark(**_json.decode(marks[0]), processes=len(marks))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (inspect.ismethod(new) and new == old)
