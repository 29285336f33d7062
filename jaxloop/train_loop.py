"""The loop that trains."""

from collections.abc import Sequence
from typing import Any, Literal

from jaxloop._engine.guard import NonFiniteGuard
from jaxloop._util import _checks
from jaxloop.actions import ActionLike
from jaxloop.loop import Loop
from jaxloop.step import BaseStep

__all__ = ["TrainLoop"]


class TrainLoop(Loop):
    """A `Loop` named "train" that watches for numbers that are not finite.

    Args:
        on_nonfinite: "raise" ends the run with `errors.NonFiniteError` if the output "loss" is NaN or
            infinite, or a parameter is NaN at the loop's end, before any end action sees that state.
            "warn" goes on.
        peak_flops: The most FLOP/s of one device, from which the run's summary gives the utilisation.

    The other arguments are those of `Loop`.
    """

    _default_name = "train"

    def __init__(
        self,
        step: Any,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool = False,
        on_nonfinite: Literal["raise", "warn"] = "raise",
        peak_flops: float | None = None,
    ) -> None:
        super().__init__(step, begin_actions, end_actions, name=name, steps_per_call=steps_per_call, donate=donate)
        if not self._trains:
            raise ValueError("`TrainLoop` got a step that does not train. Make the step with `train=True`.")
        if peak_flops is not None:
            mesh = step.partitioner.mesh if isinstance(step, BaseStep) else None
            self._peak_flops = _checks.positive("peak_flops", peak_flops) * (1 if mesh is None else mesh.size)
        warn = _checks.one_of("on_nonfinite", on_nonfinite, ("raise", "warn")) == "warn"
        self._guard = NonFiniteGuard(warn, skips=False)
