"""What the fused path needs from a partitioner."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from jaxloop import distributed
from jaxloop.types import Batch, State


class Placement:
    """Places flat states and stacked batches. This one leaves them on the default device.

    Attributes:
        shards: Into how many parts a batch is split.
    """

    shards = 1

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which steps are traced and called."""
        return jax.transfer_guard_host_to_device("allow")

    def platform(self, leaves: list[jax.Array]) -> str:
        return next(iter(leaves[0].devices())).platform if leaves else jax.default_backend()

    def place_state(self, structure: Any, leaves: list[jax.Array]) -> list[jax.Array]:
        # Outputs are committed to a device if any input is. A mix would be compiled for twice.
        pinned = [leaf for leaf in leaves if leaf.committed]
        if 0 < len(pinned) < len(leaves) and len(pinned[0].devices()) == 1:
            return jax.device_put(leaves, next(iter(pinned[0].devices())))
        return leaves

    def global_spec(self, spec: Batch) -> Batch | None:
        """Returns the shapes of a batch of which each process has a share like `spec`; None if those do not fit."""
        return spec

    def constrain(self, batch: Batch, is_global: bool = True) -> Batch:
        """Says, under a trace, how the step should split a batch that was placed whole, or from shares."""
        return batch

    def place_batches(self, spec: Batch, columns: list[Any], count: int | None, is_global: bool) -> list[Any]:
        """Places the leaves of one batch shaped like `spec`, or of a stack of `count`; `whole` if not of shares."""
        # A CPU reads host arrays where they are. An accelerator's transfer can overlap with its work.
        return columns if jax.default_backend() == "cpu" else jax.device_put(columns)

    def jit(self, fn: Callable[..., Any], state: list[jax.Array], **options: Any) -> Callable[..., Any]:
        """Compiles a function that returns leaves laid out like `state`, and outputs for the host."""
        return jax.jit(fn, **options)


def run_init(traced: Any, shapes: State, batch: Batch, shardings: Any = None) -> State:
    """Compiles and runs the jaxpr of an `init_fn`."""

    # Weights that it closes over go in as arguments: as constants they would be compiled in.
    def run(weights: list[Any], leaves: list[Any]) -> State:
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(traced.jaxpr, weights, *leaves))

    options = {} if shardings is None else {"out_shardings": shardings}
    weights = [distributed.uncommitted(weight) if options else weight for weight in traced.consts]
    return jax.jit(run, **options)(weights, jax.tree.leaves(batch))
