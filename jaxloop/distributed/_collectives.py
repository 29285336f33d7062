"""Moves bytes and arrays between the processes of a job. All of them must make the same calls, in order."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloop._util import _tree

# A message's number and length. Every first round has one size, so that any two calls can meet.
_HEADER = struct.Struct("<QQ")
_FIRST_ROUND_BYTES = 512
_numbers = itertools.count(0x6A61786C6F6F70)


def gather(message: bytes) -> list[bytes]:
    """Returns the message of each process."""
    number, room = next(_numbers), _FIRST_ROUND_BYTES - _HEADER.size
    rows = _round(_HEADER.pack(number, len(message)) + message[:room], _FIRST_ROUND_BYTES)
    numbers, lengths = zip(*map(_HEADER.unpack_from, rows), strict=True)
    if set(numbers) != {number}:
        raise RuntimeError("The processes are out of step. All of them must call the same loops, in the same order.")
    if max(lengths) > room:
        # Each size costs a compilation, hence powers of two.
        rows = _round(message, 1 << (max(lengths) - 1).bit_length())
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return [row[_HEADER.size : _HEADER.size + length] for row, length in zip(rows, lengths, strict=True)]


def to_host(array: Any) -> Any:
    """Like `jax.device_get`, also for an array of which other processes hold a part."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        mesh = array.sharding.mesh  # type: ignore[attr-defined]
        with _on(mesh):
            array = _replicator(mesh)(array)
    return jax.device_get(array)


def replicated(array: np.ndarray) -> jax.Array:
    """Returns an array, which all processes must have alike, on all devices."""
    return jax.make_array_from_callback(array.shape, NamedSharding(_mesh(), PartitionSpec()), array.__getitem__)


def _round(message: bytes, size: int) -> list[bytes]:
    mesh, row = _mesh(), np.frombuffer(message.ljust(size, b"\0"), np.uint32)[None]
    sharding = NamedSharding(mesh, PartitionSpec("processes"))
    with _on(mesh):
        rows = jax.make_array_from_callback((jax.process_count(), size // 4), sharding, lambda _: row)
        return [row.tobytes() for row in jax.device_get(_replicator(mesh)(rows))]


@contextlib.contextmanager
def _on(mesh: Mesh) -> Iterator[None]:
    with jax.set_mesh(mesh), jax.transfer_guard("allow"), jax.disable_jit(False):
        yield


@functools.cache
def _mesh() -> Mesh:
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.reshape(devices, (jax.process_count(), -1)), ("processes", "local"))


@functools.cache
def _replicator(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


def uncommitted(leaf: Any) -> Any:
    """Frees an array from the devices or the mesh that it was made on, so that any partitioner can use it."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return leaf
    with jax.set_mesh(None):
        host = to_host(_tree.bits(leaf))
        return (
            jax.random.wrap_key_data(jnp.asarray(host), dtype=leaf.dtype) if _tree.is_key(leaf) else jnp.asarray(host)
        )
