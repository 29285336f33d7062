"""What placing arrays takes when a mesh spans several processes."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxloop._state import _batches
from jaxloop._util import _tree
from jaxloop.distributed import Coordinator


def check_same_state(arrays: Sequence[jax.Array]) -> None:
    """Refuses arrays that each process made for itself, unless all made the same."""
    local = [array for array in arrays if not _batches.is_global(array)]
    fingerprints = Coordinator().gather("placing a state", _tree.fingerprint(local))
    if len(set(fingerprints)) > 1:
        raise ValueError(
            "The processes have different values for a state that they share. Give all of them the same key and the "
            "same model; each row gets its own randomness regardless."
        )


def put(array: np.ndarray | jax.Array, sharding: NamedSharding) -> jax.Array:
    """Lays out an array that is global already, or of which every process has a full copy."""
    if sharding.is_fully_addressable or _batches.is_global(array):
        return jax.device_put(array, sharding)
    return _tree.placed_on(array, sharding)


def block_owners(sharding: NamedSharding, shape: tuple[int, ...], axis: int) -> list[int]:
    """Returns the process that holds each block of rows along `axis`.

    The list is empty unless each block has a single owner, and each process has equally many blocks. Only then can
    local batches be placed without sending rows.
    """
    blocks = collections.defaultdict(set)
    indices: Mapping[Any, tuple[slice, ...]] = sharding.devices_indices_map(shape)
    for device, index in indices.items():
        blocks[index[axis].start or 0].add(device.process_index)
    owners = [process for start in sorted(blocks) for process in blocks[start]]
    blocks_per_process = set(collections.Counter(owners).values())
    if len(owners) != len(blocks) or len(blocks_per_process) != 1:
        return []
    return owners


def in_process_order(leaf: jax.Array, sharding: NamedSharding, axis: int) -> jax.Array:
    """Sorts the blocks of a traced array by the process that gave them.

    A local batch enters where its devices lie in the mesh, which on a pod is not the order of the processes.
    """
    owners = block_owners(sharding, leaf.shape, axis)
    if owners == sorted(owners):
        return leaf
    sources = np.argsort(owners, kind="stable")
    moves = [(int(source), target) for target, source in enumerate(sources)]
    move = functools.partial(jax.lax.ppermute, axis_name=sharding.spec[axis], perm=moves)
    return jax.shard_map(move, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(leaf)
