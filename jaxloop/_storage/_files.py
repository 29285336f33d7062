"""Files, on a disk or in a bucket. Every operation is retried, and none takes a failure for a missing file.

Except for `rename`, it assumes only what an object store gives: files are written whole, a directory may or may not
outlive its files, and listings are never cached.
"""

import concurrent.futures
import contextlib
import errno
import functools
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Concatenate, NamedTuple, ParamSpec, TypeVar

from absl import logging
from etils import epath
from etils.epath import backend

from jaxloop._storage import _paths, _retry
from jaxloop._storage._paths import is_local

_T = TypeVar("_T")
_P = ParamSpec("_P")
_REQUESTS_AT_ONCE = 8


class Entry(NamedTuple):
    is_dir: bool
    size: int


def _retried(operation: Callable[Concatenate[epath.Path, _P], _T]) -> Callable[Concatenate[epath.Path, _P], _T]:
    @functools.wraps(operation)
    def retried(path: epath.Path, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return _retry.call(path, lambda: operation(path, *arguments, **options))

    return retried


@contextlib.contextmanager
def _bucket(path: epath.Path) -> Iterator[Any]:
    """Gives the bucket's client, and turns that library's own errors into `OSError`."""
    import fsspec

    client = fsspec.filesystem(_paths.scheme(path), use_listings_cache=False)
    try:
        yield client
    except NotImplementedError as error:
        raise OSError(errno.ENOTSUP, _retry.reason_of(error), str(path)) from error
    except Exception as error:
        code = _retry.code_of(error) or errno.EIO
        if isinstance(error, OSError) and code != errno.EACCES:
            raise
        raise OSError(code, _retry.reason_of(error), str(path)) from error


# Reading.


@_retried
def entry(path: epath.Path) -> Entry | None:
    """Returns None if there is nothing at the path."""
    try:
        if is_local(path):
            status = os.stat(path)
            return Entry(stat.S_ISDIR(status.st_mode), status.st_size)
        with _bucket(path) as client:
            info = client.info(str(path))
        return Entry(info["type"] == "directory", info["size"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: epath.Path) -> bool:
    return entry(path) is not None


def is_dir(path: epath.Path) -> bool:
    found = entry(path)
    return found is not None and found.is_dir


@_retried
def is_link(path: epath.Path) -> bool:
    try:
        return is_local(path) and stat.S_ISLNK(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False


@_retried
def names(directory: epath.Path) -> list[str]:
    """Returns what a directory holds, sorted; nothing if there is no such directory."""
    try:
        if is_local(directory):
            return sorted(os.listdir(directory))
        with _bucket(directory) as client:
            return sorted({name.rstrip("/") for name in _below(directory, client.ls(str(directory), detail=False))})
    except (FileNotFoundError, NotADirectoryError):
        return []


@_retried
def files(directory: epath.Path) -> dict[str, int]:
    """Returns the size of each file at any depth, by its relative path."""
    if not is_local(directory):
        with _bucket(directory) as client:
            found = client.find(str(directory), detail=True)
        below = _below(directory, found)
        return {name: found[key]["size"] for name, key in below.items() if not name.endswith("/")}
    sizes = {}
    for name in names(directory):
        child = entry(directory / name)
        if child and child.is_dir:
            sizes.update({f"{name}/{inner}": size for inner, size in files(directory / name).items()})
        elif child:
            sizes[name] = child.size
    return sizes


def _below(directory: epath.Path, keys: Iterable[str]) -> dict[str, str]:
    """Returns a listing's keys by their relative paths. The listing may hold the directory itself."""
    prefix = str(directory).partition("://")[2] + "/"
    return {key.removeprefix(prefix): key for key in keys if key.startswith(prefix) and key != prefix}


@_retried
def read(file: epath.Path, most_bytes: int | None = None) -> bytes:
    if is_local(file):
        with open(file, "rb") as stream:
            return stream.read(most_bytes)
    with _bucket(file) as client:
        return client.cat_file(str(file), end=most_bytes)


@contextlib.contextmanager
def opened(file: epath.Path) -> Iterator[BinaryIO]:
    """Gives a file to read and seek in. One in a bucket is downloaded first."""
    with contextlib.ExitStack() as stack:
        if not is_local(file):
            local = epath.Path(stack.enter_context(tempfile.TemporaryDirectory())) / file.name
            copy(file, local)
            file = local
        yield stack.enter_context(_retry.call(file, lambda: open(file, "rb")))  # noqa: SIM115


def forget_listings(path: epath.Path) -> None:
    """Empties the cache of epath's own client, through which Orbax reads and writes a bucket."""
    if not is_local(path):
        backend.fsspec_backend.fs(path).invalidate_cache()


# Writing.


@_retried
def make_directory(directory: epath.Path) -> None:
    """Makes a local directory and its parents, unless it exists."""
    if is_local(directory):
        try:
            os.makedirs(directory, exist_ok=True)
        except FileExistsError:
            if is_dir(directory):  # `makedirs` takes a look-up that fails for a file.
                return
            message = f"{directory} is a file, where a directory is needed. Choose another path."
            raise NotADirectoryError(errno.ENOTDIR, message) from None


def prepare(directory: epath.Path) -> None:
    """Makes a directory, and tries out that it can be written, which would otherwise show only after training."""
    probe = directory / f".probe-{uuid.uuid4().hex}"
    try:
        make_directory(directory)
        write(probe, b"")
        remove(probe)
    except NotADirectoryError:
        raise
    except OSError as error:
        advice = "Choose another directory" if is_local(directory) else "Check the bucket's name and the credentials"
        reason = error.strerror or _retry.reason_of(error)
        raise type(error)(f"{directory} cannot be written: {reason}. {advice}.") from error


def can_copy(directory: epath.Path) -> bool:
    """Tries out whether a bucket can copy a file, which a zonal one cannot."""
    original, duplicate = (directory / f".probe-{uuid.uuid4().hex}" for _ in range(2))
    write(original, b"")
    try:
        copy(original, duplicate)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return False
    finally:
        remove(original)
    remove(duplicate)
    return True


def make_again(directory: epath.Path) -> None:
    """Makes a local directory that has been written to, with a warning, if it is gone."""
    if is_local(directory) and not exists(directory):
        logging.warning("%s was moved or deleted during the run. It is made again, without what it held.", directory)
        make_directory(directory)


def write(file: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader or a restart finds the old content or the new, never a part."""
    write_pieces(file, lambda: [content])


@_retried
def write_pieces(file: epath.Path, pieces: Callable[[], Iterable[bytes]]) -> None:
    """The same, a piece at a time. `pieces` may read the old content, and may be called again."""
    if not is_local(file):
        with tempfile.NamedTemporaryFile() as local:
            local.writelines(pieces())
            local.flush()
            copy(epath.Path(local.name), file)
        return
    make_again(file.parent)
    temporary = file.with_name(f".{file.name}.tmp")
    with open(temporary, "wb") as stream:
        stream.writelines(pieces())
        stream.flush()
        os.fsync(stream.fileno())
    os.replace(temporary, file)


@_retried
def create(file: epath.Path, content: bytes) -> bool:
    """Writes a file in a bucket. Returns False if there is another one already."""
    try:
        with _bucket(file) as client:
            client.pipe_file(str(file), content, mode="create")
    except FileExistsError:
        return read(file) == content  # The answer to an earlier try may have been lost.
    return True


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies a file. If both are in buckets, those must be of one kind."""
    _retry.call(source if is_local(target) else target, lambda: _copy(source, target))


def _copy(source: epath.Path, target: epath.Path) -> None:
    make_directory(target.parent)
    if is_local(source) and is_local(target):
        shutil.copyfile(source, target)
        return
    with _bucket(target if is_local(source) else source) as client:
        if is_local(source):
            client.put_file(str(source), str(target))
        elif is_local(target):
            client.get_file(str(source), str(target))
        else:
            client.cp_file(str(source), str(target))


@_retried
def rename(source: epath.Path, target: epath.Path) -> None:
    """Renames a local file, link or directory."""
    os.rename(source, target)


@_retried
def remove(file: epath.Path) -> None:
    """Removes a file or a link, if it is there."""
    if not is_local(file):
        _remove_object(file, str(file))
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(file)


def _remove_object(path: epath.Path, key: str) -> None:
    """The key of a folder's marker ends with a slash, which a path would drop."""
    with contextlib.suppress(FileNotFoundError), _bucket(path) as client:
        client.rm_file(key)


@_retried
def remove_tree(directory: epath.Path) -> None:
    """Removes a directory, if it is there. Of a link, it removes only the link."""
    if not is_local(directory):
        _remove_from_bucket(directory)
    elif is_link(directory):
        remove(directory)
    elif exists(directory):
        shutil.rmtree(directory)


def _remove_from_bucket(directory: epath.Path) -> None:
    """The client's own `rm` would read `[` and `*` in the path as a pattern."""
    root = str(directory).partition("://")[2]

    def find(withdirs: bool) -> list[str]:
        with _bucket(directory) as client:
            return [key for key in client.find(str(directory), withdirs=withdirs) if key.startswith(f"{root}/")]

    for_each(lambda key: _remove_object(directory, key), find(withdirs=False))
    if not is_dir(directory):
        return
    # A hierarchical bucket has real folders, each of which must be empty before it can go.
    for folder in sorted({root, *find(withdirs=True)}, reverse=True):
        with contextlib.suppress(FileNotFoundError), _bucket(directory) as client:
            client.rmdir(folder)


def for_each(operation: Callable[[str], _T], names: Iterable[str]) -> list[_T]:
    """Runs an operation on several files at once, since each request to a bucket mostly waits."""
    pool = concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE, "jaxloop-storage")
    try:
        return list(pool.map(operation, names))
    finally:
        pool.shutdown(cancel_futures=True)
