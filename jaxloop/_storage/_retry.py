"""Tells the failures of storage from other errors, and repeats what may work the next time."""

import errno
import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from absl import logging

from jaxloop._storage import _paths

_T = TypeVar("_T")

SECONDS_FOR_A_DISK = 2.0
SECONDS_FOR_A_BUCKET = 60.0

MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
"""The codes with which storage answers that there is no such file."""

_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTSUP, errno.ENOSYS, errno.ENAMETOOLONG)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CODES_BY_CLASS = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
# TensorStore, which writes the arrays, gives a code only in the text of a `ValueError`.
_CODE_IN_TEXT = re.compile(r"os_error_code='(\d+)'")
_CODES_BY_STATUS = {
    "PERMISSION_DENIED:": errno.EACCES,
    "UNAUTHENTICATED:": errno.EACCES,
    "RESOURCE_EXHAUSTED:": errno.ENOSPC,
    "UNAVAILABLE:": errno.EIO,
    "DEADLINE_EXCEEDED:": errno.EIO,
    "ABORTED:": errno.EIO,
}
# gcsfs and what it builds on. Their errors are no `OSError`s, and Orbax passes them on as they are.
_CLIENTS = ("gcsfs.", "google.api_core.", "google.auth.", "aiohttp.")
_CODES_BY_HTTP_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}
# For some answers, gcsfs raises a plain `OSError` or `ValueError` whose text begins so.
_CODES_BY_ANSWER = {"Forbidden: ": errno.EACCES, "Bad Request: ": errno.EIO}
_GAVE_UP = "Trying again did not help."


def call(path: _paths.PathLike, operation: Callable[[], _T]) -> _T:
    """Runs an operation on `path`, and again after each failure that may pass, until its time is up."""
    patience = SECONDS_FOR_A_DISK if _paths.is_local(path) else SECONDS_FOR_A_BUCKET
    deadline = None
    for attempt in itertools.count():
        try:
            return operation()
        except Exception as error:
            if not _may_pass(error):
                raise
            if deadline is None:
                deadline = time.monotonic() + patience
                logging.warning("Storage failed at %s, and is tried again: %s.", path, reason_of(error))
            elif time.monotonic() >= deadline:
                error.add_note(_GAVE_UP)
                raise
        time.sleep(patience / 64 * min(2**attempt, 8))
    raise AssertionError


def code_of(error: BaseException) -> int | None:
    """Returns the `errno` of a failure of storage, however a library has wrapped it; None for any other error."""
    for link in _causes(error):
        if code := _code_from_a_client(link):
            return code
        if isinstance(link, OSError):
            return _CODES_BY_CLASS.get(type(link)) or link.errno or errno.EIO
        if match := _CODE_IN_TEXT.search(str(link)):
            return int(match[1])
        for status, code in _CODES_BY_STATUS.items():
            if status in str(link):
                return code
    return None


def _code_from_a_client(error: BaseException) -> int | None:
    if isinstance(error, Exception) and "Credential" in type(error).__name__:
        return errno.EACCES
    for answer, code in _CODES_BY_ANSWER.items():
        if str(error).startswith(answer):
            return code
    if not type(error).__module__.startswith(_CLIENTS):
        return None
    status = getattr(error, "status", None) or getattr(error, "code", 0)
    return _CODES_BY_HTTP_STATUS.get(status, errno.EIO)


def reason_of(error: BaseException) -> str:
    """Returns the start of an error's message, without a full stop."""
    if code_of(error) == errno.EACCES:  # A bucket names the missing permission last.
        return " ".join(str(error).split())[:2000].rstrip(".") or type(error).__name__
    return str(error).partition("\n")[0][:300].rstrip(".") or type(error).__name__


def _may_pass(error: BaseException) -> bool:
    if any(_GAVE_UP in getattr(link, "__notes__", ()) for link in _causes(error)):
        return False
    return code_of(error) not in (None, *MISSING, *_REFUSED, *_FULL)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
