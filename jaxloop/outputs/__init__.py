"""What a loop returns, and how it is gathered from the steps."""

from jaxloop.outputs._accumulator import Accumulator
from jaxloop.outputs._members import by_member as by_member
from jaxloop.outputs._outputs import STOP_LOOP, Outputs
from jaxloop.outputs._parts import DIVERGED as DIVERGED
from jaxloop.outputs._parts import PARTS as PARTS
from jaxloop.outputs._parts import Parts
from jaxloop.outputs._parts import losses_in as losses_in
from jaxloop.outputs._parts import losses_of_models as losses_of_models
from jaxloop.outputs._totals import Totals
from jaxloop.outputs._values import MOST_SKIPS as MOST_SKIPS
from jaxloop.outputs._values import Averaged, Skipped, flatten_outputs, stack_outputs
from jaxloop.outputs._values import has_names as has_names
from jaxloop.outputs._values import skips_covering as skips_covering

__all__ = [
    "STOP_LOOP",
    "Accumulator",
    "Averaged",
    "Outputs",
    "Parts",
    "Skipped",
    "Totals",
    "flatten_outputs",
    "stack_outputs",
]
