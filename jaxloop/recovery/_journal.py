"""Keeps a run's history up to date, in memory and beside its checkpoints."""

import dataclasses
import io
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath

from jaxloop import distributed
from jaxloop._storage import _files, _paths
from jaxloop._util import _tree
from jaxloop.data import Position
from jaxloop.errors import Preempted, Rollback
from jaxloop.types import Attempt, Batch, Finding, History, Repair, Usage

_SECONDS_PER_WRITE = 1.0
_SECONDS_PER_UPLOAD = 30.0


class Journal:
    """The `types.History` of a `RunContext`. Only process 0 writes."""

    def __init__(self) -> None:
        self._earlier = History()
        self._attempt: Attempt | None = None
        self._read_usage: Callable[[], Usage] = Usage
        self._directory: epath.Path | None = None
        self._hyperparams: object = None
        self._verdict: Callable[[], Finding] | None = None
        self._next_write_time = 0.0
        self._has_warned = False

    def history(self) -> History:
        """Returns the history up to now."""
        attempt = self._attempt
        if attempt is None:
            return self._earlier
        usage = self._read_usage()
        attempt = dataclasses.replace(attempt, last_step=attempt.first_step + usage.steps, seconds=usage.seconds)
        if self._verdict is not None:
            status, reason = self._verdict()
            attempt = dataclasses.replace(attempt, resume=status, resume_reason=reason)
        return dataclasses.replace(self._earlier, attempts=_followed_by(self._earlier.attempts, attempt))

    def keep_in(self, directory: epath.Path, history: History, hyperparams: object) -> None:
        """Goes on from the history of a checkpoint directory, and writes there from now on."""
        self._directory = directory
        self._earlier = history
        self._hyperparams = hyperparams
        self._verdict = None

    def judge_by(self, verdict: Callable[[], Finding]) -> None:
        """Makes the next attempt a resume, with whatever that function says of it."""
        self._verdict = verdict

    def begin(self, first_step: int, read_usage: Callable[[], Usage]) -> None:
        """Notes that an attempt has begun to train, unless one is under way."""
        if self._attempt is None:
            self._read_usage = read_usage
            started = time.time() - read_usage().wall_seconds
            setup = _checksum_of_setup(self._hyperparams) if self._directory else 0
            self._attempt = Attempt(
                first_step=first_step, last_step=first_step, started=started, seconds={}, setup=setup
            )

    def note_programs(self, checksums: set[int]) -> None:
        """Notes the compiled steps that the attempt runs."""
        if self._attempt is not None and not checksums.issubset(self._attempt.programs):
            self._attempt = dataclasses.replace(self._attempt, programs=sorted({*self._attempt.programs, *checksums}))
            self._write_if_possible()

    def update(self) -> None:
        """Writes the history if that is due, so that a kill loses little of it."""
        if self._attempt is not None and time.monotonic() >= self._next_write_time:
            self._write_if_possible()

    def end(self, ending: str | BaseException | None) -> None:
        """Notes how the attempt has ended: in words, or by an error."""
        if self._attempt is not None:
            self._attempt = dataclasses.replace(self._attempt, ending=_in_words(ending))
            self._earlier = self.history()
            self._attempt = None
            self._read_usage = Usage
            self._verdict = None
            self._write_if_possible()

    def note_rollback(self, repair: Repair) -> None:
        """Once this has returned, a restart completes the rollback."""
        self._earlier = dataclasses.replace(self._earlier, rollbacks=(*self._earlier.rollbacks, repair))
        if self._directory is not None and distributed.is_main():
            self._earlier.write(self._directory)

    def keep_batch(self, batch: Batch, position: Position) -> None:
        """Stores a batch that is left out, for the user to look at."""
        if self._directory is None:
            return
        name = f"epoch_{position.epoch}_batch_{position.taken - 1}"
        if jax.process_count() > 1:
            name += f"_process_{jax.process_index()}"
        leaves = _tree.named_leaves(batch)
        arrays: dict[str, Any] = {_tree.under("batch", path): _storable(leaf) for path, leaf in leaves}
        content = io.BytesIO()
        np.savez(content, **arrays)
        _files.make_directory(self._directory / "skipped")
        _files.write(self._directory / "skipped" / f"{name}.npz", content.getvalue())

    def _write_if_possible(self) -> None:
        if self._directory is None or not distributed.is_main():
            self._next_write_time = float("inf")
            return
        try:
            self.history().write(self._directory)
        except OSError as error:  # Only figures are lost. A save reports it if the storage stays away.
            logging.log_if(logging.WARNING, "The run's history was not written: %s", not self._has_warned, error)
            self._has_warned = True
        pause = _SECONDS_PER_WRITE if _paths.is_local(self._directory) else _SECONDS_PER_UPLOAD
        self._next_write_time = time.monotonic() + pause


def _followed_by(attempts: tuple[Attempt, ...], new: Attempt) -> tuple[Attempt, ...]:
    if not attempts:
        return (new,)
    *older, last = attempts
    if last.ending == "completed" and last.last_step == new.first_step:  # The run was only made longer.
        seconds = {purpose: spent + last.seconds.get(purpose, 0) for purpose, spent in new.seconds.items()}
        if last.resume and new.resume != "changed":
            new = dataclasses.replace(new, resume=last.resume, resume_reason=last.resume_reason)
        return (*older, dataclasses.replace(new, first_step=last.first_step, started=last.started, seconds=seconds))
    return (*older, dataclasses.replace(last, last_step=max(last.last_step, new.first_step)), new)


def _in_words(ending: str | BaseException | None) -> str:
    if isinstance(ending, Rollback):
        return "rolled_back"
    if isinstance(ending, Preempted | KeyboardInterrupt):
        return "preempted"
    return "failed" if isinstance(ending, BaseException) else ending or "completed"


def _checksum_of_setup(hyperparams: object) -> int:
    script = getattr(sys.modules["__main__"], "__file__", None)
    source = _files.read(epath.Path(script)) if script and epath.Path(script).exists() else b""
    devices = [(device.device_kind, device.process_index) for device in jax.devices()]
    return zlib.crc32(source + ascii([sys.argv, jax.__version__, devices, hyperparams]).encode())


def _storable(leaf: object) -> np.ndarray:
    if isinstance(leaf, jax.Array):
        leaf = _tree.bits(leaf)
        leaf = leaf if leaf.is_fully_addressable else leaf.addressable_data(0)
    with jax.transfer_guard("allow"):
        array = np.asarray(leaf)
    if array.dtype.kind == "V" and not array.dtype.names:  # Such as bfloat16, which NumPy could not read back.
        return array.astype(np.float32)
    return array.astype(str) if array.dtype.kind == "O" else array
