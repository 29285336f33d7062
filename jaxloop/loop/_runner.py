"""Sets up the pipeline for one run of a loop: its executor, its feed and its monitors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax

from jaxloop._adapt import _datasets
from jaxloop._jaxpr import _peaks
from jaxloop._util import _settings
from jaxloop.loop._component import Component
from jaxloop.loop._executor import Executor
from jaxloop.loop._feed import Feed
from jaxloop.loop._fused import FusedExecutor
from jaxloop.loop._guard import NonFiniteGuard
from jaxloop.loop._hook_data import watched
from jaxloop.loop._lockstep import Lockstep
from jaxloop.loop._monitors import monitors_for
from jaxloop.loop._pipeline import Pipeline
from jaxloop.loop._stepwise import StepwiseExecutor
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.run import LoopProgress, RunContext
from jaxloop.step import BaseStep, StepProgram
from jaxloop.types import Batch, Dataset, Output, State

StepLike = BaseStep | Callable[[State, Batch], tuple[State, Output | None]]


class Runner:
    """What `Loop.run` does unless it is overridden. It keeps the executors from one run of the loop to the next."""

    def __init__(
        self,
        step: StepLike,
        component: Component,
        *,
        steps_per_call: int | None,
        guard: NonFiniteGuard | None,
        peak_flops: float | None,
    ) -> None:
        self._step = step
        self._component = component
        self._steps_per_call = steps_per_call
        self._guard = guard
        self._peak_flops = peak_flops
        self._executors: dict[bool, Executor] = {}
        self._next_progress: LoopProgress | None = None
        self._feed: Feed | None = None

    @contextlib.contextmanager
    def continuing(self, run: RunContext, progress: LoopProgress) -> Iterator[None]:
        """Within this block, `run` adds to `progress`, and starts with the batches that were read ahead.

        These cannot be its arguments, because it is reached through `Loop.run`, which users override.
        """
        with contextlib.ExitStack() as stack:
            if run.data is not None:
                self._feed = stack.enter_context(run.data.lent_to(self._component, Feed))
                self._component.note_feed(self._feed)
            self._next_progress = progress
            try:
                yield
            finally:
                self._next_progress = None
                self._feed = None

    def run(self, run: RunContext, state: State, dataset: Dataset, num_steps: int | None) -> tuple[State, Outputs]:
        """Takes `num_steps` steps; if that is None, goes on until the data ends or a monitor ends the loop."""
        component = self._component
        progress = self._next_progress or LoopProgress(run.clock, Accumulator())
        self._next_progress = None
        steps = math.inf if num_steps is None else num_steps
        tokens = 0
        if steps:
            executor = self._executor()
            if executor.program.has_host_hooks:
                run.ownership.show_to(self._step, "__call__", "begin", "end")
            lockstep = self._lockstep(run, executor)
            feed = self._feed or Feed()
            pipeline = Pipeline(
                executor,
                feed,
                run,
                progress,
                monitors_for(component, executor.program, run, progress, lockstep is not None),
                updater=component.updater,
                trains=component.trains,
                lockstep=lockstep,
                guard=self._guard,
                peak_flops=self._peak_of_all_devices,
            )
            with run.coordinator.guard(), self._reading(feed, run, dataset, executor, steps):
                state = pipeline.run(state, steps)
            tokens = pipeline.tokens_done
            if run.keeps_state and pipeline.steps_done and component.trains:
                run.ownership.release()
            if component.trains and pipeline.steps_done and executor.program.end_actions.actions:
                component.note_last_step(
                    functools.partial(progress.accumulator.last_step, component.name, run.clock.steps)
                )
            if not (component.trains and (run.stop_request or run.data is not None)):
                self._check_length(run, pipeline.steps_done, num_steps)
        outputs = progress.accumulator.outputs(component.name, run.clock.steps)
        # A train loop may have begun before a restart.
        outputs.num_tokens = run.clock.tokens - progress.began.tokens if component.trains else tokens
        return state, outputs

    @functools.cached_property
    def _peak_of_all_devices(self) -> float | None:
        partitioner = StepProgram.of(self._step).partitioner
        mesh = partitioner.mesh if partitioner else None
        devices = [jax.local_devices()[0]] if mesh is None else list(mesh.devices.flat)
        peak = self._peak_flops or _peaks.flops_of(devices[0].device_kind)
        return peak and peak * len(devices)

    def _executor(self) -> Executor:
        """Returns the executor of the last call, unless the step or the debug settings have changed."""
        program = StepProgram.of(self._step)
        fuses = program.unfused_reason is None and not _settings.is_debugging()
        executor = self._executors.get(fuses)
        if executor is not None and (program.fn is None or executor.program.cache is program.cache):
            return executor
        placement = program.partitioner.make_placement() if fuses and program.partitioner else None
        if placement is None:
            executor = StepwiseExecutor(program)
        else:
            executor = FusedExecutor(program, placement, self._steps_per_call, self._guard is not None)
        self._executors[fuses] = executor
        # A plain function is plainly not compiled, and `steps_per_call=1` asks for this.
        if program.unfused_reason and program.partitioner is not None and self._steps_per_call != 1:
            self._component.warn_once(
                "The steps of the loop %r are not fused, so small ones run many times slower: %s. "
                "If that is intended, pass `steps_per_call=1`.",
                program.unfused_reason,
            )
        return executor

    def _lockstep(self, run: RunContext, executor: Executor) -> Lockstep | None:
        program = executor.program
        trains = self._component.trains
        is_local = program.fn is not None and program.partitioner and not program.partitioner.spans_processes()
        if not run.coordinator.active or (is_local and not trains):
            return None
        return Lockstep(executor, run.coordinator, trains)

    def _reading(
        self, feed: Feed, run: RunContext, dataset: Dataset, executor: Executor, steps: float
    ) -> contextlib.AbstractContextManager[None]:
        stream = run.data if self._component.trains else None
        if stream is not None and dataset is stream:
            # What is read past this loop's end stays with the stream, for the next loop.
            return feed.reading(stream, executor, steps=run.left("steps"), stream=stream, **_amounts_left(run))
        with run.timer.timing("input"):  # A signal may break into the wait for input.
            iterable = _datasets.opened(dataset)
        has_an_end = steps < math.inf or (self._component.trains and (run.limits or run.loop_ends))
        if not has_an_end and getattr(iterable, "is_endless", False) is True:
            raise ValueError("The dataset repeats without end. Give `num_steps`, or use `repeat=False`.")
        with run.timer.timing("input"):
            iterator = iter(iterable)
        if stream is None:
            return feed.reading(iterator, executor, steps=steps)
        if run.monitors.use_snapshots or run.rolls_back:
            before = stream.read_position if feed.has_waiting else stream.position
            iterator = watched(iterator, stream, before, self._component, run.rolls_back)
        return feed.reading(iterator, executor, steps=steps, stream=stream, **_amounts_left(run))

    def _check_length(self, run: RunContext, done: int, asked: int | None) -> None:
        if not done:
            raise ValueError(
                f"The loop {self._component.name!r} got no batches: its dataset is empty, or an iterator that is "
                "already spent. To read data more than once, pass a list, a loader, or a function that returns an "
                "iterator."
            )
        has_other_ends = self._component.trains and (run.limits or run.loop_ends)
        if asked is not None and done < asked and not has_other_ends:
            self._component.warn_once("The data of the loop %r ended after %d of %d steps.", done, asked)


def _amounts_left(run: RunContext) -> dict[str, float]:
    return {unit: run.left(unit) for unit in ("examples", "tokens")}
