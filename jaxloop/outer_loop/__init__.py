"""The loop that interleaves training and evaluation. It is built from public parts, as a loop of your own can be."""

from jaxloop.checkpoint import CheckpointSpec
from jaxloop.outer_loop._evaluation import EvalContext, EvalSpec
from jaxloop.outer_loop._outer_loop import OuterLoop
from jaxloop.outputs import STOP_LOOP

__all__ = ["STOP_LOOP", "CheckpointSpec", "EvalContext", "EvalSpec", "OuterLoop"]
