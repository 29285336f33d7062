"""Arranges devices in a mesh."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxloop._util import _checks

_REST = -1


def make_mesh(*, devices: Sequence[jax.Device] | None = None, **sizes: int) -> Mesh:
    """Returns a mesh with Auto axes, such as `make_mesh(data=-1, model=2)`.

    Across TPU slices or GPU hosts, the first axes get the slow links, so name the data axis first.

    Args:
        devices: By default, those of all processes.
        **sizes: Each axis with its size. One size may be -1, for the devices that are left. By default, `data=-1`.

    Example:
        >>> import jax
        >>> from jaxloop.partition import make_mesh
        >>> dict(make_mesh(devices=jax.devices()[:1], data=-1, model=1).shape)
        {'data': 1, 'model': 1}
    """
    if devices is None:
        devices = jax.devices()
    devices = list(devices)
    sizes = sizes or {"data": _REST}
    shape = _resolve_shape(sizes, len(devices))
    return Mesh(_arrange(shape, devices), tuple(sizes), axis_types=(AxisType.Auto,) * len(shape))


def _resolve_shape(sizes: dict[str, int], device_count: int) -> list[int]:
    """Checks the sizes, and returns them with -1 replaced."""
    fixed = {name: _checks.integer(name, size) for name, size in sizes.items() if size != _REST}
    free = [name for name in sizes if name not in fixed]
    if len(free) > 1:
        raise ValueError(f"Only one axis can have the size -1; {' and '.join(free)} do.")
    rest = device_count // math.prod(fixed.values())
    shape = [fixed.get(name, rest) for name in sizes]
    if not device_count or math.prod(shape) != device_count:
        described = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"The mesh {described} does not fit {device_count} device(s): its sizes must multiply to their number. "
            "Change a size, or pass `devices=`. To simulate devices on a CPU, start with "
            '`jax.config.update("jax_num_cpu_devices", 8)`.'
        )
    return shape


def _arrange(shape: list[int], devices: list[jax.Device]) -> np.ndarray:
    """Returns the devices in an array of this shape. As far as they can, the first axes run across the slices."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across = []
    within = []
    for size in shape:
        spanned = math.gcd(size, slices)
        across.append(spanned)
        within.append(size // spanned)
        slices //= spanned
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
