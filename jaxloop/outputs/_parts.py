"""What the outputs of a step that is made of others say about themselves, and which of them must be finite."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from absl import logging

from jaxloop import metrics
from jaxloop.outputs._values import Skipped
from jaxloop.types import Output

PARTS = "__parts__"
"""The name of the `Parts` among a step's outputs."""

DIVERGED = "diverged"
"""The output that holds the step at which each member diverged, or 0."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """The entry `"__parts__"` in the outputs of a `MultiStep` or a `VmapStep`. It holds no arrays.

    Only loops see it. An `Accumulator` reads it, and leaves it out of its `Outputs`.

    Attributes:
        models: The names of the models that train. The output `"<name>/loss"` of each must be finite.
        num_members: For a population, the size of the first axis of its metrics.
        skips: For a population, the names of the outputs that count each member's skipped steps.
    """

    models: tuple[str, ...] = ()
    num_members: int | None = None
    skips: tuple[str, ...] = ()


def losses_in(stacked: Output, steps_before: int) -> Mapping[str, Output]:
    """Returns what must be finite: for each owner, perhaps a "loss" and a "skipped". A lone model's name is empty.

    It also reports the members of a population that have diverged in these steps.

    Args:
        stacked: The outputs of some train steps, on the host.
        steps_before: The number of steps before them.
    """
    parts = stacked.get(PARTS)
    if parts is None:
        return {"": stacked}
    diverged = stacked.get(DIVERGED)
    if parts.num_members and isinstance(diverged, metrics.Max):
        skips = {name.rpartition("/")[0]: _skips_of_members(stacked[name], diverged.value) for name in parts.skips}
        return {**skips, **_losses_of_members(diverged.value, steps_before)}
    return losses_of_models(stacked)


def losses_of_models(outputs: Output) -> Mapping[str, Output]:
    """Returns the "loss" and the "skipped" of each model that trains. The outputs are flat, and may be traced."""
    losses = {"": outputs}
    for name in outputs.get(PARTS, Parts()).models:
        losses[name] = {key: outputs.get(f"{name}/{key}") for key in ("loss", "skipped")}
    return losses


def _skips_of_members(skipped: metrics.Sum, diverged: np.ndarray) -> Output:
    """A population skips a step if all members do that are left."""
    has_skipped = skipped.total != 0
    by_step = has_skipped.any(1) & (has_skipped | (diverged > 0)).all(1)
    return {"skipped": Skipped.from_fields(total=by_step, estimate=by_step)}


def _losses_of_members(diverged: np.ndarray, steps_before: int) -> Mapping[str, Output]:
    """A population's loss is bad only once all of its members have diverged."""
    steps = diverged[-1]
    is_last = steps.all() & (steps == steps.max())
    for member in np.flatnonzero((steps > steps_before) & ~is_last):
        logging.warning("Member %d diverged at step %d, and is left behind.", member, steps[member])
    return {"every member": {"loss": np.where(diverged.all(1), np.nan, 0)}}
