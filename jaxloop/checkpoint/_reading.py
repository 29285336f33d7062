"""Opens one checkpoint, and reads it strictly."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from etils import epath

from jaxloop._util import _checks, _paths, _states, _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint import _checksum, _format, _leaves, _listing, _orbax
from jaxloop.checkpoint._format import Manifest, StoredLeaf
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from jaxloop.types import State

_VERIFY_GROUP_BYTES = 2**30
_GROUPS = 16
_LEAST_GROUP_BYTES = 16 * 2**20
_BIG_ARRAY_BYTES = 2**16
# Errors of the machine or the network, which say nothing about the files.
_NOT_DAMAGE = ("RESOURCE_EXHAUSTED", "PERMISSION_DENIED", "UNAVAILABLE")


class Checkpoint:
    """One saved step, opened for reading. Opening reads only its metadata.

    Files that cannot be read, or that do not match their checksums, raise `DamagedCheckpointError`.

    Args:
        path: The directory of the step. `Checkpoint.find` looks one up.
        shared: All processes open and read it together, and damage that one of them finds is raised by all.

    Attributes:
        path: The directory of the step.
        manifest: What was saved beside the state; None if plain Orbax wrote it.
        leaves: For each path in the state, a description with `shape`, `dtype` and `nbytes`.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.save("inspected", {"w": np.ones((2, 3), np.float32)}, step=7)
        >>> latest = checkpoint.Checkpoint.find("inspected")
        >>> latest.manifest.step, str(latest.leaves["w"]), latest.leaves["w"].nbytes
        (7, 'float32[2, 3]', 24)
        >>> latest.verify()
    """

    def __init__(self, path: _paths.PathLike, shared: bool = False) -> None:
        self.path = _paths.resolve("path", path)
        self._shared = shared
        self._tree_path = self.path if _orbax.is_tree(self.path) else self.path / _orbax.STATE_ITEM
        self.manifest: Manifest | None = None
        with self._reporting_damage(shared):
            if _orbax.had_manifest(self.path):
                self.manifest = _format.from_json(json.loads(_orbax.manifest_file(self.path).read_text()))
                leaves = self.manifest.leaves
            else:
                leaves = _plain_orbax_leaves(self._tree_path)
        self.leaves = {leaf.path: leaf for leaf in leaves}

    @staticmethod
    def find(directory: _paths.PathLike, step: int | str | None = None) -> "Checkpoint":
        """Opens a step of a directory.

        Args:
            directory: A directory of steps, or one checkpoint.
            step: A step, "best", or None for the latest.

        Raises:
            FileNotFoundError: If there is no such step.
        """
        path = _paths.resolve("directory", directory)
        if not path.is_dir():
            raise FileNotFoundError(f"There is no checkpoint directory {path}.")
        if step is None and (_orbax.is_tree(path) or _orbax.is_tree(path / _orbax.STATE_ITEM)):
            return Checkpoint(path)
        return Checkpoint(path / str(_choose_step(path, step)))

    def restore(self, like: State, for_evaluation: bool = False, *, donate: bool = False) -> State:
        """Returns the stored state, with its checksums verified.

        Args:
            like: A state that gives the structure and the shardings, as for `checkpoint.restore`.
            for_evaluation: Keep the `opt_state` of `like`, and ignore stored `extras` that it lacks. This is implied
                if its `opt_state` is None.
            donate: Free the big arrays of `like` first, so that the two states need not fit into memory together.
                Those that equal the stored ones stay valid: they are frozen weights, which others may be using.
        """
        for_evaluation = for_evaluation or _states.field(like, "opt_state", ()) is None
        unread_fields = ("opt_state",) if for_evaluation else ()
        optional_fields = ("opt_state", "extras") if for_evaluation else ()
        named = _format.unique_paths(like)
        targets = {
            self._stored_path(path): leaf
            for path, leaf in named
            if not _format.is_static(leaf) and _format.top_field(path) not in unread_fields
        }
        self._check_fit(targets, optional_fields)
        if donate:
            self._free_replaced(targets)
        values: dict[str, Leaf] = {}
        # What passes through the host is held twice for a moment, so it is read in parts.
        total_bytes = sum(self.leaves[path].nbytes for path in targets)
        for group in self._in_groups(targets, max(_LEAST_GROUP_BYTES, total_bytes // _GROUPS)):
            values.update(self._read({path: targets[path] for path in group}))
        leaves = [values.get(self._stored_path(path), leaf) for path, leaf in named]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def verify(self) -> None:
        """Reads every leaf, about a gigabyte at a time, and checks its checksum."""
        for group in self._in_groups(self.leaves, _VERIFY_GROUP_BYTES):
            self._read(dict.fromkeys(group))

    def _in_groups(self, paths: Iterable[str], most_bytes: int) -> Iterator[list[str]]:
        group: list[str] = []
        group_bytes = 0
        for path in paths:
            if group and group_bytes + self.leaves[path].nbytes > most_bytes:
                yield group
                group = []
                group_bytes = 0
            group.append(path)
            group_bytes += self.leaves[path].nbytes
        yield group

    def _free_replaced(self, targets: Mapping[str, Leaf]) -> None:
        arrays = {
            path: target
            for path, target in targets.items()
            if isinstance(target, jax.Array)
            and self.leaves[path].nbytes >= _BIG_ARRAY_BYTES
            and not target.is_deleted()
        }
        checksums = _checksum.start(list(arrays.values()))()
        for (path, array), (checksum, _) in zip(arrays.items(), checksums, strict=True):
            if self.leaves[path].checksum not in (None, checksum):
                array.delete()

    def _stored_path(self, path: str) -> str:
        """Plain Orbax names a leaf with the box that holds its sharding annotation."""
        boxed = f"{path}/value"
        return boxed if path not in self.leaves and boxed in self.leaves else path

    def _check_fit(self, targets: Mapping[str, Leaf], optional_fields: tuple[str, ...]) -> None:
        """Raises unless the stored leaves and the targets match one to one, in shape and dtype too."""
        problems = []
        for path, target in targets.items():
            stored = self.leaves.get(path)
            if stored is None:
                problems.append(f"{path} is in the state, but not in the checkpoint")
            elif not _leaves.fits(stored, target):
                problems.append(f"{path} is {stored} in the checkpoint, but {_tree.describe(target)} in the state")
        for path in self.leaves:
            if path not in targets and _format.top_field(path) not in optional_fields:
                problems.append(f"{path} is in the checkpoint, but not in the state")
        if problems:
            # Only the first few are shown, and the optimizer's problems mostly repeat those of the parameters.
            problems.sort(key=lambda problem: not problem.startswith("params"))
            raise CheckpointError(
                f"The checkpoint {self.path} is of another model or optimizer: {_tree.some(problems)}. Use another "
                "directory, or load the parameters that fit with `checkpoint.warm_start`."
            )

    def _read(self, targets: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """Reads and verifies the leaves at these paths. Each is placed like its target, which may be None."""
        paths = []
        shardings = {}
        for path, target in targets.items():
            stored = self.leaves[path]
            if stored.keys:
                paths.append(path)
                shardings[tuple(stored.keys)] = _leaves.read_sharding(stored, target)
        spans_processes = any(to is not None and not to.is_fully_addressable for to in shardings.values())
        shared = self._shared or spans_processes

        # Two blocks, so that all processes know of a failed read before any enters the checksums' collectives.
        arrays = {}
        with self._reporting_damage(shared), jax.transfer_guard("allow"):
            if shardings:
                arrays = dict(zip(paths, _orbax.read(self._tree_path, shardings).values(), strict=True))
        with self._reporting_damage(shared), jax.transfer_guard("allow"):
            self._check_checksums(arrays)
        return {path: _leaves.place(self.leaves[path], arrays.get(path), target) for path, target in targets.items()}

    def _check_checksums(self, arrays: Mapping[str, Leaf]) -> None:
        paths = [path for path in arrays if self.leaves[path].checksum is not None]
        wait_for_checksums = _checksum.start([arrays[path] for path in paths])
        mismatched = []
        for path, (checksum, _) in zip(paths, wait_for_checksums(), strict=True):
            stored = self.leaves[path]
            if checksum != stored.checksum or not _leaves.is_as_described(stored, arrays[path]):
                mismatched.append(path)
        if mismatched:
            raise ValueError(f"the checksum does not match for {_tree.some(mismatched, separator=', ')}")

    @contextlib.contextmanager
    def _reporting_damage(self, shared: bool) -> Iterator[None]:
        """Turns an error in the block into `DamagedCheckpointError`; if `shared`, in all processes."""
        cause = None
        message = None
        try:
            yield
        except (CheckpointError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises even a bare `Exception`.
            if any(code in f"{error} {error.__cause__}" for code in _NOT_DAMAGE):
                raise
            cause = error
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            message = f"The checkpoint {self.path} is damaged: {reason.rstrip('.')}."
        messages = Coordinator(shared).gather("reading a checkpoint", message)
        for found in (message, *messages):  # This process's own comes first.
            if found is not None:
                raise DamagedCheckpointError(found) from cause


def readable_manifests(directory: epath.Path) -> dict[int, Manifest]:
    """Returns the manifest of each step that has an undamaged one."""
    manifests = {}
    for step in _listing.list_steps(directory):
        try:
            manifest = Checkpoint(directory / str(step)).manifest
        except DamagedCheckpointError:
            continue
        if manifest is not None:
            manifests[step] = manifest
    return manifests


def best_step(directory: epath.Path) -> int | None:
    """Returns the best step, by the metric of the latest checkpoint that names one."""
    manifests = readable_manifests(directory)
    rankings = [manifest.best for manifest in manifests.values() if manifest.best]
    if not rankings:
        return None
    metrics_by_step = {step: manifest.metrics for step, manifest in manifests.items()}
    return _listing.best_of(metrics_by_step, **rankings[-1])


def _choose_step(directory: epath.Path, step: int | str | None) -> int:
    steps = _listing.list_steps(directory)
    if not steps:
        raise FileNotFoundError(f"There is no checkpoint in {directory}.")
    if step is None:
        return steps[-1]
    if isinstance(step, str):
        _checks.one_of("step", step, ["best"])
        step = best_step(directory)
        if step is None:
            raise FileNotFoundError(f"No checkpoint in {directory} is ranked. Train with `CheckpointSpec(best=...)`.")
    if _tree.is_array(step):  # Such as `state.step`.
        step = np.asarray(jax.device_get(step)).item()
    step = _checks.integer("step", step, minimum=0)
    if step not in steps:
        raise FileNotFoundError(f"There is no checkpoint of step {step} in {directory}; it holds {steps}.")
    return step


def _plain_orbax_leaves(tree_path: epath.Path) -> list[StoredLeaf]:
    """Describes the leaves of a checkpoint that has no manifest."""
    leaves = []
    for keys, metadata in _orbax.leaf_metadata(tree_path).items():
        if _orbax.is_python_scalar(metadata):
            kind = "python"
        elif hasattr(metadata, "shape"):
            kind = "jax"
        else:
            kind = "text"
        shape = list(getattr(metadata, "shape", ()))
        dtype = str(getattr(metadata, "dtype", "str"))
        leaves.append(StoredLeaf(path="/".join(keys), keys=list(keys), kind=kind, shape=shape, dtype=dtype))
    return leaves
