import time

import pytest


class Stopwatch:
    """A time that moves when a test says so, and by one `tick` at each reading so that no duration is zero."""

    def __init__(self):
        self.seconds = 0.0
        self.tick = 1e-9

    def read(self):
        self.seconds += self.tick
        return self.seconds

    def spend(self, seconds, result=None):
        self.seconds += seconds
        return result


@pytest.fixture
def stopwatch(monkeypatch):
    """Replaces the time from which a run's usage is measured."""
    stopwatch = Stopwatch()
    monkeypatch.setattr(time, "perf_counter", stopwatch.read)
    return stopwatch
