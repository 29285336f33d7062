"""Decides when a run is saved, and finds the checkpoint from which it goes on."""

import contextlib
import dataclasses
import math
import numbers
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Self

from absl import logging
from etils import epath

from jaxloop import checkpoint, distributed
from jaxloop._state import _hyperparams
from jaxloop._storage import _files, _paths
from jaxloop._util import _checks, _json, _repr
from jaxloop.checkpoint import CheckpointSpec, Restored, Store
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, Preempted, Rollback
from jaxloop.outputs import Outputs, by_member
from jaxloop.run import _format, _limits, _loading
from jaxloop.run._context import RunContext
from jaxloop.run._monitor import Request
from jaxloop.run._snapshot import Snapshot, is_donated
from jaxloop.schedule import Clock, Every, Interval
from jaxloop.types import Run, State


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
        self._directory = _paths.resolve("checkpoint_dir", spec.checkpoint_dir)
        self._coordinator = Coordinator()
        self._store: Store | None = None
        self._damaged_steps: list[int] = []
        self._load_seconds = 0.0
        self._metrics: dict[str, float] = {}
        self._metrics_step: int | None = None
        self._hyperparams: _hyperparams.Record | None = None
        self._forked_from: str | None = None
        self._rescued_step: int | None = None
        self._given_checksums: dict[str, int] | None = None
        self._leave_out: dict[str, int] = {}
        self._run: RunContext | None = None
        self._begin_run(Clock())

    def __repr__(self) -> str:
        return _repr.of(self, directory=self._directory, interval=self._interval)

    def _begin_run(self, clock: Clock) -> None:
        self._interval = self._spec.interval
        self._saves = self._interval is not None
        self._clock_at_last_save = clock
        self._last_saved: weakref.ref[Snapshot] | None = None
        self._is_requested = False
        self._has_loop_ended = False
        self._has_trained = False

    @property
    def directory(self) -> epath.Path:
        """Where the checkpoints are."""
        return self._directory

    @property
    def interval(self) -> Interval | None:
        """When it saves by itself; None if it only restores, or if a `CheckpointAction` says when."""
        return self._interval

    @property
    def uses_snapshots(self) -> bool:
        """Whether it saves in this run. That is settled once the actions' `on_run_begin` have been called."""
        return self._saves

    @property
    def needs_frozen(self) -> bool:
        """Whether `load` needs a state that holds the frozen weights, and not only their shapes."""
        return not self._spec.save_frozen

    def can_load(self) -> bool:
        """Whether there is a checkpoint to resume, or a `start_from`."""
        with self._coordinator.guard(), self._locked():  # That puts back a step whose replacement was cut short.
            return self._spec.start_from is not None or bool(_loading.steps(self._directory))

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
        started = time.perf_counter()
        given = _hyperparams.record_of(like)
        if self.needs_frozen:
            self._given_checksums = checkpoint.checksums(like)
        source = None
        restored: Restored | None
        with self._coordinator.guard(), self._locked():
            if step is not None:
                restored = _loading.exactly(self._directory, like, _checks.integer("step", step, minimum=0))
            elif self._spec.start_from is not None and not _loading.steps(self._directory):
                source, restored = _loading.fork(self._spec.start_from, like, min_step, donate)
            elif restored := _loading.newest(self._directory, like, min_step, donate):
                self._set_aside_damaged(restored)
        self._load_seconds = time.perf_counter() - started
        if restored is None:
            return None
        self._forked_from = source or (restored.manifest.forked_from if restored.manifest else None)
        self._metrics = restored.manifest.metrics if restored.manifest else {}
        self._metrics_step = restored.step
        if restored.manifest and restored.manifest.saved_as == "rescue":
            self._rescued_step = restored.step
        state, self._hyperparams = _hyperparams.reconciled(
            restored.state, given, _hyperparams.recorded_in(restored.manifest)
        )
        snapshot = _loading.snapshot_of(restored._replace(state=state), self._spec.ignore_stop, source is not None)
        self._clock_at_last_save = snapshot.clock
        return snapshot

    def go_back(self, like: State) -> Snapshot | None:
        """Returns the newest snapshot before the step of the latest rollback. `RunContext.roll_back` calls this.

        Any `load` first moves away the checkpoints that a recorded rollback has made void, so a kill changes nothing.
        """
        return self.load(like)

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
        with self._coordinator.guard():
            self._write(snapshot, dict(metrics or {}), donated=True, saved_as=self._saved_as(snapshot.clock))
        self._clock_at_last_save = snapshot.clock

    def wait(self) -> None:
        """Returns once every save is whole on disk. Raises the error of one that failed."""
        if self._store is not None:
            self._store.wait()

    def close(self) -> None:
        """Waits for the saves, and frees the directory. The checkpointer can be used again."""
        store = self._store
        self._store = None
        if store is not None:
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Loading.

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the directory during a load that may repair it."""
        if self._store is not None:
            yield
            return
        with self:
            if self._spec.interval is not None:
                self._open()
            _loading.finish_rollback(self._directory, self._open)
            yield

    def _open(self) -> Store:
        if self._store is None:
            best = {"metric": self._spec.best, "mode": self._spec.best_mode} if self._spec.best else None
            self._store = Store(self._directory, self._spec.keep, best, keep_period=self._keep_period)
        return self._store

    @property
    def _keep_period(self) -> int | None:
        """It protects steps that were saved before the spec had its `keep_every`."""
        return self._spec.keep_every.steps if self._spec.keep_every else None

    def _set_aside_damaged(self, restored: Restored) -> None:
        """Nothing is moved unless a whole checkpoint was found: with none in place, a launch would start afresh."""
        for step, damage in restored.damaged.items():
            moved = ""
            if self._store is None:
                self._damaged_steps.append(step)
            else:
                moved = f" It was moved to {self._store.quarantine(step)}."
            logging.warning("%s%s Step %d is used instead.", damage, moved, restored.step)

    # The monitor.

    @contextlib.contextmanager
    def attach(self, run: RunContext) -> Iterator[None]:
        """Holds the directory for the length of a run, and marks the run's end there for followers."""
        self._run = run
        self._begin_run(run.clock)
        run.timer.add(self._load_seconds, "save")
        self._load_seconds = 0.0
        try:
            self._check_best(run)
            _limits.check_units_are_counted([self._spec.keep_every], run.data, run.loops)
            if run.restored_step is None:
                self._hyperparams = _hyperparams.record_of(run.actions.describe().state)
            if self.needs_frozen:
                self._choose_frozen(run)
            if self._saves:
                self._take_directory(run)
            if run.restored_step is not None and distributed.is_main():
                self._say_where_from(run.restored_step)
            yield
            if self._store is not None:
                self._store.mark_stopped(f"{run.stop_reason} at step {run.clock.steps}\n")
        finally:
            self._run = None
            self.close()

    def _choose_frozen(self, run: RunContext) -> None:
        """What may be left out is what the script gave, which a restart will give again."""
        state = run.actions.describe().state
        paths = [path for loop in run.loops if loop.trains for path in loop.frozen_paths(state)]
        if not paths:
            logging.warning("`save_frozen=False` leaves nothing out: the step has no `models.Frozen` or `models.LoRA`.")
        if run.restored_step is None or self._given_checksums is None:
            self._given_checksums = checkpoint.checksums(state, paths)
        self._leave_out = {path: self._given_checksums[path] for path in paths if path in self._given_checksums}

    def _say_where_from(self, step: int) -> None:
        if self._run is not None and self._run.has_rolled_back:
            return
        if self._forked_from and not checkpoint.steps(self._directory):
            logging.warning("Starting from %s, at step %d.", self._forked_from, step)
        else:
            logging.warning("Resuming from step %d of %s.", step, self._directory)
        start_from = self._spec.start_from
        if start_from and not f"{self._forked_from}/".startswith(f"{start_from}/"):
            logging.warning("`start_from` is ignored: the run there began at %s.", self._forked_from or "step 0")

    def _check_best(self, run: RunContext) -> None:
        best = self._spec.best
        names = [loop.name for loop in run.loops]
        if best and not any(best.startswith(f"{name}/") for name in names):
            raise ValueError(f'`best={best!r}` must be "<loop name>/<metric>"; the loops are {names}.')

    def _take_directory(self, run: RunContext) -> None:
        store = self._open()
        while self._damaged_steps:
            step = self._damaged_steps.pop()
            logging.warning("The damaged step %d was moved to %s.", step, store.quarantine(step))
        self._warn_of_folders_in_the_way(run)
        history = _loading.history(self._directory)
        if run.restored_step is None and (skipped := sum(repair.skip_batches for repair in history.rollbacks)):
            logging.warning("%d batch(es) stay left out, as history.json in %s records.", skipped, self._directory)
        run.journal.keep_in(self._directory, history, (self._hyperparams or {}).get("values", {}))
        if run.restored_step is not None:
            store.supersede(run.clock.steps)
            return
        steps = _loading.steps(self._directory)
        if steps and steps[-1] > run.clock.steps:
            raise CheckpointError(
                f"{self._directory} holds step {steps[-1]}, but the run starts at step {run.clock.steps}. To resume, "
                "call `state = run.restore(checkpointer.load(like=state))` first; or use another directory."
            )

    def _warn_of_folders_in_the_way(self, run: RunContext) -> None:
        last_step = run.actions.describe().expected_steps or 0
        names = _files.names(self._directory) if distributed.is_main() else []
        ahead = {int(name) for name in names if name.isdecimal() and run.clock.steps < int(name) <= last_step}
        for step in sorted(ahead and ahead - set(checkpoint.steps(self._directory))):
            if f"{step}.unfinished" not in names and _files.names(self._directory / str(step)):
                logging.warning(
                    "%s is no checkpoint. If that step is to be saved, move it.", self._directory / str(step)
                )

    def describe(self, run: Run) -> Run:
        """Tells actions of the directory, and lets them ask for saves."""

        def declare_saves(directory: epath.Path, writes_itself: bool) -> Callable[[], None] | None:
            source = self._spec.start_from and _paths.resolve("start_from", self._spec.start_from)
            if source and directory in (source, source.parent if source.name.isdigit() else None):
                raise ValueError(f"An action saves to {directory}, which `start_from` reads. Give it a new directory.")
            if directory != self._directory:
                return run.declare_saves(directory, writes_itself)
            self._hand_over_schedule(writes_itself)
            return None if writes_itself else self._request

        return dataclasses.replace(
            run,
            checkpoint_dir=self._directory,
            request_save=self._request if self._saves else None,
            declare_saves=declare_saves,
            rescue=self._rescue_from_hang,
        )

    def _hand_over_schedule(self, writes_itself: bool) -> None:
        assert self._run is not None
        if writes_itself and self._run.rolls_back:
            raise ValueError("A rollback needs the data's position, which an Orbax manager does not save. Drop that.")
        if writes_itself and self._spec.keep_every:
            raise ValueError(
                "An Orbax manager decides what is kept. Drop `keep_every`, or give the action a directory."
            )
        if self._store is None:
            self._take_directory(self._run)
        self._interval = None
        self._saves = not writes_itself

    def _request(self) -> None:
        self._is_requested = True

    def on_loop_end(self, outputs: Outputs) -> None:
        """Notes a loop's summary, by which checkpoints are ranked."""
        if not self._saves:
            return
        summary = outputs.summary(f"{outputs.name}/")
        best = self._spec.best
        values = by_member(summary, outputs.num_members).items()
        scalars = {
            name: float(value)
            for name, value in values
            if isinstance(value, numbers.Real) and (name in summary or name == best)
        }
        is_missing = best and best.startswith(f"{outputs.name}/") and best not in scalars
        if best and is_missing and not outputs.lacks_weight(best.removeprefix(f"{outputs.name}/")):
            raise ValueError(f"`best={best!r}` is not a metric of that loop. It has: {', '.join(scalars)}.")
        self._metrics = {**self._metrics_at(outputs.step), **scalars}
        self._metrics_step = outputs.step
        self._has_loop_ended = True

    def on_train_begin(self) -> None:
        """Removes the mark of an earlier end, now that training goes on. Refuses data whose state cannot be saved."""
        if self._saves and not self._has_trained and self._run is not None and self._run.data is not None:
            self._run.data.check_state()
        if self._store is not None and not self._has_trained:
            self._has_trained = True
            self._store.clear_stopped()

    def _metrics_at(self, step: int) -> dict[str, float]:
        return self._metrics if step == self._metrics_step else {}

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        """Ends a call where a save is due by the clock."""
        deadlines: dict[str, float] = {}
        for every in self._schedules():
            deadlines[every.unit] = min(every.next_after(clock), deadlines.get(every.unit, math.inf))
        return deadlines

    def _schedules(self) -> list[Every]:
        return [every for every in (self._interval, self._spec.keep_every) if isinstance(every, Every)]

    def poll(self, clock: Clock) -> Request:
        """Asks for a save when one is due. Raises the error of a save that has failed."""
        if not self._saves:
            return Request.NONE
        assert self._run is not None and self._store is not None
        self._store.check()
        self._run.journal.update()
        if self._run.monitors.phase == "other":
            return Request.NONE
        interval = self._interval
        is_due = self._is_requested
        for every in self._schedules():
            is_due |= every.is_due(self._clock_at_last_save, clock)
        if self._run.monitors.phase == "commit" and self._has_loop_ended:
            if interval is not None and not isinstance(interval, Every):
                is_due |= self._run.loop_count % interval == 0
            is_due |= self._store.is_better(self._metrics_at(clock.steps), clock.steps)
        return Request.SAVE if is_due else Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        """Saves, if that was asked for."""
        if self._saves and Request.SAVE in agreed:
            self._save_run(snapshot())

    def finish(self, error: BaseException | None) -> None:
        """Saves the last good instant, and waits for that save."""
        if not self._saves:
            return
        assert self._run is not None
        if isinstance(error, Rollback):
            return
        if error is not None:
            self._rescue(self._run, error)
            return
        self._save_run(self._run.snapshot())
        with self._run.timer.timing("save"):
            self.wait()

    # Saving.

    def _save_run(self, snapshot: Snapshot, is_rescue: bool = False) -> None:
        run = self._run
        assert run is not None
        self._is_requested = False
        self._has_loop_ended = False
        now = run.advance()
        clock = dataclasses.replace(snapshot.clock, seconds=now.seconds)
        saved_as = self._saved_as(clock, is_rescue)
        self._clock_at_last_save = now
        is_saved = self._last_saved is not None and self._last_saved() is snapshot
        if all(self._coordinator.gather("comparing saves", is_saved and saved_as != "milestone")):
            return
        with run.timer.timing("save"), self._coordinator.saving():
            try:
                run.actions.flush()  # A log should never be behind its checkpoint.
            finally:
                # If the log cannot be written, the training is saved all the same.
                donated = bool(run.ownership) or any(loop.donates for loop in run.loops)
                metrics = self._metrics_at(clock.steps)
                self._write(dataclasses.replace(snapshot, clock=clock), metrics, donated, saved_as)
                self._last_saved = weakref.ref(snapshot)

    def _saved_as(self, clock: Clock, is_rescue: bool = False) -> str | None:
        keep_every = self._spec.keep_every
        if keep_every and keep_every.is_due(self._clock_at_last_save, clock):
            return "milestone"
        if is_rescue:
            return "rescue"
        run = self._run
        has_completed = run is not None and run.stop_reason == "completed" and run.has_new_work
        return "completed" if has_completed and clock.steps == self._rescued_step else None

    def _write(self, snapshot: Snapshot, metrics: dict[str, float], donated: bool, saved_as: str | None) -> None:
        is_in_a_loop = bool(snapshot.progress and snapshot.progress["unfinished"])
        point = [snapshot.clock.steps, is_in_a_loop]
        replies = self._coordinator.gather("saving", [point, _format.encode_position(snapshot.position)])
        if any(other != point for other, _ in replies):
            raise CheckpointError("The processes were stopped at different points of the run.")
        encoded = _format.encode(snapshot, [position for _, position in replies])
        if self._hyperparams and self._hyperparams["values"]:
            encoded["hyperparams"] = _json.encode(self._hyperparams, "hyperparams")
        notes = {
            "keep": self._spec.keep,
            "keep_period": self._keep_period,
            "saved_as": saved_as,
            "forked_from": self._forked_from,
        }
        if is_in_a_loop and snapshot.progress and self._run is not None and self._run.rolls_back:
            notes["checked_until"] = snapshot.progress["unfinished"]["began"]["steps"]
        encoded.update({key: value for key, value in notes.items() if value is not None})
        self._open().save(
            snapshot.clock.steps,
            snapshot.state,
            metrics=metrics,
            run=encoded,
            donated=donated,
            leave_out=self._leave_out,
        )

    def _rescue(self, run: RunContext, error: BaseException) -> None:
        is_signal = isinstance(error, Preempted | KeyboardInterrupt)
        try:
            snapshot = run.snapshot(keep=False)
            is_lost = self._coordinator.any("rescuing the state", is_donated(snapshot.state))
            # Before any work, a checkpoint would only tie the directory to this state.
            has_new_work = self._coordinator.any("looking for new work", run.has_new_work)
            with contextlib.ExitStack() as stack:
                stack.callback(self.wait)
                if has_new_work and not is_lost:
                    self._save_run(snapshot, is_rescue=not is_signal)
        except Exception as failure:
            if isinstance(error, SystemExit | KeyboardInterrupt):
                raise  # A silent exit would pass for a saved run.
            error.add_note(f"Saving the last good state, or flushing the logs, failed too: {failure}")
            return
        if is_lost:
            logging.warning("The last good state was overwritten, so the run will resume from its last checkpoint.")
        if is_signal and distributed.is_main():
            self._say_what_was_saved(snapshot.clock.steps, has_new_work)

    def _rescue_from_hang(self) -> None:
        run = self._run
        if run is None:
            return
        run.journal.end("hung")
        if self._saves and run.has_new_work and not self._coordinator.active:
            snapshot = run.snapshot(keep=False)
            if not is_donated(snapshot.state):
                self._save_run(snapshot, is_rescue=True)
            self.wait()
            self._say_what_was_saved(snapshot.clock.steps, has_new_work=True)

    def _say_what_was_saved(self, step: int, has_new_work: bool) -> None:
        saved = checkpoint.steps(self._directory)
        if not has_new_work:
            outcome = "There was no new work to save."
        elif step in saved:
            outcome = "Run the same command to resume."
        elif saved:
            outcome = f"That step was not saved. The last checkpoint is of step {saved[-1]}, where a restart begins."
        else:
            outcome = "Nothing was saved, so a restart begins anew."
        logging.warning("Interrupted at step %d. %s", step, outcome)
