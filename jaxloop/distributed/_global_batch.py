"""Puts a batch together on the host, from the unlike shares that the processes hold."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _json, _tree
from jaxloop.distributed import _collectives
from jaxloop.distributed._coordinator import Coordinator

RowAxis = Callable[[str, Any], int | None]
"""From a leaf's path and shape to the axis along which shares are joined; None if all processes have it whole."""


def global_batch(share: Any, row_axis: RowAxis, structure: Any = None) -> Any:
    """Returns the rows of all shares, in the order of the processes. A share is None or a batch of arrays.

    A process without a share gets `structure`, or else plain dicts, lists and tuples.
    """
    named = [(path, np.asarray(jax.device_get(leaf))) for path, leaf in _tree.named_leaves(share)]
    header = [[path, array.dtype.name, array.shape] for path, array in named]
    headers = Coordinator().gather(
        "the shares of a batch", [header, _skeleton(share), share is None and structure is None]
    )
    contents = _collectives.gather(b"".join(array.tobytes() for _, array in named))
    shares = {i: _leaves(found[0], contents[i]) for i, found in enumerate(headers) if found[0]}
    first, *others = shares
    for other in others:
        if list(shares[other]) != list(shares[first]):
            raise ValueError(
                f"The batch has {list(shares[first])} in process {first}, but {list(shares[other])} in process "
                f"{other}. All processes must give batches of one structure."
            )
    if headers[first][1] is None and (lacking := [i for i, found in enumerate(headers) if found[2]]):
        raise ValueError(f"Process {lacking[0]} has no batch at all. Give it one, with no rows if need be.")
    if share is not None or structure is None:
        structure = jax.tree.structure(_json.decode(headers[first][1]) if share is None else share)
    leaves = [_join(path, {i: found[path] for i, found in shares.items()}, row_axis) for path in shares[first]]
    return structure.unflatten(leaves)


def check_replicated(path: str, values: Any) -> None:
    """Raises a `ValueError` unless a batch's leaf that is not split by rows is the same in all processes."""
    fingerprints = Coordinator().gather("comparing batches", _tree.fingerprint(values))
    if len(set(fingerprints)) > 1:
        refuse_unlike(path)


def refuse_unlike(path: str) -> None:
    raise ValueError(
        f"{_tree.under('batch', path)} is not split by rows, so it must be the same in all processes, but it "
        "differs. Give it a row for each example."
    )


def _skeleton(share: Any) -> Any:
    zeros = jax.tree.map(lambda leaf: 0, share)
    try:
        encoded = _json.encode(zeros, "batch")
    except TypeError:
        return None
    return encoded if _tree.same_structure(_json.decode(encoded), zeros) else None


def _leaves(header: list[Any], content: bytes) -> dict[str, np.ndarray]:
    found, start = {}, 0
    for path, dtype, shape in header:
        found[path] = np.frombuffer(content, jnp.dtype(dtype), math.prod(shape), start).reshape(shape)
        start += found[path].nbytes
    return found


def _join(path: str, parts: dict[int, np.ndarray], row_axis: RowAxis) -> np.ndarray:
    (first, one), *others = parts.items()
    axis = row_axis(path, jax.ShapeDtypeStruct(one.shape, one.dtype))
    if axis is None:
        if len(set(map(_tree.fingerprint, parts.values()))) > 1:
            refuse_unlike(path)
        return one
    for index, other in others:
        if (
            other.dtype != one.dtype
            or other.ndim != one.ndim
            or np.delete(np.subtract(other.shape, one.shape), axis).any()
        ):
            raise ValueError(
                f"{_tree.under('batch', path)} is {_tree.describe(one)} in process {first}, but "
                f"{_tree.describe(other)} in process {index}. Shares may differ only in their rows: pad or cast them."
            )
    return np.concatenate(list(parts.values()), axis)
