"""Steps: one update or one evaluation, as a pure function that is compiled."""

from jaxloop._adapt._google import get_zeroed_batch
from jaxloop.step._base import BaseStep
from jaxloop.step._counters import StepCounters
from jaxloop.step._function import FunctionStep
from jaxloop.step._kernel import Env, Kernel
from jaxloop.step._multi import MultiStep
from jaxloop.step._program import StepProgram
from jaxloop.step._step import Step
from jaxloop.step._vmap import VmapStep
from jaxloop.types import Batch, Output
from jaxloop.types import TrainState as State

__all__ = [
    "BaseStep",
    "Batch",
    "Env",
    "FunctionStep",
    "Kernel",
    "MultiStep",
    "Output",
    "State",
    "Step",
    "StepCounters",
    "StepProgram",
    "VmapStep",
    "get_zeroed_batch",
]
