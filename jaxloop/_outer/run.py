"""One call of an `OuterLoop`: train, evaluate, and end in good order."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from jaxloop import _states
from jaxloop._engine.feed import Feed
from jaxloop._engine.session import Session
from jaxloop._engine.source import Source, is_endless, length_of
from jaxloop._outer.evaluation import EvalContext, EvalSpec, Evaluation, Turn
from jaxloop.errors import StopTraining
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outputs import STOP_LOOP, Outputs
from jaxloop.schedule import Clock, Every
from jaxloop.types import State


@dataclasses.dataclass
class Memory:
    """What an `OuterLoop` keeps, so that a second call goes on where the first ended."""

    clock: Clock | None = None
    feed: Feed | None = None
    turns: dict[str, Turn] = dataclasses.field(default_factory=dict)
    outputs: Outputs | None = None


class OuterRun:
    def __init__(
        self,
        train_loop: Loop | None,
        evals: Sequence[tuple[EvalLoop, EvalSpec]],
        memory: Memory,
        state: State,
        dataset: Any,
        limits: dict[str, Any],
        loop_steps: int | None,
    ) -> None:
        self._train_loop, self._memory, self._loop_steps = train_loop, memory, loop_steps
        self._loops: list[Loop] = [loop for loop in (train_loop, *(loop for loop, _ in evals)) if loop]
        lists = [listed for loop in self._loops for listed in loop._action_lists()]
        step = _states.step_of(state)
        if memory.clock is None or train_loop is None or step not in (None, memory.clock.steps):
            memory.clock, memory.turns, memory.outputs = Clock(steps=step or 0), {}, None
            if memory.feed and memory.feed.source and not isinstance(memory.feed.source.dataset, Iterator):
                memory.feed = None
            for listed in lists:
                listed.last, listed.skipped = memory.clock, []
        self._evals = [
            Evaluation(loop, spec, memory.turns.setdefault(loop.name, Turn(memory.clock))) for loop, spec in evals
        ]
        self._session = Session(lists, state, memory.clock, limits, _expected_steps(dataset, limits))
        if train_loop is not None:
            self._open(train_loop, dataset, limits.get("epochs"))

    def _open(self, loop: Loop, dataset: Any, epochs: int | None) -> None:
        memory, session = self._memory, self._session
        if epochs is not None and epochs > 1 and isinstance(dataset, Iterator):
            raise ValueError(
                f"`train_epochs={epochs}` reads the data again, but a {type(dataset).__name__} can be read only "
                "once. Pass a list, a loader, or a function that returns a new iterator."
            )
        if memory.feed is None or memory.feed.source is None or memory.feed.source.dataset is not dataset:
            memory.feed = Feed(Source(dataset, epochs, first_epoch=session.clock.epochs))
        assert memory.feed.source is not None
        session.feed, self._source = memory.feed, memory.feed.source
        self._source.epochs = epochs
        intervals = [evaluation.spec.eval_loop_interval for evaluation in self._evals]
        own = [i for i in intervals if isinstance(i, Every)]
        own += loop._begin_actions.schedules() + loop._end_actions.schedules()
        others = [every for each in self._loops for listed in each._action_lists() for every in listed.schedules()]
        if not self._source.counts_epochs and any(every.unit == "epochs" for every in own + others):
            raise ValueError("`Every(epochs=...)` needs `train_epochs`, or an `ArrayLoader` as `train_dataset`.")
        if self._loop_steps is None:
            session.loop_ends = own if epochs is None else [Every(epochs=1)]

    def run(self) -> tuple[State, Outputs]:
        for loop in self._loops:
            loop._session = self._session
        try:
            return self._session.run(self._body)
        finally:
            self._memory.clock = self._session.clock
            for loop in self._loops:
                loop._session = None

    def _body(self) -> tuple[State, Outputs]:
        session = self._session
        start = session.clock.steps
        while (reason := self._reason_to_end()) is None:
            self._train()
            self._evaluate()
        self._finish()
        self._explain(reason, trained=session.clock.steps > start)
        session.stop_reason = reason
        name = self._train_loop.name if self._train_loop else "train"
        last = self._memory.outputs
        outputs = Outputs(name=name, step=session.clock.steps) if last is None else copy.copy(last)
        outputs.evals = {e.loop.name: e.turn.outputs for e in self._evals if e.turn.outputs is not None}
        outputs.stop_reason = reason
        return session.state, outputs

    def _reason_to_end(self) -> str | None:
        session = self._session
        session.tick()
        if session.stop:
            return "stopped"
        if session.feed is None:
            return "completed"
        if unit := session.limit_met():
            return "time_limit" if unit == "seconds" else "completed"
        with session.timing("input"):
            if session.feed.has_waiting or self._source.has_next():
                return None
        session.tick(epochs=self._source.mark.epochs if self._source.counts_epochs else None)
        return "completed" if session.left("epochs") <= 0 else "data_exhausted"

    def _train(self) -> None:
        session, loop = self._session, self._train_loop
        assert loop is not None
        before = session.clock
        # A hook that reads the data itself learns of an epoch's end only if the data stops there.
        by_epoch = self._loop_steps is None and "epochs" in session.limits and loop._overrides_reading()
        self._source.pause = before.epochs if by_epoch else None
        session.state, outputs = loop(session.state, self._source, self._steps_in_next_loop())
        if session.clock.steps == before.steps:
            if session.stop:
                return
            raise ValueError(f"The loop {loop.name!r} ran no step, though there is data left. Check its hooks.")
        self._memory.outputs = outputs
        self._heed(outputs)
        for evaluation in self._evals:
            evaluation.ask(loop.loop_count, session.clock)

    def _steps_in_next_loop(self) -> int | None:
        session = self._session
        periods = [every.steps for every in session.loop_ends] + [self._loop_steps]
        steps = min([session.left("steps")] + [n - session.clock.steps % n for n in periods if n])
        return None if steps == math.inf else int(steps)

    def _evaluate(self) -> None:
        session = self._session
        context = EvalContext(session.clock.steps, self._train_loop.loop_count if self._train_loop else 0)
        for evaluation in self._evals:
            if (outputs := evaluation.settle(session.state, context)) is not None:
                self._heed(outputs)

    def _heed(self, outputs: Outputs) -> None:
        if STOP_LOOP in outputs and np.any(outputs[STOP_LOOP]):
            self._session.stop = self._session.stop or StopTraining(f"the loop {outputs.name!r} set STOP_LOOP")

    def _finish(self) -> None:
        """Logs and evaluates the last step, where the intervals passed it over."""
        session = self._session
        if self._train_loop and self._memory.outputs is not None:
            self._train_loop._end_actions.finish(session.state, self._memory.outputs)
        for evaluation in self._evals:
            evaluation.turn.owed = evaluation.turn.step != session.clock.steps
        self._evaluate()
        for evaluation in self._evals:
            if evaluation.turn.outputs is not None and evaluation.turn.outputs.step == session.clock.steps:
                evaluation.loop._end_actions.finish(session.state, evaluation.turn.outputs)

    def _explain(self, reason: str, trained: bool) -> None:
        session = self._session
        step = session.clock.steps
        if reason == "data_exhausted":
            logging.warning(
                "The training data ended at step %d, before any limit was met. To go through it again, set "
                "`train_epochs`, or repeat the dataset.",
                step,
            )
        elif reason == "stopped":
            logging.warning("Training was stopped at step %d: %s.", step, str(session.stop) or "an action asked")
        elif not trained and step and (unit := session.limit_met()):
            logging.warning(
                "There was nothing to train at step %d: the limit of %s %s is a total, and is already met.",
                step,
                session.limits[unit],
                unit,
            )


def _expected_steps(dataset: Any, limits: dict[str, Any]) -> int | None:
    length = length_of(dataset)
    if length is None or ("epochs" not in limits and ("steps" in limits or is_endless(dataset))):
        return limits.get("steps")
    return min(length * limits.get("epochs", 1), limits.get("steps", math.inf))
