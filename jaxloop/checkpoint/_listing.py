"""Lists the steps in a checkpoint directory."""

import re

from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop.checkpoint import _orbax
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError

UNFINISHED = ".unfinished"
"""The suffix of an empty file beside a step that is being written or deleted in place."""

_FOREIGN_STEP = re.compile(r"0\d+|[A-Za-z][\w-]*[_-]\d+")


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


def foreign_items(path: epath.Path) -> list[str]:
    """Returns the items of a step that another program wrote in a layout of its own; nothing for any other step."""
    items = _items(path)
    if _orbax.MANIFEST_ITEM in items or _orbax.is_tree(path) or _orbax.is_tree(path / _orbax.STATE_ITEM):
        return []
    if items == [_orbax.STATE_ITEM] and not _files.exists(path / _orbax.STATE_ITEM / "checkpoint"):
        return []  # It has lost its metadata. Orbax's old format, which has none, is that one file.
    return items


def check_recognised(path: epath.Path) -> None:
    """Raises if the step is in another program's layout, which says nothing about its health."""
    if items := foreign_items(path):
        example = next(iter(_array_items(path)), "<item>")
        raise CheckpointError(
            f"{path} is another program's checkpoint, with the items {items}. It is left as it is. To read "
            f'{path / example}, pass `item="{example}"` to `checkpoint.restore` or `warm_start`, or beside the '
            "`start_from` of a run in a new directory."
        )


def folder_of_item(path: epath.Path, item: str | None) -> epath.Path:
    """Returns what to open for one item of the checkpoint at `path`."""
    if item is None:
        return path
    if _orbax.is_tree(path):
        raise CheckpointError(f"{path} is a single tree, so it has no item {item!r}. Drop `item=`.")
    readable = _array_items(path)
    if item not in readable:
        raise CheckpointError(
            f"{path} has no item {item!r} that holds arrays. Its items are {_items(path)}; pass one of {readable} "
            "as `item=`."
        )
    return path if item == _orbax.STATE_ITEM else path / item  # The first may have a manifest beside it.


def _items(path: epath.Path) -> list[str]:
    return [name for name in _files.names(path) if name != _orbax.MARKER and not name.startswith(("_", "."))]


def _array_items(path: epath.Path) -> list[str]:
    return [item for item in _items(path) if _orbax.is_tree(path / item)]


def check_no_foreign_steps(directory: epath.Path) -> None:
    """For a directory without steps of ours. Raises if it holds a checkpoint all the same, under another name."""
    for name in reversed(_files.names(directory)):
        path = directory / name
        if not _FOREIGN_STEP.fullmatch(name):
            continue
        is_flax_file = name.startswith("checkpoint_") and not _files.is_dir(path)
        if is_flax_file or _orbax.has_own_files(path):
            break
    else:
        if not (_orbax.is_tree(directory) or _orbax.is_tree(directory / _orbax.STATE_ITEM)):
            return
        path = directory
    raise CheckpointError(
        f"{path} is a checkpoint, but not a step as jaxloop names them, so it would be passed over. Give that path to "
        "`checkpoint.restore` or `warm_start`, or as the `start_from` of a run in a new directory."
    )


def step_in_name(path: epath.Path) -> int:
    """Returns the number in the name of a checkpoint, such as `checkpoint_5` or `5/state`; 0 if it has none."""
    found = re.search(r"\d+$", path.name) or re.fullmatch(r"\d+", path.parent.name)
    return int(found[0]) if found else 0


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
