"""Joins the processes' local batches on the hosts, whatever their numbers of rows."""

import math
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxloop._state._batches import RowAxis
from jaxloop._util import _json, _tree
from jaxloop.distributed import _collectives
from jaxloop.distributed._coordinator import Coordinator, Json
from jaxloop.types import Batch


class _Header(NamedTuple):
    """What a process says of its local batch.

    Attributes:
        leaves: The path, dtype and shape of each leaf. Empty if it has no batch.
        containers: The batch with zeros for leaves, or None if JSON cannot hold its containers.
        needs_structure: Whether the process has neither a batch nor a structure for one.
    """

    leaves: list[tuple[str, str, tuple[int, ...]]]
    containers: Json
    needs_structure: bool


def global_batch(local: Batch | None, row_axis: RowAxis, structure: PyTreeDef | None = None) -> Batch:
    """Returns the rows of all local batches as host arrays, in the order of the processes. All of them must call it.

    Every process receives every row, so this is slow for large batches.

    Args:
        local: This process's batch of arrays, or None if it has none. At least one process must have one.
        row_axis: From a leaf's path and shape to the dimension along which it is joined, as `Partitioner.row_axis`.
            None means that the leaf has no rows, and must be the same in all processes.
        structure: The tree structure of the result, for a process without a batch. It is needed only if a batch
            has other containers than dicts, lists and tuples.

    Example:
        >>> import numpy as np
        >>> from jaxloop.distributed import global_batch
        >>> global_batch({"label": np.arange(3)}, lambda path, leaf: 0)
        {'label': array([0, 1, 2])}
    """
    named = [(path, np.asarray(jax.device_get(leaf))) for path, leaf in _tree.named_leaves(local)]
    own_header = _Header(
        leaves=[(path, array.dtype.name, array.shape) for path, array in named],
        containers=_encode_containers(local),
        needs_structure=local is None and structure is None,
    )
    headers = [_Header(*reply) for reply in Coordinator().gather("joining local batches", own_header)]
    contents = _exchange(b"".join(array.tobytes() for _, array in named), headers)
    batches = {i: _decode_leaves(header, contents[i]) for i, header in enumerate(headers) if header.leaves}
    _check_same_paths(batches)

    first = min(batches)
    containers = headers[first].containers
    for process, header in enumerate(headers):
        if containers is None and header.needs_structure:
            raise ValueError(f"Process {process} has no batch at all. Give it one, with no rows if need be.")
    if local is not None:
        structure = jax.tree.structure(local)
    elif structure is None:
        structure = jax.tree.structure(_json.decode(containers))

    leaves = []
    for path in batches[first]:
        parts = {process: batch[path] for process, batch in batches.items()}
        leaves.append(_join(path, parts, row_axis))
    return jax.tree.unflatten(structure, leaves)


def check_replicated(path: str, values: Batch) -> None:
    """Checks that a batch's leaf without rows is the same in all processes. All of them must call it.

    JAX takes it on trust that the copies of a replicated array are equal.

    Args:
        path: The leaf's path in the batch, for the message.
        values: Its value in this process, or a list of its values in several batches.

    Raises:
        ValueError: The values differ. Every process raises it.
    """
    fingerprints = Coordinator().gather("comparing batches", _tree.fingerprint(values))
    if len(set(fingerprints)) > 1:
        refuse_unlike(path)


def refuse_unlike(path: str) -> NoReturn:
    raise ValueError(
        f"{_tree.under('batch', path)} is not split by rows, so it must be the same in all processes, but it "
        "differs. Give it a row for each example."
    )


def _exchange(content: bytes, headers: list[_Header]) -> list[bytes]:
    """Gathering pads every message to the longest, so a batch that only one process has is broadcast."""
    senders = [header for header in headers if header.leaves]
    if len(senders) != 1:
        return _collectives.gather(content)
    size = sum(math.prod(shape) * jnp.dtype(dtype).itemsize for _, dtype, shape in senders[0].leaves)
    return [_collectives.broadcast(content, size)] * len(headers)


def _encode_containers(batch: Batch) -> Json:
    zeros = jax.tree.map(lambda leaf: 0, batch)
    try:
        encoded = _json.encode(zeros, "batch")
    except TypeError:
        return None
    return encoded if _tree.same_structure(_json.decode(encoded), zeros) else None


def _decode_leaves(header: _Header, content: bytes) -> dict[str, np.ndarray]:
    leaves = {}
    offset = 0
    for path, dtype, shape in header.leaves:
        flat = np.frombuffer(content, jnp.dtype(dtype), math.prod(shape), offset)
        leaves[path] = flat.reshape(shape)
        offset += flat.nbytes
    return leaves


def _check_same_paths(batches: dict[int, dict[str, np.ndarray]]) -> None:
    first, *others = batches
    for other in others:
        if list(batches[other]) != list(batches[first]):
            raise ValueError(
                f"The batch has {list(batches[first])} in process {first}, but {list(batches[other])} in process "
                f"{other}. All processes must give batches of one structure."
            )


def _join(path: str, parts: dict[int, np.ndarray], row_axis: RowAxis) -> np.ndarray:
    """Joins one leaf, given its part from each process that has a batch."""
    first = min(parts)
    reference = parts[first]
    axis = row_axis(path, jax.ShapeDtypeStruct(reference.shape, reference.dtype))
    if axis is None:
        fingerprints = {_tree.fingerprint(part) for part in parts.values()}
        if len(fingerprints) > 1:
            refuse_unlike(path)
        return reference
    for process, part in parts.items():
        if not _differ_only_in_rows(reference, part, axis):
            raise ValueError(
                f"{_tree.under('batch', path)} is {_tree.describe(reference)} in process {first}, but "
                f"{_tree.describe(part)} in process {process}. Local batches may differ only in their rows: pad or "
                "cast them."
            )
    return np.concatenate(list(parts.values()), axis)


def _differ_only_in_rows(one: np.ndarray, other: np.ndarray, axis: int) -> bool:
    if one.dtype != other.dtype or one.ndim != other.ndim:
        return False
    return np.array_equal(np.delete(one.shape, axis), np.delete(other.shape, axis))
