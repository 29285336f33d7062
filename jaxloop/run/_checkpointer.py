"""Saves a run, and finds the checkpoint from which it goes on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Self

from etils import epath

from jaxloop import checkpoint
from jaxloop._util import _repr
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.distributed import Coordinator
from jaxloop.run import _format
from jaxloop.run._monitor import MonitorHooks, RunView
from jaxloop.run._resumer import Resumer
from jaxloop.run._run_saver import RunSaver
from jaxloop.run._run_tracer import RunTracer
from jaxloop.run._save_schedule import SaveSchedule
from jaxloop.run._snapshot_store import SnapshotStore
from jaxloop.schedule import Clock, Interval
from jaxloop.types import Request, Snapshot, State


class Checkpointer:
    """Saves snapshots in the background, and loads the newest one that is whole.

    As a monitor of a `RunContext`, it saves on the spec's interval, at each new best, on request, at the end, and on
    the way out of a signal or an error. Alone, call `save` yourself, within a `with` block or before `close()`.
    In a job of several processes, all of them must make the same calls.

    Args:
        spec: Where and when to save, and what to keep.

    Example:
        >>> import jaxloop as jl
        >>> with jl.Checkpointer(jl.CheckpointSpec("checkpoints")) as saver:
        ...     saver.save(jl.run.Snapshot({"weight": 0.5}, jl.schedule.Clock(steps=7)))
        >>> snapshot = saver.load(like={"weight": 0.0})
        >>> snapshot.clock.steps, float(snapshot.state["weight"])
        (7, 0.5)
    """

    spans_processes = True
    keeps_state = False

    def __init__(self, spec: CheckpointSpec) -> None:
        if not isinstance(spec, CheckpointSpec):
            raise TypeError(f"`spec` must be a `CheckpointSpec(directory)`; got {spec!r}.")
        self._spec = spec
        self._store = SnapshotStore(spec)
        self._resumer = Resumer(spec, self._store)
        self._schedule = SaveSchedule(spec, Clock())
        self._saver: RunSaver | None = None

    def __repr__(self) -> str:
        return _repr.of(self, directory=self.directory, interval=self.interval)

    @property
    def directory(self) -> epath.Path:
        """Where the checkpoints are."""
        return self._store.directory

    @property
    def interval(self) -> Interval | None:
        """When it saves by itself; None if it only restores, or if a `CheckpointAction` says when."""
        return self._schedule.interval

    @property
    def uses_snapshots(self) -> bool:
        """Whether it saves in this run. That is settled once the actions' `on_run_begin` have been called."""
        return self._schedule.saves

    @property
    def needs_frozen(self) -> bool:
        """Whether `load` needs a state that holds the frozen weights, and not only their shapes."""
        return not self._spec.save_frozen

    def note_given(self, state: State) -> None:
        """Internal. Notes the weights that the script gives, if `load` is to get only their shapes."""
        self._resumer.note_given(state)

    def can_load(self) -> bool:
        """Whether there is a checkpoint to resume, or a `start_from`."""
        return self._resumer.can_load()

    def load(self, like: State, step: int | None = None, *, min_step: int = 0, donate: bool = False) -> Snapshot | None:
        """Returns a saved snapshot, or None if there is none.

        Args:
            like: A state with the same leaves, which gives the types and the shardings.
            step: The step to load. By default it is the newest that is whole, and damaged ones after it are moved away.
            min_step: Return None unless there is a checkpoint of this step or a later one.
            donate: You give up `like`. If it is untrained, its arrays may be freed before the newest step is read.

        While the directory has no checkpoint, the newest is the spec's `start_from`.
        A constant of `optax.inject_hyperparams` that is not what the run began with comes from `like`, with a warning.
        """
        snapshot = self._resumer.load(like, step, min_step=min_step, donate=donate)
        if snapshot is not None:
            self._schedule.note_save(snapshot.clock)
        return snapshot

    def follow(self, like: State) -> Iterator[Snapshot]:
        """Yields each checkpoint of a run in another process, for evaluation, until that run ends. It only reads."""
        for restored in checkpoint.follow(self._spec, like):
            yield _format.decode(restored)

    def save(self, snapshot: Snapshot, metrics: Mapping[str, float] | None = None) -> None:
        """Starts to save, once the save before has finished.

        Args:
            snapshot: What to save, under the step of its clock.
            metrics: The values among which the spec's `best` is looked up.
        """
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"`snapshot` must be a `run.Snapshot(state, clock)`; got a {type(snapshot).__name__}. "
                "For a bare state, use `checkpoint.save`."
            )
        saved_as = "milestone" if self._schedule.is_milestone(snapshot.clock) else None
        with Coordinator().guard():
            self._store.save(snapshot, dict(metrics or {}), donated=True, saved_as=saved_as)
        self._schedule.note_save(snapshot.clock)

    def wait(self) -> None:
        """Returns once every save is whole on disk. Raises the error of one that failed."""
        self._store.wait()

    def close(self) -> None:
        """Waits for the saves, and frees the directory. The checkpointer can be used again."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def attach(self, run: RunView) -> Iterator[MonitorHooks]:
        """Holds the directory for the length of a run, and marks the run's end there for followers."""
        self._schedule = SaveSchedule(self._spec, run.clock())
        tracer = RunTracer(self._spec, self._store, self._resumer, run)
        saver = RunSaver(self._spec, self._store, self._schedule, self._resumer, tracer, run)
        self._saver = saver
        try:
            saver.begin()
            yield MonitorHooks(
                on_train_begin=saver.on_train_begin,
                on_steps=tracer.on_steps,
                on_loop_end=saver.on_loop_end,
                finish=saver.finish,
                describe=saver.describe,
                uses_snapshots=lambda: self.uses_snapshots,
                ranks_by=self._spec.best,
                go_back=self.load,  # Any load first moves away the checkpoints that a rollback has made void.
            )
            self._store.mark_stopped(f"{run.stop_reason()} at step {run.clock().steps}\n")
        finally:
            self._saver = None
            tracer.close()
            self.close()

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        """Ends a call where a save is due by the clock."""
        return self._schedule.deadline(clock)

    def poll(self, clock: Clock) -> Request:
        """Asks for a save when one is due. Raises the error of a save that has failed."""
        if self._schedule.saves and self._attached().is_due(clock):
            return Request.SAVE
        return Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        """Saves, if that was asked for."""
        if self._schedule.saves and Request.SAVE in agreed:
            self._attached().save(snapshot())

    def _attached(self) -> RunSaver:
        if self._saver is None:
            raise RuntimeError(
                "This `Checkpointer` is polled, but was not attached to the run. A monitor that wraps one must forward "
                "`attach` too, and `keeps_state` and `spans_processes`, as well as `deadline`, `poll` and `handle`."
            )
        return self._saver
