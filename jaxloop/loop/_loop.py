"""The loop that runs a step N times."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxloop._adapt import _datasets, _google, _overrides, _results
from jaxloop._state import _states
from jaxloop._util import _checks, _repr
from jaxloop.actions import ActionList
from jaxloop.loop._component import Component
from jaxloop.loop._guard import NonFiniteGuard
from jaxloop.loop._hook_data import HookData
from jaxloop.loop._runner import Runner, StepLike
from jaxloop.loop._stats import LoopStats
from jaxloop.outputs import Outputs
from jaxloop.run import LoopComponent, RunContext, Snapshot
from jaxloop.schedule import Clock
from jaxloop.step import StepProgram
from jaxloop.types import ActionLike, Dataset, State

_HOOKS = ("begin", "run", "end", "__call__")


class Loop:
    """Runs a step over a dataset, several steps to a compiled call, and gathers the outputs.

    Args:
        step: A `Step` or `FunctionStep`; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each run of the loop.
        end_actions: Called after each run, with its `Outputs`.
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
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"`step` must be a step, or a function of a state and a batch; got {step!r:.80}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"`name` must be a string that is not empty; got {name!r}.")
        program = StepProgram.of(step)
        if not isinstance(donate, str):
            donate = bool(donate)
        elif donate != "auto":
            raise ValueError(f'`donate` must be "auto", True or False; got {donate!r}.')
        if donate is True and program.fn is None:
            raise ValueError("`donate=True` needs a step that the loop compiles. Wrap it in `FunctionStep`.")
        if donate is True and evaluates:
            raise ValueError("An eval loop returns the state it was given, so it cannot donate it. Drop `donate`.")
        self._step = step
        self._evaluates = evaluates
        most_steps_per_call = None
        if isinstance(steps_per_call, str):
            _checks.one_of("steps_per_call", steps_per_call, ["auto"])
        else:
            most_steps_per_call = _checks.integer("steps_per_call", steps_per_call)
        self._guard = None
        if _checks.one_of("on_nonfinite", on_nonfinite, ("raise", "warn", "rollback", "ignore")) != "ignore":
            most = _checks.integer("max_rollbacks", max_rollbacks, minimum=0)
            self._guard = NonFiniteGuard(on_nonfinite == "warn", most if on_nonfinite == "rollback" else None)
        if peak_flops is not None:
            peak_flops = _checks.positive("peak_flops", peak_flops)
        self._component = Component(
            name or "loop",
            program,
            ActionList("begin_actions", begin_actions),
            ActionList("end_actions", end_actions),
            trains=program.trains and not evaluates,
            donate=donate,
            rolls_back=on_nonfinite == "rollback",
        )
        self._runner = Runner(
            step, self._component, steps_per_call=most_steps_per_call, guard=self._guard, peak_flops=peak_flops
        )
        # The clock of a loop that is used alone goes on from call to call.
        self._lone_clock = Clock()
        self._lone_clock_time: float | None = None

    def __repr__(self) -> str:
        return _repr.of(self, name=self.name, step=self._step, actions=self._component.actions, runs=self.loop_count)

    @property
    def step(self) -> Any:
        """The step that this loop runs."""
        return self._step

    @property
    def name(self) -> str:
        """The prefix of this loop's metrics."""
        return self._component.name

    @property
    def loop_count(self) -> int:
        """How often the loop has run, the current run included."""
        return self._component.count

    @loop_count.setter
    def loop_count(self, count: int) -> None:
        self._component.set_count(count)

    @functools.cached_property
    def begin_actions(self) -> list[ActionLike]:
        """The actions that are called before each run of the loop."""
        return self._component.begin_actions.actions

    @functools.cached_property
    def end_actions(self) -> list[ActionLike]:
        """Those that are called after it."""
        return self._component.end_actions.actions

    def as_component(self) -> LoopComponent:
        """Returns the side of this loop that a `RunContext` works with."""
        return self._component

    def begin(self, state: State, dataset: Dataset) -> tuple[State, Dataset]:
        """A hook before each run of the loop, after the begin actions. It may change the state and the dataset."""
        return state, dataset

    def end(self, state: State, outputs: Outputs) -> tuple[State, Outputs]:
        """A hook after each run of the loop, before the end actions. It may change the state and the outputs."""
        return state, outputs

    def run(
        self, state: State, dataset: Dataset, num_steps: int | None = None, log_num_flops: bool = False
    ) -> tuple[State, Outputs]:
        """Runs the steps, without the loop's hooks and actions. The arguments are those of a call."""
        result = self._run_steps(state, dataset, num_steps)
        if log_num_flops:
            StepProgram.of(self._step).counters.log_flops()
        return result

    def _run_steps(self, state: State, dataset: Dataset, num_steps: int | None) -> tuple[State, Outputs]:
        run = self._component.run
        if run is None:
            run = RunContext([], clock=self._clock_at(state), shared=self._component.spans_processes(state))
            with run.running(state), self._component.attach(run):
                return self._runner.run(run, state, dataset, num_steps)
        self._show_state_to_hooks(run)
        return self._runner.run(run, state, dataset, num_steps)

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
        run = self._component.run
        if run is None:
            state, outputs = self._call_alone(state, dataset, num_steps)
        elif self._component.trains:
            state, outputs = self._train_in(run, state, dataset, num_steps)
        else:
            state, outputs = self._with_hooks(run, state, dataset, num_steps)
            self._component.note_outputs(outputs)
            run.end_loop(outputs)
        if log_num_flops:
            StepProgram.of(self._step).counters.log_flops()
        return state, outputs

    # Alone.

    def _call_alone(self, state: State, dataset: Dataset, num_steps: int | None) -> tuple[State, Outputs]:
        clock = self._clock_at(state)
        self._align_schedules(clock)
        length = _datasets.length_of(dataset) if num_steps is None else num_steps
        expected_steps = clock.steps + length if self._component.trains and length else None
        run = RunContext([self], clock=clock, expected_steps=expected_steps)
        try:
            with self._component.alone(), run.running(state):
                state, outputs = self._with_hooks(run, state, dataset, num_steps)
                run.stage(state)
        finally:
            self._lone_clock = run.clock
            self._lone_clock_time = time.monotonic()
        if run.stop_request:
            raise run.stop_request.with_result(state, outputs)
        return state, outputs

    def _clock_at(self, state: State) -> Clock:
        clock = self._lone_clock
        step = _states.step_of(state)
        idle = 0.0 if self._lone_clock_time is None else time.monotonic() - self._lone_clock_time
        return dataclasses.replace(clock, steps=clock.steps if step is None else step, seconds=clock.seconds + idle)

    def _align_schedules(self, clock: Clock) -> None:
        """Makes schedules count from here, if the state does not go on from the last call."""
        trains = self._component.trains
        for listed in self._component.action_lists:
            for every in listed.schedules():
                if every.unit == "epochs" or (every.unit in ("examples", "tokens") and not trains):
                    raise ValueError(
                        f"{every} needs the clock of an `OuterLoop` or a `RunContext`. Here, use an integer interval."
                    )
            if clock.steps < listed.last.steps or (trains and clock.steps != self._lone_clock.steps):
                listed.seek(clock, listed.skipped)

    # Training within a run.

    def _train_in(
        self, run: RunContext, state: State, dataset: Dataset, num_steps: int | None
    ) -> tuple[State, Outputs]:
        self._check_data(run, dataset)
        replayed = run.replayed_outputs()
        if replayed is not None:
            return state, replayed
        progress = run.begin_train_loop(state)
        if progress is None:
            return state, Outputs(name=self.name, step=run.clock.steps)

        lengths = [length for length in (num_steps, run.loop_length()) if length is not None]
        steps_before_restart = run.clock.steps - progress.began.steps
        steps = max(0, min(lengths) - steps_before_restart) if lengths else None
        if run.data is not None and dataset is run.data and _overrides.overrides(self, Loop, "begin", "run"):
            dataset = HookData(run, run.data, progress.began, StepProgram.of(self._step))
        with self._runner.continuing(run, progress):
            state, outputs = self._with_hooks(run, state, dataset, steps, progress.is_resumed)

        if run.clock.steps > progress.began.steps:
            self._component.note_outputs(outputs)
            run.end_train_loop(state, outputs)
        elif run.stop_request or num_steps == 0:
            run.end_train_loop(state, None)
        else:
            raise ValueError(f"The loop {self.name!r} ran no step, though there is data left. Check its hooks.")
        return state, outputs

    def _check_data(self, run: RunContext, dataset: Dataset) -> None:
        """An iterator may be one that reads from the stream, such as `map(augment, stream)`."""
        is_foreign = run.data is not None and not isinstance(dataset, Iterator)
        if is_foreign and not _overrides.overrides(self, Loop, "__call__"):
            raise ValueError(
                f"The loop {self.name!r} got a {type(dataset).__name__}, whose position the run cannot save. "
                "Pass it the `Stream` that the `RunContext` was given."
            )

    # Hooks and actions.

    def _show_state_to_hooks(self, run: RunContext) -> None:
        if run.ownership and _overrides.overrides(self, Loop, *_HOOKS):
            run.ownership.show_to(self, *_HOOKS)

    def _with_hooks(
        self, run: RunContext, state: State, dataset: Dataset, steps: int | None, is_resumed: bool = False
    ) -> tuple[State, Outputs]:
        component = self._component
        stats = LoopStats(run, component.trains, component.counts_tokens)
        given_state = state
        given_dataset = dataset
        self._show_state_to_hooks(run)
        if is_resumed:
            # The state went through `begin` before the restart, but the dataset did not.
            _, dataset = _results.pair(self.begin(_states.frozen(state)(), dataset), "`begin`", "(state, dataset)")
        else:
            self.loop_count += 1
            wants_stop = component.run_due(component.begin_actions, state, None, self.loop_count)
            if run.synchronize(wants_stop) and component.trains:
                self.loop_count -= 1
                return state, Outputs(name=self.name, step=run.clock.steps)
            state, dataset = _results.pair(self.begin(state, dataset), "`begin`", "(state, dataset)")

        rolling_back = self._guard.rolling_back(component.review) if self._guard else contextlib.nullcontext()
        with run.timer.timing("steps" if component.trains else "eval"), rolling_back:
            state, outputs = self._call_run_hook(run, state, dataset, steps, given_dataset)
        run.synchronize()
        if component.trains and run.stop_request and not outputs.num_steps:
            self.loop_count -= 1
            return given_state, outputs

        outputs.trains = component.trains
        outputs.clock = run.clock
        outputs.num_members = component.num_members
        stats.write_to(outputs)
        ended_state, entries = _results.pair(self.end(state, outputs), "`end`", "(state, outputs)")
        if entries is not outputs:
            outputs = outputs.with_entries(_checked_entries("`end`", entries))
        seen_state = result = ended_state
        if self._evaluates:
            result = given_state
            if ended_state is state:
                seen_state = given_state
            elif ended_state is not given_state:
                component.warn_once(
                    "`end` of the eval loop %r changed the state. Its actions see that, but training does not: "
                    "override `end` of the train loop instead."
                )
        run.synchronize(component.run_due(component.end_actions, seen_state, outputs, self.loop_count))
        stats.write_to(outputs)
        return result, outputs

    def _call_run_hook(
        self, run: RunContext, state: State, dataset: Dataset, steps: int | None, given_dataset: Dataset
    ) -> tuple[State, Outputs]:
        """Calls `run`. For an override that takes the steps by itself, keeps the clock and the guard."""
        before = run.clock.steps
        state, result = _results.pair(self.run(state, dataset, steps), "`run`", "(state, outputs)")
        counts = given_dataset.counts if isinstance(given_dataset, HookData) else []
        tokens = given_dataset.tokens if isinstance(given_dataset, HookData) else 0
        is_manual = self._component.trains and run.clock.steps == before and _overrides.overrides(self, Loop, "run")
        if is_manual:
            _catch_up_with(run, state, counts, tokens)
        outputs = result
        if not isinstance(result, Outputs):
            outputs = Outputs(
                _checked_entries("`run`", result),
                name=self.name,
                step=run.clock.steps,
                num_steps=run.clock.steps - before,
                num_examples=sum(counts),
                counts=counts or None,
                num_tokens=tokens,
            )
        if is_manual and self._guard:
            self._guard.check_outputs(outputs, before)
            self._guard.check_state(state, StepProgram.of(self._step), run.clock.steps)()
        return state, outputs


def _catch_up_with(run: RunContext, state: State, counts: list[int], tokens: int) -> None:
    """Brings the run to where a hook that took the steps by itself has got to."""
    epochs = None
    if run.data is not None:
        run.data.consume(run.data.read_position)
        epochs = run.data.position.epochs
    step = _states.step_of(state)
    run.advance(len(counts) if step is None else step - run.clock.steps, sum(counts), epochs, tokens=tokens)
    alarms = run.actions.alarms
    request = alarms.poll(run.clock)
    if request:
        alarms.handle(request, lambda: Snapshot(jax.block_until_ready(state), run.clock))


def _checked_entries(who: str, outputs: object) -> Mapping[str, Any] | None:
    if not isinstance(outputs, Mapping | None):
        raise TypeError(f"{who} must return its outputs as a dict; it returned a {type(outputs).__name__}.")
    return outputs
