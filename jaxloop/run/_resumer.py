"""Finds the checkpoint from which a run goes on, and readies the directory for that run."""

import contextlib
import time
from collections.abc import Collection, Iterator

from absl import logging

from jaxloop import checkpoint, distributed
from jaxloop._state import _hyperparams, _states
from jaxloop._storage import _files
from jaxloop._util import _checks
from jaxloop.checkpoint import CheckpointSpec, Manifest, Restored
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError
from jaxloop.run import _loading
from jaxloop.run._snapshot_store import SnapshotStore
from jaxloop.trace import checksums_of_weights
from jaxloop.types import History, Run, Snapshot, State, is_donated


class Resumer:
    """Loads snapshots, and remembers what the run that follows needs to know of that.

    Attributes:
        step: The step that was loaded last.
        manifest: What its checkpoint says of itself.
        is_fork: Whether that is another run's.
        given_weights: The checksums of the untrained weights that the script gave, by path, if they are known.
    """

    def __init__(self, spec: CheckpointSpec, store: SnapshotStore) -> None:
        self.step: int | None = None
        self.manifest: Manifest | None = None
        self.is_fork = False
        self.given_weights: dict[str, int] = {}
        self._spec = spec
        self._store = store
        self._directory = store.directory
        self._damaged_steps: list[int] = []
        self._given_checksums: dict[str, int] | None = None
        self._seconds = 0.0

    def can_load(self) -> bool:
        with self._locked():  # That puts back a step whose replacement was cut short.
            return self._spec.start_from is not None or bool(_loading.steps(self._directory))

    def note_given(self, state: State) -> None:
        if not is_donated(state) and not _states.step_of(state):
            self.given_weights = checksums_of_weights(state) or self.given_weights

    def load(self, like: State, step: int | None, *, min_step: int, donate: bool) -> Snapshot | None:
        started = time.perf_counter()
        given = _hyperparams.record_of(like)
        if not self._spec.save_frozen:
            self._given_checksums = checkpoint.checksums(like)
        source = None
        restored: Restored | None
        any_notes = "model" in self._spec.allow_changes
        with self._locked():
            has_steps = bool(_loading.steps(self._directory))
            if has_steps or self._spec.start_from is not None:
                self.note_given(like)
            if step is not None:
                restored = _loading.exactly(self._directory, like, _checks.integer("step", step, minimum=0), any_notes)
            elif self._spec.start_from is not None and not has_steps:
                source, restored = _loading.fork(
                    self._spec.start_from, self._spec.item, like, min_step, donate, any_notes
                )
            elif restored := _loading.newest(self._directory, like, min_step, donate, any_notes):
                self._set_aside_damaged(restored)
        self._seconds = time.perf_counter() - started
        if restored is None:
            return None
        self.step = restored.step
        self.is_fork = source is not None
        self.manifest = manifest = restored.manifest
        state, hyperparams = _hyperparams.reconciled(restored.state, given, _hyperparams.recorded_in(manifest))
        self._store.note_origin(hyperparams, source or (manifest.forked_from if manifest else None))
        self._store.keep_only(manifest.kept if manifest and source is None else {})
        return _loading.snapshot_of(restored._replace(state=state), self._spec, self.is_fork)

    def check_nothing_is_overlooked(self) -> None:
        """For a run that was not restored. Raises if the directory holds only another program's checkpoints."""
        if not checkpoint.steps(self._directory):
            checkpoint.check_no_foreign_steps(self._directory)

    def take_seconds(self) -> float:
        """Returns, once, how long the last load took."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def checksums_of_frozen(self, state: State, paths: Collection[str], is_restored: bool) -> dict[str, int]:
        """What a checkpoint may leave out is what the script gave, which a restart will give again."""
        if not is_restored or self._given_checksums is None:
            self._given_checksums = checkpoint.checksums(state, paths)
        return {path: self._given_checksums[path] for path in paths if path in self._given_checksums}

    def take_directory(self, run: Run) -> History:
        """Locks the directory for a run that begins, and moves away what lies ahead of it. Returns its history."""
        store = self._store.open()
        while self._damaged_steps:
            step = self._damaged_steps.pop()
            logging.warning("The damaged step %d was moved to %s.", step, store.quarantine(step))
        self._warn_of_folders_in_the_way(run.clock.steps, run.expected_steps or 0)
        history = _loading.history(self._directory)
        if run.restored_step is not None:
            store.supersede(run.clock.steps)
            return history
        if skipped := sum(repair.skip_batches for repair in history.rollbacks):
            logging.warning("%d batch(es) stay left out, as history.json in %s records.", skipped, self._directory)
        steps = _loading.steps(self._directory)
        if steps and steps[-1] > run.clock.steps:
            raise CheckpointError(
                f"{self._directory} holds step {steps[-1]}, but the run starts at step {run.clock.steps}. To resume, "
                "call `state = run.restore(checkpointer.load(like=state))` first; or use another directory."
            )
        return history

    def say_where_from(self, step: int) -> None:
        forked_from = self._store.forked_from
        if forked_from and not checkpoint.steps(self._directory):
            logging.warning("Starting from %s, at step %d.", forked_from, step)
        else:
            logging.warning("Resuming from step %d of %s.", step, self._directory)
        start_from = self._spec.start_from
        if start_from and not f"{forked_from}/".startswith(f"{start_from}/"):
            logging.warning("`start_from` is ignored: the run there began at %s.", forked_from or "step 0")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the directory during a load that may repair it."""
        with Coordinator().guard():
            if self._store.is_open:
                yield
                return
            with contextlib.closing(self._store):
                if self._spec.interval is not None:
                    self._store.open()
                _loading.finish_rollback(self._directory, self._store.open)
                yield

    def _set_aside_damaged(self, restored: Restored) -> None:
        """Nothing is moved unless a whole checkpoint was found: with none in place, a launch would start afresh."""
        for step, damage in restored.damaged.items():
            moved = ""
            if self._store.is_open:
                moved = f" It was moved to {self._store.open().quarantine(step)}."
            else:
                self._damaged_steps.append(step)
            logging.warning("%s%s Step %d is used instead.", damage, moved, restored.step)

    def _warn_of_folders_in_the_way(self, first_step: int, last_step: int) -> None:
        names = _files.names(self._directory) if distributed.is_main() else []
        ahead = {int(name) for name in names if name.isdecimal() and first_step < int(name) <= last_step}
        for step in sorted(ahead and ahead - set(checkpoint.steps(self._directory))):
            folder = self._directory / str(step)
            if f"{step}.unfinished" not in names and _files.names(folder):
                logging.warning("%s is no checkpoint. If that step is to be saved, move it.", folder)
