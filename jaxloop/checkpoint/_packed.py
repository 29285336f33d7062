"""Brings a state into a form that Orbax stores faithfully."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import numpy as np

from jaxloop import distributed
from jaxloop._state import _finite
from jaxloop._util import _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint import _checksum, _orbax
from jaxloop.checkpoint._format import WIDER_DTYPES, StoredLeaf, is_static, unique_paths
from jaxloop.distributed import Coordinator
from jaxloop.types import PyTree, State

_REFUSED_FAULTS: dict[_finite.Role | None, int] = {
    _finite.Role.PARAMETER: _checksum.NAN,
    _finite.Role.STATISTIC: _checksum.NAN | _checksum.PLUS_INFINITY,
    _finite.Role.SECOND_MOMENT: _checksum.NAN | _checksum.PLUS_INFINITY,
}


class Packed:
    """A state on its way to disk. Making one starts its checksums, and copies what the host could change.

    Attributes:
        tree: What to give Orbax.
        leaves: What to put in the manifest, once `finish` has added the checksums.
        is_flat: Whether `tree` had to give up the state's structure, because Orbax would confuse its keys.
    """

    def __init__(self, state: State, leave_out: Mapping[str, int] | None = None) -> None:
        named = unique_paths(state)
        found = checksums(state, leave_out or ())
        left_out = {path: checksum for path, checksum in found.items() if checksum == (leave_out or {})[path]}
        values = [None if path in left_out else _storable(path, leaf) for path, leaf in named]
        arrays = [value for value in values if value is not None]
        self.is_flat = not _orbax.can_name(state)
        self.tree: PyTree
        if self.is_flat or not arrays:
            names = [f"leaf_{index}" for index in range(len(named))]
            keys = [[name] for name in names]
            # Orbax refuses a tree with nothing in it, so the count is always stored.
            self.tree = {"leaves": len(names), **dict(zip(names, values, strict=True))}
        else:
            keys = [list(_orbax.keys_of(path)) for path, _ in jax.tree.leaves_with_path(state)]
            self.tree = jax.tree.unflatten(jax.tree.structure(state), values)

        # `params` may be a property, so a leaf's path does not show whether it is a parameter.
        roles = {id(each.leaf): each.role for each in reversed(_finite.watched(state))}
        self._faults_to_refuse = {path: _REFUSED_FAULTS.get(roles.get(id(leaf)), 0) for path, leaf in named}

        self.leaves = []
        for (path, leaf), leaf_keys, value in zip(named, keys, values, strict=True):
            if not is_static(leaf):
                described = _describe(path, leaf, None if value is None else leaf_keys)
                self.leaves.append(dataclasses.replace(described, checksum=left_out.get(path)))
        self._wait_for_checksums = _checksum.start(arrays)

    def detach(self) -> None:
        """Brings the arrays to the host, so that the state may be donated. On a CPU that copies nothing yet."""
        leaves, structure = jax.tree.flatten(self.tree)
        on_device = {}
        for index, leaf in enumerate(leaves):
            if _tree.is_key(leaf):
                leaves[index] = leaf.copy()  # NumPy has no dtype for keys.
            elif isinstance(leaf, jax.Array):
                on_device[index] = leaf
        for index, array in jax.device_get(on_device).items():
            leaves[index] = array
        self.tree = jax.tree.unflatten(structure, leaves)

    def finish(self) -> list[str]:
        """Waits for the checksums. Returns what spoils the state, such as "NaN in params/w"."""
        indices = [index for index, leaf in enumerate(self.leaves) if leaf.keys]
        findings = []
        for index, (checksum, faults) in zip(indices, self._wait_for_checksums(), strict=True):
            leaf = self.leaves[index]
            self.leaves[index] = dataclasses.replace(leaf, checksum=checksum)
            if faults & self._faults_to_refuse[leaf.path]:
                findings.append(f"{'NaN' if faults & _checksum.NAN else 'infinity'} in {leaf.path}")
        return findings


def checksums(state: State, paths: Collection[str] | None = None) -> dict[str, int]:
    """Returns the checksums that a checkpoint would record for a state's arrays, by path. All processes must call it.

    Args:
        state: Any pytree. Leaves that are only shapes have none.
        paths: Only these, such as `"params/Dense_0/kernel"`.
    """
    wanted = None if paths is None else set(paths)
    arrays = {}
    for path, leaf in unique_paths(state) if wanted is None or wanted else ():
        if (wanted is None or path in wanted) and _tree.is_array(leaf) and leaf.size:
            arrays[path] = leaf
    with jax.transfer_guard("allow"):
        results = _checksum.start(list(arrays.values()))()
    return {path: checksum for path, (checksum, _) in zip(arrays, results, strict=True)}


def _storable(path: str, leaf: Leaf) -> Leaf:
    """Returns what Orbax should store for a leaf; None if that is nothing."""
    if isinstance(leaf, str) or is_static(leaf):
        return None
    if _tree.is_array(leaf) and str(leaf.dtype) in WIDER_DTYPES:
        leaf = leaf.astype(WIDER_DTYPES[str(leaf.dtype)])
    if isinstance(leaf, jax.Array):
        if not leaf.size:
            return None
        if Coordinator().active and leaf.is_fully_addressable:
            return _from_process_0(leaf)
        return leaf
    if type(leaf) in (int, float):
        return leaf
    if _tree.is_array(leaf) or isinstance(leaf, bool | complex):
        array = np.array(leaf)
        if array.dtype.kind in "biufcV":
            return array if array.size else None
    raise TypeError(
        f"{_tree.under('state', path)} is {_tree.describe(leaf)}, which a checkpoint cannot hold. "
        "A state's leaves must be arrays, numbers or strings."
    )


def _from_process_0(array: Leaf) -> jax.Array | np.ndarray:
    """In a job of several processes, Orbax refuses an array that only one has. It takes process 0's NumPy arrays."""
    if not _tree.is_key(array):
        return np.array(array)
    bits = Coordinator().broadcast("saving a key", lambda: jax.random.key_data(array).tolist())
    replicated_bits = distributed.replicated(np.array(bits, np.uint32))
    return jax.random.wrap_key_data(replicated_bits, dtype=array.dtype)


def _describe(path: str, leaf: Leaf, keys: list[str] | None) -> StoredLeaf:
    if isinstance(leaf, str):
        return StoredLeaf(path=path, keys=None, kind="text", shape=[], dtype="str", text=leaf)
    if isinstance(leaf, jax.Array):
        return StoredLeaf(path=path, keys=keys, kind="jax", shape=list(leaf.shape), dtype=str(leaf.dtype))
    kind = "numpy" if _tree.is_array(leaf) else "python"
    array = np.asarray(leaf)
    return StoredLeaf(path=path, keys=keys, kind=kind, shape=list(array.shape), dtype=str(array.dtype))
