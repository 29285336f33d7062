"""All use of Orbax. It is imported on first use, since that takes a while."""

import contextlib
import errno
import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import jax
import numpy as np
from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop._util._json import Json
from jaxloop._util._tree import Leaf
from jaxloop.types import PyTree

STATE_ITEM = "default"
MANIFEST_ITEM = "jaxloop"
MARKER = "commit_success.txt"

Keys = tuple[str, ...]
"""Where Orbax keeps a leaf: one string for each level of the tree."""

_NUMBERED_KEYS = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)
_UNSAFE = re.compile(r"[][*?\\]|^//")
_STEP_METADATA = "_CHECKPOINT_METADATA"
_TREE_METADATA = "_METADATA"
# Orbax's own limit of 20 minutes is too short for a large model on slow storage.
_SECONDS_TO_SAVE = 3600


class Manager(Protocol):
    """What is used of an Orbax `CheckpointManager`."""

    @property
    def directory(self) -> epath.Path: ...

    def save(self, step: int, *, args: Any, metrics: Any, force: bool) -> bool: ...

    def wait_until_finished(self) -> None: ...

    def reload(self) -> None: ...


def _ocp() -> ModuleType:
    import orbax.checkpoint

    return orbax.checkpoint


def keys_of(path: jax.tree_util.KeyPath) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def can_name(tree: PyTree) -> bool:
    """Whether Orbax can store and list the leaves of `tree` under their own keys.

    It joins keys with dots, and lets leaves of the same name overwrite each other. It cannot list a node whose
    children are partly numbered and partly named, as those of `nnx.List` are.
    """
    # Orbax also lists the nodes that are empty.
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, _has_no_children)]
    all_keys = [keys_of(path) for path in paths]
    if any(not keys or "" in keys for keys in all_keys):
        return False
    names = {".".join(keys) for keys in all_keys}
    if len(names) < len(all_keys):
        return False
    numbered_nodes: set[jax.tree_util.KeyPath] = set()
    named_nodes: set[jax.tree_util.KeyPath] = set()
    for path in paths:
        for depth, key in enumerate(path):
            nodes = numbered_nodes if isinstance(key, _NUMBERED_KEYS) else named_nodes
            nodes.add(path[:depth])
    return numbered_nodes.isdisjoint(named_nodes)


def _has_no_children(node: PyTree) -> bool:
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(node))


def _safe_path(path: epath.Path) -> epath.Path:
    """Orbax reads `[`, `*` and `?` in a path as a pattern, and then writes a checkpoint that has no arrays."""
    _files.forget_listings(path)
    if os.name != "posix" or not _paths.is_local(path) or not _UNSAFE.search(os.fspath(path)):
        return path
    link, _ = _link_to(path.parent)
    return link / path.name


@functools.cache
def _link_to(directory: epath.Path) -> tuple[epath.Path, tempfile.TemporaryDirectory[str]]:
    """Returns a symbolic link, and its temporary directory, which the cache keeps alive as long as the process."""
    holder = tempfile.TemporaryDirectory(prefix="jaxloop-")
    link = epath.Path(holder.name) / "link"
    os.symlink(directory, link)
    return link, holder


class Saver:
    """Writes a step directory under a temporary name, and renames it; or `in_place`, with its marker last."""

    def __init__(self, in_place: bool) -> None:
        ocp = _ocp()
        handlers = ocp.type_handlers
        by_type = handlers.create_type_handler_registry(
            (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
            *((kind, handlers.get_type_handler(kind)) for kind in (int, float, str, jax.Array)),
        )
        by_item = ocp.DefaultCheckpointHandlerRegistry()
        by_item.add(STATE_ITEM, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(type_handler_registry=by_type))
        by_item.add(MANIFEST_ITEM, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._suffix = "" if in_place else ocp.path.atomicity.TMP_DIR_SUFFIX
        self._uncommitted: list[epath.Path] = []
        protocol = ocp.path.atomicity.CommitFileTemporaryPath if in_place else None
        item_options = ocp.CompositeOptions(temporary_path_class=protocol)
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=by_item, composite_options=item_options),
            # Otherwise, a failure to make a directory would show only as a timeout, minutes later.
            async_options=ocp.options.AsyncOptions(
                _SECONDS_TO_SAVE,
                post_finalization_callback=functools.partial(_check_index, self._uncommitted),
                create_directories_asynchronously=False,
            ),
            temporary_path_class=protocol,
        )

    def start(self, path: epath.Path, tree: PyTree, manifest: dict[str, Json]) -> None:
        """Returns once `tree` has been copied off the devices. Its NumPy arrays must stay as they are."""
        self._uncommitted[:] = [path.with_name(path.name + self._suffix)]
        args = _ocp().args
        items = {STATE_ITEM: args.PyTreeSave(tree), MANIFEST_ITEM: args.JsonSave(manifest)}
        self._checkpointer.save(_safe_path(path), args=args.Composite(**items))

    def wait(self) -> None:
        try:
            self._checkpointer.wait_until_finished()
        except ValueError as error:
            # Orbax takes a look-up that fails for a missing directory.
            if str(error).startswith("Checkpoint directory does not exist"):
                raise OSError(errno.ESTALE, str(error)) from error
            raise

    def close(self) -> None:
        self._checkpointer.close()


