"""What the fused path needs from a partitioner."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from jaxloop import _settings
from jaxloop.types import Batch, State


class Layout:
    """Places flat states and stacked batches. This one leaves them on the default device."""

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

    def place_batches(self, spec: Batch, columns: list[Any], stacked: bool) -> list[Any]:
        """Places the leaves of one batch shaped like `spec`, or of a stack of such batches."""
        # A CPU reads host arrays where they are. An accelerator's transfer can overlap with its work.
        return columns if jax.default_backend() == "cpu" else jax.device_put(columns)

    def jit(self, fn: Callable[..., Any], state: list[jax.Array], **options: Any) -> Callable[..., Any]:
        """Compiles a function that returns leaves laid out like `state`, and outputs for the host."""
        return jax.jit(fn, **options)


def jit_init(init_fn: Callable[[Batch], State], batch: Batch, shardings: Callable[[State], Any]) -> State:
    """Runs `init_fn` compiled, with the output shardings that follow from the state's shapes."""
    if _settings.jit_is_off():
        return init_fn(batch)
    traced, shapes = jax.make_jaxpr(init_fn, return_shape=True)(batch)

    # Weights that `init_fn` closes over go in as arguments: as constants they would be compiled in.
    def run(weights: list[Any], leaves: list[Any]) -> State:
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(traced.jaxpr, weights, *leaves))

    layout = shardings(shapes)
    options = {} if layout is None else {"out_shardings": layout}
    return jax.jit(run, **options)(list(traced.consts), jax.tree.leaves(batch))
