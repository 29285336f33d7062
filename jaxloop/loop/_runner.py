"""Sets up the engine and the driver for one run of a loop."""

import functools
import math
from collections.abc import Callable, Iterator

import jax

from jaxloop._adapt import _datasets
from jaxloop._engine import (
    CompiledExecutor,
    Donate,
    Donation,
    Executor,
    Feed,
    Lockstep,
    Pipeline,
    StateHandle,
    StepwiseExecutor,
    Tuning,
)
from jaxloop._jaxpr import _peaks
from jaxloop._state import _footprint
from jaxloop._util import _copies, _settings
from jaxloop.errors import NonFiniteError
from jaxloop.loop import _postmortem
from jaxloop.loop._driver import Driver
from jaxloop.loop._guard import NonFiniteGuard
from jaxloop.loop._hook_data import watched
from jaxloop.loop._horizon import Horizon
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._reading import Reading
from jaxloop.loop._supervisor import Start, Supervisor
from jaxloop.outputs import Outputs
from jaxloop.step import BaseStep, StepProgram
from jaxloop.types import Batch, Dataset, Output, State

StepLike = BaseStep | Callable[[State, Batch], tuple[State, Output | None]]


class Runner:
    """What `Loop.run` does unless it is overridden. It keeps the executors from one run of the loop to the next."""

    def __init__(
        self,
        step: StepLike,
        loop: LoopState,
        guard: NonFiniteGuard | None,
        tuning: Tuning,
        *,
        steps_per_call: int | None,
        donate: Donate,
        peak_flops: float | None,
    ) -> None:
        self._step = step
        self._loop = loop
        self._guard = guard
        self._tuning = tuning
        self._steps_per_call = steps_per_call
        self._donate = donate
        self._peak_flops = peak_flops
        self._executors: dict[tuple[bool, bool], Executor] = _copies.Cache()

    def run(
        self, supervisor: Supervisor, start: Start, feed: Feed, state: State, dataset: Dataset, num_steps: int | None
    ) -> tuple[State, Outputs]:
        """Takes `num_steps` steps; if that is None, goes on until the data ends or a limit is met."""
        tokens = 0
        if num_steps != 0:
            with supervisor.keeper.coordinator.guard():
                state, tokens = self._drive(supervisor, start, feed, state, dataset, num_steps)
        clock = supervisor.keeper.clock
        outputs = start.progress.accumulator.outputs(self._loop.name, clock.steps)
        # A train loop may have begun before a restart.
        outputs.num_tokens = clock.tokens - start.progress.began.tokens if self._loop.info.trains else tokens
        return state, outputs

    def _drive(
        self, supervisor: Supervisor, start: Start, feed: Feed, state: State, dataset: Dataset, num_steps: int | None
    ) -> tuple[State, int]:
        pipeline = self._pipeline(supervisor, start, feed, state)
        executor = pipeline.executor
        if self._guard:
            self._guard.begin(pipeline.state, executor.program, executor.buffers(pipeline.state))
        steps = math.inf if num_steps is None else num_steps
        horizon = Horizon(supervisor, start, executor.program, trains=self._loop.info.trains, num_steps=steps)
        iterator, is_fixed = self._opened(supervisor, start, feed, dataset, has_length=num_steps is not None)
        reading = Reading(
            pipeline,
            horizon,
            supervisor,
            stream=start.stream,
            is_fixed=is_fixed,
            may_read_next_loop=start.may_read_next_loop and dataset is start.stream,
        )
        driver = Driver(self._loop, supervisor, start, pipeline, horizon, reading, self._guard, self._peak_of_devices)
        steps_before = supervisor.keeper.clock.steps
        may_overwrite_first = self._donate is True or supervisor.actions.ownership.owns_any
        try:
            with feed.reading(iterator, executor, start.stream):
                state = driver.run()
        except NonFiniteError as error:
            if error.finding is None or executor.program.fn is None or not driver.recent_calls:
                raise
            directory = None if self._loop.info.rolls_back else supervisor.actions.save_dir
            meant = self._guard.meant if self._guard else ()
            explained = _postmortem.explained(error, executor, driver.recent_calls, steps_before, meant, directory)
        except Exception as error:
            copies = 0 if may_overwrite_first and self._donate is not False else executor.rewritten_bytes
            _footprint.explain(error, pipeline.state.peek, lambda: {**executor.working_bytes(), "copies": copies})
            raise
        else:
            self._note_end(supervisor, start, pipeline.steps_dispatched, num_steps)
            return state, driver.tokens
        raise explained

    def _pipeline(self, supervisor: Supervisor, start: Start, feed: Feed, state: State) -> Pipeline:
        executor = self._executor(self._loop.uses_same_keys(start.is_ranked))
        program = executor.program
        actions = supervisor.actions
        if program.has_host_hooks:
            actions.ownership.show_to(self._step, "__call__", "begin", "end")
        donation = Donation(
            executor,
            self._donate,
            actions.ownership,
            self._tuning,
            may_replay=not supervisor.keeper.coordinator.active,
            has_short_calls=program.end_actions.has_each_run() and not actions.may_keep_state(program.end_actions),
        )
        first = start.last_state.followed_by(state) if start.last_state else StateHandle.of(state)
        return Pipeline(executor, feed, first, donation, self._lockstep(supervisor, executor), self._tuning)

    @functools.cached_property
    def _peak_of_devices(self) -> float | None:
        partitioner = self._loop.info.program.partitioner
        mesh = partitioner.mesh if partitioner else None
        devices = [jax.local_devices()[0]] if mesh is None else list(mesh.devices.flat)
        peak = self._peak_flops or _peaks.flops_of(devices[0].device_kind)
        return peak and peak * len(devices)

    def _executor(self, same_keys: bool) -> Executor:
        """Returns the executor of the last call, unless the step or the debug settings have changed."""
        program = StepProgram.of(self._step)
        if same_keys:
            program = program.with_same_keys()
        is_debugging = _settings.is_debugging()
        executor = self._executors.get((is_debugging, same_keys))
        if executor is not None and (program.fn is None or _is_same_step(executor.program, program)):
            return executor
        placement = None
        if program.partitioner and program.unfused_reason is None and not is_debugging:
            placement = program.partitioner.make_placement()
        if placement is None:
            executor = StepwiseExecutor(program, self._tuning, is_debugging)
        else:
            executor = CompiledExecutor(program, self._tuning, placement, self._steps_per_call)
        self._executors[is_debugging, same_keys] = executor
        # A plain function is plainly not compiled, and `steps_per_call=1` asks for this.
        if program.unfused_reason and program.partitioner is not None and self._steps_per_call != 1:
            self._loop.warn_once(
                "The steps of the loop %r are not fused, so small ones run many times slower: %s. "
                "If that is intended, pass `steps_per_call=1`.",
                program.unfused_reason,
            )
        return executor

    def _lockstep(self, supervisor: Supervisor, executor: Executor) -> Lockstep | None:
        coordinator = supervisor.keeper.coordinator
        if not coordinator.active:
            return None
        program = executor.program
        trains = self._loop.info.trains
        is_local = program.fn is not None and program.partitioner and not program.partitioner.spans_processes()
        return None if is_local and not trains else Lockstep(executor, coordinator, trains)

    def _opened(
        self, supervisor: Supervisor, start: Start, feed: Feed, dataset: Dataset, *, has_length: bool
    ) -> tuple[Iterator[Batch], bool]:
        """Returns an iterator over the dataset, and whether that is fixed."""
        stream = start.stream
        if stream is not None and dataset is stream:
            return stream, stream.is_fixed
        with supervisor.timer.timing("input"):  # A signal may break into the wait for input.
            iterable = _datasets.opened(dataset)
            if not (has_length or start.limits) and _datasets.is_endless(iterable):
                raise ValueError("The dataset repeats without end. Give `num_steps`, or use `repeat=False`.")
            iterator = iter(iterable)
        if stream is not None and start.checks_position:
            before = stream.read_position if feed.has_waiting else stream.position
            iterator = watched(iterator, stream, before, self._loop, start.needs_one_batch_a_step)
        return iterator, _datasets.is_fixed(dataset) or _datasets.is_fixed(iterable)

    def _note_end(self, supervisor: Supervisor, start: Start, done: int, asked: int | None) -> None:
        loop = self._loop
        if loop.info.trains and done and loop.info.program.end_actions.actions:
            steps = supervisor.keeper.clock.steps
            loop.note_last_step(functools.partial(start.progress.accumulator.last_step, loop.name, steps))
        if loop.info.trains and (supervisor.keeper.stop_request or start.stream is not None):
            return
        if not done:
            raise ValueError(
                f"The loop {loop.name!r} got no batches: its dataset is empty, or an iterator that is already spent. "
                "To read data more than once, pass a list, a loader, or a function that returns an iterator."
            )
        if asked is not None and done < asked and not start.limits:
            loop.warn_once("The data of the loop %r ended after %d of %d steps.", done, asked)


def _is_same_step(old: StepProgram, new: StepProgram) -> bool:
    return old.cache is new.cache and old.unfused_reason == new.unfused_reason
