"""The loop that runs a step N times."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from jaxloop import recovery
from jaxloop._adapt import _datasets, _google, _overrides, _results
from jaxloop._engine import Counts, Donate, Feed, StateHandle, Tuning
from jaxloop._state import _states
from jaxloop._util import _checks, _copies, _repr
from jaxloop.actions import ActionList
from jaxloop.data import Stream
from jaxloop.distributed import Coordinator
from jaxloop.errors import NonFiniteError
from jaxloop.loop import _hook_data
from jaxloop.loop._guard import NonFiniteGuard
from jaxloop.loop._hook_data import HookData
from jaxloop.loop._loop_state import LoopInfo, LoopState
from jaxloop.loop._reading import settle_first_epoch
from jaxloop.loop._runner import Runner, StepLike
from jaxloop.loop._standalone import Standalone
from jaxloop.loop._stats import LoopStats
from jaxloop.loop._supervisor import LoopProgress, Start, Supervisor
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.schedule import Clock
from jaxloop.step import StepProgram
from jaxloop.types import ActionLike, Dataset, State

_HOOKS = ("begin", "run", "end", "__call__")


class Loop:
    """Runs a step over a dataset, several steps to a compiled call, and gathers the outputs.

    One call of a loop is a round. It takes exactly as many batches as it runs steps, and copies them, so a loader may
    reuse its buffers. Unless `jax_enable_x64` is on, 64-bit values are cast to 32 bits, and an integer that does not
    fit is an error. So is a step count that would wrap around. Where a round or an action goes by seconds, some batches
    may have been read past it.

    If an overridden `run` calls the step itself, its steps are not fused and leave no trace, a checkpoint holds only
    the start or the end of a round, and scalars are weighted by batch size only within an `OuterLoop` or a
    `RunContext`.

    When a restart finishes an interrupted round, `begin` is called again. The dataset that it returns is used, but not
    the state, which has been through `begin` already. The round's earlier scalars are kept, and other outputs of up to
    1 MiB.

    Args:
        step: A `Step` or `FunctionStep`; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each round.
        end_actions: Called after each round, with its `Outputs`.
        name: The prefix of its metrics.
        steps_per_call: The most steps in one compiled call, or "auto".
        donate: As for `TrainLoop`.
        evaluates: Return the state that was given, and leave the run's clock alone, as `EvalLoop` does.
        on_nonfinite: "ignore", or as for `TrainLoop`.
        peak_flops: As for `TrainLoop`.
        max_rollbacks: As for `TrainLoop`.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda total, x: (total + x.sum(), {"mean": x.mean()}))
        >>> state, outputs = jl.Loop(step)(0.0, [np.ones(3), np.zeros(1)])
        >>> float(state), outputs["mean"], outputs.summary()
        (3.0, [1.0, 0.0], {'mean': 0.75})
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _google.refuse_hooks(cls, "update_outputs", "stat_names", "_get_next_batch", "_run_one_step")

    def __init__(
        self,
        step: StepLike,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool | Literal["auto"] = "auto",
        evaluates: bool = False,
        on_nonfinite: Literal["raise", "warn", "rollback", "ignore"] = "ignore",
        peak_flops: float | None = None,
        max_rollbacks: int = 5,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"`name` must be a string that is not empty; got {name!r}.")
        program = StepProgram.of(step)
        donate = _checked_donate(donate, program, evaluates)
        _checks.one_of("on_nonfinite", on_nonfinite, ("raise", "warn", "rollback", "ignore"))
        self._step = step
        self._evaluates = evaluates
        self._max_rollbacks = _checks.integer("max_rollbacks", max_rollbacks, minimum=0)
        self._tuning = Tuning()
        self._guard = None if on_nonfinite == "ignore" else NonFiniteGuard(on_nonfinite == "warn", self._tuning)
        info = LoopInfo(
            trains=program.trains and not evaluates,
            donates=donate is True,
            rolls_back=on_nonfinite == "rollback",
            has_hooks=program.has_host_hooks or _overrides.overrides(self, Loop, *_HOOKS),
            overrides_call=_overrides.overrides(self, Loop, "__call__"),
            program=program,
        )
        actions = ActionList("begin_actions", begin_actions), ActionList("end_actions", end_actions)
        self._loop_state = LoopState(name or "loop", info, *actions, self._guard)
        self._runner = Runner(
            step,
            self._loop_state,
            self._guard,
            self._tuning,
            steps_per_call=_checked_steps_per_call(steps_per_call),
            donate=donate if info.trains else info.donates,
            peak_flops=None if peak_flops is None else _checks.positive("peak_flops", peak_flops),
        )
        self._supervisor: Supervisor | None = None
        # What `__call__` leaves for `run`, whose signature is the user's to override.
        self._start: Start | None = None
        self._has_used_start = False
        self._feed: Feed | None = None
        # The clock of a loop that is used alone goes on from call to call.
        self._lone_clock = Clock()
        self._lone_clock_time: float | None = None

    __getstate__ = _copies.resetting(_supervisor=None, _start=None, _feed=None, _lone_clock_time=None)

    def __repr__(self) -> str:
        return _repr.of(self, name=self.name, step=self._step, actions=self._loop_state.actions, runs=self.loop_count)

    @property
    def step(self) -> Any:
        """The step that this loop runs."""
        return self._step

    @property
    def name(self) -> str:
        """The prefix of this loop's metrics."""
        return self._loop_state.name

    @property
    def loop_count(self) -> int:
        """The number of rounds so far, the current one included."""
        return self._loop_state.count

    @loop_count.setter
    def loop_count(self, count: int) -> None:
        self._loop_state.set_count(count)

    @functools.cached_property
    def begin_actions(self) -> list[ActionLike]:
        """The actions that are called before each round."""
        return self._loop_state.begin_actions.actions

    @functools.cached_property
    def end_actions(self) -> list[ActionLike]:
        """Those that are called after it."""
        return self._loop_state.end_actions.actions

    @property
    def loop_state(self) -> LoopState:
        """Internal. What the loop remembers between its calls."""
        return self._loop_state

    @contextlib.contextmanager
    def supervised_by(self, supervisor: Supervisor) -> Iterator[None]:
        """Internal. Makes the calls of the loop within a `with` block part of a run."""
        outer = self._supervisor
        self._supervisor = supervisor
        try:
            yield
            if self._feed is not None:
                self._feed.raise_interruption()
        finally:
            if self._feed is not None:
                self._feed.set_aside()
            self._supervisor = outer
            self._feed = None
            self._loop_state.note_last_step(None)

    def begin(self, state: State, dataset: Dataset) -> tuple[State, Dataset]:
        """A hook before each round, after the begin actions. It may change the state and the dataset."""
        return state, dataset

    def end(self, state: State, outputs: Outputs) -> tuple[State, Outputs]:
        """A hook after each round, before the end actions. It may change the state and the outputs."""
        return state, outputs

    def run(
        self, state: State, dataset: Dataset, num_steps: int | None = None, log_num_flops: bool = False
    ) -> tuple[State, Outputs]:
        """Runs the steps, without the loop's hooks and actions. The arguments are those of a call."""
        if self._supervisor is not None:
            result = self._run_steps(self._supervisor, state, dataset, num_steps)
        else:
            alone = Standalone((), state, self._clock_at(state), self._coordinator_for(state))
            with alone.running():
                result = self._run_steps(alone, state, dataset, num_steps)
        if log_num_flops:
            StepProgram.of(self._step).counters.log_flops()
        return result

    def __call__(
        self, state: State, dataset: Dataset, num_steps: int | None = None, *, log_num_flops: bool = False
    ) -> tuple[State, Outputs]:
        """Runs the begin actions, `begin`, `run`, `end` and the end actions.

        Args:
            state: The state to start from.
            dataset: An iterable of batches, or a function that returns one. Within a `RunContext`, a train loop
                takes that run's `Stream`.
            num_steps: How many steps to run; by default, until the data ends. A run's limits may end the loop sooner.
            log_num_flops: Log the FLOPs of a step, once.

        Returns:
            The last state, and the outputs of all the steps.
        """
        num_steps = _checks.optional_integer("num_steps", num_steps, minimum=0)
        _datasets.check("dataset", dataset)
        if self._supervisor is None:
            result = self._call_alone(state, dataset, num_steps)
        else:
            result = self._call(self._supervisor, state, dataset, num_steps)
        if log_num_flops:
            StepProgram.of(self._step).counters.log_flops()
        return result

    def _call(
        self, supervisor: Supervisor, state: State, dataset: Dataset, num_steps: int | None
    ) -> tuple[State, Outputs]:
        start = supervisor.begin(self._loop_state, state, dataset)
        if isinstance(start, Outputs):
            return state, start
        began = start.progress.began
        steps = start.limits.loop_length(began, num_steps)
        if steps is not None:
            steps = max(0, steps - (supervisor.keeper.clock.steps - began.steps))
        if start.stream is not None:
            dataset = self._training_data(supervisor, start, start.stream, dataset)
        with self._starting(start):
            state, outputs = self._with_hooks(supervisor, start, state, dataset, steps)
        supervisor.end(self._loop_state, state, outputs, was_idle=num_steps == 0)
        return state, outputs

    @contextlib.contextmanager
    def _starting(self, start: Start) -> Iterator[None]:
        """Within this block, `run` goes on from `start`, and begins with the batches that were read ahead."""
        with contextlib.ExitStack() as stack:
            if start.stream is not None:
                self._feed = stack.enter_context(start.stream.lent_to(self._loop_state, lambda: Feed(self._tuning)))
            self._start = start
            self._has_used_start = False
            try:
                yield
            finally:
                self._start = None

    def _run_steps(
        self, supervisor: Supervisor, state: State, dataset: Dataset, num_steps: int | None
    ) -> tuple[State, Outputs]:
        self._show_state_to_hooks(supervisor)
        fresh = LoopProgress(supervisor.keeper.clock, Accumulator())
        start = self._start or Start(fresh)
        if self._has_used_start:  # An override calls `run` more than once.
            start = start._replace(progress=fresh)
        self._has_used_start = True
        feed = self._feed if self._feed and start.stream is not None else Feed(self._tuning)
        return self._runner.run(supervisor, start, feed, state, dataset, num_steps)

    def _training_data(self, supervisor: Supervisor, start: Start, stream: Stream, dataset: Dataset) -> Dataset:
        """An iterator may be one that reads from the stream, such as `map(augment, stream)`."""
        if dataset is stream and _overrides.overrides(self, Loop, "begin", "run"):
            return HookData(supervisor, start, stream, StepProgram.of(self._step))
        return dataset

    # Alone.

    def _call_alone(self, state: State, dataset: Dataset, num_steps: int | None) -> tuple[State, Outputs]:
        if self._loop_state.may_roll_back:
            raise ValueError(
                "A rollback takes the data back too, which a loop that is used alone cannot. Put the loop into "
                "an `OuterLoop`, or into a `RunContext` with a `Stream`."
            )
        trains = self._loop_state.info.trains
        clock = self._clock_at(state)
        self._loop_state.align_schedules(clock, has_jumped=clock.steps != self._lone_clock.steps)
        length = _datasets.length_of(dataset) if num_steps is None else num_steps
        expected_steps = clock.steps + length if trains and length else None
        alone = Standalone(self._loop_state.actions, state, clock, self._coordinator_for(state))
        running = alone.running(
            train_loop=self.name if trains else None,
            expected_steps=expected_steps,
            eval_weights=self._loop_state.eval_weights,
            find_spoilt=self._loop_state.findings,
        )
        try:
            with running, self.supervised_by(alone):
                state, outputs = self._call(alone, state, dataset, num_steps)
        finally:
            self._lone_clock = alone.keeper.clock
            self._lone_clock_time = time.monotonic()
        if alone.keeper.stop_request:
            raise alone.keeper.stop_request.with_result(state, outputs)
        return state, outputs

    def _clock_at(self, state: State) -> Clock:
        clock = self._lone_clock
        step = _states.step_of(state)
        idle = 0.0 if self._lone_clock_time is None else time.monotonic() - self._lone_clock_time
        return dataclasses.replace(clock, steps=clock.steps if step is None else step, seconds=clock.seconds + idle)

    def _coordinator_for(self, state: State) -> Coordinator:
        return Coordinator(enabled=Coordinator().active and self._loop_state.info.spans_processes(state))

    # Hooks and actions.

    def _show_state_to_hooks(self, supervisor: Supervisor) -> None:
        """It comes before each loop's steps, so it also covers a state that the last loop's `end` has kept."""
        ownership = supervisor.actions.ownership
        if ownership.owns_any and _overrides.overrides(self, Loop, *_HOOKS):
            ownership.show_to(self, *_HOOKS)

    def _with_hooks(
        self, supervisor: Supervisor, start: Start, given: State, dataset: Dataset, steps: int | None
    ) -> tuple[State, Outputs]:
        loop = self._loop_state
        trains = loop.info.trains
        keeper = supervisor.keeper
        stats = LoopStats(loop.info, supervisor.timer, keeper.clock)
        self._show_state_to_hooks(supervisor)
        if start.progress.is_resumed:
            # The state went through `begin` before the restart, but the dataset did not.
            state = given
            _, data = _results.pair(self.begin(_states.frozen(given)(), dataset), "`begin`", "(state, dataset)")
        else:
            self.loop_count += 1
            wants_stop = self._run_actions(supervisor, loop.begin_actions, given, None)
            if keeper.synchronize(wants_stop) and trains:
                self.loop_count -= 1
                return given, Outputs(name=self.name, step=keeper.clock.steps)
            state, data = _results.pair(self.begin(given, dataset), "`begin`", "(state, dataset)")
            settle_first_epoch(supervisor, start)

        with supervisor.timer.timing("steps" if trains else "eval"):
            state, outputs = self._with_rollback(supervisor, start, state, data, steps, dataset)
        keeper.synchronize()
        has_asked_stream = start.stream is not None and steps != 0
        if trains and keeper.clock.steps == start.progress.began.steps and (keeper.stop_request or has_asked_stream):
            self.loop_count -= 1
            return given, outputs

        outputs.trains = trains
        outputs.clock = keeper.clock
        stats.write_to(outputs, keeper.clock)
        ended, entries = _results.pair(self.end(state, outputs), "`end`", "(state, outputs)")
        if entries is not outputs:
            outputs = outputs.with_entries(_checked_entries("`end`", entries))
        if self._evaluates and ended is state:
            ended = given
        elif self._evaluates and ended is not given:
            loop.warn_once(
                "`end` of the eval loop %r changed the state. Its actions see that, but training does not: "
                "override `end` of the train loop instead."
            )
        keeper.synchronize(self._run_actions(supervisor, loop.end_actions, ended, outputs))
        stats.write_to(outputs, keeper.clock)
        return given if self._evaluates else ended, outputs

    def _run_actions(self, supervisor: Supervisor, actions: ActionList, state: State, outputs: Outputs | None) -> bool:
        return not self._loop_state.is_muted and supervisor.actions.run_due(actions, state, outputs, self.loop_count)

    def _with_rollback(
        self, supervisor: Supervisor, start: Start, state: State, data: Dataset, steps: int | None, given: Dataset
    ) -> tuple[State, Outputs]:
        try:
            return self._call_run_hook(supervisor, start, state, data, steps, given)
        except NonFiniteError as error:
            if not self._loop_state.info.rolls_back or error.cause == "parameters":
                raise
            accumulator = start.progress.accumulator
            outputs = accumulator.outputs(self.name, start.progress.began.steps + accumulator.num_steps)
            raise recovery.rollback_for(
                error, self._max_rollbacks, self._loop_state.end_actions.actions, outputs
            ) from error

    def _call_run_hook(
        self, supervisor: Supervisor, start: Start, state: State, data: Dataset, steps: int | None, given: Dataset
    ) -> tuple[State, Outputs]:
        """Calls `run`. For an override that takes the steps by itself, keeps the clock and the guard."""
        keeper = supervisor.keeper
        before = keeper.clock.steps
        if self._guard and _overrides.overrides(self, Loop, "run"):
            self._guard.begin(StateHandle.of(state), StepProgram.of(self._step))
        state, result = _results.pair(self.run(state, data, steps), "`run`", "(state, outputs)")
        counts = given.counts if isinstance(given, HookData) else []
        tokens = given.tokens if isinstance(given, HookData) else 0
        has_moved = keeper.clock.steps != before
        is_manual = self._loop_state.info.trains and not has_moved and _overrides.overrides(self, Loop, "run")
        if is_manual:
            _hook_data.catch_up_with(supervisor, start.stream, state, Counts(len(counts), sum(counts), tokens))
        outputs = result
        if not isinstance(result, Outputs):
            outputs = Outputs(
                _checked_entries("`run`", result),
                name=self.name,
                step=keeper.clock.steps,
                num_steps=keeper.clock.steps - before,
                num_examples=sum(counts),
                counts=counts or None,
                num_tokens=tokens,
            )
        if is_manual and self._guard:
            self._guard.check_outputs(outputs, before)
            self._guard.check_state(StateHandle.of(state), StepProgram.of(self._step), keeper.clock.steps)(True)
        return state, outputs


def _checked_donate(donate: bool | str, program: StepProgram, evaluates: bool) -> Donate:
    if isinstance(donate, str):
        if donate != "auto":
            raise ValueError(f'`donate` must be "auto", True or False; got {donate!r}.')
        return "auto"
    if donate and program.fn is None:
        raise ValueError("`donate=True` needs a step that the loop compiles. Wrap it in `FunctionStep`.")
    if donate and evaluates:
        raise ValueError("An eval loop returns the state it was given, so it cannot donate it. Drop `donate`.")
    return bool(donate)


def _checked_steps_per_call(steps_per_call: int | str) -> int | None:
    if isinstance(steps_per_call, str):
        _checks.one_of("steps_per_call", steps_per_call, ["auto"])
        return None
    return _checks.integer("steps_per_call", steps_per_call)


def _checked_entries(who: str, outputs: object) -> Mapping[str, Any] | None:
    if not isinstance(outputs, Mapping | None):
        raise TypeError(f"{who} must return its outputs as a dict; it returned a {type(outputs).__name__}.")
    return outputs
