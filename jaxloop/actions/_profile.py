"""Traces chosen steps with JAX's profiler."""

import atexit

import jax
from absl import logging

from jaxloop import distributed
from jaxloop._storage import _files, _paths
from jaxloop._util import _checks, _copies
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.types import Run, State


class ProfileAction(Action):
    """Traces a range of training steps in process 0, for TensorBoard or Perfetto.

    Attach it to the train loop. The loop's phases are marked in the trace, as `jaxloop/input` and so on.

    It cannot write to S3.

    Args:
        directory: Where the trace is written.
        start_step: The trace begins once this many steps are done.
        num_steps: How many steps to trace.
    """

    keeps_state = False

    def __init__(self, directory: _paths.PathLike, start_step: int, num_steps: int) -> None:
        super().__init__()
        self._directory = _paths.resolve("directory", directory)
        if _paths.scheme(self._directory) not in (None, "gs"):
            raise ValueError(f"JAX's profiler cannot write to {self._directory}. Give it a local directory, or gs://.")
        self._start_step = _checks.integer("start_step", start_step, minimum=0)
        self._stop_step = self._start_step + _checks.integer("num_steps", num_steps)
        self._is_tracing = False
        _files.prepare(self._directory)

    __getstate__ = _copies.resetting(_is_tracing=False)

    def on_run_begin(self, run: Run) -> None:
        """Schedules the start and the end of the trace."""
        if run.clock.steps < self._stop_step:
            run.call_at(self._start_step, self._start_trace)
            run.call_at(self._stop_step, self._stop_trace)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        pass

    def on_run_end(self, run: Run) -> None:
        """Writes an unfinished trace.

        If a run without limits has completed, such as one call of a loop that is used alone, the trace stays open
        for the next run. It is written when the program exits, at the latest.
        """
        may_continue = not run.limits and run.stop_reason == "completed"
        if not may_continue:
            self._stop_trace()
        if run.stop_reason and run.limits and run.clock.steps <= self._start_step:
            logging.warning(
                "The run ended at step %d, so there is no profile from step %d.", run.clock.steps, self._start_step
            )

    def _start_trace(self) -> None:
        if self._is_tracing or not distributed.is_main():
            return
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing every Python call would itself be most of the profile.
        jax.profiler.start_trace(
            str(self._directory),
            create_perfetto_trace=_paths.is_local(self._directory),
            profiler_options=options,
        )
        self._is_tracing = True
        atexit.register(self._stop_trace)

    def _stop_trace(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
