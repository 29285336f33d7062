"""The writing side of a checkpoint directory. A kill at any moment leaves every listed step complete."""

import concurrent.futures
import contextlib
import errno
import threading
from collections.abc import Iterator, Mapping
from typing import Self

import jax
from absl import logging

from jaxloop._storage import _files, _paths, _retry
from jaxloop._util import _checks, _tree
from jaxloop._util._json import Json
from jaxloop.checkpoint import _directory, _format, _replacing, _staging
from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._lock import Lock
from jaxloop.checkpoint._packed import Packed
from jaxloop.checkpoint._pruning import Pruner
from jaxloop.checkpoint._retention import Policy, Record
from jaxloop.checkpoint._spec import Keep
from jaxloop.checkpoint._writing import StepWriter
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, NonFiniteError, PeerError
from jaxloop.types import State

# Orbax numbers its saves with one counter for the process, so two that start at the same time corrupt each other.
# All stores therefore share one worker.
_worker = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-save")
# Holds one event, which is set once the worker has started the save that it was given last.
_last_started: list[threading.Event] = []


class Store(_directory.WritableDirectory):
    """Saves checkpoints in the background, one at a time, and deletes those that are no longer kept.

    It locks a local directory until `close`, or the end of a `with` block, so that a second run there is refused.
    It deletes only steps that jaxloop wrote, and whose manifests it could read.
    In a job of several processes, each makes a store and all save together; only process 0 locks, moves and deletes.

    Args:
        directory: Where the steps go. It is made if need be.
        keep: How many of the latest checkpoints to keep; None keeps all, and "auto" is as for `CheckpointSpec`.
        best: How to rank the checkpoints, such as `{"metric": "eval/loss", "mode": "min"}`. The best one is kept
            in addition to the latest.
        keep_period: Never delete a step that is a multiple of this.

    Attributes:
        directory: The directory, as an absolute path.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> with checkpoint.Store("ranked", keep=1, best={"metric": "loss", "mode": "min"}) as store:
        ...     for step, loss in enumerate([0.9, 0.2, 0.5, 0.4]):
        ...         store.save(step, {"w": np.full(2, step)}, metrics={"loss": loss})
        >>> checkpoint.steps("ranked")
        [1, 3]
    """

    def __init__(
        self,
        directory: _paths.PathLike,
        keep: Keep = None,
        best: Mapping[str, str] | None = None,
        *,
        keep_period: int | None = None,
    ) -> None:
        super().__init__(directory)
        self._best = _checked_ranking(best)
        period = _checks.optional_integer("keep_period", keep_period)
        policy = Policy(None if keep == "auto" else _checks.optional_integer("keep", keep), self._best, period)
        self._pruner = Pruner(self.directory, self._folders, policy)
        self._lock: Lock | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        self._latest_step: int | None = None
        self._has_written = False
        self._closed = False
        if Coordinator().active and _staging.is_needed(self.directory):
            raise CheckpointError(
                f"A job of {jax.process_count()} processes cannot save to {self.directory}, since Orbax cannot write "
                "there. Use a disk that all processes share, or gs://."
            )
        try:
            can_rename = Coordinator().broadcast("taking the checkpoint directory", self._take_directory)
            count = policy.keep
            if keep == "auto":
                count, period = Coordinator().broadcast("reading what to keep", self._pruner.inherit_policy)
        except BaseException:
            self._release_lock()
            raise
        self._policy_notes = {"keep": count, "keep_period": period}
        self._writer = StepWriter(self.directory, can_rename)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def save(
        self,
        step: int,
        state: State,
        *,
        metrics: dict[str, float] | None = None,
        run: dict[str, Json] | None = None,
        donated: bool = False,
        manual: bool = False,
        leave_out: Mapping[str, int] | None = None,
    ) -> None:
        """Starts a save, after waiting for the one before. The latest step may be saved again.

        If the save fails, the next `save`, `check`, `wait` or `close` raises its error.

        Args:
            step: The number of the checkpoint. The directory must hold no later one.
            state: Any pytree.
            metrics: The values by which to rank it.
            run: JSON values to keep beside the state, as `Manifest.run`. See also `Manifest.saved_as`.
            donated: Whether the state's arrays may be overwritten once this returns.
            manual: The step is never deleted. NaN parameters, or another state at the same step, are an error; by
                default, the first is skipped with a warning, and the second is replaced.
            leave_out: The `checksums` of arrays that a restore will be given anyway. They are not stored, unless
                they have changed.
        """
        if self._closed:
            raise ValueError(f"The store of {self.directory} is closed, and no longer locks it. Make a new `Store`.")
        step = _checks.integer("step", step, minimum=0)
        self.wait()
        if self._latest_step is None or step < self._latest_step:  # Otherwise, training need not wait for a listing.
            self.check_not_behind(step)
        self._latest_step = step
        is_distributed = Coordinator().active
        with jax.transfer_guard("allow"):
            packed = Packed(state, leave_out)
            if donated and not is_distributed:
                packed.detach()
        if not manual:
            run = {**(run or {}), **self._policy_notes}
        # `packed.finish()` fills in the checksums of this very list.
        manifest = Manifest(
            step=step,
            leaves=packed.leaves,
            metrics=metrics or {},
            best=self._best,
            run=run,
            notes=_tree.notes_of(state),
        )
        self._pruner.note(step, Record.of(manifest))

        if is_distributed:
            # Starting a write takes collectives, which must keep their order among those of the steps.
            with self._saving(step):
                if self._is_finite(packed, step, manual):
                    is_writing = self._start_write(packed, manifest)
                    self._pending = _worker.submit(self._commit, step, is_writing)
        else:
            started = threading.Event()
            self._pending = _worker.submit(self._write, packed, manifest, manual, started)
            _last_started[:] = [started]

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is complete, or raises its error."""
        pending = self._pending
        if pending is not None:
            # Wait before forgetting it, so that a wait that a signal interrupts can be repeated.
            concurrent.futures.wait([pending])
            self._pending = None
            pending.result()

    @staticmethod
    def is_starting() -> bool:
        """Internal. Whether `wait_until_started` would wait."""
        return bool(_last_started) and not _last_started[0].is_set()

    @staticmethod
    def wait_until_started() -> None:
        """Returns once no store is still starting a save. Call it before code that may start an Orbax save itself.

        Two Orbax saves that start at the same time in one process corrupt each other.
        """
        if _last_started:
            _last_started[0].wait()

    def close(self) -> None:
        """Waits for the last save, and unlocks the directory even if that save failed."""
        self._closed = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._release_lock)
            stack.callback(self._writer.close)
            self.wait()

    def is_better(self, metrics: dict[str, float], step: int) -> bool:
        """Returns whether a checkpoint would be the best one; always False without `best`.

        Args:
            metrics: The metrics that it would have.
            step: Its step. Of two equal values, the earlier step wins.
        """
        return self._pruner.would_be_best(step, metrics)

    def quarantine(self, step: int) -> str:
        self._pruner.forget(step)
        return super().quarantine(step)

    def supersede(self, step: int) -> None:
        self.wait()
        self._pruner.forget_after(step)
        super().supersede(step)
        self._latest_step = step

    def _take_directory(self) -> bool:
        """Returns whether folders can be renamed there."""
        _files.prepare(self.directory)
        self._lock = Lock(self.directory)
        # A bucket has no lock, so what looks left over may be another run's save. The first save here clears it away.
        if _paths.is_local(self.directory) or self._folders.has_held_back():
            self._pruner.tidy(prune=False)
        return self._folders.can_rename

    def _was_taken_away(self) -> bool:
        if self._lock is not None and _paths.is_local(self.directory):
            return not self._lock.is_in_place()
        return self._has_written and not _files.exists(self.directory)

    def _release_lock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _write(self, packed: Packed, manifest: Manifest, manual: bool, started: threading.Event) -> None:
        def attempt() -> None:
            try:
                is_writing = self._start_write(packed, manifest)
                started.set()
                if is_writing:
                    self._writer.finish(manifest.step)
            except Exception as error:
                with contextlib.suppress(Exception):
                    self._writer.close()
                # Orbax and TensorStore report some files that have gone without any code.
                if _retry.code_of(error) in (None, *_retry.MISSING) and self._was_taken_away():
                    # This kind of failure is retried, and the next attempt makes the directory again.
                    raise OSError(errno.ESTALE, "The directory is gone") from error
                self._pruner.tidy(prune=False)
                raise

        try:
            with self._saving(manifest.step):
                if self._is_finite(packed, manifest.step, manual):
                    _retry.call(self.directory, attempt)
                    self._tidy()
        finally:
            started.set()

    def _commit(self, step: int, is_writing: bool) -> None:
        with self._saving(step):
            if is_writing:
                self._writer.finish(step)
            self._tidy()

    def _tidy(self) -> None:
        self._has_written = True
        if jax.process_index() == 0:
            self._pruner.tidy()

    def _is_finite(self, packed: Packed, step: int, manual: bool) -> bool:
        for findings in Coordinator().gather("checking a state", packed.finish()):
            if findings:
                self._pruner.forget(step)
                refuse_nans(findings, step, manual)
                return False
        return True

    def _start_write(self, packed: Packed, manifest: Manifest) -> bool:
        """Does the part that needs the state's arrays. Returns whether there is a write to finish."""
        stored = None

        def make_room() -> bool:
            nonlocal stored
            stored = self._make_room(manifest)
            return stored is not None

        if not Coordinator().broadcast("making room", make_room):
            return False
        # Only the manifest of process 0 is written.
        self._writer.start(manifest.step, packed.tree, _format.to_json(stored or manifest))
        return True

    def _make_room(self, manifest: Manifest) -> Manifest | None:
        """Deals with what is in the step's place. Returns the manifest to write, or None if the arrays need not be."""
        if self._was_taken_away():
            message = "%s was moved or deleted during the run. It is made again, without the earlier checkpoints."
            logging.warning(message, self.directory)
            self._has_written = False
            self._release_lock()
            self._pruner.forget_after(-1)
            self._take_directory()
        path = self.directory / str(manifest.step)
        to_write = _replacing.make_room(self._folders, path, manifest)
        if to_write is None:
            self._pruner.forget(manifest.step)
        else:
            self._pruner.note(manifest.step, Record.of(to_write))
            self._folders.announce(path)
        return to_write

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            with Coordinator().saving(), jax.transfer_guard("allow"):
                yield
        except Exception as error:
            self._pruner.forget(step)
            if isinstance(error, CheckpointError | NonFiniteError | PeerError):
                raise
            raise CheckpointError(
                f"Saving step {step} to {self.directory} failed: {_retry.reason_of(error)}. "
                "The earlier checkpoints are whole."
            ) from error


def refuse_nans(findings: list[str], step: int, strict: bool) -> None:
    """Says that a step is not saved: with an error if `strict`, and else with a warning."""
    message = f"Step {step} is not saved, because there is {_tree.some(findings, separator=', ')}."
    if strict:
        raise NonFiniteError(message, step)
    logging.warning("%s The earlier checkpoints stay.", message)


def _checked_ranking(best: Mapping[str, str] | None) -> dict[str, str] | None:
    if best is None:
        return None
    if not isinstance(best, Mapping) or set(best) != {"metric", "mode"}:
        raise TypeError(f'`best` must be a dict such as {{"metric": "eval/loss", "mode": "min"}}; got {best!r}.')
    _checks.one_of('best["mode"]', best["mode"], ("min", "max"))
    return dict(best)
