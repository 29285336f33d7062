"""One instant of a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxloop.schedule import Clock
from jaxloop.types._position import Position
from jaxloop.types._values import State


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """All that a run needs in order to go on from one instant.

    Attributes:
        state: The train state.
        clock: How far training had come.
        position: This process's place in the training data, just after the last batch that `state` was trained on.
        components: What `get_state()` of each of the run's components returned, by name.
        progress: The loops' counts and schedules, the actions' states, and the outputs of a loop that was under
            way. A `RunContext` writes and reads it; treat it as opaque.
        is_fork: Whether it is of another run, which this one starts from.
    """

    state: State = dataclasses.field(repr=False)
    clock: Clock
    position: Position | None = None
    components: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    progress: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    is_fork: bool = False

    def allowing_other_data(self) -> "Snapshot":
        """Internal. Returns one that may be resumed on data that has changed."""
        if self.position is None:
            return self
        return dataclasses.replace(self, position=dataclasses.replace(self.position, allows_change=True))


def is_donated(state: State) -> bool:
    """Whether a later step has overwritten any of its arrays."""
    return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(state))
