"""Meshes of all devices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxloop._util import _checks


def make_mesh(*, devices: Sequence[Any] | None = None, **sizes: int) -> Mesh:
    """Returns a mesh with Auto axes, such as `make_mesh(data=-1, model=2)`.

    Across TPU slices or GPU hosts, the first axes get the slow links, so name the data axis first.

    Args:
        devices: By default, those of all processes.
        **sizes: Each axis with its size. One size may be -1, for the devices that are left.
    """
    devices = list(jax.devices() if devices is None else devices)
    sizes = {name: -1 if size == -1 else _checks.integer(name, size) for name, size in (sizes or {"data": -1}).items()}
    free, fixed = [name for name, size in sizes.items() if size == -1], abs(math.prod(sizes.values()))
    if len(free) > 1:
        raise ValueError(f"Only one axis can have the size -1; {' and '.join(free)} do.")
    if len(devices) % fixed or (not free and fixed != len(devices)) or not devices:
        raise ValueError(
            f"The mesh {', '.join(f'{name}={size}' for name, size in sizes.items())} does not fit {len(devices)} "
            "device(s): its sizes must multiply to their number. Change a size, or pass `devices=`. To simulate "
            'devices on a CPU, start with `jax.config.update("jax_num_cpu_devices", 8)`.'
        )
    shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
    return Mesh(_arranged(shape, devices), tuple(sizes), axis_types=(AxisType.Auto,) * len(shape))


def _arranged(shape: list[int], devices: list[Any]) -> Any:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across = []
    for size in shape:
        across.append(math.gcd(size, slices))
        slices //= across[-1]
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
