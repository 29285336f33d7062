"""What a run and its loops know of each other."""

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxloop.outputs import Accumulator, Outputs
from jaxloop.schedule import Clock, Every
from jaxloop.types import ActionLike, State

if TYPE_CHECKING:
    from jaxloop.run._context import RunContext


class LoopProgress(NamedTuple):
    """A train loop that is under way.

    Attributes:
        began: The clock at its start.
        accumulator: The outputs of its steps so far.
        is_resumed: Whether it began before a restart, so that its begin actions have run already.
    """

    began: Clock
    accumulator: Accumulator
    is_resumed: bool = False


class LoopComponent(Protocol):
    """The side of a loop that a `RunContext` works with. `Loop.as_component()` returns it."""

    @property
    def name(self) -> str:
        """The loop's name."""
        ...

    @property
    def trains(self) -> bool:
        """Whether its steps move the clock."""
        ...

    @property
    def donates(self) -> bool:
        """Whether its steps overwrite any state that they are given, whoever else holds it."""
        ...

    @property
    def counts_tokens(self) -> bool:
        """Whether its step has a `count_tokens`."""
        ...

    @property
    def count(self) -> int:
        """How often it has run."""
        ...

    @property
    def last_outputs(self) -> Outputs | None:
        """The outputs of its last run within a `RunContext`."""
        ...

    @property
    def actions(self) -> list[ActionLike]:
        """Its own actions and those of its step, in the order in which they run."""
        ...

    @property
    def may_be_renamed(self) -> bool:
        """Whether its name is only a default."""
        ...

    def allow_renaming(self, is_allowed: bool) -> None:
        """Sets `may_be_renamed`."""
        ...

    def avoid_names(self, taken: Collection[str]) -> None:
        """Adds a number to its name, if it may, and that is among these."""
        ...

    def set_count(self, count: int) -> None:
        """Sets `count`."""
        ...

    def schedules(self, *, with_step: bool = True) -> list[Every]:
        """Returns the intervals of its actions that are on the clock; with those of its step, by default."""
        ...

    def named_actions(self) -> dict[str, ActionLike]:
        """Returns its actions by the names under which checkpoints hold their states."""
        ...

    def spans_processes(self, state: State) -> bool:
        """Whether the other processes of a job run it too."""
        ...

    def frozen_paths(self, state: State) -> Collection[str]:
        """Returns the paths of the leaves that its step never trains."""
        ...

    def attach(self, run: "RunContext") -> contextlib.AbstractContextManager[None]:
        """Makes calls of the loop part of `run`, within a `with` block."""
        ...

    def muted(self) -> contextlib.AbstractContextManager[None]:
        """Within a `with` block, no action sees a call of the loop, and no count moves."""
        ...

    def finish(self, state: State) -> bool:
        """Calls the `run_at_end` actions that have not seen the last step. Returns whether any had not."""
        ...

    def recompute_state(self, step: int) -> State | None:
        """Computes again the state after a recent step, which has been overwritten. None if it cannot."""
        ...

    def reset(self, clock: Clock) -> None:
        """Forgets earlier runs. Schedules count from `clock`."""
        ...

    def get_state(self) -> dict[str, Any]:
        """Returns its counts and where its schedules stand, as JSON values."""
        ...

    def set_state(self, saved: dict[str, Any], last_outputs: Outputs | None) -> None:
        """Undoes `get_state`. `last_outputs` are those of a train loop."""
        ...


class RunnableLoop(Protocol):
    """A `TrainLoop`, an `EvalLoop`, or any other `Loop`."""

    def as_component(self) -> LoopComponent: ...


def components_of(loops: list[RunnableLoop]) -> list[LoopComponent]:
    """Checks that these loops can share a run."""
    for loop in loops:
        if not hasattr(loop, "as_component"):
            raise TypeError(f"`loops` must hold `TrainLoop`s and `EvalLoop`s; it holds a {type(loop).__name__}.")
    components = [loop.as_component() for loop in loops]
    names = [component.name for component in components]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"{names.count(name)} loops are named {name!r}, so their metrics would mix. Give each a `name=`."
            )
    training = [component.name for component in components if component.trains]
    if len(training) > 1:
        raise ValueError(
            f"A run has one clock, so it takes one train loop; got {training}. Give each a run of its own."
        )
    return components
