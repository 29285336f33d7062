"""The partitioner interface, and the partitioner for one device."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from jaxloop.partition._layout import Layout, jit_init
from jaxloop.types import Batch, State


class Partitioner(abc.ABC):
    """Places states and batches on devices, and compiles functions of them.

    A subclass that implements the three abstract methods works with every other part, one step per call.
    """

    @abc.abstractmethod
    def shard_init_fn(self, init_fn: Callable[[Batch], State]) -> Callable[[Batch], State]:
        """Wraps a function from a batch to a state, so that the state is made where it will live."""

    @abc.abstractmethod
    def shard_batch(self, batch: Batch) -> Batch:
        """Puts a batch of host arrays on the devices."""

    @abc.abstractmethod
    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        """Compiles a function `(state, batch) -> (state, outputs)`."""

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The devices, or None on one device."""
        return None

    @property
    def sharding(self) -> Any:
        """The state's sharding: one, a tree of them, or None on one device."""
        return None

    @property
    def data_axis(self) -> str | tuple[str, ...] | None:
        """The mesh axes over which a batch's rows are split."""
        return None

    def _layout(self) -> Layout | None:
        """Returns what the loops need in order to fuse steps, or None if only the methods above will do."""
        return None

    def _overrides(self, base: type) -> bool:
        methods = ("shard_batch", "partition")
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(base, name) for name in methods)


class SingleDevicePartitioner(Partitioner):
    """Keeps everything on JAX's default device."""

    def shard_init_fn(self, init_fn: Callable[[Batch], State]) -> Callable[[Batch], State]:
        return lambda batch: jit_init(init_fn, batch, lambda shapes: None)

    def shard_batch(self, batch: Batch) -> Batch:
        return jax.device_put(batch)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        return jax.jit(fn, **jit_options)

    def _layout(self) -> Layout | None:
        return None if self._overrides(SingleDevicePartitioner) else Layout()
