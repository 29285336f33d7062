"""The partitioner interface, and the partitioner for one device."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import jax
from absl import logging

from jaxloop._util import _settings
from jaxloop.distributed import Coordinator
from jaxloop.partition import _specs
from jaxloop.partition._placement import Placement, run_init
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

    def count_data_shards(self) -> int:
        """Returns into how many parts a batch's rows are split: the product of the sizes of the data axes."""
        if self.mesh is None:
            return 1
        return _specs.shards(self.mesh, self.data_axis)

    def mesh_context(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which models are traced. By default, it sets the mesh."""
        return jax.set_mesh(self.mesh)

    def make_placement(self) -> Placement | None:
        """Returns what the loops need in order to fuse steps, or None if only the methods above will do."""
        return None

    def spans_processes(self) -> bool:
        return Coordinator().active and (self.mesh is None or self.mesh.is_multi_process)

    def row_axis(self, path: str, leaf: Any) -> int | None:
        """Returns the dimension of a batch's leaf along which the processes' shares are joined."""
        return 0 if leaf.shape else None

    def shard_global_batch(self, batch: Batch) -> Batch | None:
        """Places a batch that is not a share, or whose rows do not divide; None if this partitioner cannot."""
        return None

    def _overrides(self, base: type) -> bool:
        methods = ("shard_batch", "partition")
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(base, name) for name in methods)


class SingleDevicePartitioner(Partitioner):
    """Keeps everything on JAX's default device."""

    _said_not_alone = False

    def shard_init_fn(self, init_fn: Callable[[Batch], State]) -> Callable[[Batch], State]:
        def init(batch: Batch) -> State:
            self._warn_if_not_alone()
            if _settings.jit_is_off():
                return init_fn(batch)
            return run_init(*jax.make_jaxpr(init_fn, return_shape=True)(batch), batch)

        return init

    def shard_batch(self, batch: Batch) -> Batch:
        return jax.device_put(batch)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        self._warn_if_not_alone()
        return jax.jit(fn, **jit_options)

    def make_placement(self) -> Placement | None:
        self._warn_if_not_alone()
        return None if self._overrides(SingleDevicePartitioner) else Placement()

    def spans_processes(self) -> bool:
        return False

    def _warn_if_not_alone(self) -> None:
        if not self._said_not_alone and Coordinator().active:
            self._said_not_alone = True
            logging.warning(
                "This job has %d processes, but a step runs on a single device, so each process works on a copy of "
                "its own, with only its own data. To work together, give the step `DataParallelPartitioner()`.",
                jax.process_count(),
            )
