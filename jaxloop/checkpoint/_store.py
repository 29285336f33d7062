"""The writing side of a checkpoint directory. A kill at any moment leaves every listed step complete."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Self

import jax
from absl import logging
from etils import epath

from jaxloop._util import _checks, _paths, _tree
from jaxloop._util._json import Json
from jaxloop.checkpoint import _directory, _format, _listing, _orbax, _reading
from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._lock import Lock
from jaxloop.checkpoint._packed import Packed
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError, NonFiniteError, PeerError
from jaxloop.types import State

_LEFTOVER = re.compile(r"\d+\.(deleting|orbax-checkpoint-tmp.*)")
_REPLACED = re.compile(r"(\d+)\.replaced")

# Orbax numbers its saves with one counter for the process, so two that start at the same time corrupt each other.
# All stores therefore share one worker.
_worker = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-save")
# Holds one event, which is set once the worker has started the save that it was given last.
_last_started: list[threading.Event] = []


class Store(_directory.WritableDirectory):
    """Saves checkpoints in the background, one at a time, and deletes those that are no longer kept.

    It locks a local directory until `close`, or the end of a `with` block, so that a second run there is refused.
    In a job of several processes, each makes a store and all save together; only process 0 locks, moves and deletes.

    Args:
        directory: Where the steps go. It is made if need be.
        keep: How many of the latest checkpoints to keep; None keeps all.
        best: How to rank the checkpoints, such as `{"metric": "eval/loss", "mode": "min"}`. The best one is kept
            in addition to the latest.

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
        self, directory: _paths.PathLike, keep: int | None = None, best: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(directory)
        self._keep = _checks.optional_integer("keep", keep)
        self._best = _checked_ranking(best)
        self._lock: Lock | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        self._saver: _orbax.Saver | None = None
        self._closed = False
        try:
            Coordinator().broadcast("taking the checkpoint directory", self._take_directory)
        except BaseException:
            self.close()
            raise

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
        run: Json = None,
        donated: bool = False,
        strict: bool = False,
    ) -> None:
        """Starts a save, after waiting for the one before. The latest step may be saved again.

        If the save fails, the next `save`, `check`, `wait` or `close` raises its error.

        Args:
            step: The number of the checkpoint. The directory must hold no later one.
            state: Any pytree.
            metrics: The values by which to rank it.
            run: JSON values to keep beside the state, as `Manifest.run`.
            donated: Whether the state's arrays may be overwritten once this returns.
            strict: Make NaN parameters, or another state at the same step, an error. By default, the first is
                skipped with a warning, and the second is replaced.
        """
        if self._closed:
            raise ValueError(f"The store of {self.directory} is closed, and no longer locks it. Make a new `Store`.")
        step = _checks.integer("step", step, minimum=0)
        self.wait()
        self.check_not_behind(step)
        is_distributed = Coordinator().active
        with jax.transfer_guard("allow"):
            packed = Packed(state)
            if donated and not is_distributed:
                packed.detach()
        # `packed.finish()` fills in the checksums of this very list.
        manifest = Manifest(step=step, leaves=packed.leaves, metrics=metrics or {}, best=self._best, run=run)
        self._metrics_by_step[step] = manifest.metrics

        if is_distributed:
            # Starting a write takes collectives, which must keep their order among those of the steps.
            if self._start_write(packed, manifest, strict):
                self._pending = _worker.submit(self._commit, step)
        else:
            started = threading.Event()
            self._pending = _worker.submit(self._write, packed, manifest, strict, started)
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
            stack.callback(self._close_saver)
            self.wait()

    def is_better(self, metrics: dict[str, float], step: int) -> bool:
        """Returns whether a checkpoint would be the best one; always False without `best`.

        Args:
            metrics: The metrics that it would have.
            step: Its step. Of two equal values, the earlier step wins.
        """
        if self._best is None:
            return False
        return _listing.best_of({**self._metrics_by_step, step: metrics}, **self._best) == step

    @functools.cached_property
    def _metrics_by_step(self) -> dict[int, dict[str, float]]:
        """The metrics of the steps on disk, and of a save that is under way."""
        manifests = _reading.readable_manifests(self.directory) if self._best else {}
        return {step: manifest.metrics for step, manifest in manifests.items()}

    def _take_directory(self) -> None:
        _paths.make_directory(self.directory)
        self._lock = Lock(self.directory)
        self._remove_leftovers()

    def _release_lock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _close_saver(self) -> None:
        if self._saver is not None:
            self._saver.close()

    def _write(self, packed: Packed, manifest: Manifest, strict: bool, started: threading.Event) -> None:
        try:
            is_writing = self._start_write(packed, manifest, strict)
        finally:
            started.set()
        if is_writing:
            self._commit(manifest.step)

    def _start_write(self, packed: Packed, manifest: Manifest, strict: bool) -> bool:
        """Does the part that needs the state's arrays. Returns whether there is a write to commit."""
        step = manifest.step
        path = self.directory / str(step)
        with _as_checkpoint_error(step, self.directory), jax.transfer_guard("allow"):
            for findings in Coordinator().gather("checking a state", packed.finish()):
                if findings:
                    self._metrics_by_step.pop(step)
                    refuse_nans(findings, step, strict)
                    return False
            if not Coordinator().broadcast("making room", lambda: self._make_room(path, manifest, strict)):
                return False
            if self._saver is None:
                self._saver = _orbax.Saver()
            self._saver.start(path, packed.tree, _format.to_json(manifest))
        return True

    def _make_room(self, path: epath.Path, manifest: Manifest, strict: bool) -> bool:
        """Deals with what is at `path` already. Returns whether the arrays must be written."""
        if not path.exists():
            return True
        if _holds_same_state(path, manifest):
            if not strict:  # The metrics and the run may still be newer.
                _paths.write_atomic(_orbax.manifest_file(path), json.dumps(_format.to_json(manifest)).encode())
                self._prune()
            return False
        if strict:
            raise CheckpointError(f"{path} already holds another state. Use another step or directory.")
        if _orbax.is_tree(path / _orbax.STATE_ITEM):
            # Kept until the new one is complete, and put back if that never happens.
            path.rename(self.directory / f"{manifest.step}.replaced")
        else:
            new_path = _directory.move_aside(self.directory, manifest.step)
            logging.warning("%s is not a checkpoint. It was moved to %s.", path, new_path)
        return True

    def _commit(self, step: int) -> None:
        assert self._saver is not None
        with _as_checkpoint_error(step, self.directory):
            self._saver.wait()
            if jax.process_index() == 0:
                self._remove_leftovers()
                self._prune()

    def _prune(self) -> None:
        """Deletes the steps that are neither among the latest nor the best."""
        if self._keep is None:
            return
        steps = _listing.list_steps(self.directory)
        kept = set(steps[-self._keep :])
        best_step = None
        if self._best is not None:
            metrics_by_step = {step: self._metrics_by_step.get(step, {}) for step in steps}
            best_step = _listing.best_of(metrics_by_step, **self._best)
        for step in steps:
            if step not in kept and step != best_step:
                self._delete(step)

    def _delete(self, step: int) -> None:
        self._metrics_by_step.pop(step, None)
        path = self.directory / str(step)
        if _paths.is_local(path):
            # After the rename, neither a reader nor a restart can meet half of it.
            path = path.rename(self.directory / f"{step}.deleting")
        path.rmtree()

    def _remove_leftovers(self) -> None:
        """Clears away what a save, a deletion or a replacement left when it was cut short."""
        for path in list(self.directory.iterdir()):
            replaced = _REPLACED.fullmatch(path.name)
            if replaced and not (self.directory / replaced[1]).exists():
                path.rename(self.directory / replaced[1])
            elif replaced or _LEFTOVER.fullmatch(path.name):
                path.rmtree()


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


def _holds_same_state(path: epath.Path, manifest: Manifest) -> bool:
    try:
        old = _reading.Checkpoint(path).manifest
    except DamagedCheckpointError:
        return False
    return old is not None and _contents(old) == _contents(manifest)


def _contents(manifest: Manifest) -> list[_format.StoredLeaf]:
    """A value is the same whether JAX, NumPy or Python held it."""
    return [dataclasses.replace(leaf, kind="") for leaf in manifest.leaves]


@contextlib.contextmanager
def _as_checkpoint_error(step: int, directory: epath.Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, NonFiniteError, PeerError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:300]
        raise CheckpointError(
            f"Saving step {step} to {directory} failed: {reason}. The earlier checkpoints are whole."
        ) from error
