"""The record that jaxloop keeps beside a state, and the state in a form that Orbax stores faithfully."""

import collections
import dataclasses
import json
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed
from jaxloop._util import _json, _states, _tree
from jaxloop.checkpoint import _checksum, _orbax
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError

FORMAT = 1


@dataclasses.dataclass(kw_only=True)
class Leaf:
    """One leaf of a stored state.

    Attributes:
        path: Its name for users.
        keys: Where Orbax keeps it; None for an empty array or a string.
        kind: "jax", "numpy", "python" for a number, or "text".
        checksum: None where Orbax keeps nothing, or if jaxloop did not write it.
    """

    path: str
    keys: list[str] | None
    kind: str
    shape: list[int]
    dtype: str
    checksum: int | None = None
    text: str | None = None

    @property
    def nbytes(self) -> int:
        """The size of the array in bytes; 0 for a string."""
        if self.kind == "text":
            return 0
        itemsize = 8 if self.dtype.startswith("key") else jnp.dtype(self.dtype).itemsize
        return math.prod(self.shape) * itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """The item "jaxloop" of a checkpoint.

    Attributes:
        metrics: The scalar summaries of this step.
        best: The `metric` and `mode` by which the run ranks its checkpoints.
        run: What an `OuterLoop` needs in order to go on, still encoded.
    """

    step: int
    leaves: list[Leaf]
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    best: dict[str, str] | None = None
    run: Any = None

    def to_json(self) -> dict[str, Any]:
        leaves, metrics = [vars(leaf) for leaf in self.leaves], _json.encode(self.metrics, "metrics")
        body = {"format": FORMAT, **vars(self), "leaves": leaves, "metrics": metrics}
        return {**body, "crc32": _crc(body)}

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Manifest":
        if body.pop("crc32") != _crc(body):
            raise ValueError("its manifest does not match its checksum")
        if (version := body.pop("format")) != FORMAT:
            raise CheckpointError(
                f"The checkpoint of step {body.get('step')} has format {version}, but this jaxloop reads only "
                f"format {FORMAT}. Upgrade jaxloop."
            )
        leaves = [Leaf(**leaf) for leaf in body["leaves"]]
        return cls(**{**body, "leaves": leaves, "metrics": _json.decode(body["metrics"])})


def _crc(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def unique_paths(tree: Any) -> list[tuple[str, Any]]:
    """Returns `named_leaves`, with a number on a path that repeats, as `{"a/b": 0, "a": {"b": 0}}` has."""
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for path, leaf in _tree.named_leaves(tree):
        seen[path] += 1
        named.append((path if seen[path] == 1 else f"{path}#{seen[path]}", leaf))
    return named


def is_static(leaf: Any) -> bool:
    """Functions, such as an Equinox model's activations, are not stored. They come from the target."""
    return callable(leaf) and not _tree.is_array(leaf)


class Packed:
    """A state on its way to disk. Making one starts its checksums, and copies what the host could change.

    Attributes:
        tree: What to give Orbax.
        leaves: What to put in the manifest, once `finish` has added the checksums.
        is_flat: Whether `tree` had to give up the state's structure.
    """

    def __init__(self, state: Any) -> None:
        named = unique_paths(state)
        keys = [_orbax.keys_of(path) for path, _ in jax.tree.leaves_with_path(state)]
        values = [_storable(path, leaf) for path, leaf in named]
        self.is_flat = not _orbax.can_name(state)
        self._arrays = [value for value in values if value is not None]
        if self.is_flat or not self._arrays:
            keys = [(f"leaf_{i}",) for i in range(len(keys))]
            self.tree: Any = {"leaves": len(keys), **{key: x for (key,), x in zip(keys, values, strict=True)}}
        else:
            self.tree = jax.tree.unflatten(jax.tree.structure(state), values)
        self.leaves = [
            _described(path, leaf, None if value is None else list(key))
            for (path, leaf), key, value in zip(named, keys, values, strict=True)
            if not is_static(leaf)
        ]
        params = {id(leaf) for leaf in jax.tree.leaves(_states.params_of(state))}
        self._is_param = [id(x) in params for (_, x), v in zip(named, values, strict=True) if v is not None]
        self._checksums = _checksum.start(self._arrays)

    def detach(self) -> None:
        """Brings the arrays to the host, so that the state may be donated. On a CPU that copies nothing yet."""
        keys_copied = jax.tree.map(lambda leaf: leaf.copy() if _tree.is_key(leaf) else leaf, self.tree)
        arrays = [x for x in jax.tree.leaves(keys_copied) if isinstance(x, jax.Array) and not _tree.is_key(x)]
        on_host = dict(zip(map(id, arrays), jax.device_get(arrays), strict=True))
        self.tree = jax.tree.map(lambda leaf: on_host.get(id(leaf), leaf), keys_copied)

    def finish(self) -> list[str]:
        """Waits for the checksums. Returns the paths of the parameters that hold a NaN."""
        stored = [leaf for leaf in self.leaves if leaf.keys]
        bad = []
        for leaf, is_param, (checksum, has_nan) in zip(stored, self._is_param, self._checksums(), strict=True):
            leaf.checksum = checksum
            if has_nan and is_param:
                bad.append(leaf.path)
        return bad


def _storable(path: str, leaf: Any) -> Any:
    if isinstance(leaf, str) or is_static(leaf):
        return None
    if isinstance(leaf, jax.Array):
        if not leaf.size:
            return None
        return _from_process_0(leaf) if Coordinator().active and leaf.is_fully_addressable else leaf
    if type(leaf) in (int, float):
        return leaf
    if (_tree.is_array(leaf) or isinstance(leaf, bool | complex)) and np.asarray(leaf).dtype.kind in "biufcV":
        return np.array(leaf) if np.size(leaf) else None
    raise TypeError(
        f"{_tree.under('state', path)} is {_tree.describe(leaf)}, which a checkpoint cannot hold. "
        "A state's leaves must be arrays, numbers or strings."
    )


def _from_process_0(array: Any) -> Any:
    """In a job of several processes, Orbax refuses an array that only one has. It takes process 0's NumPy arrays."""
    if not _tree.is_key(array):
        return np.array(array)
    bits = Coordinator().broadcast("saving a key", lambda: jax.random.key_data(array).tolist())
    return jax.random.wrap_key_data(distributed.replicated(np.array(bits, np.uint32)), dtype=array.dtype)


def _described(path: str, leaf: Any, keys: list[str] | None) -> Leaf:
    if isinstance(leaf, str):
        return Leaf(path=path, keys=None, kind="text", shape=[], dtype="str", text=leaf)
    kind = "jax" if isinstance(leaf, jax.Array) else "numpy" if _tree.is_array(leaf) else "python"
    array = leaf if kind == "jax" else np.asarray(leaf)
    return Leaf(path=path, keys=keys, kind=kind, shape=list(array.shape), dtype=str(array.dtype))
