"""The file of a run's hyperparameters."""

from collections.abc import Callable
from typing import Any

from etils import epath

from jaxloop import distributed
from jaxloop._adapt import _config
from jaxloop._storage import _files, _set_aside
from jaxloop.writers._base import Hparams


class HparamsFile:
    """Holds all that one writer was given. A file that another run left there is set aside, unless it is the same."""

    def __init__(self, path: epath.Path, encode: Callable[[dict[str, Any]], bytes]) -> None:
        self._path = path
        self._encode = encode
        self._written: dict[str, Any] = {}

    def add(self, hparams: Hparams) -> None:
        if not distributed.is_main():
            return
        is_own = bool(self._written)
        self._written.update(_config.flat(hparams))
        content = self._encode(self._written)
        if not is_own and _files.exists(self._path) and _files.read(self._path) != content:
            _set_aside.set_aside(self._path)
        _files.write(self._path, content)
