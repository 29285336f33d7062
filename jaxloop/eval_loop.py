"""The loop that evaluates or predicts."""

from collections.abc import Callable, Sequence
from typing import Literal

from jaxloop.loop import Loop
from jaxloop.step import BaseStep
from jaxloop.types import ActionLike, Batch, Output, State

__all__ = ["EvalLoop"]


class EvalLoop(Loop):
    """A `Loop` named "eval" that returns the state it was given, and does not move the run's clock.

    Args:
        step: A step that does not train; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each run of the loop.
        end_actions: Called after each run, with its `Outputs`.
        name: The prefix of its metrics.
        steps_per_call: The most steps in one compiled call, or "auto".
        donate: Must not be True, since the state is returned as it was given.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda limit, x: {"above": (x > limit).mean()}, train=False)
        >>> state, outputs = jl.EvalLoop(step)(2.5, jl.data.ArrayLoader(np.arange(6.0), 4))
        >>> outputs.summary()
        {'above': 0.5}
    """

    def __init__(
        self,
        step: Callable[[State, Batch], tuple[State, Output | None]],
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool | Literal["auto"] = "auto",
    ) -> None:
        if isinstance(step, BaseStep) and step.train:
            raise ValueError("`EvalLoop` got a step that trains. Make a second step, with `train=False`.")
        super().__init__(
            step,
            begin_actions,
            end_actions,
            name="eval" if name is None else name,
            steps_per_call=steps_per_call,
            donate=donate,
            evaluates=True,
        )
