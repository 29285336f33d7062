"""Traces chosen steps with JAX's profiler."""

import atexit

import jax
from absl import logging

from jaxloop import distributed
from jaxloop._util import _checks, _paths
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.types import Run, State


class ProfileAction(Action):
    """Traces the `num_steps` training steps that follow `start_step`, in process 0, for TensorBoard or Perfetto.

    Attach it to the train loop. The loop's phases are marked in the trace, as `jaxloop/input` and so on.
    """

    def __init__(self, directory: _paths.PathLike, start_step: int, num_steps: int) -> None:
        super().__init__()
        self._directory = _paths.resolve("directory", directory)
        self._first = _checks.integer("start_step", start_step, minimum=0)
        self._last = self._first + _checks.integer("num_steps", num_steps)
        self._is_on = False
        _paths.make_directory(self._directory)

    def on_run_begin(self, run: Run) -> None:
        """Asks the loop to pause at both ends."""
        if run.clock.steps < self._last:
            run.call_at(self._first, self._start)
            run.call_at(self._last, self._stop)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        pass

    def on_run_end(self, run: Run) -> None:
        """Writes a trace that is under way, unless the loop is used alone and may be called again."""
        if run.limits or run.stop_reason != "completed":
            self._stop()
        if run.stop_reason and run.limits and run.clock.steps <= self._first:
            logging.warning(
                "The run ended at step %d, so there is no profile from step %d.", run.clock.steps, self._first
            )

    def _start(self) -> None:
        if distributed.is_main() and not self._is_on:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would itself be most of the profile.
            jax.profiler.start_trace(
                str(self._directory), create_perfetto_trace=_paths.is_local(self._directory), profiler_options=options
            )
            self._is_on = True
            atexit.register(self._stop)

    def _stop(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
