"""Lists the steps in a checkpoint directory."""

from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop.checkpoint import _orbax
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError

UNFINISHED = ".unfinished"
"""The suffix of an empty file beside a step that is being written or deleted in place."""


def list_steps(directory: epath.Path, after: int = -1) -> list[int]:
    """Returns the steps whose save has finished, sorted."""
    return [step for step in numbers(directory) if step > after and is_step(directory / str(step))]


def numbers(directory: epath.Path) -> list[int]:
    """Returns the names that a save could have written, sorted; "007" is someone else's."""
    names = _files.names(directory)
    return sorted(int(name) for name in names if name.isascii() and name.isdigit() and name == str(int(name)))


def is_step(path: epath.Path) -> bool:
    """Whether it is a checkpoint whose save has finished, however damaged it may be."""
    if _files.exists(path / _orbax.MARKER):
        return True
    # Older versions of Orbax wrote the marker only in buckets.
    return _paths.is_local(path) and not _files.exists(unfinished_note(path)) and _orbax.has_own_files(path)


def hint(directory: epath.Path) -> str:
    """Returns a sentence that names a subdirectory with checkpoints, for one who gave a run's directory; or nothing."""
    for name in _files.names(directory):
        if list_steps(directory / name):
            return f" Did you mean {directory / name}?"
    return ""


def unfinished_note(path: epath.Path) -> epath.Path:
    return path.with_name(path.name + UNFINISHED)


def agreed_steps(directory: epath.Path) -> list[int]:
    """Lists the steps in every process, and raises unless all see the same."""
    first, *others = Coordinator().gather("listing checkpoints", list_steps(directory))
    for index, steps in enumerate(others, 1):
        if steps != first:
            raise CheckpointError(
                f"In {directory}, process 0 sees the steps {first}, but process {index} sees {steps}. "
                "Use a directory that all processes share."
            )
    return first
