"""What a `Checkpointer` does within one run."""

import contextlib
import dataclasses
import numbers
import weakref
from collections.abc import Callable

from absl import logging
from etils import epath

from jaxloop import checkpoint, distributed
from jaxloop._state import _hyperparams
from jaxloop._storage import _paths
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.distributed import Coordinator
from jaxloop.errors import Preempted, Rollback
from jaxloop.outputs import Outputs, by_member
from jaxloop.run import _limits
from jaxloop.run._monitor import RunView
from jaxloop.run._resumer import Resumer
from jaxloop.run._run_tracer import RunTracer
from jaxloop.run._save_schedule import SaveSchedule
from jaxloop.run._snapshot_store import SnapshotStore
from jaxloop.schedule import Clock
from jaxloop.types import Run, Snapshot, is_donated


class RunSaver:
    """Saves when the schedule says so, at each new best, at the end, and on the way out of a signal or an error."""

    def __init__(
        self,
        spec: CheckpointSpec,
        store: SnapshotStore,
        schedule: SaveSchedule,
        resumer: Resumer,
        tracer: RunTracer,
        run: RunView,
    ) -> None:
        self._spec = spec
        self._store = store
        self._schedule = schedule
        self._resumer = resumer
        self._tracer = tracer
        self._run = run
        self._coordinator = Coordinator()
        manifest = resumer.manifest
        self._metrics = manifest.metrics if manifest else {}
        self._metrics_step = resumer.step
        self._rescued_step = resumer.step if manifest and manifest.saved_as == "rescue" else None
        self._last_saved: weakref.ref[Snapshot] | None = None
        self._has_loop_ended = False
        self._has_trained = False
        self._has_checked_data = False

    def begin(self) -> None:
        run = self._run
        restored_step = run.first.restored_step
        run.timer.add(self._resumer.take_seconds(), "save")
        self._check_spec()
        if restored_step is None:
            self._resumer.check_nothing_is_overlooked()
            self._store.note_origin(_hyperparams.record_of(run.state()), self._store.forked_from)
        if not self._spec.save_frozen:
            paths = [path for loop in run.loops if loop.info.trains for path in loop.info.frozen_paths(run.state())]
            if not paths:
                logging.warning(
                    "`save_frozen=False` leaves nothing out: the step has no `models.Frozen` or `models.LoRA`."
                )
            self._store.leave_out(self._resumer.checksums_of_frozen(run.state(), paths, restored_step is not None))
        self._tracer.compare_setup()
        if self._schedule.saves:
            self._take_directory()
        if restored_step is not None and distributed.is_main() and not run.recovery.has_rolled_back:
            self._resumer.say_where_from(restored_step)

    def describe(self, run: Run) -> Run:
        """Tells actions of the directory, and lets them ask for saves."""

        def declare_saves(directory: epath.Path, writes_itself: bool) -> Callable[[], None] | None:
            source = self._spec.start_from and _paths.resolve("start_from", self._spec.start_from)
            if source and directory in (source, source.parent if source.name.isdigit() else None):
                raise ValueError(f"An action saves to {directory}, which `start_from` reads. Give it a new directory.")
            if directory != self._store.directory:
                return run.declare_saves(directory, writes_itself)
            self._hand_over_schedule(writes_itself)
            return None if writes_itself else self._schedule.request

        return dataclasses.replace(
            run,
            checkpoint_dir=self._store.directory,
            request_save=self._schedule.request if self._schedule.saves else None,
            keep_step=self._keep_step if self._schedule.saves else None,
            declare_saves=declare_saves,
            rescue=self._rescue_from_hang,
        )

    def on_train_begin(self) -> None:
        """Removes the mark of an earlier end, now that training goes on."""
        if self._store.is_open and not self._has_trained:
            self._has_trained = True
            self._store.open().clear_stopped()

    def on_loop_end(self, outputs: Outputs) -> None:
        """Notes a loop's summary, by which checkpoints are ranked."""
        self._tracer.on_loop_end(outputs)
        if self._schedule.saves:
            self._metrics = {**self._metrics_at(outputs.step), **_scalars_of(outputs, self._spec.best)}
            self._metrics_step = outputs.step
            self._has_loop_ended = True

    def is_due(self, clock: Clock) -> bool:
        """Raises the error of a save that has failed, and refuses data whose state no save could hold."""
        store = self._store.open()
        store.check()
        phase = self._run.phase()
        if phase == "train" and self._run.data is not None and not self._has_checked_data:
            self._has_checked_data = True
            self._run.data.check_state()
        if phase == "other":
            return False
        if self._schedule.is_due(clock):
            return True
        if phase != "commit" or not self._has_loop_ended:
            return False
        loop_count = next((loop.count for loop in self._run.loops if loop.info.trains), 0)
        if self._schedule.is_due_after_loop(loop_count):
            return True
        return store.is_better(self._metrics_at(clock.steps), clock.steps)

    def save(self, snapshot: Snapshot, is_rescue: bool = False) -> None:
        run = self._run
        now = run.clock()
        clock = dataclasses.replace(snapshot.clock, seconds=now.seconds)
        saved_as = self._saved_as(clock, is_rescue)
        self._schedule.note_save(now)
        self._has_loop_ended = False
        is_saved = self._last_saved is not None and self._last_saved() is snapshot
        if all(self._coordinator.gather("comparing saves", is_saved and saved_as != "milestone")):
            return
        if self._is_spoilt(snapshot):
            return
        with run.timer.timing("save"), self._coordinator.saving():
            try:
                self._tracer.flush()
                run.flush()  # A log should never be behind its checkpoint.
            finally:
                # If the log cannot be written, the training is saved all the same.
                self._store.save(
                    dataclasses.replace(snapshot, clock=clock),
                    self._metrics_at(clock.steps),
                    donated=run.is_in_place(),
                    saved_as=saved_as,
                    may_roll_back=run.recovery.is_expected,
                )
                self._last_saved = weakref.ref(snapshot)

    def finish(self, error: BaseException | None) -> None:
        """Saves the last good instant, and waits for that save. What a rollback leaves behind is not worth saving."""
        if not self._schedule.saves or isinstance(error, Rollback):
            return
        if error is not None:
            self._rescue(error)
            return
        self.save(self._run.snapshot())
        with self._run.timer.timing("save"):
            self._store.wait()

    def _keep_step(self, reason: str, step: int) -> None:
        self._store.keep_step(reason, step)
        if step == self._run.clock().steps:
            self._last_saved = None
            self._schedule.request()

    def _is_spoilt(self, snapshot: Snapshot) -> bool:
        """Only the train loop can tell a weight that has overflowed from a mask. The store refuses the rest."""
        own = [finding for loop in self._run.loops for finding in loop.findings(snapshot.state)]
        findings = max(self._coordinator.gather("checking a state", own), key=len)
        if findings:
            checkpoint.refuse_nans(findings, snapshot.clock.steps, strict=False)
        return bool(findings)

    def _check_spec(self) -> None:
        run = self._run
        best = self._spec.best
        names = [loop.name for loop in run.loops]
        if best and not any(best.startswith(f"{name}/") for name in names):
            raise ValueError(f'`best={best!r}` must be "<loop name>/<metric>"; the loops are {names}.')
        if self._coordinator.active and not run.coordinator.active and self._schedule.saves:
            raise ValueError(
                "All processes save together, but this run is not shared among them. Drop `shared=False`; or, on a "
                "monitor that wraps the `Checkpointer`, set `spans_processes = True`."
            )
        _limits.check_units_are_counted([self._spec.keep_every], run.data, run.loops)

    def _take_directory(self) -> None:
        history = self._resumer.take_directory(self._run.first)
        hyperparams = (self._store.hyperparams or {}).get("values", {})
        self._run.recovery.journal.keep_in(self._store.directory, history, hyperparams)
        self._tracer.begin()

    def _hand_over_schedule(self, writes_itself: bool) -> None:
        if writes_itself and self._run.recovery.is_expected:
            raise ValueError("A rollback needs the data's position, which an Orbax manager does not save. Drop that.")
        if writes_itself and self._spec.keep_every:
            raise ValueError(
                "An Orbax manager decides what is kept. Drop `keep_every`, or give the action a directory."
            )
        if not self._store.is_open:
            self._take_directory()
        self._schedule.hand_over(saves=not writes_itself)

    def _metrics_at(self, step: int) -> dict[str, float]:
        return self._metrics if step == self._metrics_step else {}

    def _saved_as(self, clock: Clock, is_rescue: bool) -> str | None:
        if self._schedule.is_milestone(clock):
            return "milestone"
        if is_rescue:
            return "rescue"
        has_completed = self._run.stop_reason() == "completed" and self._run.has_new_work()
        return "completed" if has_completed and clock.steps == self._rescued_step else None

    def _rescue(self, error: BaseException) -> None:
        is_signal = isinstance(error, Preempted | KeyboardInterrupt)
        try:
            snapshot = self._run.snapshot()
            is_lost = self._coordinator.any("rescuing the state", is_donated(snapshot.state))
            # Before any work, a checkpoint would only tie the directory to this state.
            has_new_work = self._coordinator.any("looking for new work", self._run.has_new_work())
            with contextlib.ExitStack() as stack:
                stack.callback(self._store.wait)
                if has_new_work and not is_lost:
                    self.save(snapshot, is_rescue=not is_signal)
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
        """Another thread calls this, while the run's own is stuck."""
        run = self._run
        if not self._store.is_open:
            return
        saves = self._schedule.saves and not self._coordinator.active
        if saves and run.timer.purpose == "input":
            with contextlib.suppress(Exception):  # After a bad step, the last good instant stands.
                run.drain()
        run.recovery.journal.end("hung")
        if saves and run.has_new_work():
            snapshot = run.snapshot()
            if not is_donated(snapshot.state):
                self.save(snapshot, is_rescue=True)
            self._store.wait()
            self._say_what_was_saved(snapshot.clock.steps, has_new_work=True)

    def _say_what_was_saved(self, step: int, has_new_work: bool) -> None:
        saved = checkpoint.steps(self._store.directory)
        if not has_new_work:
            outcome = "There was no new work to save."
        elif step in saved:
            outcome = "Run the same command to resume."
        elif saved:
            outcome = f"That step was not saved. The last checkpoint is of step {saved[-1]}, where a restart begins."
        else:
            outcome = "Nothing was saved, so a restart begins anew."
        logging.warning("Interrupted at step %d. %s", step, outcome)


def _scalars_of(outputs: Outputs, best: str | None) -> dict[str, float]:
    prefix = f"{outputs.name}/"
    summary = outputs.summary(prefix)
    scalars = {}
    for name, value in by_member(summary, outputs.num_members).items():
        if isinstance(value, numbers.Real) and (name in summary or name == best):
            scalars[name] = float(value)
    if best is None or not best.startswith(prefix):
        return scalars  # Another loop reports it.
    if best not in scalars and not outputs.lacks_weight(best.removeprefix(prefix)):
        raise ValueError(f"`best={best!r}` is not a metric of that loop. It has: {', '.join(scalars)}.")
    return scalars
