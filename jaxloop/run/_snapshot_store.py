"""Writes snapshots into a checkpoint directory."""

from collections.abc import Mapping
from typing import Any

from jaxloop._state import _hyperparams
from jaxloop._storage import _paths
from jaxloop._util import _checks, _json
from jaxloop.checkpoint import CheckpointSpec, Store
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError
from jaxloop.run import _format
from jaxloop.types import Snapshot


class SnapshotStore:
    """A `checkpoint.Store` that is opened when it is needed, with what every checkpoint of the run says of it.

    Attributes:
        directory: Where the checkpoints are.
        hyperparams: The injected hyperparameters that the run began with.
        forked_from: The checkpoint of another run that this one began at.
    """

    def __init__(self, spec: CheckpointSpec) -> None:
        self.directory = _paths.resolve("checkpoint_dir", spec.checkpoint_dir)
        self.hyperparams: _hyperparams.Record | None = None
        self.forked_from: str | None = None
        self._spec = spec
        # It protects steps that were saved before the spec had its `keep_every`.
        self._keep_period = spec.keep_every.steps if spec.keep_every else None
        self._leave_out: dict[str, int] = {}
        self._kept: dict[str, int] = {}
        self._setup: Mapping[str, Any] | None = None
        self._store: Store | None = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def open(self) -> Store:
        """Locks the directory, unless that was done."""
        if self._store is None:
            best = None
            if metric := self._spec.best:
                best = {"metric": metric, "mode": _checks.mode_of("best_mode", self._spec.best_mode, metric)}
            self._store = Store(self.directory, self._spec.keep, best, keep_period=self._keep_period)
        return self._store

    def note_origin(self, hyperparams: _hyperparams.Record | None, forked_from: str | None) -> None:
        self.hyperparams = hyperparams
        self.forked_from = forked_from

    def note_setup(self, setup: Mapping[str, Any]) -> None:
        self._setup = setup

    def keep_step(self, reason: str, step: int) -> None:
        """Has later saves say that this step must stay."""
        self._kept[reason] = step

    def keep_only(self, kept: Mapping[str, int]) -> None:
        """Goes back to the steps that a checkpoint says must stay."""
        self._kept = dict(kept)

    def leave_out(self, checksums: dict[str, int]) -> None:
        """Has later saves hold only the checksums of these leaves."""
        self._leave_out = checksums

    def save(
        self,
        snapshot: Snapshot,
        metrics: dict[str, float],
        *,
        donated: bool,
        saved_as: str | None,
        may_roll_back: bool = False,
    ) -> None:
        """Starts to save, together with the other processes."""
        unfinished = snapshot.progress["unfinished"] if snapshot.progress else None
        point = [snapshot.clock.steps, bool(unfinished)]
        replies = Coordinator().gather("saving", [point, _format.encode_position(snapshot.position)])
        if any(other != point for other, _ in replies):
            raise CheckpointError("The processes were stopped at different points of the run.")
        encoded = _format.encode(snapshot, [position for _, position in replies])
        if self.hyperparams and self.hyperparams["values"]:
            encoded["hyperparams"] = _json.encode(self.hyperparams, "hyperparams")
        notes = {
            "saved_as": saved_as,
            "forked_from": self.forked_from,
            "kept": dict(self._kept) or None,
            "setup": self._setup,
        }
        if unfinished and may_roll_back:
            notes["checked_until"] = unfinished["began"]["steps"]
        encoded.update({key: value for key, value in notes.items() if value is not None})
        self.open().save(
            snapshot.clock.steps,
            snapshot.state,
            metrics=metrics,
            run=encoded,
            donated=donated,
            leave_out=self._leave_out,
        )

    def mark_stopped(self, text: str) -> None:
        if self._store is not None:
            self._store.mark_stopped(text)

    def wait(self) -> None:
        if self._store is not None:
            self._store.wait()

    def close(self) -> None:
        store = self._store
        self._store = None
        if store is not None:
            store.close()
