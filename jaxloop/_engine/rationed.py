"""The training data as a loop's own `begin` or `run` sees it."""

from typing import Any

from jaxloop import _batches
from jaxloop._engine.session import Session
from jaxloop.schedule import Clock


class Rationed:
    """An iterator that ends where the loop must, since a hook that reads by itself knows of no limit but steps.

    Attributes:
        counts: The examples in each batch that was taken.
    """

    def __init__(self, session: Session, began: Clock) -> None:
        assert session.feed is not None and session.feed.source is not None
        self._session, self._source = session, session.feed.source
        self._last_epoch = min((e.next_after(began) for e in session.loop_ends if e.epochs), default=float("inf"))
        self._examples = session.left("examples")
        self._count = _batches.Counter(quiet=True)
        self.counts: list[int] = []

    def __iter__(self) -> "Rationed":
        return self

    def __next__(self) -> Any:
        self._session.tick()
        if self.counts and (self._examples <= 0 or self._session.left("seconds") <= 0):
            raise StopIteration
        if not self._source.has_next() or self._source.mark.epochs >= self._last_epoch:
            raise StopIteration
        batch = next(self._source)
        self.counts.append(self._count(batch))
        self._examples -= self.counts[-1]
        return batch
