"""How long a step takes. That decides where calls end and how many are queued; results do not depend on it."""

import math
import time

# This keeps progress, time limits and signals prompt.
SECONDS_PER_CALL = 0.2
SECONDS_IN_FLIGHT = 2 * SECONDS_PER_CALL
# On a CPU, each call maps its temporaries afresh, which can take half as long as a step. So a call of slow steps is
# made longer, until there are enough of them to share that cost.
_STEPS_WORTH_A_CALL = 16
_MOST_SECONDS_PER_CALL = 1.3


class Pace:
    """The time of a step on the device, as the host sees it.

    Attributes:
        seconds: An upper estimate; None until a call has been timed.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        self._device_free_since = -math.inf

    def note(self, dispatched: float | None, steps: int, ended: float | None) -> None:
        """Notes that `steps` more are done.

        Args:
            dispatched: When the first of them was dispatched; None if it compiled, and so tells nothing.
            ended: When the host saw them end; None if they were done before it looked.
        """
        if dispatched is not None:
            started = max(dispatched, self._device_free_since)
            self.seconds = max((ended or time.perf_counter()) - started, 1e-9) / steps
        self._device_free_since = ended or -math.inf

    def steps_per_call(self) -> float:
        """Returns how many steps the next call should run."""
        slow_steps = min(_STEPS_WORTH_A_CALL, self.steps_in(_MOST_SECONDS_PER_CALL))
        return max(1, slow_steps, self.steps_in(SECONDS_PER_CALL))

    def steps_in(self, seconds: float) -> float:
        """Returns how many steps fit in that time; none while the pace is not known."""
        return 0 if self.seconds is None else seconds // self.seconds
