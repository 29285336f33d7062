"""How much work to keep queued on the device. Timing decides that, and where calls end; results do not depend on it."""

import math
import time

# This keeps progress and time limits prompt.
SECONDS_PER_CALL = 0.2
# A signal must be acted on within two seconds, and waits for all that is queued.
_MOST_SECONDS_QUEUED = 1.0
SECONDS_OF_A_STALL = 0.01
# A stall is remembered for that many times its length. Rarer ones cost little.
_MEMORY = 20


class Pace:
    """The time of a step on the device, seen from a host that may come late.

    Attributes:
        seconds: An upper estimate; None until a call has been timed.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        self._since, self._steps = -math.inf, 0

    def note(self, dispatched: float | None, steps: int, ended: float | None, trust: bool) -> None:
        """Notes that `steps` more are done.

        Args:
            dispatched: When the first of them was; None if it compiled, and so tells nothing.
            ended: When the host saw them end; None if it came later.
            trust: Whether to believe, even if it came later, that steps have become slower.
        """
        waited, now = ended is not None, ended or time.perf_counter()
        since, total = self._since, self._steps + steps
        if dispatched is not None:
            if (now - dispatched) / steps < (now - since) / total:
                since, total = dispatched, steps
            bound = (now - since) / total
            self.seconds = bound if waited or trust or self.seconds is None else min(bound, self.seconds)
        self._since, self._steps = (now, 0) if waited else (-math.inf, 0) if trust else (since, total)


class Stalls:
    """The reads of a window that took a loader long. One alone, such as its start, means nothing."""

    def __init__(self) -> None:
        self._recent: list[tuple[float, float]] = []

    def note(self, seconds: float) -> None:
        if seconds > SECONDS_OF_A_STALL or self._recent:
            now = time.perf_counter()
            recent = [*self._recent, (seconds, now + _MEMORY * seconds)]
            self._recent = sorted(stall for stall in recent if stall[0] > SECONDS_OF_A_STALL and stall[1] > now)

    def forget(self) -> None:
        self._recent = []

    @property
    def seconds(self) -> float:
        """How long a stall to expect; 0 from a loader that is fast."""
        recent = self._recent
        return recent[-2][0] if len(recent) > 1 else 0.0

    @property
    def cover(self) -> float:
        """The seconds of work that keep the device busy through such a stall, as far as they may."""
        return min(2 * self.seconds, _MOST_SECONDS_QUEUED)

    @property
    def queue(self) -> float:
        """The seconds of work that may be in flight."""
        return max(self.cover, 2 * SECONDS_PER_CALL)
