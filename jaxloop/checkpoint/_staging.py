"""Local room for a step on its way to or from a bucket that Orbax cannot reach."""

import contextlib
import glob
import os
import shutil
import socket
import tempfile
import weakref

from etils import epath

from jaxloop._storage import _paths


def is_needed(path: epath.Path) -> bool:
    return _paths.scheme(path) not in (None, "gs")


class Staging:
    """A temporary directory. It goes with `remove`, with this object, or after a kill with the next one that is made.

    Attributes:
        path: The directory.
    """

    def __init__(self) -> None:
        prefix = os.path.join(tempfile.gettempdir(), f"jaxloop-staging-{socket.gethostname()}.")
        _remove_those_of_dead_processes(prefix)
        self.path = epath.Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}."))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: epath.Path, owner: int) -> None:
    if os.getpid() == owner:  # A loader's forked worker has a copy of the object.
        shutil.rmtree(path, ignore_errors=True)


def _remove_those_of_dead_processes(prefix: str) -> None:
    import psutil

    for path in glob.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(ValueError):
            process, _ = path.removeprefix(prefix).split(".")
            if not psutil.pid_exists(int(process)):
                shutil.rmtree(path, ignore_errors=True)
