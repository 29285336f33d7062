"""Checks that a metric does not depend on how its examples were cut."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxloop._state import _batches
from jaxloop.eval_loop import EvalLoop
from jaxloop.step import FunctionStep
from jaxloop.testing._compare import assert_close, stage
from jaxloop.types import Batch, PyTree

_LEAST_ROWS = 4


def check_metric(make: Callable[[Batch], Any], batch: Batch, *, tolerance: float = 1e-4) -> None:
    """Cuts a batch in several ways, and compares the merged metric with that of the whole.

    Args:
        make: Returns the metric for a batch, as your `loss_fn` makes it.
        batch: Four or more rows, with varied values.
        tolerance: The largest difference allowed, relative to a result's largest value.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> jl.testing.check_metric(jl.metrics.Max, np.arange(8.0))
    """
    batch = _batches.as_arrays(batch)
    rows = _batches.rows_of(batch) or 0
    if rows < _LEAST_ROWS:
        raise ValueError(f"`batch` needs arrays that share {_LEAST_ROWS} or more rows; it has {rows}.")

    def cut_at(*ends: int) -> list[Batch]:
        return [_rows(batch, start, stop) for start, stop in itertools.pairwise([0, *ends, rows])]

    def computed(metric: Any) -> PyTree:
        return jax.tree.map(lambda value: np.asarray(value, np.float64), metric.compute())

    with stage("metric", "computing"):
        expected = computed(make(batch))

    with stage("metric", "merging parts of unequal size"):
        first, second, third = map(make, cut_at(1, rows - 1))
        untouched = copy.deepcopy((first, second))
        merged = first.merge(second)
        if not _is_same((first, second), untouched):
            raise AssertionError("`merge` has changed a metric in place. Return a new one.")
        assert_close("result", computed(merged.merge(third)), expected, tolerance)
        assert_close("result", computed(first.merge(second.merge(third))), expected, tolerance)

    with stage("metric", "running in a compiled loop"):
        loop = EvalLoop(FunctionStep(lambda _, part: {"metric": make(part)}, train=False))
        for parts in (cut_at(*range(1, rows)), cut_at(rows // 3)):
            assert_close("result", computed(loop({}, parts)[1].metrics["metric"]), expected, tolerance)


def _rows(batch: Batch, start: int, stop: int) -> Batch:
    return jax.tree.map(lambda leaf: leaf[start:stop] if leaf.ndim else leaf, batch)


def _is_same(these: PyTree, those: PyTree) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(these), jax.tree.leaves(those)))
