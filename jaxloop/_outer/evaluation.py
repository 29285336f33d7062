"""When an eval loop runs, and on what."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxloop import schedule
from jaxloop._engine import source
from jaxloop._engine.executors import is_compiled
from jaxloop._engine.session import Session
from jaxloop._util import _checks, _datasets
from jaxloop.eval_loop import EvalLoop
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Interval
from jaxloop.types import State


@dataclasses.dataclass(frozen=True)
class EvalContext:
    """What `should_eval_fn` is told.

    Attributes:
        step_num: The global step.
        loop_count: How often the train loop has run.
        is_continuous_eval: Whether the state is a checkpoint of a run in another process.
    """

    step_num: int
    loop_count: int
    is_continuous_eval: bool = False


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """The data and the schedule of one eval loop.

    Attributes:
        dataset: An iterable of batches, or a function that returns one.
        num_steps: How many batches to evaluate; by default, all.
        eval_loop_interval: An `Every`, or a number of train loops; by default, each. The last step of a
            run is evaluated whatever the interval.
        should_eval_fn: Skips an evaluation that is due, the last one too, by returning False.
    """

    dataset: Any
    _: dataclasses.KW_ONLY
    num_steps: int | None = None
    eval_loop_interval: Interval | None = None
    should_eval_fn: Callable[[EvalContext], bool] | None = None

    def __post_init__(self) -> None:
        _datasets.check("dataset", self.dataset)
        _checks.optional_integer("num_steps", self.num_steps)
        if self.eval_loop_interval is not None:
            schedule.check_interval("eval_loop_interval", self.eval_loop_interval)
        source.check_ends(self.dataset, self.num_steps)
        if not (self.should_eval_fn is None or callable(self.should_eval_fn)):
            raise TypeError(f"`should_eval_fn` must be a function of an `EvalContext`; got {self.should_eval_fn!r}.")


@dataclasses.dataclass
class Turn:
    """Where one eval loop stands in its schedule.

    Attributes:
        asked: The clock when it was last asked whether it is due.
        owed: Whether it is due, and has not finished.
        step: The step that it last evaluated, or declined to.
        ran: Whether it did evaluate that step.
        outputs: Its last outputs in this process.
    """

    asked: Clock
    owed: bool = False
    step: int | None = None
    ran: bool = False
    outputs: Outputs | None = None


@dataclasses.dataclass
class Evaluation:
    loop: EvalLoop
    spec: EvalSpec
    turn: Turn

    def ask(self, loop_count: int, clock: Clock) -> None:
        """Notes whether the train loop that has just ended makes this evaluation due."""
        self.turn.owed = schedule._is_due(self.spec.eval_loop_interval or 1, loop_count, self.turn.asked, clock)
        self.turn.asked = clock

    def settle(self, session: Session, context: EvalContext) -> Outputs | None:
        """Runs the evaluation if it is owed."""
        turn, outputs = self.turn, None
        if not turn.owed:
            return None
        should_eval = self.spec.should_eval_fn
        if should_eval is None or session.decide(lambda: should_eval(context)):
            outputs = self.run(session.state)
        turn.owed, turn.step, turn.ran = False, context.step_num, outputs is not None
        return outputs

    def rerun(self, session: Session) -> Outputs:
        """Evaluates again for the outputs alone: no action sees it, and no count moves."""
        counts = self.loop.loop_count, getattr(self.loop.step, "_calls", 0)
        session.muted = True
        outputs = self.run(session.state)
        session.muted, self.loop.loop_count = False, counts[0]
        if is_compiled(self.loop.step):
            self.loop.step._counters._calls = counts[1]
        return outputs

    def run(self, state: State) -> Outputs:
        # Always epoch 0, so that a shuffled loader gives the same batches to every evaluation.
        _, self.turn.outputs = self.loop(state, _datasets.opened(self.spec.dataset, epoch=0), self.spec.num_steps)
        return self.turn.outputs
