"""Lets `deepcopy` and `pickle` copy an object that holds devices, which neither can copy by itself."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding


class _Call:
    """Its copy is the result of a call."""

    def __init__(self, fn: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = fn, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._reduced


def with_devices_by_id(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an object's attributes, such that a copy of them has the devices of the same ids in its own process."""
    state = dict(attributes)
    for name, value in attributes.items():
        if any(isinstance(leaf, jax.Device | Mesh | NamedSharding) for leaf in jax.tree.leaves(value)):
            state[name] = jax.tree.map(_by_id, value)
    return state


def _by_id(leaf: Any) -> Any:
    if isinstance(leaf, jax.Device):
        return _Call(_device, leaf.platform, leaf.id)
    if isinstance(leaf, Mesh):
        devices = list(map(_by_id, leaf.devices.flat))
        return _Call(_mesh, devices, leaf.devices.shape, leaf.axis_names, leaf.axis_types)
    if isinstance(leaf, NamedSharding):
        return _Call(_sharding, _by_id(leaf.mesh), leaf.spec, leaf.memory_kind)
    return leaf


def _device(platform: str, number: int) -> jax.Device:
    devices = {device.id: device for device in jax.devices(platform)}
    if number not in devices:
        raise ValueError(
            f"The partitioner was copied from a process with the {platform} device {number}, but this one has only "
            f"{len(devices)}. Start both with the same devices, or make the partitioner in this process."
        )
    return devices[number]


def _mesh(devices: list[jax.Device], shape: tuple[int, ...], names: tuple[str, ...], types: tuple[AxisType]) -> Mesh:
    return Mesh(np.array(devices).reshape(shape), names, axis_types=types)


def _sharding(mesh: Mesh, spec: jax.sharding.PartitionSpec, memory_kind: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec, memory_kind=memory_kind)
