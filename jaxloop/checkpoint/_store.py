"""The writing side of a checkpoint directory. A kill at any moment leaves every listed step whole."""

import concurrent.futures
import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax
from absl import logging
from etils import epath

from jaxloop._util import _paths, _tree
from jaxloop.checkpoint import _directory, _orbax, _reading
from jaxloop.checkpoint._lock import Lock
from jaxloop.checkpoint._manifest import Manifest, Packed
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError, NonFiniteError, PeerError

_LEFTOVER = re.compile(r"\d+\.(deleting|orbax-checkpoint-tmp.*)")
_REPLACED = re.compile(r"(\d+)\.replaced")

# Orbax numbers its saves with one counter for the process, so two that start at the same time corrupt each other.
_worker = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-save")
_starting: list[threading.Event] = []


class Store(_directory.WritableDirectory):
    """Saves in the background, one checkpoint at a time, and deletes those that are no longer kept.

    Every process of a job has one, and saves together with the others. Only process 0 locks, moves and deletes.
    """

    def __init__(self, directory: _paths.PathLike, keep: int | None = None, best: dict[str, str] | None = None) -> None:
        super().__init__(directory)
        self._keep, self._best = keep, best
        self._lock: Lock | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        self._saver: _orbax.Saver | None = None
        try:
            Coordinator().broadcast("taking the checkpoint directory", self._take)
        except BaseException:
            self.close()
            raise

    def _take(self) -> None:
        _paths.make_directory(self.directory)
        self._lock = Lock(self.directory)
        self._tidy()

    @functools.cached_property
    def _scores(self) -> dict[int, dict[str, float]]:
        """The metrics of each step, as of the saves that were started."""
        manifests = _reading.readable_manifests(self.directory) if self._best else {}
        return {step: manifest.metrics for step, manifest in manifests.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: dict[str, float] | None = None,
        run: Any = None,
        donated: bool = False,
        strict: bool = False,
    ) -> None:
        """Starts a save, after waiting for the one before. The latest step may be saved again.

        Args:
            step: Its number.
            state: Any pytree.
            metrics: The values by which to rank it.
            run: Encoded data for the manifest.
            donated: Whether the state's arrays may be overwritten once this returns.
            strict: Refuse NaN parameters, or other values for an existing step, with an error.
        """
        self.wait()
        self.check_not_behind(step)
        with jax.transfer_guard("allow"):
            packed = Packed(state)
            if donated and not Coordinator().active:
                packed.detach()
        manifest = Manifest(step=step, leaves=packed.leaves, metrics=metrics or {}, best=self._best, run=run)
        self._scores[step] = manifest.metrics

        def job() -> None:
            try:
                writes = self._begin(packed, manifest, strict)
            finally:
                started.set()
            if writes:
                self._commit(step)

        if not Coordinator().active:
            started = threading.Event()
            self._pending = _worker.submit(job)
            _starting[:] = [started]
        elif self._begin(packed, manifest, strict):  # It has collectives, which must keep their order among the steps'.
            self._pending = _worker.submit(self._commit, step)

    @staticmethod
    def wait_until_started() -> None:
        """Returns once other code may start an Orbax save."""
        for event in _starting[-1:]:
            event.wait()

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._pending is not None:
            concurrent.futures.wait([self._pending])
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._lock.release() if self._lock else None)
            stack.callback(lambda: self._saver.close() if self._saver else None)
            self.wait()

    def is_better(self, metrics: dict[str, float], step: int) -> bool:
        """Whether a checkpoint with these metrics would be the best."""
        return self._best is not None and _reading.best_of({**self._scores, step: metrics}, **self._best) == step

    def _begin(self, packed: Packed, manifest: Manifest, strict: bool) -> bool:
        """Does the part that needs the state's arrays. Returns whether there is a write to wait for."""
        step, path = manifest.step, self.directory / str(manifest.step)
        with _naming(step, self.directory), jax.transfer_guard("allow"):
            if bad := next(filter(None, Coordinator().gather("checking a state", packed.finish())), None):
                self._scores.pop(step)
                refuse_nans(bad, step, strict)
                return False
            if not Coordinator().broadcast("making room", lambda: self._make_room(path, manifest, strict)):
                return False
            self._saver = self._saver or _orbax.Saver()
            self._saver.start(path, packed.tree, manifest.to_json())
        return True

    def _make_room(self, path: epath.Path, manifest: Manifest, strict: bool) -> bool:
        """Returns False if `path` holds these arrays already."""
        if not path.exists():
            return True
        if not _holds(path, manifest):
            if strict:
                raise CheckpointError(f"{path} already holds another state. Use another step or directory.")
            if not _orbax.is_tree(path / _orbax.STATE_ITEM):
                logging.warning(
                    "%s is not a checkpoint. It was moved to %s.", path, quarantine(self.directory, manifest.step)
                )
                return True
            path.rename(self.directory / f"{manifest.step}.replaced")
            return True
        if not strict:
            _paths.write_atomic(_orbax.manifest_file(path), json.dumps(manifest.to_json()).encode())
            self._prune()
        return False

    def _commit(self, step: int) -> None:
        assert self._saver is not None
        with _naming(step, self.directory):
            self._saver.wait()
            if jax.process_index() == 0:
                self._tidy()
                self._prune()

    def _prune(self) -> None:
        if self._keep is None:
            return
        steps = _reading.list_steps(self.directory)
        scores = {step: self._scores.get(step, {}) for step in steps}
        best = _reading.best_of(scores, **self._best) if self._best else None
        for step in steps[: -self._keep]:
            if step != best:
                self._scores.pop(step, None)
                path = self.directory / str(step)
                # After the rename, neither a reader nor a restart can meet half of it.
                (path.rename(self.directory / f"{step}.deleting") if _paths.is_local(path) else path).rmtree()

    def _tidy(self) -> None:
        """Clears away what a save, a deletion or a replacement left when it was cut short."""
        for path in list(self.directory.iterdir()):
            replaced = _REPLACED.fullmatch(path.name)
            if replaced and not (self.directory / replaced[1]).exists():
                path.rename(self.directory / replaced[1])
            elif replaced or _LEFTOVER.fullmatch(path.name):
                path.rmtree()


def refuse_nans(paths: list[str], step: int, strict: bool) -> None:
    message = f"Step {step} is not saved, because there is NaN in {_tree.some(paths, separator=', ')}."
    if strict:
        raise NonFiniteError(message, step)
    logging.warning("%s The earlier checkpoints stay.", message)


def _holds(path: epath.Path, manifest: Manifest) -> bool:
    try:
        old = _reading.Checkpoint(path).manifest
    except DamagedCheckpointError:
        return False

    def contents(of: Manifest) -> list[Any]:
        return [(leaf.path, leaf.keys, leaf.shape, leaf.dtype, leaf.checksum, leaf.text) for leaf in of.leaves]

    return old is not None and contents(old) == contents(manifest)


@contextlib.contextmanager
def _naming(step: int, directory: epath.Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, NonFiniteError, PeerError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:300]
        raise CheckpointError(
            f"Saving step {step} to {directory} failed: {reason}. The earlier checkpoints are whole."
        ) from error


# Former names, until their last callers have gone.
STOPPED = _directory.STOPPED
await_started = Store.wait_until_started
quarantine = _directory.move_aside
refuse_rollback = _directory.check_not_behind
supersede = _directory.supersede
