"""Moves bytes and arrays between the processes of a job. All of them must make the same calls, in order."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloop._util import _tree
from jaxloop.distributed import _service

# A message's sequence number and length.
_HEADER = struct.Struct("<QQ")
# The first round of every call has this size, so that any two calls can meet and find out that they do not match.
_FIRST_ROUND_BYTES = 512
_FIRST_ROUND_PAYLOAD = _FIRST_ROUND_BYTES - _HEADER.size
# The numbers start at "jaxloop" in ASCII, which the data of some other collective is unlikely to hold.
_FIRST_NUMBER = 0x6A61786C6F6F70
_sequence_numbers = itertools.count(_FIRST_NUMBER)


def gather(message: bytes) -> list[bytes]:
    """Returns the message of each process. Short ones go from host to host, and do not wait for the devices."""
    number = next(_sequence_numbers)
    # The first exchange connects the devices. Later they are needed when a process is late, and that would time out.
    messages = None if number == _FIRST_NUMBER else _service.gather(number, message)
    return messages or _gather_on_devices(number, message)


def _gather_on_devices(number: int, message: bytes) -> list[bytes]:
    """A short message takes one collective, and a long one two. They queue behind the steps in flight."""
    header = _HEADER.pack(number, len(message))
    rows = _all_gather(header + message[:_FIRST_ROUND_PAYLOAD], _FIRST_ROUND_BYTES)
    numbers, lengths = zip(*map(_HEADER.unpack_from, rows), strict=True)
    if set(numbers) != {number}:
        raise RuntimeError("The processes are out of step. All of them must call the same loops, in the same order.")
    longest = max(lengths)
    if longest <= _FIRST_ROUND_PAYLOAD:
        payloads = [row[_HEADER.size :] for row in rows]
    else:
        # Each size costs a compilation, hence powers of two.
        payloads = _all_gather(message, 1 << (longest - 1).bit_length())
    return [payload[:length] for payload, length in zip(payloads, lengths, strict=True)]


def broadcast(message: bytes, size: int) -> bytes:
    """Returns the `size` bytes that one process passes. The others pass none, and no device holds more than that."""
    if jax.process_count() == 1 or not size:
        return message
    mesh = _process_mesh()
    padded_size = max(_FIRST_ROUND_BYTES, 1 << (size - 1).bit_length())
    with _communicating_on(mesh):
        total = jax.device_get(_adder(mesh)(_rows_of(message, padded_size)))
    return total.tobytes()[:size]


@functools.cache
def connect(mesh: Mesh) -> None:
    """Opens the connections along a mesh's axes now. All processes must call it.

    On CPUs, the first collective of each group of devices waits only 30 seconds, and another process may take longer
    than that to compile.

    Args:
        mesh: A mesh that spans the processes.
    """
    if not mesh.is_multi_process or mesh.devices.flat[0].platform != "cpu":
        return
    mesh = Mesh(mesh.devices, mesh.axis_names)
    axes = [name for name, size in mesh.shape.items() if size > 1]
    groups = [group for count in range(len(axes)) for group in itertools.combinations(axes, count + 1)]

    def touch_all() -> list[jax.Array]:
        return [jax.lax.psum(jax.lax.axis_index(group), group) for group in groups]

    with _communicating_on(mesh):
        program = jax.jit(jax.shard_map(touch_all, in_specs=(), out_specs=PartitionSpec())).lower().compile()
        gather(b"compiled")
        jax.block_until_ready(program())


def to_host(array: Any) -> Any:
    """Like `jax.device_get`, but it also fetches an array of which other processes hold a part.

    Args:
        array: If it is split across processes, all of them must make this call.
    """
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        mesh = array.sharding.mesh  # type: ignore[attr-defined]
        with _communicating_on(mesh):
            array = _replicator(mesh)(array)
    return jax.device_get(array)


def replicated(array: np.ndarray) -> jax.Array:
    """Returns a global array with a copy on every device of the job. Nothing is sent.

    Args:
        array: A host array, which must be the same in all processes.
    """
    sharding = NamedSharding(_process_mesh(), PartitionSpec())
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def uncommitted(leaf: Any) -> Any:
    """Frees an array from the devices or the mesh that it was made on, so that any partitioner can use it.

    Args:
        leaf: Any leaf of a pytree. Only a committed array is copied; the rest is returned as it is.
    """
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return leaf
    with jax.set_mesh(None):
        array = jnp.asarray(to_host(_tree.bits(leaf)))
        if _tree.is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        return array


def _all_gather(message: bytes, size: int) -> list[bytes]:
    """Returns the message of each process, padded to `size` bytes."""
    mesh = _process_mesh()
    with _communicating_on(mesh):
        gathered = jax.device_get(_replicator(mesh)(_rows_of(message, size)))
    return [row.tobytes() for row in gathered]


def _rows_of(message: bytes, size: int) -> jax.Array:
    """Returns a global array, in which each process holds its padded message as a row."""
    words = np.frombuffer(message.ljust(size, b"\0"), np.uint32)
    sharding = NamedSharding(_process_mesh(), PartitionSpec("processes"))
    return jax.make_array_from_callback((jax.process_count(), len(words)), sharding, lambda _: words[None])


@contextlib.contextmanager
def _communicating_on(mesh: Mesh) -> Iterator[None]:
    """Overrides those of the user's settings that would prevent a collective."""
    with jax.set_mesh(mesh), jax.transfer_guard("allow"), jax.disable_jit(False):
        yield


@functools.cache
def _process_mesh() -> Mesh:
    """Returns all devices, with a row for each process."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.reshape(devices, (jax.process_count(), -1)), ("processes", "local"))


@functools.cache
def _replicator(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def _adder(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows.sum(0, rows.dtype), out_shardings=NamedSharding(mesh, PartitionSpec()))
