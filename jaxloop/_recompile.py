"""Explains why a step is compiled again."""

from typing import Any

import jax
from absl import logging

from jaxloop import _tree

# A step may serve a few datasets, each with a short last batch of its own.
_SHORT_SIZES = 3


class RecompileNotice:
    """Sees the arguments of each trace, and warns the first time that they changed unexpectedly."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: tuple[Any, Any] | None = None
        self._short: set[int] = set()
        self._said = False

    def see(self, state: Any, batch: Any) -> None:
        state, batch = jax.tree.map(shape_of, (state, batch))
        if self._first is None:
            self._first = state, batch
        if self._said:
            return
        changes = _tree.differences("state", self._first[0], state)
        if not self._is_short(self._first[1], batch):
            changes += _tree.differences("batch", self._first[1], batch)
        if changes:
            self._said = True
            logging.warning(
                "%s is being compiled again, because %s. Every new shape or dtype costs a compilation: "
                "pad or bucket to a few of them.",
                self._name,
                _tree.some(changes),
            )

    def _is_short(self, first: Any, batch: Any) -> bool:
        if not _tree.same_structure(first, batch):
            return False
        pairs = [pair for pair in zip(*map(jax.tree.leaves, (first, batch)), strict=True) if pair[0] != pair[1]]
        if not all(a.dtype == b.dtype and a.shape[1:] == b.shape[1:] and () < b.shape < a.shape for a, b in pairs):
            return False
        self._short.update(b.shape[0] for _, b in pairs)
        return len(self._short) <= _SHORT_SIZES


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)
