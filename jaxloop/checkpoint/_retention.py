"""Decides which steps are kept, and says why."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from jaxloop.checkpoint._format import MILESTONE, RESCUE, Manifest

Ranking = Mapping[str, str]
"""The "metric" and the "mode" by which one step is the best."""


class Record(NamedTuple):
    """The part of a manifest on which a step's fate depends."""

    metrics: Mapping[str, float]
    ranking: Ranking | None
    saved_as: str | None
    checked_until: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        checked_until = manifest.run.get("checked_until") if isinstance(manifest.run, dict) else None
        return cls(manifest.metrics, manifest.best, manifest.saved_as, checked_until)


class Policy(NamedTuple):
    """The `keep`, the `best` and the `keep_period` of a `Store`."""

    keep: int | None
    ranking: Ranking | None
    period: int | None


def reasons_to_keep(records: Mapping[int, Record], policy: Policy) -> dict[int, list[str]]:
    """Returns the reasons for each step. One that has none may be deleted."""
    steps = sorted(records)
    keep = policy.keep or len(steps)
    ranking = policy.ranking
    reasons: dict[int, list[str]] = {step: [] for step in steps}
    # A save on an error may hold a run that has gone wrong, so it takes no other step's place.
    healthy = [step for step in steps if records[step].saved_as != RESCUE]
    for step in healthy[-keep:]:
        reasons[step].append("latest" if step == healthy[-1] else "recent")
    for step in steps[-keep:]:
        if records[step].saved_as == RESCUE:
            reasons[step].append("saved on an error")
    for step in steps:
        if records[step].saved_as == MILESTONE or (policy.period and step % policy.period == 0):
            reasons[step].append("milestone")
    # The actions have yet to see the steps of a loop that is under way.
    if steps and (checked_until := records[steps[-1]].checked_until) is not None:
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
