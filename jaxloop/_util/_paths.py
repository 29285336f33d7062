"""Paths as users give them."""

import os
from collections.abc import Iterable

from etils import epath

PathLike = str | os.PathLike[str]


def is_local(path: PathLike) -> bool:
    """Whether the path is in the file system, rather than a URL such as `gs://bucket`."""
    return "://" not in os.fspath(path)


def resolve(name: str, path: PathLike) -> epath.Path:
    """Returns the argument `name` as an absolute path, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"`{name}` must be a path; got {path!r}.")
    if is_local(path):
        path = os.path.abspath(os.path.expanduser(path))
    return epath.Path(path)


def make_directory(directory: epath.Path) -> None:
    """Makes a directory and its parents, unless it exists."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, where a directory is needed. Choose another path.")
    directory.mkdir(parents=True, exist_ok=True)


def write_atomic(file: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader or a restart finds the old content or the new, never a part."""
    write_lines_atomic(file, [content])


def write_lines_atomic(file: epath.Path, lines: Iterable[bytes]) -> None:
    """The same, a piece at a time. `lines` may read the old content."""
    if not is_local(file):  # Object stores replace an object in one step.
        file.write_bytes(b"".join(lines))
        return
    temporary = file.with_name(f".{file.name}.tmp")
    with temporary.open("wb") as stream:
        stream.writelines(lines)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(file)
