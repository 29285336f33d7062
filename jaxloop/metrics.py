"""Metrics that merge exactly, however the examples were cut into batches.

A metric is a pytree of running totals. On the device they have 32 bits and cover one batch; on the host
they are widened to 64 bits before anything is added to them.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _arrays

__all__ = ["Collect", "Confusion", "Max", "Mean", "Metric", "Min", "Std", "Sum"]


class Metric:
    """The base of the built-in metrics. One of your own is any pytree with `merge` and `compute`."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(metric: Metric) -> tuple[list[Any], None]:
            return [(jax.tree_util.GetAttrKey(name), getattr(metric, name)) for name in cls._fields], None

        jax.tree_util.register_pytree_with_keys(cls, flatten, lambda _, leaves: cls._of(*leaves))

    def merge(self, other: Self) -> Self:
        """Returns the metric over the examples of both."""
        if type(other) is not type(self):
            raise TypeError(f"A {type(self).__name__} cannot be merged with a {type(other).__name__}.")
        xp = _namespace([self, other])
        return jax.tree.map(lambda *both: xp.stack(both), self._wide(), other._wide())._reduce()

    def compute(self) -> Any:
        """Returns the metric's value."""
        return self._wide()._value(_namespace(self))

    def __float__(self) -> float:
        return float(self.compute())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.compute()})"

    @classmethod
    def _of(cls, *leaves: Any) -> Self:
        metric = object.__new__(cls)
        vars(metric).update(zip(cls._fields, leaves, strict=True))
        return metric

    def _wide(self) -> Self:
        """Returns this metric on the host in 64 bits, or as it is under a trace."""
        return self if _namespace(self) is jnp else jax.tree.map(_arrays.widen, self)

    def _reduce(self) -> Self:
        """Merges metrics that were stacked along a first axis."""
        return jax.tree.map(lambda leaf: leaf.sum(0), self)

    def _value(self, xp: Any) -> Any:
        """Computes the value; of stacked metrics, one value for each."""
        raise NotImplementedError


class Mean(Metric):
    """The weighted mean of `values`. As a loss, it is what gets differentiated.

    `weights` must broadcast to the shape of `values`. A value whose weight is zero is ignored even if it
    is NaN, though its gradient may still be NaN. The mean of nothing is NaN.
    """

    _fields = ("total", "weight")

    def __init__(self, values: Any, weights: Any = None) -> None:
        values, weights = _weighted(self, _floating(values), weights)
        self.total = (values if weights is None else values * weights.astype(values.dtype)).sum()
        self.weight = _total_weight(values, weights)

    def _value(self, xp: Any) -> Any:
        return _divide(xp, self.total, self.weight, xp.nan)


class Sum(Metric):
    """The weighted sum of `values`. Integers and booleans give an exact integer."""

    _fields = ("total", "estimate")

    def __init__(self, values: Any, weights: Any = None) -> None:
        values, weights = _weighted(self, jnp.asarray(values), weights)
        values = values.astype(jnp.promote_types(values.dtype, _at_least_32_bits(values.dtype)))
        weights = 1 if weights is None else weights
        self.total = (values * weights).sum()
        # An int32 total may wrap around. The float estimate tells the host how often it did.
        self.estimate = (_floating(values) * weights).sum()

    def _wide(self) -> Self:
        wide = super()._wide()
        if _namespace(wide) is np and wide.total.dtype.kind == "i":
            wraps = np.round((wide.estimate - wide.total) / 2**32).astype(np.int64)
            wide.total = wide.total + wraps * 2**32
            wide.estimate = wide.total.astype(np.float64)
        return wide

    def _value(self, xp: Any) -> Any:
        return self.total[()]


class _Extreme(Metric):
    _fields = ("value",)
    _pick: ClassVar[str]

    def __init__(self, values: Any, weights: Any = None) -> None:
        values, weights = _weighted(self, jnp.asarray(values), weights)
        values = values.astype(jnp.promote_types(values.dtype, _at_least_32_bits(values.dtype)))
        limits = jnp.iinfo(values.dtype) if jnp.issubdtype(values.dtype, jnp.integer) else None
        low, high = (limits.min, limits.max) if limits else (-jnp.inf, jnp.inf)
        self.value = getattr(values, self._pick)(
            initial=values.dtype.type(high if self._pick == "min" else low),
            where=None if weights is None else weights != 0,
        )

    def _reduce(self) -> Self:
        return self._of(getattr(self.value, self._pick)(0))

    def _value(self, xp: Any) -> Any:
        return self.value[()]


class Min(_Extreme):
    """The least of the `values` whose weight is not zero."""

    _pick = "min"


class Max(_Extreme):
    """The greatest of the `values` whose weight is not zero."""

    _pick = "max"


class Std(Metric):
    """The weighted population standard deviation of `values`."""

    # Squares are taken about the mean, since `E[x^2] - E[x]^2` cancels when the mean is large.
    _fields = ("weight", "mean", "squares")

    def __init__(self, values: Any, weights: Any = None) -> None:
        values, weights = _weighted(self, _floating(values), weights)
        self.weight = _total_weight(values, weights)
        weights = 1 if weights is None else weights.astype(values.dtype)
        self.mean = _divide(jnp, (values * weights).sum(), self.weight, 0)
        self.squares = (weights * (values - self.mean) ** 2).sum()

    def _reduce(self) -> Self:
        weight = self.weight.sum(0)
        mean = _divide(_namespace(self), (self.mean * self.weight).sum(0), weight, 0)
        return self._of(weight, mean, (self.squares + self.weight * (self.mean - mean) ** 2).sum(0))

    def _value(self, xp: Any) -> Any:
        return xp.sqrt(_divide(xp, self.squares, self.weight, xp.nan))


