"""The amounts that pass between a loop and the engine."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxloop.schedule import Clock
from jaxloop.types import Request


class Budget(NamedTuple):
    """How much more may be read, or run. The batch that reaches any of the amounts is the last.

    Attributes:
        last_epoch: Unlike the others, a total: the number of complete epochs at which to stop.
    """

    steps: float = math.inf
    examples: float = math.inf
    tokens: float = math.inf
    seconds: float = math.inf
    last_epoch: float = math.inf

    @classmethod
    def until(cls, deadline: Mapping[str, float], clock: Clock) -> "Budget":
        """Returns what lies between the clock and a deadline, which holds readings of the clock by unit."""
        return cls(
            deadline.get("steps", math.inf) - clock.steps,
            deadline.get("examples", math.inf) - clock.examples,
            deadline.get("tokens", math.inf) - clock.tokens,
            deadline.get("seconds", math.inf) - clock.seconds,
            deadline.get("epochs", math.inf),
        )


class Proposal(NamedTuple):
    """The next call: its number of steps, and what the monitors ask for before it."""

    steps: int
    request: Request


class Counts(NamedTuple):
    """What a call adds to the clock."""

    steps: int = 0
    examples: int = 0
    tokens: int = 0
