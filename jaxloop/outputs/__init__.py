"""What a loop returns, and how it is gathered from the steps."""

from jaxloop.outputs._accumulator import Accumulator, Averaged, Skipped, flatten_outputs, stack_outputs, step_outputs
from jaxloop.outputs._outputs import STOP_LOOP, Outputs

__all__ = [
    "STOP_LOOP",
    "Accumulator",
    "Averaged",
    "Outputs",
    "Skipped",
    "flatten_outputs",
    "stack_outputs",
    "step_outputs",
]
