"""A clock for the watchdog that moves only when a test moves it, so that a slow machine never looks like a hang."""

import threading
import time

from jaxloop.actions import _watchdog

PATIENCE = 0.5
"""What to give a `WatchdogAction`. It looks at the clock ten times in that many real seconds."""


class Clock:
    """Takes the place of the watchdog's `time`, for the rest of the process."""

    sleep = staticmethod(time.sleep)

    def __init__(self):
        self._now = 0.0
        self._seconds_per_look = 0.0
        self._looks = 0
        self._looked = threading.Condition()
        _watchdog.time = self

    def monotonic(self):
        with self._looked:
            if threading.current_thread().name == "jaxloop-watchdog":
                self._now += self._seconds_per_look
                self._looks += 1
                self._looked.notify_all()
            return self._now

    def advance(self, seconds):
        """Returns once the watchdog has seen the new time and let it pass. A round of it takes one look or two."""
        with self._looked:
            self._now += seconds
            enough = self._looks + 3
            self._looked.wait_for(lambda: self._looks >= enough)

    def start(self):
        """Lets time pass from now on."""
        self._seconds_per_look = PATIENCE / 10
