"""Shows averages and skips to user code as plain scalars, and gives them their types back afterwards.

Between a step and a loop, the mean of an array is an `Averaged`, which holds its weight, and a skip is a `Skipped`.
An overridden `run`, a hook or a wrapper gets real arrays instead, since no stand-in works with all of JAX: it would
fail in `lax.select`, and in a `lax.cond` whose other branch returns a number. What that code returns under the same
name has the same type and weight, whatever it did to the value.
"""

import contextlib
import contextvars
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from jaxloop import distributed, metrics
from jaxloop._adapt import _results
from jaxloop._util import _tree
from jaxloop.outputs import Averaged, Skipped
from jaxloop.types import Batch, Output, State

StepFn: TypeAlias = Callable[[State, Batch], tuple[State, Any]]
# A step's outputs as it returned them: usually a dict, which may hold further dicts.
Nested: TypeAlias = Any


@jax.tree_util.register_pytree_node_class
class ArrayMean(metrics.Mean):
    """An `Averaged` inside a step. Its weight is also static, and so can be read outside any transformation."""

    def __init__(self, values: jax.Array) -> None:
        super().__init__(values)
        self.size = jnp.size(values)

    def tree_flatten(self) -> tuple[tuple[jax.Array, jax.Array], int]:
        return (self.total, self.weight), self.size

    @classmethod
    def tree_unflatten(cls, size: int, leaves: Sequence[jax.Array]) -> Self:
        total, weight = leaves
        return cls.from_fields(total=total, weight=weight, size=size)


class Shown(NamedTuple):
    """An output that user code was given as a plain scalar."""

    name: str
    scalar: jax.Array | None
    typed: metrics.Mean | Skipped


_shown: contextvars.ContextVar[list[Shown] | None] = contextvars.ContextVar("shown", default=None)


def typed_entries(outputs: Nested) -> Output:
    """Returns the averages and skips by their flat names."""
    return {name: value for name, value in _entries(outputs) if isinstance(value, ArrayMean | Averaged | Skipped)}


def as_scalars(outputs: Nested) -> Nested:
    return _map_entries(lambda name, value: _as_scalar(value), outputs)


def shown_as_scalars(outputs: Nested) -> Nested:
    """Returns what a public `run` gives its caller, and announces that."""
    scalars = as_scalars(outputs)
    announce(pair_up(scalars, typed_entries(outputs)))
    return scalars


def for_loops(outputs: Nested) -> Nested:
    """Drops the static weights, so that the outputs of batches of any size can be stacked."""

    def convert(name: str, value: object) -> object:
        if isinstance(value, ArrayMean):
            return Averaged.from_fields(total=value.total, weight=value.weight)
        return value

    return _map_entries(convert, outputs)


def pair_up(scalars: Nested, typed: Output) -> list[Shown]:
    """Returns the plain form of each typed output, beside that."""
    return [Shown(name, value, typed[name]) for name, value in _entries(scalars) if name in typed]


def announce(shown: Sequence[Shown]) -> None:
    """Tells the step or the loop that runs the caller, if there is one, what the caller is being given."""
    listener = _shown.get()
    if listener is not None:
        listener.extend(shown)


def with_types(outputs: Nested, shown: Sequence[Shown]) -> Nested:
    """Gives the scalars that user code returned the types and weights of those that it was shown."""
    by_name = {each.name: each.typed for each in shown}

    def restore(name: str, value: Any) -> object:
        for each in shown:
            if each.scalar is value and value is not None:
                return each.typed  # Unchanged, though perhaps renamed.
        if name in by_name and _is_scalar(value):
            return _like(by_name[name], value)
        return value

    return _map_entries(restore, outputs) if shown else outputs


def call_on_host(fn: StepFn, state: State, batch: Batch) -> tuple[State, Nested]:
    """Calls a function that no step compiles. The outputs of the steps that it calls keep their types."""
    with _listening() as shown:
        state, outputs = _results.pair(fn(state, batch), "A step", "(state, outputs)")
    # What is traced inside would be announced in the first call only.
    concrete = [each for each in shown if not isinstance(each.scalar, jax.core.Tracer)]
    return state, with_types(outputs, concrete)