class Collect(Metric):
    """Keeps `values` as they are, for `Outputs.concatenate`. It has no place in a summary."""

    _fields = ("values",)

    def __init__(self, values: Any) -> None:
        if isinstance(values, dict):
            raise TypeError("`Collect` takes one array; got a dict. Use a `Collect` for each of its entries.")
        self.values = jnp.asarray(values)

    def merge(self, other: Self) -> Self:
        xp = _namespace([self, other])
        return self._of(xp.concatenate([xp.atleast_1d(self.values), xp.atleast_1d(other.values)]))

    def compute(self) -> Any:
        return self.values


class Confusion(Metric):
    """A confusion matrix, which gives `accuracy`, `precision`, `recall` and `f1`.

    The last three are averaged over the classes that occur among the labels or the predictions.

    Args:
        predictions: Classes shaped like `labels`, or scores with one more axis.
        labels: The true classes.
        num_classes: Needed unless the predictions are scores or booleans.
        weights: A weight for each label.

    Attributes:
        matrix: Counts, with a row for each true class and a column for each predicted one.
    """

    _fields = ("matrix", "strays")

    def __init__(self, predictions: Any, labels: Any, num_classes: int | None = None, *, weights: Any = None) -> None:
        predictions, labels = jnp.asarray(predictions), jnp.asarray(labels)
        if predictions.ndim == labels.ndim + 1 and predictions.shape[-1] > 1:
            predictions, num_classes = predictions.argmax(-1), num_classes or predictions.shape[-1]
        if predictions.shape != labels.shape or any(x.dtype.kind not in "biu" for x in (predictions, labels)):
            raise ValueError(
                "`Confusion(predictions, labels)` needs integer labels, and either integer predictions of the "
                f"same shape or a score for each class; got {predictions.dtype}{list(predictions.shape)} and "
                f"{labels.dtype}{list(labels.shape)}."
            )
        if num_classes is None and predictions.dtype != bool:
            raise ValueError("`Confusion` needs `num_classes` when the predictions are classes, not scores.")
        size = num_classes or 2
        _, weights = _weighted(self, labels, weights)
        counts = jnp.ones(labels.shape, jnp.int32) if weights is None else weights
        counts = counts.astype(_at_least_32_bits(counts.dtype))
        rows, columns = labels.astype(jnp.int32), predictions.astype(jnp.int32)
        valid = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
        self.matrix = jnp.zeros((size, size), counts.dtype).at[rows, columns].add(jnp.where(valid, counts, 0))
        self.strays = (~valid & (counts != 0)).sum()

    def _value(self, xp: Any) -> Any:
        if xp is np and self.strays.any():
            raise ValueError(
                f"`Confusion` met {self.strays.sum()} labels or predictions outside 0 to "
                f"{self.matrix.shape[-1] - 1}. Raise `num_classes`, or give those rows a weight of zero."
            )
        hits = xp.diagonal(self.matrix, axis1=-2, axis2=-1)
        actual, predicted = self.matrix.sum(-1), self.matrix.sum(-2)

        def over_classes(part: Any, whole: Any) -> Any:
            return _divide(xp, _divide(xp, part, whole, 0).sum(-1), (actual + predicted > 0).sum(-1), xp.nan)

        return {
            "accuracy": _divide(xp, hits.sum(-1), actual.sum(-1), xp.nan),
            "precision": over_classes(hits, predicted),
            "recall": over_classes(hits, actual),
            "f1": over_classes(2 * hits, actual + predicted),
        }


def _is_metric(value: Any) -> bool:
    return hasattr(value, "merge") and hasattr(value, "compute")


def _merge_all(metrics: Sequence[Any]) -> Any:
    """Merges in order, halves first, so that metrics that keep their values take n log n."""
    if len(metrics) <= 8:
        return functools.reduce(lambda left, right: left.merge(right), metrics)
    half = len(metrics) // 2
    return _merge_all(metrics[:half]).merge(_merge_all(metrics[half:]))


def _namespace(tree: Any) -> Any:
    return jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)) else np


def _at_least_32_bits(dtype: Any) -> Any:
    if dtype.itemsize >= 4:
        return dtype
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _floating(values: Any) -> jax.Array:
    values = jnp.asarray(values)
    keep = jnp.issubdtype(values.dtype, jnp.inexact) and values.dtype.itemsize >= 4
    return values if keep else values.astype(float)


def _weighted(metric: Metric, values: jax.Array, weights: Any) -> tuple[jax.Array, Any]:
    """Returns the values, zeroed where their weight is zero, and the weights in the same shape."""
    if weights is None:
        return values, None
    weights = jnp.asarray(weights)
    try:
        weights = jnp.broadcast_to(weights, values.shape)
    except ValueError:
        raise ValueError(
            f"`{type(metric).__name__}` got weights of shape {weights.shape}, which do not broadcast to its "
            f"values' shape {values.shape}. Pass the values before they are reduced, and give the weights "
            "matching axes, such as `weights[:, None]`."
        ) from None
    return jnp.where(weights != 0, values, jnp.zeros_like(values)), weights


def _total_weight(values: jax.Array, weights: Any) -> jax.Array:
    return jnp.asarray(values.size, float) if weights is None else _floating(weights).sum()


def _divide(xp: Any, part: Any, whole: Any, if_empty: float) -> Any:
    return xp.where(whole != 0, part / xp.where(whole != 0, whole, 1), if_empty)[()]
