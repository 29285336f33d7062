"""What a loop returns, and how it is gathered from the steps."""

from jaxloop.outputs._accumulator import Accumulator
from jaxloop.outputs._members import by_member
from jaxloop.outputs._outputs import STOP_LOOP, Outputs
from jaxloop.outputs._totals import Totals
from jaxloop.outputs._values import Averaged, Skipped, flatten_outputs, has_names, stack_outputs

__all__ = [
    "STOP_LOOP",
    "Accumulator",
    "Averaged",
    "Outputs",
    "Skipped",
    "Totals",
    "by_member",
    "flatten_outputs",
    "has_names",
    "stack_outputs",
]