class TypeKeeper:
    """Traces one step's own code, so that the outputs which it takes from `Step.run` keep their types."""

    def __init__(self) -> None:
        self._by_shapes: dict[tuple[object, ...], list[Shown]] = {}
        self._has_warned = False

    def run(self, fn: StepFn, state: State, batch: Batch) -> tuple[State, Nested]:
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch))
        with _listening() as shown:
            state, outputs = _results.pair(fn(state, batch), "A step", "(state, outputs)")
        if shown:
            self._by_shapes[shapes] = _without_values(shown)
        else:
            # An inner `jax.jit` does not run `Step.run` again for shapes that it has seen.
            shown = self._by_shapes.get(shapes, [])
        outputs = with_types(outputs, shown)
        self._warn_of_lost_weights(outputs, shown, rows={shape[0] for shape in shapes if shape})
        return state, outputs

    def _warn_of_lost_weights(self, outputs: Nested, shown: Sequence[Shown], rows: set[int]) -> None:
        if self._has_warned:
            return
        kept = typed_entries(outputs)
        lost = [
            each.name
            for each in shown
            if each.name not in kept
            and not any(each.typed is value for value in kept.values())
            and isinstance(each.typed, metrics.Mean)
            # A mean over the rows has the weight that a plain scalar gets anyway.
            and not (isinstance(each.typed, ArrayMean) and each.typed.size in rows)
        ]
        plain = [name for name, value in _entries(outputs) if _is_scalar(value)]
        if lost and plain:
            self._has_warned = True
            logging.warning(
                "The step does not return the averages %s under those names, so their weights are lost: its scalars "
                "%s are averaged over examples, not over elements. If one was made from such an average, keep the "
                "name, or return a `metrics.Mean` from `loss_fn`.",
                lost,
                plain,
            )


@contextlib.contextmanager
def _listening() -> Iterator[list[Shown]]:
    shown: list[Shown] = []
    token = _shown.set(shown)
    try:
        yield shown
    finally:
        _shown.reset(token)


def _without_values(shown: Sequence[Shown]) -> list[Shown]:
    """Returns what stays valid after the trace: the types and the static weights."""
    static = [each for each in shown if isinstance(each.typed, ArrayMean | Skipped)]
    return [Shown(each.name, None, jax.tree.map(lambda _: 0, each.typed)) for each in static]


def _as_scalar(value: object) -> object:
    if isinstance(value, Skipped):
        return value.total
    if isinstance(value, ArrayMean | Averaged):
        # `compute` would move a value that is not traced to the host.
        has_weight = value.weight != 0
        return jnp.where(has_weight, value.total / jnp.where(has_weight, value.weight, 1), jnp.nan)
    return value


def _like(typed: metrics.Mean | Skipped, scalar: Any) -> object:
    """Returns `scalar` with the type and the weight of `typed`."""
    is_on_device = isinstance(scalar, jax.Array)
    if isinstance(typed, Skipped):
        return Skipped(scalar) if is_on_device else Skipped.from_fields(total=int(scalar), estimate=float(scalar))
    weight = float(typed.size) if isinstance(typed, ArrayMean) else typed.weight
    if isinstance(weight, jax.core.Tracer):
        return scalar  # It may belong to an inner transformation, which has ended.
    if is_on_device:
        return Averaged(scalar, weight)
    on_host = np.asarray(distributed.to_host(weight), float)
    return Averaged.from_fields(total=np.where(on_host != 0, scalar, 0) * on_host, weight=on_host)


def _is_scalar(value: Any) -> bool:
    if _tree.is_array(value):
        return bool(value.ndim == 0 and (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool))
    return isinstance(value, numbers.Real)


def _entries(outputs: Nested, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(outputs, dict):
        for key, value in outputs.items():
            if isinstance(value, dict):
                yield from _entries(value, f"{prefix}{key}/")
            else:
                yield f"{prefix}{key}", value


def _map_entries(fn: Callable[[str, Any], object], outputs: Nested, prefix: str = "") -> Nested:
    """Applies `fn` to each flat name and value. A dict in which nothing changes is returned as it is."""
    if not isinstance(outputs, dict):
        return outputs
    mapped = {}
    for key, value in outputs.items():
        if isinstance(value, dict):
            mapped[key] = _map_entries(fn, value, f"{prefix}{key}/")
        else:
            mapped[key] = fn(f"{prefix}{key}", value)
    is_unchanged = all(mapped[key] is value for key, value in outputs.items())
    return outputs if is_unchanged else mapped
