"""Decides when an `OuterLoop` saves, and always has a consistent moment of the run at hand to save."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from absl import logging

from jaxloop import schedule
from jaxloop._engine.session import Moment, Session
from jaxloop._engine.source import ForeignMark, Mark
from jaxloop._outer.resume import Restored
from jaxloop._outer.signals import Signals, exception_for
from jaxloop._util import _json
from jaxloop.checkpoint._store import Store
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, Preempted
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Every, Interval

_SECONDS_TO_CATCH_UP = 0.5
_MARK = [field.name for field in dataclasses.fields(Mark)]


class _Wishes(NamedTuple):
    """A signal to leave on, whether to save at once, and whether to save at the next point in training."""

    leave: int | None = None
    signalled: bool = False
    requested: bool = False


class Saver:
    """A session's keeper.

    Args:
        store: Where to save.
        interval: When to save, besides on request, on a signal, on an error and at the end.
        best: The metric whose best step is saved.
        session: The run.
        capture: Returns the encoded state of the loops and their actions.
        donates: Whether the train loop overwrites its states.
        restored: The checkpoint that the run starts from.

    Attributes:
        outputs: Those of the last train loop that was finished.
    """

    def __init__(
        self,
        store: Store,
        interval: Interval | None,
        best: str | None,
        session: Session,
        capture: Callable[[], dict[str, Any]],
        donates: bool,
        restored: Restored | None,
    ) -> None:
        self._store, self._interval, self._best = store, interval, best
        self._session, self._capture, self._donates = session, capture, donates
        self._signals = Signals(self._on_signal, lambda: session.reading)
        self._asked = session.clock
        self._requested = False
        self._heard = _Wishes()
        self._catch_up: tuple[int, float] | None = None
        self._saved: Any = None
        self._moment: Any = None
        self._step_of_metrics = session.clock.steps
        self.outputs: Outputs | None = None
        self._metrics = restored.manifest.metrics if restored and restored.manifest else {}

    def note(self, moment: Moment, actions_ran: bool = True) -> None:
        """Takes `moment` as the one to save."""
        if actions_ran:
            stop = self._session.stop
            self._ledger = {"loops": self._capture(), "stop": None if stop is None else str(stop)}
        self._moment = moment, self._ledger, self.outputs, self._metrics_at(moment.clock.steps)

    def observe(self, outputs: Outputs) -> None:
        """Notes the summary of a loop that has ended."""
        scalars = {k: float(x) for k, x in outputs.summary(f"{outputs.name}/").items() if isinstance(x, int | float)}
        if self._best and self._best.startswith(f"{outputs.name}/") and self._best not in scalars:
            raise ValueError(f"`best={self._best!r}` is not a metric of that loop. It has: {', '.join(scalars)}.")
        self._metrics, self._step_of_metrics = {**self._metrics_at(outputs.step), **scalars}, outputs.step

    def _metrics_at(self, step: int) -> dict[str, float]:
        return self._metrics if step == self._step_of_metrics else {}

    def request(self) -> None:
        self._requested = True

    def wishes(self) -> _Wishes:
        """Returns what this process has been asked for."""
        return _Wishes(self._signals.leave, self._signals.save, self._requested)

    def hear(self, wishes: list[Any]) -> None:
        """Takes what any process has been asked for as what all will do."""
        self._heard = _Wishes(*(next(filter(None, column), column[0]) for column in zip(*wishes, strict=True)))

    def _agreed(self) -> _Wishes:
        return self._heard if self._session.shared else self.wishes()

    def pauses(self, clock: Clock) -> list[tuple[str, float]]:
        """Returns the readings of the clock at which a compiled call should end."""
        found: list[tuple[str, float]] = []
        if isinstance(self._interval, Every):
            found.append((self._interval.unit, self._interval.next_after(clock)))
        if self._catch_up and self._catch_up[0] > self._session.clock.steps:
            found.append(("steps", self._catch_up[0]))
        return found

    def is_due(self, training: bool) -> bool:
        """Whether `act` has something to do within a loop."""
        self._store.check()
        periodic = isinstance(self._interval, Every) and self._interval.is_due(self._asked, self._session.clock)
        wishes = self._agreed()
        return wishes.signalled or self._must_leave() or (training and (periodic or wishes.requested))

    def act(self) -> None:
        """Saves the last moment that was noted, or leaves, which saves it too."""
        if self._must_leave():
            raise exception_for(self._agreed().leave)
        self.save()

    def after_loop(self, count: int) -> None:
        """Called once a train loop and the evaluations that it made due are done."""
        clock = self._session.tick()
        due = self._interval is not None and schedule._is_due(self._interval, count, self._asked, clock)
        if self._session.agree(
            due or self._requested or self._store.is_better(self._metrics_at(clock.steps), clock.steps)
        ):
            self.save()
        if self.is_due(training=False):
            self.act()

    def save(self) -> None:
        self._signals.save = self._requested = False
        self._asked, self._heard = self._session.tick(), _Wishes(self._heard.leave)
        moment, ledger, outputs, metrics = self._moment
        mark = moment.mark and _json.encode({key: getattr(moment.mark, key) for key in _MARK}, "the dataset's state")
        place = [moment.clock.steps, moment.loop is None]
        saved, places, marks = zip(
            *Coordinator().gather("saving", [self._saved is self._moment, place, mark]), strict=True
        )
        if all(saved):
            return
        if any(other != place for other in places):
            raise CheckpointError("The processes were stopped at different points of the run.")
        with self._session.meter.timing("save"):
            self._session.flush()  # A log must never be behind its checkpoint.
            clock = dataclasses.replace(moment.clock, seconds=self._asked.seconds)
            if moment.mark is not None and moment.mark.epochs > clock.epochs:
                clock = dataclasses.replace(clock, epochs=moment.mark.epochs)
            run = {
                **ledger,
                "clock": vars(clock),
                "data": [mark] * moment.mark.processes if isinstance(moment.mark, ForeignMark) else list(marks),
                "outputs": None if outputs is None else outputs.get_state(),
                "unfinished": moment.loop
                and {"began": vars(moment.loop.began), "record": moment.loop.record.get_state()},
            }
            self._saved = self._moment
            self._store.save(clock.steps, moment.state(), metrics=metrics, run=run, donated=self._donates)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Saves the last good moment on every way out of the block, and waits for that save."""
        first = self._moment
        with self._signals.installed():
            try:
                yield
                self.save()
                with self._session.meter.timing("save"):
                    self._store.wait()
                self._session.agree()
                if leave := self._agreed().leave:
                    raise exception_for(leave)
            except BaseException as error:
                if self._moment is first:  # No work was done, and a checkpoint would tie the directory to this state.
                    self._saved = first
                if Coordinator().announce(error):
                    self._rescue(error, first)
                raise

    def _rescue(self, error: BaseException, first: Any) -> None:
        moment = self._moment[0]
        state, step = moment.state(), moment.clock.steps
        is_gone = any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(state))
        if any(Coordinator().gather("rescuing the state", is_gone)):
            logging.warning("The last good state was donated, so the run will resume from its last checkpoint.")
            return
        self._session.state = state
        if isinstance(error, Preempted):
            error.state = state
        try:
            self.save()
            self._store.wait()
        except Exception as failure:
            if isinstance(error, SystemExit | KeyboardInterrupt):
                raise  # A silent exit would pass for a saved run.
            error.add_note(f"The last good state could not be saved either: {failure}")
        else:
            if isinstance(error, Preempted | KeyboardInterrupt) and jax.process_index() == 0:
                ending = (
                    "Run the same command to resume." if self._moment is not first else "There was no new work to save."
                )
                logging.warning("Interrupted at step %d. %s", step, ending)

    def _on_signal(self) -> None:
        """A signal that comes while batches are read lets the device reach that batch, if that is quick."""
        session = self._session
        if session.feed is not None:
            session.feed.stalls.forget()  # From here on, little work is queued.
        if session.reading and session.feed is not None and not session.shared:
            self._catch_up = session.clock.steps + session.feed.num_waiting, self._now()

    def _now(self) -> float:
        return time.perf_counter() - self._session.meter.spent["compile"]

    def _must_leave(self) -> bool:
        if self._catch_up is None:
            return self._agreed().leave is not None
        step, since = self._catch_up
        return self._session.clock.steps >= step or self._now() - since > _SECONDS_TO_CATCH_UP
