"""The partitioner for one device."""

from collections.abc import Callable
from typing import Any

import jax
from absl import logging

from jaxloop._adapt import _overrides
from jaxloop._util import _settings
from jaxloop.distributed import Coordinator
from jaxloop.partition._base import Partitioner
from jaxloop.partition._init import InitFn, TracedInit
from jaxloop.partition._placement import Placement
from jaxloop.types import Batch, State


class SingleDevicePartitioner(Partitioner):
    """Keeps everything on JAX's default device. A step that is given no partitioner uses this one."""

    _has_warned = False

    def shard_init_fn(self, init_fn: InitFn) -> InitFn:
        def init(batch: Batch) -> State:
            self._warn_of_other_processes()
            if _settings.jit_is_off():
                return init_fn(batch)
            return TracedInit.of(init_fn, batch).run()

        return init

    def shard_batch(self, batch: Batch) -> Batch:
        return jax.device_put(batch)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        self._warn_of_other_processes()
        return jax.jit(fn, **jit_options)

    def make_placement(self) -> Placement | None:
        self._warn_of_other_processes()
        if _overrides.overrides(self, SingleDevicePartitioner, "shard_batch", "partition"):
            return None  # Fused steps would bypass the subclass's methods.
        return Placement()

    def spans_processes(self) -> bool:
        return False

    def _warn_of_other_processes(self) -> None:
        if self._has_warned or not Coordinator().active:
            return
        self._has_warned = True
        logging.warning(
            "This job has %d processes, but a step runs on a single device, so each process works on a copy of "
            "its own, with only its own data. To work together, give the step `DataParallelPartitioner()`.",
            jax.process_count(),
        )
