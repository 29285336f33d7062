"""Finds checkpoints, and reads them strictly."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxloop._util import _checks, _paths, _states, _tree
from jaxloop.checkpoint import _checksum, _orbax
from jaxloop.checkpoint._manifest import Leaf, Manifest, is_static, unique_paths
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError


def list_steps(directory: epath.Path) -> list[int]:
    if not directory.exists():
        return []
    if not _paths.is_local(directory):
        return sorted(_orbax.finished_steps(directory))
    names = (path.name for path in directory.iterdir() if path.is_dir())
    return sorted(int(name) for name in names if name.isascii() and name.isdigit() and name == str(int(name)))


def agreed_steps(directory: epath.Path) -> list[int]:
    """Lists the steps in every process."""
    first, *others = Coordinator().gather("listing checkpoints", list_steps(directory))
    for index, steps in enumerate(others, 1):
        if steps != first:
            raise CheckpointError(
                f"In {directory}, process 0 sees the steps {first}, but process {index} sees {steps}. "
                "Use a directory that all processes share."
            )
    return first


def best_of(scores: Mapping[int, Mapping[str, float]], metric: str, mode: str) -> int | None:
    """Returns the earliest step with the best value. NaN is never the best."""
    sign = 1 if mode == "min" else -1
    ranked = [(sign * at[metric], step) for step, at in scores.items() if not math.isnan(at.get(metric, math.nan))]
    return min(ranked)[1] if ranked else None


def readable_manifests(directory: epath.Path) -> dict[int, Manifest]:
    found = {}
    for step in list_steps(directory):
        with contextlib.suppress(DamagedCheckpointError):
            if manifest := Checkpoint(directory / str(step)).manifest:
                found[step] = manifest
    return found


def best_step(directory: epath.Path) -> int | None:
    """Ranks the checkpoints by the metric that the latest run to name one named."""
    manifests = readable_manifests(directory)
    rules = [manifest.best for manifest in manifests.values() if manifest.best]
    return best_of({step: m.metrics for step, m in manifests.items()}, **rules[-1]) if rules else None


def locate(directory: _paths.PathLike, step: int | str | None) -> "Checkpoint":
    """Returns a step of `directory`, by default the latest; or `directory` itself, if it is one checkpoint."""
    path = _paths.resolve("directory", directory)
    if not path.is_dir():
        raise FileNotFoundError(f"There is no checkpoint directory {path}.")
    if step is None and (_orbax.is_tree(path) or _orbax.is_tree(path / _orbax.STATE_ITEM)):
        return Checkpoint(path)
    steps = list_steps(path)
    if not steps:
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    if isinstance(step, str):
        _checks.one_of("step", step, ["best"])
        if (step := best_step(path)) is None:
            raise FileNotFoundError(f"No checkpoint in {path} is ranked. Train with `CheckpointSpec(best=...)`.")
    step = steps[-1] if step is None else _checks.integer("step", _as_number(step), minimum=0)
    if step not in steps:
        raise FileNotFoundError(f"There is no checkpoint of step {step} in {path}; it holds {steps}.")
    return Checkpoint(path / str(step))


def _as_number(step: Any) -> Any:
    return step.item() if _tree.is_array(step) else step


class Checkpoint:
    """One step directory. Whatever goes wrong in reading it raises `DamagedCheckpointError`.

    Attributes:
        manifest: None if plain Orbax wrote it.
        leaves: The stored leaves, by path.
    """

    def __init__(self, path: _paths.PathLike, shared: bool = False) -> None:
        """With `shared`, all processes open and read it together, and damage that one finds is raised by all."""
        path = _paths.resolve("path", path)
        self.path, self._shared = path, shared
        self._item = path if _orbax.is_tree(path) else path / _orbax.STATE_ITEM
        with self._as_damage(shared):
            own = _orbax.had_manifest(path)
            self.manifest = Manifest.from_json(json.loads(_orbax.manifest_file(path).read_text())) if own else None
            leaves = self.manifest.leaves if self.manifest else _foreign_leaves(self._item)
        self.leaves = {leaf.path: leaf for leaf in leaves}

    @staticmethod
    def find(directory: _paths.PathLike, step: int | str | None = None) -> "Checkpoint":
        """Opens a step of `directory`, by default the latest; or `directory` itself, if it is one checkpoint."""
        return locate(directory, step)

    def restore(self, like: Any, for_evaluation: bool = False) -> Any:
        """Returns the stored state, laid out as `like`. Evaluation reads no optimizer state."""
        for_evaluation = for_evaluation or _states.field(like, "opt_state", ()) is None
        named = unique_paths(like)
        targets = {
            self.stored_path(path): leaf
            for path, leaf in named
            if not is_static(leaf) and not (for_evaluation and path.split("/")[0] == "opt_state")
        }
        unused = ("opt_state", "extras") if for_evaluation else ()
        extra = [path for path in self.leaves if path not in targets and path.split("/")[0] not in unused]
        self.check(targets, [f"{path} is in the checkpoint, but not in the state" for path in extra])
        found = self.read(targets)
        leaves = [found.get(self.stored_path(path), leaf) for path, leaf in named]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def stored_path(self, path: str) -> str:
        """Plain Orbax names a leaf with the box that holds its sharding annotation."""
        return f"{path}/value" if path not in self.leaves and f"{path}/value" in self.leaves else path

    def check(self, targets: Mapping[str, Any], problems: Sequence[str] = ()) -> None:
        """Raises unless every target has a stored leaf of its shape and dtype."""
        found = [
            f"{path} is {self.leaves[path]} in the checkpoint, but {_tree.describe(like)} in the state"
            if path in self.leaves
            else f"{path} is in the state, but not in the checkpoint"
            for path, like in targets.items()
            if path not in self.leaves or not fits(self.leaves[path], like)
        ]
        if found or problems:
            ordered = sorted([*found, *problems], key=lambda text: not text.startswith("params"))
            raise CheckpointError(
                f"The checkpoint {self.path} is of another model or optimizer: {_tree.some(ordered)}. Use another "
                "directory, or load the parameters that fit with `checkpoint.warm_start`."
            )

    def read(self, targets: Mapping[str, Any]) -> dict[str, Any]:
        """Reads and verifies the leaves at these paths. Each is placed like its target, which may be None."""
        stored = {path: self.leaves[path] for path in targets if self.leaves[path].keys}
        wanted = {tuple(leaf.keys or ()): _sharding(leaf, targets[path]) for path, leaf in stored.items()}
        shared = self._shared or any(to is not None and not to.is_fully_addressable for to in wanted.values())
        with self._as_damage(shared), jax.transfer_guard("allow"):
            arrays = dict(zip(stored, _orbax.read(self._item, wanted).values(), strict=True)) if wanted else {}
        with self._as_damage(shared), jax.transfer_guard("allow"):
            checked = [path for path in stored if stored[path].checksum is not None]
            sums = _checksum.start([arrays[path] for path in checked])()
            bad = [
                path
                for path, (checksum, _) in zip(checked, sums, strict=True)
                if checksum != stored[path].checksum or not _is_as_described(stored[path], arrays[path])
            ]
            if bad:
                raise ValueError(f"the checksum does not match for {_tree.some(bad, separator=', ')}")
        return {path: _placed(self.leaves[path], arrays.get(path), like) for path, like in targets.items()}

    def verify(self) -> None:
        """Reads every leaf, a gigabyte at a time."""
        group: dict[str, None] = {}
        size = 0
        for path, leaf in self.leaves.items():
            group[path], size = None, size + bytes_of(leaf)
            if size > 2**30:
                self.read(group)
                group, size = {}, 0
        self.read(group)

    @contextlib.contextmanager
    def _as_damage(self, shared: bool) -> Iterator[None]:
        damage = None
        try:
            yield
        except (CheckpointError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises even a bare `Exception`.
            causes = f"{error} {error.__cause__}"
            if any(sign in causes for sign in ("RESOURCE_EXHAUSTED", "PERMISSION_DENIED", "UNAVAILABLE")):
                raise
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            damage = DamagedCheckpointError(f"The checkpoint {self.path} is damaged: {reason.rstrip('.')}.")
            damage.__cause__ = error
        found = Coordinator().gather("reading a checkpoint", damage and str(damage)) if shared else [damage]
        if any(found):
            raise damage or DamagedCheckpointError(next(filter(None, found)))


def _foreign_leaves(item: epath.Path) -> list[Leaf]:
    return [
        Leaf(
            path="/".join(keys),
            keys=list(keys),
            kind="python" if _orbax.is_python_scalar(found) else "jax" if hasattr(found, "shape") else "text",
            shape=list(getattr(found, "shape", ())),
            dtype=str(getattr(found, "dtype", "str")),
        )
        for keys, found in _orbax.stored(item).items()
    ]


def bytes_of(leaf: Leaf) -> int:
    size = 8 if leaf.dtype.startswith("key") else 0 if leaf.kind == "text" else jnp.dtype(leaf.dtype).itemsize
    return math.prod(leaf.shape) * size


def _is_as_described(leaf: Leaf, array: Any) -> bool:
    return leaf.dtype.startswith("key") or (list(array.shape), str(array.dtype)) == (leaf.shape, leaf.dtype)


def fits(leaf: Leaf, like: Any) -> bool:
    if isinstance(like, str) or leaf.kind == "text":
        return isinstance(like, str) and leaf.kind == "text"
    if _tree.is_key(like) or leaf.dtype.startswith("key"):
        plain = leaf.checksum is None and leaf.dtype == "uint32"  # Plain Orbax records a key as its bits.
        shape = leaf.shape[:-1] if plain else leaf.shape
        return _tree.is_key(like) and (plain or leaf.dtype == str(like.dtype)) and shape == list(like.shape)
    is_python = not hasattr(like, "dtype")
    target, dtype = np.asarray(like) if is_python else like, jnp.dtype(leaf.dtype)
    if is_python or leaf.kind == "python":  # A Python number has a kind, but no width.
        same = dtype.kind.replace("V", "f").replace("u", "i") == target.dtype.kind.replace("V", "f").replace("u", "i")
    else:
        same = dtype in (target.dtype, jax.dtypes.canonicalize_dtype(target.dtype))
    return same and leaf.shape == list(target.shape)


def _sharding(leaf: Leaf, like: Any) -> Any:
    """Returns where Orbax should put the leaf; None for one that passes through the host."""
    sharding = getattr(like, "sharding", None)
    return sharding if leaf.kind == "jax" and sharding is not None and sharding.num_devices > 1 else None


def _placed(leaf: Leaf, array: Any, like: Any) -> Any:
    if leaf.kind == "text":
        return leaf.text if array is None else array
    if like is None or isinstance(array, jax.Array):
        return array
    if array is None:
        return (
            jnp.zeros(like.shape, like.dtype)
            if _tree.is_key(like)
            else _placed(leaf, np.zeros(leaf.shape, leaf.dtype), like)
        )
    if hasattr(like, "dtype"):
        return _tree.placed_like(array, like)
    return array.item() if leaf.kind == "python" else jax.device_put(array) if leaf.kind == "jax" else array
