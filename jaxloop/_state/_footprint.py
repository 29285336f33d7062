"""What a state takes of a device's memory, and how to make that less."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
from jax.sharding import PartitionSpec

from jaxloop._util import _text, _tree
from jaxloop._util._arrays import bytes_of, bytes_per_device, is_in_host_memory
from jaxloop._util._tree import PyTree

_CATEGORIES = {"params": "parameters", "opt_state": "optimizer"}
_OTHER_STATE = "other state"
_LESS_AT_ONCE = "Use more `microbatches`, or `jax.checkpoint`"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of the state.

    Attributes:
        path: Its path in the state, such as `"params/Dense_0/kernel"`.
        shape: Its global shape.
        dtype: The name of its dtype.
        spec: How it is split, or None on one device.
        bytes: Its size.
        bytes_per_device: The size of the part that one device holds.
        on_host: Whether that part is kept in the host's memory.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    spec: PartitionSpec | None
    bytes: int
    bytes_per_device: int
    on_host: bool = False

    @property
    def category(self) -> str:
        """Internal. "parameters", "optimizer" or "other state"."""
        fields = (_CATEGORIES[name] for name in self.path.split("/") if name in _CATEGORIES)
        return next(fields, _OTHER_STATE)


def leaves_of(state: PyTree) -> list[Leaf]:
    """Describes the arrays of a state, or their shapes. They may have been donated."""
    return [
        Leaf(
            path=path,
            shape=leaf.shape,
            dtype=str(leaf.dtype),
            spec=getattr(leaf.sharding, "spec", None),
            bytes=bytes_of(leaf),
            bytes_per_device=bytes_per_device(leaf),
            on_host=is_in_host_memory(leaf),
        )
        for path, leaf in _tree.named_leaves(state)
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    ]


def by_category(leaves: list[Leaf]) -> dict[str, int]:
    """Returns the bytes in the memory of one device."""
    held = dict.fromkeys([*_CATEGORIES.values(), _OTHER_STATE], 0)
    for leaf in leaves:
        held[leaf.category] += 0 if leaf.on_host else leaf.bytes_per_device
    return held


def savings(leaves: list[Leaf], held: Mapping[str, int], devices: int) -> list[tuple[str, int]]:
    """Returns what could be changed, each with the most bytes that it would free on one device, the largest first."""

    def if_split(category: str) -> int:
        whole = [leaf for leaf in leaves if leaf.category == category and not leaf.on_host]
        return sum(leaf.bytes_per_device - math.ceil(leaf.bytes / devices) for leaf in whole)

    options = {
        "Give the train loop `donate=True`": held.get("copies", 0),
        "Split the optimizer's state over all devices, as with `shard_params=False`": if_split("optimizer"),
        "Split the parameters over all devices: `FSDPPartitioner()`, without `shard_axis`": if_split("parameters"),
        "Keep the optimizer's state in the host's memory, with `opt_state_spec`": held["optimizer"],
        _LESS_AT_ONCE: held.get("temporaries", 0),
    }
    worthwhile = [(change, size) for change, size in options.items() if size > sum(held.values()) / 100]
    return sorted(worthwhile, key=lambda option: option[1], reverse=True)


def explain(error: Exception, state: Callable[[], PyTree], others: Callable[[], Mapping[str, int]]) -> None:
    """If the error is that a device has run out of memory, adds a note on what fills it, and on what to change.

    Args:
        state: Returns the state, or its shapes.
        others: Returns the bytes of the "batch", the "temporaries" and the "copies", as far as they are known.
    """
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error):
        with contextlib.suppress(Exception):  # The first error stands.
            error.add_note(_explanation(state(), others()))


def _explanation(state: PyTree, others: Mapping[str, int]) -> str:
    leaves = leaves_of(state)
    held = {**by_category(leaves), **others}
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    sizes = [[name, _text.size(size)] for name, size in {**held, "total": sum(held.values())}.items() if size]
    changes = [[change, _text.size(size)] for change, size in savings(leaves, held, jax.device_count())]
    if "temporaries" not in held:
        changes.append([_LESS_AT_ONCE, "unknown"])
    lines = [
        "A device has run out of memory." + (f" JAX may use {_text.size(limit)} of it." if limit else ""),
        *_text.table(["Memory", "Per device"], sizes),
        *_text.table(["Change", "Frees at most"], changes),
        "",
        "Or use a smaller batch, or more devices. `jaxloop plan` tries a change without allocating anything.",
    ]
    return "\n".join(lines)