def _check_index(uncommitted: list[epath.Path]) -> None:
    """Orbax takes a listing that fails for an empty one, and would then commit a checkpoint without its arrays."""
    (path,) = uncommitted
    if not _files.exists(path / STATE_ITEM / "manifest.ocdbt"):
        raise OSError(errno.EIO, "The arrays were written, but could not be listed", str(path))


def save_with(manager: Manager, step: int, tree: PyTree, metrics: dict[str, float] | None) -> None:
    """Starts a save, whatever the manager's own interval says."""
    step_path = manager.directory / str(step)
    if _safe_path(step_path) != step_path:
        raise ValueError(f"Orbax alone cannot write to {manager.directory}. Pass the directory, not a manager.")
    manager.save(step, args=_ocp().args.PyTreeSave(tree), metrics=metrics, force=True)


def is_manager(value: object) -> bool:
    return hasattr(value, "wait_until_finished") and hasattr(value, "directory")


def has_own_files(path: epath.Path) -> bool:
    """Whether Orbax has begun to write a checkpoint there."""
    names = _files.names(path)
    return any(name in names for name in (_STEP_METADATA, _TREE_METADATA, MANIFEST_ITEM)) or is_tree(path / STATE_ITEM)


def has_step_metadata(path: epath.Path) -> bool:
    return _files.exists(path / _STEP_METADATA)


def manifest_file(step_path: epath.Path) -> epath.Path:
    return step_path / MANIFEST_ITEM / "metadata"


def had_manifest(step_path: epath.Path) -> bool:
    """Whether the step was saved with a manifest. One that has lost it is damaged, not a plain Orbax checkpoint."""
    if _files.exists(step_path / MANIFEST_ITEM):
        return True
    metadata_file = step_path / _STEP_METADATA
    if not _files.exists(metadata_file):
        return False
    items = json.loads(_files.read(metadata_file)).get("item_handlers") or ()
    return MANIFEST_ITEM in items


def is_tree(path: epath.Path) -> bool:
    """Whether `path` is the directory of one stored pytree."""
    return _files.exists(path / _TREE_METADATA)


def leaf_metadata(path: epath.Path) -> dict[Keys, object]:
    """Returns each leaf's metadata, which has a `shape` and a `dtype` if the leaf is a number or an array."""
    return _by_keys(_metadata_tree(path))


def is_python_scalar(metadata: object) -> bool:
    return isinstance(metadata, _ocp().metadata.ScalarMetadata)


def read(path: epath.Path, wanted: Mapping[Keys, jax.sharding.Sharding | None]) -> dict[Keys, Leaf]:
    """Reads some leaves as they are stored, each onto a sharding or, given None, as a NumPy array.

    Orbax gets no target but its own record of the tree, so it has nothing to cast, pad or drop.
    """
    ocp = _ocp()

    def item(key_path: jax.tree_util.KeyPath, metadata: object) -> object:
        return 0 if keys_of(key_path) in wanted else ocp.PLACEHOLDER

    def restore_args(key_path: jax.tree_util.KeyPath, metadata: object) -> object:
        sharding = wanted.get(keys_of(key_path))
        if sharding is not None:
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray if hasattr(metadata, "shape") else None)

    metadata_tree = _metadata_tree(path)
    args = ocp.args.PyTreeRestore(
        item=jax.tree.map_with_path(item, metadata_tree),
        restore_args=jax.tree.map_with_path(restore_args, metadata_tree),
    )
    with _handler() as handler:
        restored = _by_keys(handler.restore(_safe_path(path), args=args))
    return {keys: restored[keys] for keys in wanted}


def _by_keys(tree: PyTree) -> dict[Keys, Leaf]:
    return {keys_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _metadata_tree(path: epath.Path) -> PyTree:
    with _handler() as handler:
        return handler.metadata(_safe_path(path)).tree


@contextlib.contextmanager
def _handler() -> Iterator[Any]:
    handler = _ocp().PyTreeCheckpointHandler()
    # When one read fails, asyncio logs a traceback for each of the others. The first error says it all.
    logger = logging.getLogger("asyncio")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield handler
    finally:
        logger.setLevel(level)
        handler.close()
