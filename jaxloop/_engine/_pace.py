"""How long a step takes. That decides where calls end and how many are queued; results do not depend on it."""

import math


class Pace:
    """The time of a step on the device, as the host sees it.

    Attributes:
        seconds: An upper estimate; None until a call has been timed.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        self._device_free_since = -math.inf

    def note(self, steps: int, dispatched: float | None, now: float, has_waited: bool) -> None:
        """Notes that `steps` more are done.

        Args:
            dispatched: When the first of them was dispatched; None if it compiled, and so tells nothing.
            has_waited: Whether the host saw them end just now. Otherwise they were done before it looked.
        """
        if dispatched is not None:
            started = max(dispatched, self._device_free_since)
            self.seconds = max(now - started, 1e-9) / steps
        self._device_free_since = now if has_waited else -math.inf

    def steps_in(self, seconds: float) -> float:
        """Returns how many steps fit in that time; none while the pace is not known."""
        if self.seconds is None:
            return 0
        return seconds // self.seconds
