"""The loop that trains."""

from collections.abc import Callable, Sequence
from typing import Literal

from jaxloop._util import _checks
from jaxloop.loop import Loop
from jaxloop.types import ActionLike, Batch, Output, State

__all__ = ["TrainLoop"]


class TrainLoop(Loop):
    """A `Loop` named "train" that watches for numbers that are not finite.

    With `donate="auto"`, what counts is how much of the state a step rewrites on one device:

    | A step rewrites | The loop also holds | After a NaN or an error within a step |
    |---|---|---|
    | Up to 4 MiB | The states and batches of up to 31 calls | The last good state is saved, and the cause is found |
    | Up to 128 MiB | A recent copy, and the batches since | The same, by computing those steps again |
    | More | Nothing | The last checkpoint stands |

    Steps with prints or callbacks, and jobs of several processes, cannot be computed again, so there the first row
    holds up to 128 MiB. A step with host hooks or with options from `compile` never overwrites its state under "auto".
    With `donate=False`, a run holds about five copies of a large state. The results are bit-equal for all three values.

    The search for a NaN's cause repeats the step's prints and callbacks, and gives up after a minute. Where it cannot
    run, a rollback may blame a bad gradient on the step after it. In a state without `params`, everything counts as a
    parameter; to exempt an entry from the check, put the weights under "params" and the entry beside them.

    The MFU leaves out what `jax.checkpoint` recomputes, and counts causal attention in full. The dense bfloat16 peaks
    are known for TPU v4 to v6e, TPU7x, and the A100, H100, H200, GH200, B200, GB200, L4 and L40S, but not for a MIG
    slice.

    Args:
        step: A step that trains; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each round.
        end_actions: Called after each round, with its `Outputs`.
        name: The prefix of its metrics.
        steps_per_call: The most steps in one compiled call, or "auto".
        donate: With "auto", a big state is updated in place, and copied first if you or an action may still hold it.
            True never copies, so states that were kept become invalid. With False, each call returns a new state.
        on_nonfinite: "raise" ends the run with `errors.NonFiniteError` if the output "loss" is NaN or
            infinite, or if at a round's end a parameter, a running statistic or the optimizer's state has become so,
            before any end action sees that state. What began infinite, such as a mask, may stay so.
            "warn" goes on. "rollback" goes back, and leaves out the batch of the first bad step.
        peak_flops: The most FLOP/s of one device, for the MFU. The usual TPUs and GPUs are known.
        max_rollbacks: With "rollback": after that many in the whole run, the next bad step ends it.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> def move_halfway(mean, x):
        ...     return (mean + x.mean()) / 2, {"loss": abs(x.mean() - mean)}
        >>> state, outputs = jl.TrainLoop(jl.FunctionStep(move_halfway))(0.0, [np.full(4, 8.0)] * 3)
        >>> float(state), outputs["loss"]
        (7.0, [8.0, 4.0, 2.0])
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
        on_nonfinite: Literal["raise", "warn", "rollback"] = "raise",
        peak_flops: float | None = None,
        max_rollbacks: int = 5,
    ) -> None:
        _checks.one_of("on_nonfinite", on_nonfinite, ("raise", "warn", "rollback"))
        super().__init__(
            step,
            begin_actions,
            end_actions,
            name="train" if name is None else name,
            steps_per_call=steps_per_call,
            donate=donate,
            on_nonfinite=on_nonfinite,
            peak_flops=peak_flops,
            max_rollbacks=max_rollbacks,
        )
        if not self.loop_state.info.trains:
            raise ValueError("`TrainLoop` got a step that does not train. Make the step with `train=True`.")
