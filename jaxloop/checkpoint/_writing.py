"""Writes one step's files, by the protocol that its storage allows."""

from etils import epath

from jaxloop._util._json import Json
from jaxloop.checkpoint import _folders, _orbax, _staging
from jaxloop.types import PyTree


class StepWriter:
    """Writes one step at a time.

    Args:
        directory: The directory of the steps.
        can_rename: Whether a step may be written under another name first. If not, its marker is written last.
    """

    def __init__(self, directory: epath.Path, can_rename: bool) -> None:
        self._directory = directory
        self._is_staged = _staging.is_needed(directory)
        self._in_place = not can_rename
        self._saver: _orbax.Saver | None = None
        self._staging: _staging.Staging | None = None

    def start(self, step: int, tree: PyTree, manifest: dict[str, Json]) -> None:
        """Returns once `tree` has been copied off the devices."""
        if self._saver is None:
            self._saver = _orbax.Saver(self._in_place)
        self._staging = _staging.Staging() if self._is_staged else None
        directory = self._staging.path if self._staging else self._directory
        self._saver.start(directory / str(step), tree, manifest)

    def finish(self, step: int) -> None:
        """Returns once the step is whole in the directory."""
        assert self._saver is not None
        try:
            self._saver.wait()
            if self._staging:
                _folders.copy_step(self._staging.path / str(step), self._directory / str(step))
        finally:
            if self._staging:
                self._staging.remove()

    def close(self) -> None:
        """Frees Orbax's threads. The writer can be used again."""
        saver = self._saver
        self._saver = None
        self._staging = None
        if saver is not None:
            saver.close()
