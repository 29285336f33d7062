"""Metrics that merge exactly, however the examples were cut into batches.

A metric is a pytree of running totals. On the device they have 32 bits and cover one batch; on the host
they are widened to 64 bits before anything is added to them.
"""

import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop._util import _arrays

__all__ = ["Collect", "Confusion", "Max", "Mean", "Metric", "Min", "Std", "Sum"]

# A JAX array in a step, and a NumPy array on the host.
_Array: TypeAlias = Any
# What `compute` returns: a number, an array, or a dict of those.
_Value: TypeAlias = Any
# A `Metric`, one of clu's, or any other pytree with `merge` and `compute`.
_MetricLike: TypeAlias = Any

_registered: set[type] = set()


class Metric:
    """The base of all metrics. A subclass defines `merge` and `compute`.

    Every subclass is a pytree of its attributes; strings and functions among them are static. It may be a
    dataclass, or be registered as a pytree by other means, such as `flax.struct.dataclass`.

    Between steps, `merge` runs on the host, on 64-bit NumPy values. Operators such as `+` keep that precision, while
    `jnp` functions return 32 bits. Between microbatches it runs under `jit`, where NumPy functions do not work.

    Attributes:
        vectorized: Set it to True if `compute` and `reduce` work on metrics that are stacked along a first axis.
            A loop then summarises all its steps at once, instead of one by one.

    Example:
        >>> import numpy as np
        >>> from jaxloop import metrics
        >>> class RootMeanSquare(metrics.Metric):
        ...     def __init__(self, values):
        ...         self.squares = (values**2).sum()
        ...         self.count = values.size
        ...
        ...     def merge(self, other):
        ...         return self.from_fields(squares=self.squares + other.squares, count=self.count + other.count)
        ...
        ...     def compute(self):
        ...         return (self.squares / self.count) ** 0.5
        >>> float(RootMeanSquare(np.array([1.0])).merge(RootMeanSquare(np.array([7.0]))))
        5.0
    """

    vectorized: ClassVar[bool] = False
    # The leaves that come first, in this order. Checkpoints hold a built-in metric's leaves by position.
    _leading_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent's shortcuts know nothing of the `merge` or `compute` of its subclass.
        if "vectorized" not in vars(cls) and vars(cls).keys() & {"merge", "compute"}:
            cls.vectorized = False

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        if cls not in _registered:
            _check_and_register(cls)
        return super().__new__(cls)

    @classmethod
    def from_fields(cls, **fields: object) -> Self:
        """Makes a metric from its totals, without calling `__init__`.

        Args:
            **fields: The value of each attribute.
        """
        metric = Metric.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(metric, name, value)  # The class may be a frozen dataclass.
        return metric

    def merge(self, other: Self) -> Self:
        """Returns the metric over the examples of both.

        Args:
            other: A metric of the same class, over later examples.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `merge(self, other)`.")

    def compute(self) -> _Value:
        """Returns the metric's value: a number, an array, or a dict of those."""
        raise NotImplementedError(f"{type(self).__name__} must define `compute(self)`.")

    def reduce(self) -> Self:
        """Merges metrics that were stacked along a first axis, as `jax.vmap` and `jax.lax.scan` return them."""
        leaves, structure = jax.tree.flatten(self)
        return merge_all([jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)])

    def __float__(self) -> float:
        return float(self.compute())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.compute()})"


class _Vectorized(Metric):
    """The base of the built-in metrics whose totals have a fixed shape. By default, merging adds them up."""

    vectorized = True

    def merge(self, other: Self) -> Self:
        if type(other) is not type(self):
            raise TypeError(f"A {type(self).__name__} cannot be merged with a {type(other).__name__}.")
        xp = _namespace([self, other])
        stacked = jax.tree.map(lambda *both: xp.stack(both), self._widened(), other._widened())
        return stacked._reduced()

    def compute(self) -> _Value:
        return self._widened()._value(_namespace(self))

    def reduce(self) -> Self:
        if not self.vectorized:
            return super().reduce()
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self)):
            return self._reduced()
        return self._widened()._reduced()

    def _widened(self) -> Self:
        """Returns this metric on the host in 64 bits, or as it is under a trace."""
        return self if _namespace(self) is jnp else jax.tree.map(_arrays.widen, self)

    def _reduced(self) -> Self:
        return jax.tree.map(lambda leaf: leaf.sum(0), self)

    def _value(self, xp: types.ModuleType) -> _Value:
        """Computes the value; of stacked metrics, one value for each."""
        raise NotImplementedError


