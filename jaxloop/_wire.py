"""Moves bytes and arrays between the processes of a job. All of them must make the same calls, in order."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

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


def fetched(arrays: list[jax.Array]) -> list[np.ndarray]:
    """`jax.device_get` for a list of arrays that this process holds whole, at a fraction of the cost."""
    with jax.transfer_guard_device_to_host("allow"):
        for array in arrays[1:]:
            array.copy_to_host_async()
        return [np.asarray(array) for array in arrays]


def replicated(array: np.ndarray) -> jax.Array:
    """Returns an array, which all processes must have alike, on all devices."""
    return jax.make_array_from_callback(array.shape, NamedSharding(_mesh(), PartitionSpec()), array.__getitem__)


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for the library's own helpers, which work where their arrays are, whatever mesh the user has set."""
    compiled = jax.jit(fn)

    @functools.wraps(fn)
    def call(*arguments: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            return compiled(*arguments)
        with jax.set_mesh(None):
            return compiled(*arguments)

    return call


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
