"""What ends a train loop or a run: the limits, the schedule of loops, and the data."""

import math
from collections.abc import Iterator, Mapping, Sequence

from absl import logging

from jaxloop._adapt import _datasets, _hooks
from jaxloop._util import _checks
from jaxloop.data import Stream
from jaxloop.errors import StopTraining
from jaxloop.loop import NO_TOKENS, Limits, LoopState
from jaxloop.run._ledger import Ledger
from jaxloop.schedule import Clock, Every

_COUNTED_UNITS = ("steps", "epochs", "examples", "tokens")


def checked(totals: Mapping[str, float] | None, loop_ends: Sequence[Every] | None) -> Limits:
    return Limits(_checked_totals(totals), _checked_schedules(loop_ends))


def _checked_totals(limits: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(limits, Mapping | None):
        raise TypeError(f'`limits` must be a dict such as `{{"steps": 1000}}`; got {limits!r}.')
    result: dict[str, float] = {}
    for unit, limit in (limits or {}).items():
        if unit == "seconds":
            result[unit] = _checks.positive('limits["seconds"]', limit)
        elif unit in _COUNTED_UNITS:
            result[unit] = _checks.integer(f'limits["{unit}"]', limit, minimum=0)
        else:
            raise ValueError(f"`limits` has the unit {unit!r}; it takes {', '.join(_COUNTED_UNITS)} and seconds.")
    return result


def _checked_schedules(loop_ends: Sequence[Every] | None) -> list[Every]:
    schedules = _checks.listed("loop_ends", loop_ends)
    for every in schedules:
        if not isinstance(every, Every):
            raise TypeError(f"`loop_ends` must hold `Every(...)`s; it holds {every!r}.")
    return schedules


def apply(limits: Limits, data: Stream | None, ledger: Ledger, monitors: Sequence[object]) -> None:
    """Tells the stream its number of epochs, and checks that the run counts every unit that anything waits for."""
    if data is not None and "epochs" in limits.totals:
        data.limit_epochs(int(limits.totals["epochs"]))
    if ledger.train_loop is None:
        return
    intervals = [_hooks.interval_of(part) for part in (*monitors, *ledger.components.values())]
    intervals += [every for loop in ledger.loops for every in loop.schedules()]
    intervals += limits.loop_ends
    intervals += [Every(**{unit: 1}) for unit in limits.totals]
    check_units_are_counted(intervals, data, ledger.loops)


def check_units_are_counted(intervals: Sequence[object], data: Stream | None, loops: Sequence[LoopState]) -> None:
    units = {interval.unit for interval in intervals if isinstance(interval, Every)}
    if "tokens" in units and not any(loop.info.trains and loop.info.counts_tokens for loop in loops):
        raise ValueError(NO_TOKENS)
    if "epochs" in units and not (data is not None and data.counts_epochs):
        raise ValueError(
            "`Every(epochs=...)` needs `train_epochs` or `Stream(epochs=...)`, or a dataset that marks its epochs, "
            "as `ArrayLoader` does."
        )


def expected_steps(limits: Mapping[str, float], data: Stream | None) -> int | None:
    """Returns the step at which the run should end, if a limit or the data's length tells."""
    most = limits.get("steps", math.inf)
    length = None if data is None else _datasets.length_of(data.dataset)
    if data is not None and length is not None:
        if data.epochs is not None:
            most = min(most, length * data.epochs)
        elif most == math.inf and not data.is_endless:
            most = length
    return None if most == math.inf else int(most)


def reason_in_clock(limits: Limits, clock: Clock, stop: StopTraining | None) -> str | None:
    """Returns the `stop_reason` that can be told without reading data."""
    if stop is not None:
        return "stopped"
    unit = limits.first_met(clock)
    if unit is None:
        return None
    return "time_limit" if unit == "seconds" else "completed"


def warn_of_exhausted_data(step: int, is_shared: bool) -> None:
    logging.warning(
        "The training data%s ended at step %d, before any limit was met. To go through it again, set "
        "`train_epochs`, or repeat the dataset, as `ArrayLoader(repeat=True)` does. A `Stream` takes `epochs`.",
        " of a process" if is_shared else "",
        step,
    )


def warn_of_met_limit(limits: Limits, clock: Clock) -> None:
    unit = limits.first_met(clock)
    if unit is not None:
        logging.warning(
            "There was nothing to train at step %d: the limit of %s %s is a total, and is already met.",
            clock.steps,
            limits.totals[unit],
            unit,
        )


def check_position(data: Stream | None, clock: Clock, is_restored: bool) -> None:
    """Warns if a run starts from a trained state, and nothing tells which batches that was trained on."""
    if not clock.steps or (data is not None and not data.is_at_start):
        return
    # An iterator that comes with a state, and not from a checkpoint, is presumably where the caller wants it.
    if is_restored or (data is not None and not isinstance(data.dataset, Iterator)):
        logging.warning(
            "Step %d %s no data position, so the training data is read from its start%s.",
            clock.steps,
            "comes from a checkpoint that holds" if is_restored else "comes with",
            "" if clock.seconds else ", and epochs, examples and seconds count from zero",
        )


def check_tokens(limits: Mapping[str, float], clock: Clock) -> None:
    if "tokens" in limits and clock.steps and not clock.tokens:
        logging.warning("No tokens were counted up to step %d, so the limit in tokens counts from there.", clock.steps)