class Mean(_Vectorized):
    """The weighted mean of `values`. As a loss, it is what gets differentiated. The mean of nothing is NaN.

    Args:
        values: An array of any shape.
        weights: An array that broadcasts to that shape. A value whose weight is zero is ignored even if it is NaN,
            though its gradient may still be NaN.

    Attributes:
        total: The sum of the values times their weights.
        weight: The sum of the weights.

    Example:
        >>> from jaxloop import metrics
        >>> first = metrics.Mean([1.0, 2.0, 99.0], weights=[1, 1, 0])
        >>> float(first.merge(metrics.Mean([6.0])))
        3.0
    """

    _leading_fields = ("total", "weight")

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        values, weights = _masked(self, _floating(values), weights)
        weighted = values if weights is None else values * weights.astype(values.dtype)
        self.total = weighted.sum()
        self.weight = _total_weight(values, weights)

    def _value(self, xp: types.ModuleType) -> _Value:
        return _divide(xp, self.total, self.weight, xp.nan)


class Sum(_Vectorized):
    """The weighted sum of `values`. Integers and booleans give an exact integer.

    Args:
        values: An array of any shape.
        weights: An array that broadcasts to that shape.

    Attributes:
        total: The sum.
    """

    _leading_fields = ("total", "estimate")

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        values, weights = _masked(self, jnp.asarray(values), weights)
        values = _at_least_32_bits(values)
        factor = 1 if weights is None else weights
        self.total = (values * factor).sum()
        # An int32 total may wrap around. The float estimate tells the host how often it did.
        self.estimate = (_floating(values) * factor).sum()

    def _widened(self) -> Self:
        wide = super()._widened()
        if _namespace(wide) is np and wide.total.dtype.kind == "i":
            wraps = np.round((wide.estimate - wide.total) / 2**32).astype(np.int64)
            wide.total = wide.total + wraps * 2**32
            wide.estimate = wide.total.astype(np.float64)
        return wide

    def _value(self, xp: types.ModuleType) -> _Value:
        return self.total[()]


class _Extreme(_Vectorized):
    _leading_fields = ("value", "weight")
    _is_minimum: ClassVar[bool]

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        values, weights = _masked(self, jnp.asarray(values), weights)
        values = _at_least_32_bits(values)
        counted = None if weights is None else weights != 0
        self.value = self._picked(values, None, counted)
        self.weight = _total_weight(values, counted)

    def _picked(self, values: _Array, axis: int | None, counted: _Array) -> _Array:
        lowest, highest = _limits(values.dtype)
        pick = values.min if self._is_minimum else values.max
        if_empty = values.dtype.type(highest if self._is_minimum else lowest)
        return pick(axis, initial=if_empty, where=True if counted is None else counted)

    def _reduced(self) -> Self:
        return self.from_fields(value=self._picked(self.value, 0, self.weight != 0), weight=self.weight.sum(0))

    def _value(self, xp: types.ModuleType) -> _Value:
        # Integers have no NaN. They stay exact wherever there is a value, and under a trace, where that is unknown.
        if self.value.dtype.kind in "iu" and (xp is jnp or self.weight.all()):
            return self.value[()]
        return xp.where(self.weight != 0, self.value, xp.nan)[()]


class Min(_Extreme):
    """The least of the `values` whose weight is not zero. That of nothing is NaN.

    Args:
        values: An array of any shape.
        weights: An array that broadcasts to that shape.
    """

    _is_minimum = True


class Max(_Extreme):
    """The greatest of the `values` whose weight is not zero. That of nothing is NaN.

    Args:
        values: An array of any shape.
        weights: An array that broadcasts to that shape.
    """

    _is_minimum = False


class Std(_Vectorized):
    """The weighted population standard deviation of `values`.

    Args:
        values: An array of any shape.
        weights: An array that broadcasts to that shape.
    """

    # Squares are taken about the mean, since `E[x^2] - E[x]^2` cancels when the mean is large.
    _leading_fields = ("weight", "mean", "squares")

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        values, weights = _masked(self, _floating(values), weights)
        factor = 1 if weights is None else weights.astype(values.dtype)
        self.weight = _total_weight(values, weights)
        self.mean = _divide(jnp, (values * factor).sum(), self.weight, 0)
        self.squares = (factor * (values - self.mean) ** 2).sum()

    def _reduced(self) -> Self:
        weight = self.weight.sum(0)
        mean = _divide(_namespace(self), (self.mean * self.weight).sum(0), weight, 0)
        squares = (self.squares + self.weight * (self.mean - mean) ** 2).sum(0)
        return self.from_fields(weight=weight, mean=mean, squares=squares)

    def _value(self, xp: types.ModuleType) -> _Value:
        return xp.sqrt(_divide(xp, self.squares, self.weight, xp.nan))


