"""Deletes a step only if jaxloop wrote it, could read it, and has no reason to keep it."""

from absl import logging
from etils import epath

from jaxloop._storage import _files, _retry
from jaxloop.checkpoint import _listing, _reading, _retention
from jaxloop.checkpoint._folders import Folders
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.checkpoint._retention import Policy, Record
from jaxloop.errors import CheckpointError


class Pruner:
    """Knows the steps of one directory. It reads each manifest once."""

    def __init__(self, directory: epath.Path, folders: Folders, policy: Policy) -> None:
        self._directory = directory
        self._folders = folders
        self._policy = policy
        self._ranking = policy.ranking
        self._records: dict[int, Record] = {}
        self._foreign: set[int] = set()
        self._has_read = False
        self._said: set[str] = set()

    def inherit_policy(self) -> tuple[int | None, int | None]:
        """Takes over `keep`, and the period unless there is one, from the launch that saved last. Returns both."""
        stored = Policy.stored_in(_reading.newest_records(self._directory))
        self._policy = self._policy._replace(keep=stored.keep, period=self._policy.period or stored.period)
        return self._policy.keep, self._policy.period

    def note(self, step: int, record: Record) -> None:
        """Counts a step whose save has begun."""
        self._records[step] = record
        self._foreign.discard(step)

    def forget(self, step: int) -> None:
        """Has a step read again, if it is still there."""
        self._records.pop(step, None)
        self._foreign.discard(step)
        self._has_read = False

    def forget_after(self, step: int) -> None:
        for later in [known for known in (*self._records, *self._foreign) if known > step]:
            self.forget(later)

    def would_be_best(self, step: int, metrics: dict[str, float]) -> bool:
        if self._ranking is None:
            return False
        if not self._has_read:
            self._read_records()
        records = {**self._records, step: Record(metrics, self._ranking, None)}
        return _retention.best_of(records, self._ranking) == step

    def tidy(self, prune: bool = True) -> None:
        """Removes leftovers and old steps. A failure is only a warning: it loses nothing, and the next save retries."""
        try:
            self._folders.remove_leftovers()
        except OSError as error:
            self._say(f"What a save left in {self._directory} could not be cleared: {_retry.reason_of(error)}.")
        try:
            if prune and self._policy.keep is not None:
                self._prune()
        except OSError as error:
            self._say(f"Old steps in {self._directory} could not be deleted: {_retry.reason_of(error)}.")

    def _prune(self) -> None:
        records = self._read_records()
        reasons = _retention.reasons_to_keep(records, self._policy)
        for step, metric in _retention.earlier_bests(records, self._ranking).items():
            if len(reasons[step]) == 1:
                self._say(f"Step {step} is kept, because an earlier launch found it the best by {metric}.")
        for step in records:
            if not reasons[step]:
                self._delete(step)

    def _delete(self, step: int) -> None:
        path = self._directory / str(step)
        try:
            if _files.is_link(path):
                self._say(f"{path} is a symbolic link, so it is not deleted.")
                return
            self._folders.delete(path)
        except OSError as error:
            self._say(f"{path} could not be deleted: {_retry.reason_of(error)}. Training goes on.")
        self._records.pop(step, None)

    def _read_records(self) -> dict[int, Record]:
        """Returns the records of the steps that are there now."""
        records = {}
        for step in _listing.numbers(self._directory):
            record = self._records.get(step) or self._read(step)
            if record is not None:
                records[step] = self._records.setdefault(step, record)
        self._has_read = True
        return records

    def _read(self, step: int) -> Record | None:
        path = self._directory / str(step)
        if step in self._foreign:
            return None
        try:
            if not _listing.is_step(path) or _listing.foreign_items(path):
                return None
            manifest = Checkpoint(path).manifest
        except (CheckpointError, OSError) as error:
            self._say(f"Step {step} is left alone. {_retry.reason_of(error)}.")
            return None
        if manifest is None:
            self._foreign.add(step)
            return None
        return Record.of(manifest)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logging.warning("%s", message)
