"""The training data as a loop's own `begin` or `run` sees it."""

from collections.abc import Iterator
from typing import Any

from absl import logging

from jaxloop._engine.session import Session
from jaxloop._engine.source import Mark, Source
from jaxloop._util import _batches
from jaxloop.data import _reader
from jaxloop.distributed import Coordinator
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
        if _reader.is_this_thread():
            raise ValueError("`prefetch` in a loop's hook would skip batches. Wrap `train_dataset` in it instead.")
        session = self._session
        # A feed reads ahead as each process sees fit, and they agree later. A hook that reads must agree now.
        together = session.shared and not session.reading
        session.tick()
        ends = self._ends() if session.reading else session.read(self._ends)
        if session.agree(ends) if together else ends:
            raise StopIteration
        if not session.reading and session.keeper and session.keeper.is_due(training=False):
            session.keeper.act()  # The hook has the newer state to itself, so this saves the loop's start.
        batch = next(self._source)
        count = 0 if session.shared and _batches.is_empty(batch) else self._count(batch)
        self.counts.append(sum(Coordinator().gather("counting examples", count)) if together else count)
        self._examples -= self.counts[-1]
        return batch

    def _ends(self) -> bool:
        if self.counts and (self._examples <= 0 or self._session.left("seconds") <= 0):
            return True
        return not self._source.has_next() or self._source.mark.epochs >= self._last_epoch


def watched(iterator: Iterator[Any], source: Source, before: Mark) -> Iterator[Any]:
    """Yields what a hook made of `source`, and warns if the hook may be holding batches back."""
    for batch in iterator:
        now = source.mark
        if not source.said_ahead and now.taken > (before.taken if now.epoch == before.epoch else 0) + 1:
            source.said_ahead = True
            logging.warning(
                "The loop's hook took several batches to give one. If it holds some back, as a prefetcher does, a "
                "resume will skip those. Wrap `train_dataset` in `data.prefetch` instead."
            )
        before = now
        yield batch
