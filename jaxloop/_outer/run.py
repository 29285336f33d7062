"""One call of an `OuterLoop`: train, evaluate, save, and end in good order."""

import contextlib
import copy
import math
from collections.abc import Callable

import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._engine.drive import step_actions
from jaxloop._engine.rationed import Rationed
from jaxloop._engine.session import Moment, Session
from jaxloop._outer import ledger
from jaxloop._outer.evaluation import EvalContext
from jaxloop._outer.job import Job
from jaxloop._outer.saver import Saver
from jaxloop._util import _states
from jaxloop.actions import ActionList
from jaxloop.errors import StopTraining
from jaxloop.outputs import STOP_LOOP, Outputs
from jaxloop.types import State


class OuterRun:
    """Runs a job from where its session stands.

    Attributes:
        saver: Set by whoever wants the run saved.
        on_training: Called before the first step that this run trains.
    """

    def __init__(self, job: Job, session: Session) -> None:
        self._job, self._session = job, session
        self.saver: Saver | None = None
        self.on_training: Callable[[], None] = lambda: None
        self._trained = False

    def capture(self) -> dict[str, object]:
        return ledger.capture(self._job.loops, self._job.evaluations)

    def run(self, body: Callable[[], str] | None = None) -> tuple[State, Outputs]:
        """Calls `body`, which returns why it ended; by default, trains."""
        job, session = self._job, self._session
        for loop in job.loops:
            loop._session = session
        try:
            session.run(lambda: self._guarded(body or self._train_to_the_end))
        finally:
            for loop in job.loops:
                loop._session = None
        job.memory.clock, job.memory.is_last_state = session.clock, _states.recognizer(session.state)
        name, last = job.train_loop.name if job.train_loop else "train", job.memory.outputs
        outputs = Outputs(name=name, step=session.clock.steps) if last is None else copy.copy(last)
        outputs.evals = {e.loop.name: e.turn.outputs for e in job.evaluations if e.turn.outputs is not None}
        outputs.stop_reason, outputs.usage = session.stop_reason, session.usage()
        return session.state, outputs

    def _guarded(self, body: Callable[[], str]) -> None:
        self._note()
        with self.saver.guarding() if self.saver else contextlib.nullcontext():
            reason = body()
            if self._session.feed:
                self._session.feed.raise_interruption()
        self._session.stop_reason = reason

    def _train_to_the_end(self) -> str:
        session, job = self._session, self._job
        if any(evaluation.turn.owed for evaluation in job.evaluations):
            self._after_training()
        reason = None
        while session.unfinished or (reason := self._reason_to_end()) is None:
            self._train()
            self._after_training()
        assert reason is not None
        self.finish(EvalContext(session.clock.steps, job.train_loop.loop_count if job.train_loop else 0))
        if distributed.is_main() or not session.shared:
            self._explain(reason)
        return reason

    def _reason_to_end(self) -> str | None:
        session, feed = self._session, self._session.feed
        session.tick()
        session.agree()
        if session.stop:
            return "stopped"
        if feed is None or feed.source is None or feed.mark is None:
            return "completed"
        if unit := session.limit_met():
            return "time_limit" if unit == "seconds" else "completed"
        more = feed.has_waiting or session.read(feed.source.has_next)
        session.tick(epochs=feed.mark.epochs if feed.source.counts_epochs else None)
        if not session.agree(not more):
            return None
        return "completed" if session.left("epochs") <= 0 else "data_exhausted"

    def _train(self) -> None:
        session, job, loop = self._session, self._job, self._job.train_loop
        assert loop is not None and session.feed is not None and session.feed.source is not None
        if not self._trained:
            self._trained = True
            self.on_training()
        began = session.unfinished.began if session.unfinished else session.clock
        ends = [every.next_after(began) - session.clock.steps for every in session.loop_ends if every.steps]
        steps = max(0, min([session.left("steps"), *ends]))
        dataset = (
            Rationed(session, began) if loop._overrides("begin") or loop._overrides("run") else session.feed.source
        )
        session.state, outputs = loop(session.state, dataset, None if steps == math.inf else int(steps))
        session.unfinished = None
        if session.clock.steps == began.steps:
            if session.stop:
                return
            raise ValueError(f"The loop {loop.name!r} ran no step, though there is data left. Check its hooks.")
        job.memory.outputs = outputs
        for evaluation in job.evaluations:
            evaluation.ask(loop.loop_count, session.clock)
        self._heed(outputs)

    def _after_training(self) -> None:
        count = self._job.train_loop.loop_count if self._job.train_loop else 0
        self.evaluate(EvalContext(self._session.clock.steps, count))
        if self.saver:
            self.saver.after_loop(count)

    def evaluate(self, context: EvalContext) -> None:
        """Runs the evaluations that are owed."""
        for evaluation in self._job.evaluations:
            if (outputs := evaluation.settle(self._session, context)) is not None:
                self._heed(outputs)

    def _heed(self, outputs: Outputs) -> None:
        if STOP_LOOP in outputs and np.any(outputs[STOP_LOOP]):
            self._session.stop = self._session.stop or StopTraining(f"the loop {outputs.name!r} set STOP_LOOP")
        self._session.agree()
        if self.saver:
            self.saver.observe(outputs)
        self._note()

    def _note(self) -> None:
        session = self._session
        if self.saver and session.feed:
            self.saver.outputs = self._job.memory.outputs
            self.saver.note(Moment(_states.frozen(session.state), session.clock, session.feed.mark, session.unfinished))

    def finish(self, context: EvalContext) -> None:
        """Logs and evaluates the last step, where the intervals passed it over."""
        session, job = self._session, self._job
        if job.train_loop and job.memory.outputs is not None:
            self._finish_step(step_actions(job.train_loop.step)[1], job.memory.outputs)
            job.train_loop._end_actions.finish(session.state, job.memory.outputs)
        for evaluation in job.evaluations:
            evaluation.turn.owed = evaluation.turn.step != context.step_num
        self._note()
        self.evaluate(context)
        for evaluation in job.evaluations:
            if evaluation.turn.ran:
                outputs = evaluation.turn.outputs
                if outputs is None:  # It ran before a restart, and its actions saw it then.
                    outputs = evaluation.rerun(session)
                evaluation.loop._end_actions.finish(session.state, outputs)
        self._note()

    def _finish_step(self, actions: ActionList, outputs: Outputs) -> None:
        session = self._session
        if actions.last.steps != session.clock.steps:
            actions.last, actions.skipped = session.clock, list(actions.actions)
        if actions.skipped:
            # After a restart, the loop's scalars are all that is left of its last step.
            scalars = {name: entries[-1] for name, entries in outputs.items() if isinstance(entries, list) and entries}
            last = session.last_step() if session.last_step else Outputs(scalars, name=outputs.name, step=outputs.step)
            actions.finish(session.state, last)

    def _explain(self, reason: str) -> None:
        session = self._session
        step = session.clock.steps
        if reason == "data_exhausted":
            logging.warning(
                "The training data%s ended at step %d, before any limit was met. To go through it again, set "
                "`train_epochs`, or repeat the dataset.",
                " of a process" if session.shared else "",
                step,
            )
        elif reason == "stopped":
            logging.warning("Training was stopped at step %d: %s.", step, str(session.stop) or "an action asked")
        elif not self._trained and step and session.feed and (unit := session.limit_met()):
            logging.warning(
                "There was nothing to train at step %d: the limit of %s %s is a total, and is already met.",
                step,
                session.limits[unit],
                unit,
            )
