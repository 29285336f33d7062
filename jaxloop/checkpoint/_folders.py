"""Moves and deletes the folders of steps, so that a kill at any moment leaves each step whole or not listed.

Where a folder can be renamed, that does it. Elsewhere, a folder counts only while it has its marker, which is written
last and deleted first. A note beside the folder then says that it is ours to clear away.
"""

import errno
import functools
import itertools
import re

from absl import logging
from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop.checkpoint import _listing, _orbax
from jaxloop.checkpoint._orbax import MARKER
from jaxloop.errors import CheckpointError

_DISCARDED = re.compile(r"\d+\.(deleting|orbax-checkpoint-tmp.*)")
_UNFINISHED = re.compile(r"(\d+(?:\.replaced)?)\.unfinished")
_REPLACED = re.compile(r"(\d+)\.replaced")


class Folders:
    """The folders in one checkpoint directory. Only process 0 may use it."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory

    @functools.cached_property
    def can_rename(self) -> bool:
        """A bucket cannot, even one that is mounted as a disk. It raises if the bucket cannot copy either."""
        if not _paths.is_local(self._directory):
            if not _files.can_copy(self._directory):
                raise CheckpointError(
                    f"{self._directory} is in a bucket that cannot copy files, such as a zonal one. Steps are copied "
                    "to be replaced or set aside, so use a regional bucket or a disk."
                )
            return False
        before = self._directory / ".probe"
        after = self._directory / ".probe.renamed"
        _files.remove_tree(after)
        _files.make_directory(before)
        _files.write(before / "file", b"")
        try:
            _files.rename(before, after)
        except OSError:
            _files.remove_tree(before)
            return False
        _files.remove_tree(after)
        return True

    def announce(self, path: epath.Path) -> None:
        """Call it before a step is written to `path`. `remove_leftovers` ends that."""
        if not self.can_rename:
            _files.write(_listing.unfinished_note(path), b"")

    def move(self, source: epath.Path, target: epath.Path) -> None:
        _files.make_directory(target.parent)
        if self.can_rename or _files.is_link(source):
            _files.rename(source, target)
            return
        self.announce(target)
        copy_step(source, target)
        _files.remove(_listing.unfinished_note(target))
        self.delete(source)

    def move_aside(self, step: int, folder: str) -> epath.Path:
        """Moves a step into a subdirectory, under a name that is free there. Returns the new path."""
        target = self._directory / folder / str(step)
        suffixes = itertools.count(1)
        while _files.exists(target) or _files.is_link(target):
            target = self._directory / folder / f"{step}.{next(suffixes)}"
        self.move(self._directory / str(step), target)
        return target

    def vacate(self, step: int) -> None:
        """Frees the place of a step, which holds no finished save. It raises if someone else's files are there."""
        path = self._directory / str(step)
        if not _files.is_link(path):
            if not _files.exists(path):
                return
            if _files.exists(_listing.unfinished_note(path)) or self._is_empty(path):
                _files.remove_tree(path)
                return
            if _orbax.has_own_files(path):
                new_path = self.move_aside(step, "damaged")
                logging.warning("An earlier save of step %d was cut short. It was moved to %s.", step, new_path)
                return
        raise CheckpointError(f"Step {step} cannot be saved, since {path} is in its place. Move that away.")

    def hold_back(self, step: int) -> None:
        """Moves a step out of the way of a new save. `remove_leftovers` puts it back unless that one finishes."""
        self.move(self._directory / str(step), self._directory / f"{step}.replaced")

    def delete(self, path: epath.Path) -> None:
        if self.can_rename:
            discarded = path.with_name(f"{path.name.partition('.')[0]}.deleting")
            _files.remove_tree(discarded)
            _files.rename(path, discarded)
            _files.remove_tree(discarded)
            return
        self.announce(path)
        _files.remove(path / MARKER)
        _files.remove_tree(path)
        _files.remove(_listing.unfinished_note(path))

    def has_held_back(self) -> bool:
        return any(map(_REPLACED.fullmatch, _files.names(self._directory)))

    def remove_leftovers(self) -> None:
        """Clears away what a save, a deletion or a replacement left. It tries all, and raises the first failure."""
        failures = []
        # The notes come first, since they may free the place of a step that was held back.
        for name in sorted(_files.names(self._directory), key=lambda name: not _UNFINISHED.fullmatch(name)):
            try:
                self._remove_if_leftover(name)
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _is_empty(self, path: epath.Path) -> bool:
        """In a bucket, a step's folders may have outlived its files."""
        if not _files.is_dir(path):
            return False
        return not (_files.names(path) if self.can_rename else _files.files(path))

    def _remove_if_leftover(self, name: str) -> None:
        if _DISCARDED.fullmatch(name):
            _files.remove_tree(self._directory / name)
        elif match := _UNFINISHED.fullmatch(name):
            if not _files.exists(self._directory / match[1] / MARKER):
                _files.remove_tree(self._directory / match[1])
            _files.remove(self._directory / name)
        elif (match := _REPLACED.fullmatch(name)) and _files.exists(self._directory / name):
            if _listing.is_step(self._directory / match[1]) or self._is_empty(self._directory / name):
                self.delete(self._directory / name)
            else:
                self.move(self._directory / name, self._directory / match[1])


def copy_step(source: epath.Path, target: epath.Path) -> None:
    """Copies a folder, with its marker last. It raises if another process has removed files from either meanwhile."""
    sizes = _files.files(source)
    if not sizes:
        raise FileNotFoundError(errno.ENOENT, "There is nothing to copy", str(source))
    names = sorted(sizes.keys() - {MARKER})
    _files.for_each(lambda name: _files.copy(source / name, target / name), names)
    if not _files.files(target).keys() >= set(names):
        raise OSError(errno.EIO, "Files vanished while they were copied. Is another run writing there?", str(target))
    if MARKER in sizes:
        _files.copy(source / MARKER, target / MARKER)
