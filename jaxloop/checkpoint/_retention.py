"""Decides which steps are kept, and says why."""

import math
import types
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxloop.checkpoint._format import MANUAL, MILESTONE, RESCUE, Manifest

DEFAULT_KEEP = 3
_NOTES = ("keep", "keep_period", "kept", "checked_until")

Ranking = Mapping[str, str]
"""The "metric" and the "mode" by which one step is the best."""


class Record(NamedTuple):
    """The part of a manifest on which a step's fate depends."""

    metrics: Mapping[str, float]
    ranking: Ranking | None
    saved_as: str | None
    notes: Mapping[str, Any] = types.MappingProxyType({})

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        run = manifest.run if isinstance(manifest.run, dict) else {}
        return cls(manifest.metrics, manifest.best, manifest.saved_as, {key: run[key] for key in _NOTES if key in run})


class Policy(NamedTuple):
    """The `keep`, the `best` and the `keep_period` of a `Store`."""

    keep: int | None
    ranking: Ranking | None
    period: int | None

    @classmethod
    def stored_in(cls, records: Mapping[int, Record]) -> Self:
        """Returns that of the launch that saved last; for a new directory, the default."""
        last = newest_of_a_run(records)
        if last is None:
            return cls(DEFAULT_KEEP, None, None)
        return cls(last.notes.get("keep"), last.ranking, last.notes.get("keep_period"))


def newest_of_a_run(records: Mapping[int, Record]) -> Record | None:
    """Passes over the states that were only saved by hand."""
    own = [step for step, record in records.items() if record.saved_as != MANUAL or record.notes]
    return records[max(own)] if own else None


def kept_steps(records: Mapping[int, Record]) -> Mapping[str, int]:
    """Returns the steps that actions have asked to keep, by reason."""
    last = newest_of_a_run(records)
    return last.notes.get("kept", {}) if last else {}


def reasons_to_keep(records: Mapping[int, Record], policy: Policy) -> dict[int, list[str]]:
    """Returns the reasons for each step. One that has none may be deleted."""
    steps = sorted(records)
    keep = policy.keep or len(steps)
    ranking = policy.ranking
    reasons: dict[int, list[str]] = {step: [] for step in steps}
    # A save on an error may hold a run that has gone wrong, so it takes no other step's place.
    healthy = [step for step in steps if records[step].saved_as not in (RESCUE, MANUAL)]
    for step in healthy[-keep:]:
        reasons[step].append("latest" if step == healthy[-1] else "recent")
    for step in steps[-keep:]:
        if records[step].saved_as == RESCUE:
            reasons[step].append("saved on an error")
    for step in steps:
        if records[step].saved_as == MILESTONE or (policy.period and step % policy.period == 0):
            reasons[step].append("milestone")
        if records[step].saved_as == MANUAL:
            reasons[step].append("saved by hand")
    for reason, step in kept_steps(records).items():
        if step in reasons:
            reasons[step].append(reason)
    # The actions have yet to see the steps of a loop that is under way.
    if steps and (checked_until := records[steps[-1]].notes.get("checked_until")) is not None:
        for step in [step for step in steps if step <= checked_until][-1:]:
            reasons[step].append("for a rollback")
    if ranking and (best := best_of(records, ranking)) is not None:
        reasons[best].append(f"best {ranking['metric']}")
    for step, metric in earlier_bests(records, ranking).items():
        reasons[step].append(f"best {metric} of an earlier launch")
    return reasons


def earlier_bests(records: Mapping[int, Record], ranking: Ranking | None) -> dict[int, str]:
    """Returns the best step of each other ranking that steps were saved under, with its metric."""
    groups: dict[tuple[str, str], dict[int, Record]] = {}
    for step, record in records.items():
        if record.ranking and record.ranking != ranking:
            groups.setdefault((record.ranking["metric"], record.ranking["mode"]), {})[step] = record
    bests = {}
    for (metric, mode), group in groups.items():
        best = best_of(group, {"metric": metric, "mode": mode})
        if best is not None:
            bests[best] = metric
    return bests


def best_of(records: Mapping[int, Record], ranking: Ranking) -> int | None:
    """Returns the earliest step with the best value. NaN is never the best."""
    sign = 1 if ranking["mode"] == "min" else -1
    candidates = []
    for step, record in records.items():
        value = record.metrics.get(ranking["metric"], math.nan)
        if not math.isnan(value):
            candidates.append((sign * value, step))
    if not candidates:
        return None
    _, best_step = min(candidates)
    return best_step
