"""The loop that runs a step N times."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from absl import logging

from jaxloop._engine import executors, source
from jaxloop._engine.drive import Drive, step_actions
from jaxloop._engine.feed import Feed
from jaxloop._engine.fused import Fused, layout_for_fusing
from jaxloop._engine.guard import NonFiniteGuard
from jaxloop._engine.rationed import Rationed, watched
from jaxloop._engine.session import Session, Unfinished
from jaxloop._util import _batches, _checks, _datasets, _states
from jaxloop._util._results import pair
from jaxloop.actions import ActionLike, ActionList
from jaxloop.distributed import Coordinator
from jaxloop.outputs import Accumulator, Outputs, Skipped, stack_outputs
from jaxloop.schedule import Clock
from jaxloop.step import BaseStep
from jaxloop.types import State

__all__ = ["Loop"]


class Loop:
    """Runs a step over a dataset, several steps to a compiled call, and gathers the outputs.

    Args:
        step: A `Step` or `FunctionStep`; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each run of the loop.
        end_actions: Called after each run, with its `Outputs`.
        name: The prefix of its metrics.
        steps_per_call: The most steps in one compiled call, or "auto".
        donate: Let steps overwrite the state's memory. States that you or an action kept become invalid.

    Attributes:
        loop_count: How often the loop has run, the current run included.
    """

    _default_name = "loop"
    _peak_flops: float | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _checks.not_defined(cls, "update_outputs", "stat_names")

    def __init__(
        self,
        step: Any,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool = False,
    ) -> None:
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"`step` must be a step, or a function of a state and a batch; got {step!r:.80}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"`name` must be a string that is not empty; got {name!r}.")
        if isinstance(steps_per_call, str):
            _checks.one_of("steps_per_call", steps_per_call, ["auto"])
        if donate and not executors.is_compiled(step):
            raise ValueError("`donate=True` needs a step that the loop compiles. Wrap it in `FunctionStep`.")
        self.loop_count = 0
        self._step = step
        self._name = name or self._default_name
        self._begin_actions = ActionList("begin_actions", begin_actions)
        self._end_actions = ActionList("end_actions", end_actions)
        self._steps_per_call = None if steps_per_call == "auto" else _checks.integer("steps_per_call", steps_per_call)
        self._donate = donate
        self._trains = step.train if isinstance(step, BaseStep) else True
        self._guard: NonFiniteGuard | None = None
        self._executors: dict[bool, executors.Executor] = {}
        self._session: Session | None = None
        self._clock = Clock()
        self._clock_read: float | None = None
        self._said_short = False

    @property
    def step(self) -> Any:
        """The step that this loop runs."""
        return self._step

    @property
    def name(self) -> str:
        """The prefix of this loop's metrics."""
        return self._name

    def begin(self, state: State, dataset: Any) -> tuple[State, Any]:
        """A hook before each run of the loop, after the begin actions."""
        return state, dataset

    def end(self, state: State, outputs: Outputs) -> tuple[State, Outputs]:
        """A hook after each run of the loop, before the end actions. It may change the state and the outputs."""
        return state, outputs

    def run(self, state: State, dataset: Any, num_steps: int | None = None) -> tuple[State, Outputs]:
        """Runs the steps, without the loop's hooks and actions."""
        session = self._session or Session([], state, self._clock_at(state), {}, shared=self._is_shared(state))
        executor, loop = self._executor(), Unfinished(session.clock, Accumulator())
        if self._trains and session.unfinished:
            loop, session.unfinished = session.unfinished, None
        steps = math.inf if num_steps is None else num_steps
        if steps:
            feed = self._feed(session, dataset, executor, steps)
            drive = Drive(
                self._step,
                executor,
                feed,
                session,
                loop,
                name=self.name,
                trains=self._trains,
                guard=self._guard,
            )
            with Coordinator(session.shared).guard():
                state = drive.run(state, steps)
            self._check_length(session, drive.done, num_steps)
        return state, loop.record.outputs(self.name, session.clock.steps)

    def __call__(
        self, state: State, dataset: Any, num_steps: int | None = None, *, log_num_flops: bool = False
    ) -> tuple[State, Outputs]:
        """Runs `num_steps` steps, or all of `dataset`: an iterable of batches, or a function that returns one."""
        result = self._in_session(state, dataset, num_steps)
        if log_num_flops and isinstance(self._step, BaseStep):
            self._step._counters.log_flops()
        return result

    def _in_session(self, state: State, dataset: Any, num_steps: int | None) -> tuple[State, Outputs]:
        num_steps = _checks.optional_integer("num_steps", num_steps, minimum=0)
        _datasets.check("dataset", dataset)
        if self._session is not None:
            return self._once(self._session, state, dataset, num_steps)
        self._session = session = self._own_session(state, dataset, num_steps)

        def body() -> tuple[State, Outputs]:
            result = self._once(session, state, dataset, num_steps)
            session.stop_reason = "stopped" if session.stop else "completed"
            return result

        try:
            result = session.run(body)
        finally:
            self._session, self._clock, self._clock_read = None, session.clock, time.monotonic()
        if session.stop:
            session.stop.state, session.stop.outputs = result
            raise session.stop
        return result

    def _once(self, session: Session, state: State, dataset: Any, steps: int | None) -> tuple[State, Outputs]:
        started, spent, given, data = time.perf_counter(), session.meter.read(), state, dataset
        if self._trains:
            started -= session.meter.take_early()
        if self._trains and session.unfinished:
            # The state has been through `begin` before the restart, but the dataset has not.
            _, dataset = pair(self.begin(_states.frozen(state)(), dataset), "`begin`", "(state, dataset)")
        else:
            self.loop_count += 1
            if session.agree(session.fire(self._begin_actions, state, None, self.loop_count)) and self._trains:
                self.loop_count -= 1
                return state, Outputs(name=self.name, step=session.clock.steps)
            state, dataset = pair(self.begin(state, dataset), "`begin`", "(state, dataset)")
        session.meter.peak_flops = self._peak_flops or session.meter.peak_flops
        with session.meter.timing("steps" if self._trains else "eval"):
            state, outputs = self._checked_run(session, state, dataset, steps, data)
        session.agree()
        if self._trains and session.stop and not outputs.num_steps:
            self.loop_count -= 1
            return given, outputs
        if self._trains:
            started += session.meter.pass_on(time.perf_counter() - started, outputs.num_steps)
        _add_stats(outputs, started, spent, session)
        ended, entries = pair(self.end(state, outputs), "`end`", "(state, outputs)")
        outputs = entries if entries is outputs else outputs.with_entries(_entries("`end`", entries))
        seen, session.state = self._states_after(given, state, ended)
        session.agree(session.fire(self._end_actions, seen, outputs, self.loop_count))
        _add_stats(outputs, started, spent, session)
        return session.state, outputs

    def _checked_run(
        self, session: Session, state: State, dataset: Any, steps: int | None, data: Any
    ) -> tuple[State, Outputs]:
        """Calls `run`. For an override that takes the steps by itself, keeps the clock and the guard."""
        before = session.clock.steps
        state, result = pair(self.run(state, dataset, steps), "`run`", "(state, outputs)")
        counts = data.counts if isinstance(data, Rationed) else []
        is_manual = self._trains and self._overrides("run") and session.clock.steps == before
        if is_manual:
            step, feed = _states.step_of(state), session.feed
            if feed and feed.source and counts:
                feed.mark = feed.source.mark
            session.tick(
                len(counts) if step is None else step - before,
                sum(counts),
                feed.mark.epochs if feed and feed.mark else None,
            )
            session.ring(lambda: jax.block_until_ready(state))
        outputs = result
        if not isinstance(result, Outputs):
            now = session.clock.steps
            outputs = Outputs(_entries("`run`", result), name=self.name, step=now, num_steps=now - before)
            outputs.num_examples, outputs._counts = sum(counts), np.array(counts) if counts else None
        if is_manual and self._guard:
            for row, loss in enumerate(outputs["loss"] if isinstance(outputs.get("loss"), list) else ()):
                skipped = (
                    {"skipped": Skipped(outputs["skipped"][row])} if isinstance(outputs.get("skipped"), list) else {}
                )
                self._guard.check_losses(stack_outputs({"loss": loss, **skipped}), before + row)
            self._guard.check_params(state, session.clock.steps)()
        return state, outputs

    def _states_after(self, given: State, run: State, ended: State) -> tuple[State, State]:
        """Returns the state that the end actions see, and the one that the loop returns."""
        return ended, ended

    def _action_lists(self) -> list[ActionList]:
        return [self._begin_actions, *step_actions(self._step), self._end_actions]

    def _clock_at(self, state: State) -> Clock:
        """The clock of a loop that is used alone. It goes on from call to call."""
        step = _states.step_of(state)
        idle = 0.0 if self._clock_read is None else time.monotonic() - self._clock_read
        steps = self._clock.steps if step is None else step
        return dataclasses.replace(self._clock, steps=steps, seconds=self._clock.seconds + idle)

    def _own_session(self, state: State, dataset: Any, num_steps: int | None) -> Session:
        clock, lists = self._clock_at(state), self._action_lists()
        for listed in lists:
            for every in listed.schedules():
                if every.unit == "epochs" or (every.unit == "examples" and not self._trains):
                    raise ValueError(f"{every} needs the clock of an `OuterLoop`. Here, use an integer interval.")
            if clock.steps < listed.last.steps or (self._trains and clock.steps != self._clock.steps):
                listed.last = clock
        length = _datasets.length_of(dataset) if num_steps is None else num_steps
        expected = clock.steps + length if self._trains and length else None
        return Session(lists, state, clock, {}, expected, self._is_shared(state))

    def _is_shared(self, state: State) -> bool:
        """Whether the other processes of a job run this loop too."""
        spans = isinstance(self._step, BaseStep) and self._step.partitioner.spans_processes()
        return Coordinator().active and (spans or _batches.is_global(state))

    def _executor(self) -> executors.Executor:
        layout = layout_for_fusing(self._step)
        if (fused := layout is not None) not in self._executors:
            self._executors[fused] = (
                executors.Stepwise(self._step, self._donate)
                if layout is None
                else Fused(self._step, layout, self._steps_per_call, self._donate, self._guard is not None)
            )
        return self._executors[fused]

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Loop, name)

    def _feed(self, session: Session, dataset: Any, executor: executors.Executor, steps: float) -> Feed:
        feed, examples = Feed(), math.inf
        if self._trains and session.feed is not None:
            feed, examples = session.feed, session.left("examples")
            feed.to_loop_end = session.to_loop_end
            if dataset is feed.source:
                steps = session.left("steps")
        iterable = _datasets.opened(dataset)
        source.check_ends(iterable, None if steps == math.inf else 0)
        iterator = iter(iterable)
        if session.keeper and feed.source and feed.mark and dataset is not feed.source:
            iterator = watched(iterator, feed.source, feed.source.mark if feed.has_waiting else feed.mark)
        feed.attach(iterator, executor, steps, examples)
        return feed

    def _check_length(self, session: Session, done: int, asked: int | None) -> None:
        if self._trains and (session.stop or session.feed is not None):
            return
        if not done:
            raise ValueError(
                f"The loop {self.name!r} got no batches: its dataset is empty, or an iterator that is already "
                "spent. To read data more than once, pass a list, a loader, or a function that returns an iterator."
            )
        if asked is not None and done < asked and not self._said_short:
            self._said_short = True
            logging.warning("The data of the loop %r ended after %d of %d steps.", self.name, done, asked)


def _entries(who: str, outputs: Any) -> Mapping[str, Any] | None:
    if not isinstance(outputs, Mapping | None):
        raise TypeError(f"{who} must return its outputs as a dict; it returned a {type(outputs).__name__}.")
    return outputs


def _add_stats(outputs: Outputs, started: float, spent: dict[str, float], session: Session) -> None:
    seconds, now = time.perf_counter() - started, session.meter.read()
    outputs.stats.update(
        steps_per_sec=outputs.num_steps / seconds,
        examples_per_sec=outputs.num_examples / seconds,
        seconds=seconds,
        **{f"{purpose}_seconds": now[purpose] - spent[purpose] for purpose in ("input", "compile", "action", "save")},
    )
