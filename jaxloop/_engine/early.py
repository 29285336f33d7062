"""Calls of the coming train loops that were started before they were asked for."""

import collections
import operator
from typing import Any, NamedTuple

from jaxloop._engine.window import Window


class _Early(NamedTuple):
    window: Window
    row: int
    steps: int
    given: list[Any]
    call: Any


class EarlyCalls:
    """A chain of calls, each on the state that the one before it returns.

    A result is used only if that very call is then asked for, with that very state.

    Attributes:
        pays: False while the user changes the state between loops, which would waste the work.
    """

    def __init__(self) -> None:
        self._chain: collections.deque[_Early] = collections.deque()
        self.pays = True

    def __len__(self) -> int:
        return len(self._chain)

    @property
    def steps(self) -> int:
        return sum(early.steps for early in self._chain)

    @property
    def steps_done(self) -> int:
        return sum(early.steps for early in self._chain if early.call.is_done())

    @property
    def first_steps(self) -> int | None:
        return self._chain[0].steps if self._chain else None

    @property
    def last(self) -> Any:
        return self._chain[-1].call if self._chain else None

    def add(self, given: list[Any], window: Window, row: int, steps: int, call: Any) -> None:
        self._chain.append(_Early(window, row, steps, given, call))

    def take(self, given: Any, window: Window, steps: int) -> Any:
        """Returns the call for the window's next steps, if it was made. If not, the later ones are of no use."""
        if self._chain:
            early = self._chain.popleft()
            same_rows = (early.window, early.row, early.steps) == (window, window.cursor, steps)
            if same_rows and identical(early.given, given):
                return early.call
            self._chain.clear()
        return None

    def note_state(self, is_as_it_left: bool) -> None:
        """Notes the state with which a loop begins."""
        self.pays = is_as_it_left or (self.pays and not self._chain)
        if not is_as_it_left:
            self._chain.clear()


def identical(these: list[Any], those: list[Any]) -> bool:
    return all(map(operator.is_, these, those))
