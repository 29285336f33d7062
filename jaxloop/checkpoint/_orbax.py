"""All use of Orbax. It is imported on first use, since that takes a while."""

import contextlib
import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from etils import epath

from jaxloop._util import _paths

STATE_ITEM, MANIFEST_ITEM = "default", "jaxloop"

Keys = tuple[str, ...]
"""Where Orbax keeps a leaf: one string for each level of the tree."""


class Manager(Protocol):
    """What is used of an Orbax `CheckpointManager`."""

    @property
    def directory(self) -> epath.Path: ...

    def save(self, step: int, *, args: Any, force: bool) -> bool: ...

    def wait_until_finished(self) -> None: ...

    def reload(self) -> None: ...


def _ocp() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint


def keys_of(path: Any) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def can_name(tree: Any) -> bool:
    """Whether Orbax can store and list the leaves of `tree` under their own keys.

    It joins keys with dots, and lets leaves of the same name overwrite each other. It cannot list a node whose
    children are partly numbered and partly named, as those of `nnx.List` are.
    """
    # Orbax also lists the nodes that are empty.
    ends = jax.tree.leaves_with_path(tree, lambda node: jax.tree_util.treedef_is_leaf(jax.tree.structure(node)))
    paths = [path for path, _ in ends]
    keys = [keys_of(path) for path in paths]
    if len({".".join(key) for key in keys}) < len(keys) or not all(key and all(key) for key in keys):
        return False
    numbered = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)
    nodes = {(path[:depth], isinstance(key, numbered)) for path in paths for depth, key in enumerate(path)}
    return not any((node, not is_numbered) in nodes for node, is_numbered in nodes)


def _reachable(path: epath.Path) -> epath.Path:
    """Orbax reads `[`, `*` and `?` in a path as a pattern, and then writes a checkpoint that has no arrays."""
    if os.name != "posix" or not _paths.is_local(path) or not re.search(r"[][*?\\]", os.fspath(path)):
        return path
    return _link_to(path.parent)[0] / path.name


@functools.cache
def _link_to(directory: epath.Path) -> tuple[epath.Path, Any]:
    holder = tempfile.TemporaryDirectory(prefix="jaxloop-")  # Kept, so that it lasts as long as the process.
    os.symlink(directory, link := os.path.join(holder.name, "link"))
    return epath.Path(link), holder


class Saver:
    """Writes a step directory under a temporary name, and renames it once it is whole."""

    def __init__(self) -> None:
        self._checkpointer = _ocp().AsyncCheckpointer(_ocp().CompositeCheckpointHandler())

    def start(self, path: epath.Path, tree: Any, manifest: dict[str, Any]) -> None:
        """Returns once `tree` has been copied off the devices."""
        args = _ocp().args
        items = {STATE_ITEM: args.PyTreeSave(tree), MANIFEST_ITEM: args.JsonSave(manifest)}
        self._checkpointer.save(_reachable(path), args=args.Composite(**items))

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        self._checkpointer.close()


def save_with(manager: Any, step: int, tree: Any) -> None:
    if _reachable(manager.directory / "0") != manager.directory / "0":
        raise ValueError(f"Orbax alone cannot write to {manager.directory}. Pass the directory, not a manager.")
    manager.save(step, args=_ocp().args.PyTreeSave(tree), force=True)


def is_manager(value: Any) -> bool:
    return hasattr(value, "wait_until_finished") and hasattr(value, "directory")


def finished_steps(directory: epath.Path) -> list[int]:
    """For object stores, where a marker file, not a rename, says that a step is whole."""
    return _ocp().utils.checkpoint_steps(directory)


def manifest_file(step_path: epath.Path) -> epath.Path:
    return step_path / MANIFEST_ITEM / "metadata"


def had_manifest(step_path: epath.Path) -> bool:
    record = step_path / "_CHECKPOINT_METADATA"
    return (step_path / MANIFEST_ITEM).exists() or (
        record.exists() and MANIFEST_ITEM in (json.loads(record.read_text()).get("item_handlers") or ())
    )


def is_tree(path: epath.Path) -> bool:
    return (path / "_METADATA").exists()


def stored(path: epath.Path) -> dict[Keys, Any]:
    """Returns each leaf's metadata, which has a `shape` and a `dtype` if the leaf is a number or an array."""
    return {keys_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(_skeleton(path))}


def is_python_scalar(metadata: Any) -> bool:
    return isinstance(metadata, _ocp().metadata.ScalarMetadata)


def read(path: epath.Path, wanted: Mapping[Keys, Any]) -> dict[Keys, Any]:
    """Reads some leaves as they are stored, each onto a sharding or, given None, as a NumPy array.

    Orbax gets no target but its own record of the tree, so it has nothing to cast, pad or drop.
    """
    ocp, skeleton = _ocp(), _skeleton(path)

    def item(keys: Any, leaf: Any) -> Any:
        return 0 if keys_of(keys) in wanted else ocp.PLACEHOLDER

    def how(keys: Any, leaf: Any) -> Any:
        sharding = wanted.get(keys_of(keys))
        if sharding is not None:
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray if hasattr(leaf, "shape") else None)

    args = ocp.args.PyTreeRestore(
        item=jax.tree.map_with_path(item, skeleton), restore_args=jax.tree.map_with_path(how, skeleton)
    )
    with _handler() as handler:
        found = {
            keys_of(keys): leaf
            for keys, leaf in jax.tree.leaves_with_path(handler.restore(_reachable(path), args=args))
        }
    return {keys: found[keys] for keys in wanted}


def _skeleton(path: epath.Path) -> Any:
    with _handler() as handler:
        return handler.metadata(_reachable(path)).tree


@contextlib.contextmanager
def _handler() -> Iterator[Any]:
    # When one read fails, asyncio logs a traceback for each of the others. The first error says it all.
    logger, handler = logging.getLogger("asyncio"), _ocp().PyTreeCheckpointHandler()
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield handler
    finally:
        logger.setLevel(level)
        handler.close()
