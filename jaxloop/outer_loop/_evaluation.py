"""When an eval loop runs, and on what."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxloop._adapt import _datasets
from jaxloop._util import _checks
from jaxloop.eval_loop import EvalLoop
from jaxloop.outputs import Outputs
from jaxloop.run import RunContext
from jaxloop.schedule import Clock, Interval, Trigger, check_interval
from jaxloop.types import Dataset, State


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
        eval_loop_interval: An `Every`, or a number of rounds of training; by default, each. The last step of a
            run is evaluated whatever the interval.
        should_eval_fn: Skips an evaluation that is due, the last one too, by returning False.
        fresh_keys: Give each evaluation other random keys, as for samples. By default the same weights get the same
            score, so that evaluations can be compared.
    """

    dataset: Dataset
    _: dataclasses.KW_ONLY
    num_steps: int | None = None
    eval_loop_interval: Interval | None = None
    should_eval_fn: Callable[[EvalContext], bool] | None = None
    fresh_keys: bool = False

    def __post_init__(self) -> None:
        _datasets.check("dataset", self.dataset)
        _checks.optional_integer("num_steps", self.num_steps)
        if self.eval_loop_interval is not None:
            check_interval("eval_loop_interval", self.eval_loop_interval)
        if self.num_steps is None and _datasets.is_endless(self.dataset):
            raise ValueError("The dataset repeats without end. Give `num_steps`, or use `repeat=False`.")
        if not (self.should_eval_fn is None or callable(self.should_eval_fn)):
            raise TypeError(f"`should_eval_fn` must be a function of an `EvalContext`; got {self.should_eval_fn!r}.")


class Evaluation:
    """One eval loop with its data and its trigger. It is a component of the run.

    Attributes:
        outputs: The loop's last outputs in this call of the `OuterLoop`.
    """

    def __init__(self, loop: EvalLoop, spec: EvalSpec, start: Clock) -> None:
        self.loop = loop
        self.interval = spec.eval_loop_interval or 1
        self.outputs: Outputs | None = None
        self._spec = spec
        self._trigger = Trigger(self.interval, start=start)
        self._was_vetoed = False

    def start_at(self, clock: Clock) -> None:
        self._trigger = Trigger(self.interval, start=clock)

    def run_if_due(self, run: RunContext, state: State, context: EvalContext) -> None:
        if self._trigger.is_due(run.clock, context.loop_count):
            self.run_once(run, state, context)

    def run_once(self, run: RunContext, state: State, context: EvalContext) -> None:
        """Evaluates, unless that was done at this step already, or `should_eval_fn` declines."""
        if self._trigger.done_step != context.step_num:
            ask = self._spec.should_eval_fn
            self._was_vetoed = bool(ask and not run.coordinator.broadcast("a decision", lambda: bool(ask(context))))
            if not self._was_vetoed:
                self._evaluate(run, state)
        self._trigger.done(run.clock)
        run.stage(state, only=self.loop.name)

    def recover_outputs(self, run: RunContext, state: State) -> None:
        """Repeats an evaluation from before a restart, for its outputs alone. Its actions saw it then."""
        if self.outputs is None and not self._was_vetoed:
            with self.loop.loop_state.muted():
                self._evaluate(run, state)

    def _evaluate(self, run: RunContext, state: State) -> None:
        # Always epoch 0, so that a shuffled loader gives the same batches to every evaluation.
        with run.timing("input"):
            dataset = _datasets.opened(self._spec.dataset, epoch=0)
        with self.loop.loop_state.with_keys(fresh=self._spec.fresh_keys):
            _, self.outputs = self.loop(state, dataset, self._spec.num_steps)

    def on_train_begin(self) -> None:
        self._trigger.on_train_begin()

    def on_train_end(self) -> None:
        self._trigger.on_train_end()

    def get_state(self) -> dict[str, Any]:
        return {**self._trigger.get_state(), "ran": not self._was_vetoed}

    def set_state(self, saved: Mapping[str, Any]) -> None:
        self._trigger.set_state(saved)
        self.outputs = None
        self._was_vetoed = not saved.get("ran", True)
