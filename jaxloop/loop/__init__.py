"""The loop that runs a step N times, and what it asks of whoever supervises it."""

from jaxloop.loop._action_runner import ActionRunner as ActionRunner
from jaxloop.loop._action_runner import offer_state as offer_state
from jaxloop.loop._clock import ClockKeeper as ClockKeeper
from jaxloop.loop._limits import Limits as Limits
from jaxloop.loop._limits import earliest as earliest
from jaxloop.loop._loop import Loop
from jaxloop.loop._loop_state import NO_TOKENS as NO_TOKENS
from jaxloop.loop._loop_state import LoopInfo as LoopInfo
from jaxloop.loop._loop_state import LoopState as LoopState
from jaxloop.loop._supervisor import LoopProgress as LoopProgress
from jaxloop.loop._supervisor import Phase as Phase
from jaxloop.loop._supervisor import Start as Start
from jaxloop.loop._supervisor import StepsDone as StepsDone
from jaxloop.loop._timer import Timer as Timer

__all__ = ["Loop"]
