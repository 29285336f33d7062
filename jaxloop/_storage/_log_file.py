"""A file that grows by appending, also in a bucket, which has no such operation.

There, each addition to `metrics.jsonl` is an object in `metrics.jsonl.parts/`, named by the offset at which it
belongs. The log is the file, followed by the parts that fit on. Merging them into the file makes the same parts
void, so a kill at any moment loses and repeats nothing.
"""

import contextlib
import functools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from absl import logging
from etils import epath

from jaxloop._storage import _files, _paths, _retry

# Parts are merged once they have added this share, so that all merges together cost a fixed multiple of the log.
_SHARE_TO_MERGE = 0.25
_LEAST_PARTS_TO_MERGE = 16
_PIECE_BYTES = 2**20

# Two writers of one log may each have a thread.
_locks: "weakref.WeakValueDictionary[str, threading.RLock]" = weakref.WeakValueDictionary()


class LogFile:
    """The writing side. Another writer or a program may replace the file between two writes."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._file_size: int | None = None  # The size at which the parts were last listed; None to list them again.
        self._size = 0
        self._num_parts = 0
        self._lock = _locks.setdefault(str(path), threading.RLock())

    def __reduce__(self) -> tuple[object, ...]:
        return LogFile, (self._path,)

    def size(self) -> int:
        found = _files.entry(self._path)
        if found is None:
            return 0
        if _paths.is_local(self._path):
            return found.size
        if found.size != self._file_size:
            parts = _files.files(_folder_of(self._path))
            fitting = _fitting(parts, found.size)
            self._file_size = found.size
            self._size = found.size + sum(parts[name] for name in fitting)
            self._num_parts = len(fitting)
        return self._size

    def append(self, content: bytes) -> None:
        if _paths.is_local(self._path):
            _append_locally(self._path, content)
            return
        with self._lock:
            while not self._add_part(content):
                self._file_size = None  # Another writer was first.

    def replace(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        """Writes the whole log anew. `pieces` may read the old one."""
        with self._lock:
            self.merge()
            _files.write_pieces(self._path, pieces)
            self._file_size = None

    def merge(self) -> None:
        """Makes the file hold the whole log. Parts that do not fit on are set aside."""
        if _paths.is_local(self._path):
            return
        folder = _folder_of(self._path)
        with self._lock:
            parts = _files.files(folder)
            if parts and _files.exists(self._path):
                _files.write_pieces(self._path, self._pieces)
                self._file_size = None
                size = self.size()
                for name in [name for name in parts if not name.isdigit() or int(name) > size]:
                    _files.copy(folder / name, folder.with_suffix(".unmerged") / name)
            _files.for_each(lambda name: _files.remove(folder / name), parts)
            self._file_size = None

    def _add_part(self, content: bytes) -> bool:
        size = self.size()
        if not size:
            self.replace(lambda: [content])
            return True
        if not _files.create(_folder_of(self._path) / _part_name(size), content):
            return False
        self._size += len(content)
        self._num_parts += 1
        assert self._file_size is not None
        if self._num_parts >= _LEAST_PARTS_TO_MERGE and self._size >= (1 + _SHARE_TO_MERGE) * self._file_size:
            self.merge()
        return True

    def _pieces(self) -> Iterator[bytes]:
        with opened(self._path) as log:
            yield from iter(functools.partial(log.read, _PIECE_BYTES), b"")


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[BinaryIO]:
    """Gives the whole log, to read and seek in."""
    if _paths.is_local(path):
        with _files.opened(path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as whole:
        while not _download(path, whole):
            whole.seek(0)
            whole.truncate()
        whole.seek(0)
        yield whole


def _download(path: epath.Path, whole: BinaryIO) -> bool:
    """Returns False if the writer has merged the parts meanwhile."""
    folder = _folder_of(path)
    parts = _files.files(folder)
    with _files.opened(path) as file:
        shutil.copyfileobj(file, whole)
    try:
        whole.writelines(_files.for_each(lambda name: _files.read(folder / name), _fitting(parts, whole.tell())))
    except FileNotFoundError:
        return False
    if any(name.isdigit() and int(name) > whole.tell() for name in parts):
        logging.warning("%s was edited, so the rows in %s no longer fit on, and are left out.", path, folder)
    return True


def _folder_of(path: epath.Path) -> epath.Path:
    return path.with_name(f"{path.name}.parts")


def _part_name(offset: int) -> str:
    return f"{offset:015}"


def _fitting(parts: dict[str, int], offset: int) -> list[str]:
    """Returns the parts that continue a file of the size `offset`."""
    names = []
    while parts.get(_part_name(offset)):
        names.append(_part_name(offset))
        offset += parts[names[-1]]
    return names


def _append_locally(path: epath.Path, content: bytes) -> None:
    start = None

    def append() -> None:
        nonlocal start
        with open(path, "ab") as file:
            if start is None:
                start = file.tell()
            else:
                file.truncate(start)  # The try before may have written a part.
            file.write(content)

    try:
        _retry.call(path, append)
    except FileNotFoundError:
        _files.make_again(path.parent)
        _retry.call(path, append)
