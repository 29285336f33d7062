"""The loop that evaluates or predicts."""

from collections.abc import Sequence
from typing import Any, Literal

from absl import logging

from jaxloop.actions import ActionLike
from jaxloop.loop import Loop
from jaxloop.step import BaseStep
from jaxloop.types import State

__all__ = ["EvalLoop"]


class EvalLoop(Loop):
    """A `Loop` named "eval" that returns the state it was given, and does not move the run's clock.

    The arguments are those of `Loop`. The state is never donated.
    """

    _default_name = "eval"

    def __init__(
        self,
        step: Any,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool = False,
    ) -> None:
        super().__init__(step, begin_actions, end_actions, name=name, steps_per_call=steps_per_call)
        if isinstance(step, BaseStep) and step.train:
            raise ValueError("`EvalLoop` got a step that trains. Make a second step, with `train=False`.")
        if donate:
            raise ValueError("`EvalLoop` returns the state it was given, so it cannot donate it. Drop `donate`.")
        self._trains = False
        self._said_dropped = False

    def _states_after(self, given: State, run: State, ended: State) -> tuple[State, State]:
        if ended is not run and ended is not given and not self._said_dropped:
            self._said_dropped = True
            logging.warning(
                "`end` of the eval loop %r changed the state. Its actions see that, but training does not: "
                "override `end` of the train loop instead.",
                self.name,
            )
        return (given if ended is run else ended), given
