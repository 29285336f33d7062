"""Shows averages and skips to user code as plain scalars, and gives them their types back afterwards.

Between a step and a loop, the mean of an array is an `Averaged`, which holds its weight, and a skip is a `Skipped`.
An overridden `run`, a hook or a wrapper gets real arrays instead, since no stand-in works with all of JAX: it would
fail in `lax.select`, and in a `lax.cond` whose other branch returns a number. What that code returns under the same
name has the same type and weight, whatever it did to the value. It does not see the `Parts`, which are put back too.
"""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed, metrics
from jaxloop._util import _tree
from jaxloop.outputs import PARTS, Averaged, Parts, Skipped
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
    """An output that user code was given as a plain scalar, or not at all."""

    name: str
    scalar: jax.Array | None
    typed: metrics.Mean | Skipped | Parts


def typed_entries(outputs: Nested) -> Output:
    """Returns the averages, the skips and the `Parts` by their flat names."""
    kinds = (ArrayMean, Averaged, Skipped, Parts)
    return {name: value for name, value in _entries(outputs) if isinstance(value, kinds)}


def as_scalars(outputs: Nested) -> Nested:
    """Returns the outputs as user code sees them."""
    if isinstance(outputs, dict) and PARTS in outputs:
        outputs = {name: value for name, value in outputs.items() if name != PARTS}
    return _map_entries(lambda name, value: _as_scalar(value), outputs)


def for_loops(outputs: Nested) -> Nested:
    """Drops the static weights, so that the outputs of batches of any size can be stacked."""

    def convert(name: str, value: object) -> object:
        if isinstance(value, ArrayMean):
            return Averaged.from_fields(total=value.total, weight=value.weight)
        return value

    return _map_entries(convert, outputs)


def pair_up(scalars: Nested, typed: Output) -> list[Shown]:
    """Returns the plain form of each typed output, beside that."""
    plain = dict(_entries(scalars))
    return [Shown(name, plain.get(name), value) for name, value in typed.items()]


def with_types(outputs: Nested, shown: Sequence[Shown]) -> Nested:
    """Gives the scalars that user code returned the types and weights of those that it was shown."""
    if not (shown and isinstance(outputs, dict)):
        return outputs
    by_name = {each.name: each.typed for each in shown if not isinstance(each.typed, Parts)}
    parts = [each.typed for each in shown if isinstance(each.typed, Parts)]

    def restore(name: str, value: Any) -> object:
        for each in shown:
            if each.scalar is value and value is not None:
                return each.typed  # Unchanged, though perhaps renamed.
        if name in by_name and _is_scalar(value):
            return _like(by_name[name], value)
        return value

    restored = _map_entries(restore, outputs)
    return {**restored, PARTS: parts[-1]} if parts else restored


def lost_averages(outputs: Nested, shown: Sequence[Shown], rows: set[int]) -> list[str]:
    """Returns the names of the averages whose weights user code has dropped. `rows` are those of the batch."""
    kept = typed_entries(outputs)
    lost = []
    for name, _, typed in shown:
        if not isinstance(typed, metrics.Mean):
            continue
        if name in kept or any(typed is value for value in kept.values()):
            continue
        if isinstance(typed, ArrayMean) and typed.size in rows:
            continue  # A mean over the rows has the weight that a plain scalar gets anyway.
        lost.append(name)
    return lost


def plain_scalars(outputs: Nested) -> list[str]:
    return [name for name, value in _entries(outputs) if _is_scalar(value)]


def without_values(shown: Sequence[Shown]) -> list[Shown]:
    """Returns what stays valid after the trace: the types and the static weights."""
    static = [each for each in shown if isinstance(each.typed, ArrayMean | Skipped | Parts)]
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
