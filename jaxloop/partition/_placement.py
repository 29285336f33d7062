"""What a loop needs from a partitioner in order to run several steps in one compiled call."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxloop._util import _arrays, _settings
from jaxloop.partition import _copying
from jaxloop.types import Batch

Column = np.ndarray | jax.Array


class Placement:
    """Places flat states and stacked batches, so that a loop can fuse steps.

    `Partitioner.make_placement` returns one. This class leaves everything on the default device. For several
    devices, subclass it and override `place_state`, `place_batches` and `jit`.

    Attributes:
        shards: Into how many parts a batch's rows are split. A loop stacks more batches when each device holds
            less of them.
    """

    shards: int = 1

    def __getstate__(self) -> dict[str, Any]:
        return _copying.with_devices_by_id(vars(self))

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which steps are traced and called. A subclass may set its mesh here."""
        return _settings.allowing(jax.transfer_guard_host_to_device)

    def platform(self, leaves: list[jax.Array]) -> str:
        """Returns the platform on which steps run, such as `"cpu"`.

        Args:
            leaves: The result of `place_state`.
        """
        if not leaves:
            return jax.default_backend()
        device = next(iter(leaves[0].devices()))
        return device.platform

    def place_state(self, structure: PyTreeDef, leaves: list[jax.Array]) -> list[jax.Array]:
        """Moves a state to where steps expect it. A loop calls this when it is given a state.

        Args:
            structure: The state's tree structure.
            leaves: Its arrays, wherever they are. They must stay valid.

        Returns:
            The placed arrays, in the same order.
        """
        return _arrays.committed_alike(leaves)

    def global_spec(self, spec: Batch) -> Batch | None:
        """Returns the shapes of the global batch. Only a placement that spans processes needs to override this.

        Args:
            spec: The local batch of each process, as `ShapeDtypeStruct`s.

        Returns:
            The global batch, as `ShapeDtypeStruct`s. None means that such local batches cannot be placed as they
            are. The loop then joins them on the hosts, and places the result with `is_global=True`.
        """
        return spec

    def place_batches(self, spec: Batch, columns: list[Column], count: int | None, is_global: bool) -> list[Column]:
        """Puts one batch, or a stack of batches, on the devices.

        It must accept any number of rows. Replicate a batch whose rows do not divide: padding or dropping rows
        would change the results.

        Args:
            spec: One global batch, as `ShapeDtypeStruct`s.
            columns: An array for each leaf of `spec`.
            count: None for a single batch. Otherwise each column has a further leading dimension, which must not
                be split, and its first `count` entries are batches.
            is_global: Whether the columns hold the rows of all processes, rather than this process's only. In a
                job of one process, it makes no difference.

        Returns:
            The placed columns.
        """
        return columns  # The compiled call moves them, at a fraction of the cost of `jax.device_put`.

    def constrain(self, batch: Batch, is_global: bool = True) -> Batch:
        """Says how the step should split a batch. This runs under the trace, before the step.

        Args:
            batch: One traced global batch.
            is_global: What `place_batches` was told about it.

        Returns:
            The batch with the same values, for example after `jax.lax.with_sharding_constraint`.
        """
        return batch

    def jit(self, fn: Callable[..., Any], state: list[jax.Array], **options: Any) -> Callable[..., Any]:
        """Compiles the function that runs the steps.

        Args:
            fn: Returns a pair: a list of arrays that should be laid out like `state`, and outputs that every
                process reads.
            state: The placed arrays of the state that `fn` replaces.
            **options: Arguments to pass on to `jax.jit`, such as `donate_argnums`.
        """
        return jax.jit(fn, **options)