class Collect(Metric):
    """Keeps `values` as they are, for `Outputs.concatenate`. It has no place in a summary.

    Args:
        values: One array, usually with a row for each example.
    """

    _leading_fields = ("values",)

    def __init__(self, values: ArrayLike) -> None:
        if isinstance(values, dict):
            raise TypeError("`Collect` takes one array; got a dict. Use a `Collect` for each of its entries.")
        self.values = jnp.asarray(values)

    def merge(self, other: Self) -> Self:
        xp = _namespace([self, other])
        return self.from_fields(values=xp.concatenate([xp.atleast_1d(self.values), xp.atleast_1d(other.values)]))

    def compute(self) -> _Value:
        return self.values


class Confusion(_Vectorized):
    """A confusion matrix, which gives `accuracy`, `precision`, `recall` and `f1`.

    The last three are averaged over the classes that occur among the labels or the predictions.

    Args:
        predictions: Classes shaped like `labels`, or scores with one more axis.
        labels: The true classes.
        num_classes: Needed unless the predictions are scores or booleans.
        weights: A weight for each label.

    Attributes:
        matrix: Counts, with a row for each true class and a column for each predicted one.

    Example:
        >>> from jaxloop import metrics
        >>> confusion = metrics.Confusion([0, 1, 1, 1], [0, 0, 1, 1], num_classes=2)
        >>> confusion.matrix.tolist()
        [[1, 1], [0, 2]]
        >>> float(confusion.compute()["accuracy"])
        0.75
    """

    _leading_fields = ("matrix", "strays")

    def __init__(
        self,
        predictions: ArrayLike,
        labels: ArrayLike,
        num_classes: int | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> None:
        labels = jnp.asarray(labels)
        predictions, size = _predicted_classes(jnp.asarray(predictions), labels, num_classes)
        _, weights = _masked(self, labels, weights)
        counts = jnp.ones(labels.shape, jnp.int32) if weights is None else _at_least_32_bits(weights)
        rows = labels.astype(jnp.int32)
        columns = predictions.astype(jnp.int32)
        in_range = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
        whole = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
        cells = jnp.zeros((size, size), counts.dtype).at[rows, columns]
        self.matrix = cells.add(jnp.where(in_range, counts, 0), out_sharding=whole)
        self.strays = (~in_range & (counts != 0)).sum()

    def _value(self, xp: types.ModuleType) -> _Value:
        if xp is np and self.strays.any():
            raise ValueError(
                f"`Confusion` met {self.strays.sum()} labels or predictions outside 0 to "
                f"{self.matrix.shape[-1] - 1}. Raise `num_classes`, or give those rows a weight of zero."
            )
        hits = xp.diagonal(self.matrix, axis1=-2, axis2=-1)
        actual = self.matrix.sum(-1)
        predicted = self.matrix.sum(-2)
        classes_present = (actual + predicted > 0).sum(-1)

        def macro_average(numerator: _Array, denominator: _Array) -> _Array:
            by_class = _divide(xp, numerator, denominator, 0)
            return _divide(xp, by_class.sum(-1), classes_present, xp.nan)

        return {
            "accuracy": _divide(xp, hits.sum(-1), actual.sum(-1), xp.nan),
            "precision": macro_average(hits, predicted),
            "recall": macro_average(hits, actual),
            "f1": macro_average(2 * hits, actual + predicted),
        }


def is_metric(value: object) -> bool:
    """Whether a step's output is merged as a metric: a `Metric`, or anything else with `merge` and `compute`.

    Args:
        value: One output of a step.
    """
    return hasattr(value, "merge") and hasattr(value, "compute")


def merge_all(metrics: Sequence[_MetricLike]) -> _MetricLike:
    """Merges metrics in their order.

    Args:
        metrics: One or more metrics of one class.
    """
    if not metrics:
        raise ValueError("`merge_all` needs at least one metric; got none.")
    if len(metrics) <= 8:
        return functools.reduce(_merged, metrics)
    # By halves, a metric that keeps its values takes n log n instead of n squared.
    half = len(metrics) // 2
    return _merged(merge_all(metrics[:half]), merge_all(metrics[half:]))


def _merged(first: _MetricLike, second: _MetricLike) -> _MetricLike:
    merged = first.merge(second)
    if not is_metric(merged):
        raise TypeError(f"`{type(first).__name__}.merge` must return the merged metric; got {merged!r:.80}.")
    return merged


def _check_and_register(cls: type[Metric]) -> None:
    """Makes a class a pytree. This waits for its first instance, so that a decorator may register it instead."""
    missing = [f"`{name}`" for name in ("merge", "compute") if getattr(cls, name) is getattr(Metric, name)]
    if missing:
        raise TypeError(
            f"{cls.__name__} lacks {' and '.join(missing)}. A metric needs `merge(self, other)`, which returns the "
            "metric over the examples of both, and `compute(self)`, which returns its value."
        )

    def flatten(metric: Metric) -> tuple[list[tuple[object, object]], object]:
        fields = _fields_of(metric)
        others = sorted(fields.keys() - cls._leading_fields)
        static = {name: fields[name] for name in others if _is_static(fields[name])}
        names = (*cls._leading_fields, *(name for name in others if name not in static))
        children: list[tuple[object, object]] = [(jax.tree_util.GetAttrKey(name), fields[name]) for name in names]
        return children, (names, tuple(static.items()))

    def unflatten(layout: Any, children: Any) -> Metric:
        names, static = layout
        return cls.from_fields(**dict(zip(names, children, strict=True)), **dict(static))

    with contextlib.suppress(ValueError):  # It is registered already.
        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    _registered.add(cls)


def _fields_of(metric: Metric) -> dict[str, object]:
    if not dataclasses.is_dataclass(metric):
        return vars(metric)
    # With `slots=True`, the fields are not among `vars`.
    return vars(metric) | {field.name: getattr(metric, field.name) for field in dataclasses.fields(metric)}


def _is_static(value: object) -> bool:
    is_function = callable(value) and jax.tree_util.all_leaves([value])
    return is_function or isinstance(value, str | enum.Enum | np.dtype)


def _namespace(tree: object) -> types.ModuleType:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
    return jnp if is_traced else np


def _at_least_32_bits(values: jax.Array) -> jax.Array:
    if values.dtype.itemsize >= 4:
        return values.astype(values.dtype)  # This drops a weak type.
    return values.astype(jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else jnp.int32)


def _floating(values: ArrayLike) -> jax.Array:
    values = jnp.asarray(values)
    is_wide_enough = jnp.issubdtype(values.dtype, jnp.inexact) and values.dtype.itemsize >= 4
    return values if is_wide_enough else values.astype(float)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return -jnp.inf, jnp.inf


def _masked(metric: Metric, values: jax.Array, weights: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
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
    if jax.typeof(weights).sharding.spec != jax.typeof(values).sharding.spec:  # `where` needs one Explicit layout.
        weights += jnp.zeros_like(values, weights.dtype)
        values += jnp.zeros_like(weights, values.dtype)
    return jnp.where(weights != 0, values, jnp.zeros_like(values)), weights


def _predicted_classes(predictions: jax.Array, labels: jax.Array, num_classes: int | None) -> tuple[jax.Array, int]:
    """Returns the predictions as classes, and how many classes there are."""
    are_scores = predictions.ndim == labels.ndim + 1 and predictions.shape[-1] > 1
    if are_scores:
        num_classes = num_classes or predictions.shape[-1]
        predictions = predictions.argmax(-1)
    are_integers = predictions.dtype.kind in "biu" and labels.dtype.kind in "biu"
    if predictions.shape != labels.shape or not are_integers:
        raise ValueError(
            "`Confusion(predictions, labels)` needs integer labels, and either integer predictions of the "
            f"same shape or a score for each class; got {predictions.dtype}{list(predictions.shape)} and "
            f"{labels.dtype}{list(labels.shape)}."
        )
    if num_classes is None and predictions.dtype != bool:
        raise ValueError("`Confusion` needs `num_classes` when the predictions are classes, not scores.")
    return predictions, num_classes or 2


def _total_weight(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    return jnp.asarray(values.size, float) if weights is None else _floating(weights).sum()


def _divide(xp: types.ModuleType, numerator: _Array, denominator: _Array, if_empty: float) -> _Array:
    has_weight = denominator != 0
    return xp.where(has_weight, numerator / xp.where(has_weight, denominator, 1), if_empty)[()]
