"""Explains why a function is compiled again."""

from collections.abc import Mapping
from typing import Any

import jax
from absl import logging

from jaxloop._jaxpr._types import PyTree
from jaxloop._state._batches import RowAxis
from jaxloop._util import _settings, _tree

# A step may serve a few datasets, each with a short last batch of its own.
_MAX_SHORT_SIZES = 3
_MAX_LARGER_SIZES = 8
# Begins the key under which a signature holds an argument's tree structure. No path begins with it.
_STRUCTURE = "\0"

Signature = dict[str, str]
"""A description of each thing that a compilation depends on, by its path."""


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of an array or a number, without a sharding or a weak type."""
    kind = leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def signature(traced: Mapping[str, PyTree], static: Mapping[str, object] | None = None) -> Signature:
    """Describes a call, given its traced and its static arguments by name."""
    described = {}
    for name, tree in traced.items():
        for path, leaf in _tree.named_leaves(tree):
            described[_tree.under(name, path)] = _describe(leaf)
    for name, value in (static or {}).items():
        described[name] = repr(value)
    for name, tree in traced.items():
        described[_STRUCTURE + name] = str(hash(jax.tree.structure(tree)))
    return described


def changes(old: Signature, new: Signature) -> list[str]:
    """Says how two signatures differ. A change of structure is named only if no leaf explains it."""
    leaf_changes = _tree.changes(_without_structures(old), _without_structures(new))
    if leaf_changes:
        return leaf_changes
    changed = [key for key in new if key.startswith(_STRUCTURE) and old.get(key) != new[key]]
    return [f"a container or a static field of {key.removeprefix(_STRUCTURE)} changed" for key in changed]


def _without_structures(described: Signature) -> Signature:
    return {key: text for key, text in described.items() if not key.startswith(_STRUCTURE)}


def _describe(leaf: Any) -> str:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    text = _tree.describe(kind)
    if kind.weak_type:
        text = f"weak {text}"
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return text
    sharding = leaf.sharding
    if hasattr(sharding, "mesh"):
        return f"{text} sharded {tuple(sharding.spec)} over {dict(sharding.mesh.shape)}"
    devices = ", ".join(sorted(map(str, sharding.device_set)))
    return f"{text} on {devices}"


class Compilations:
    """Logs each compilation of one function, with its reason.

    Args:
        name: What the log calls the function.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._count = 0
        self._last: Signature | None = None
        self._changes: list[str] = []

    def begin(self, now: Signature) -> None:
        """Notes what has changed since the last compilation."""
        if self._last is not None:
            self._changes = changes(self._last, now)
        self._last = now

    def log(self, seconds: float) -> None:
        """Logs the compilation that has just ended."""
        self._count += 1
        reason = f", because {_tree.some(self._changes)}" if self._changes else ""
        logging.warning("%s was compiled in %.2f s (compilation %d)%s.", self.name, seconds, self._count, reason)


class RecompileNotice:
    """Sees the arguments of each trace of a step, and warns the first time that they change unexpectedly.

    Args:
        name: What the warning calls the step.

    Attributes:
        first: The shapes of the first state and batch.
    """

    def __init__(self, name: str) -> None:
        self.first: tuple[PyTree, PyTree] | None = None
        self._compilations = Compilations(name)
        self._short_sizes: set[int] = set()
        self._larger_sizes: set[int] = set()
        self._has_warned = False

    def see(self, state: PyTree, batch: PyTree, row_axis: RowAxis) -> None:
        """Notes the arguments of a trace."""
        state = jax.tree.map(shape_of, state)
        batch = jax.tree.map(shape_of, batch)
        if _settings.is_set("JAXLOOP_LOG_COMPILES"):
            self._compilations.begin(_step_signature(state, batch))
        if self.first is None:
            self.first = (state, batch)
            return
        if self._has_warned:
            return
        first_state, first_batch = self.first
        if self._has_expected_rows(first_batch, batch, row_axis):
            batch = first_batch
        unexpected = changes(_step_signature(first_state, first_batch), _step_signature(state, batch))
        if unexpected:
            self._has_warned = True
            logging.warning(
                "%s is being compiled again, because %s. Every new shape or dtype costs a compilation: "
                "pad or bucket to a few of them.",
                self._compilations.name,
                _tree.some(unexpected),
            )

    def compiled(self, seconds: float) -> None:
        """Logs a compilation, if `JAXLOOP_LOG_COMPILES` asks for that."""
        if _settings.is_set("JAXLOOP_LOG_COMPILES"):
            self._compilations.log(seconds)

    def _has_expected_rows(self, first: PyTree, batch: PyTree, row_axis: RowAxis) -> bool:
        """An epoch's last batch may be short, and the batch size may follow a schedule."""
        if not _tree.same_structure(first, batch):
            return False
        pairs = zip(_tree.named_leaves(first), jax.tree.leaves(batch), strict=True)
        changed = [(old, new, row_axis(path, old) or 0) for (path, old), new in pairs if old != new]
        if not all(_only_has_other_rows(*each) for each in changed):
            return False
        for old, new, axis in changed:
            sizes = self._short_sizes if new.shape[axis] < old.shape[axis] else self._larger_sizes
            sizes.add(new.shape[axis])
        return len(self._short_sizes) <= _MAX_SHORT_SIZES and len(self._larger_sizes) <= _MAX_LARGER_SIZES


def _step_signature(state: PyTree, batch: PyTree) -> Signature:
    return signature({"state": state, "batch": batch})


def _only_has_other_rows(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct, axis: int) -> bool:
    if not old.shape or (new.ndim, new.dtype) != (old.ndim, old.dtype):
        return False
    return all(new.shape[i] == old.shape[i] for i in range(old.ndim) if i != axis)
