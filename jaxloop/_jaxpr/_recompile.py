"""Explains why a function is compiled again."""

from typing import Any

import jax
from absl import logging

from jaxloop._util import _settings, _tree

# A step may serve a few datasets, each with a short last batch of its own.
_SHORT_SIZES = 3

Signature = dict[str, str]


def signature(traced: dict[str, Any], static: dict[str, Any] | None = None) -> Signature:
    """Describes, by path, all that a compilation depends on."""
    found = {
        _tree.under(name, path): _described(x) for name, tree in traced.items() for path, x in _tree.named_leaves(tree)
    }
    found |= {name: repr(value) for name, value in (static or {}).items()}
    return found | {f"\0{name}": f"{hash(jax.tree.structure(tree))}" for name, tree in traced.items()}


def changes(old: Signature, new: Signature) -> list[str]:
    found = _tree.changes(*({path: x for path, x in one.items() if path[0] != "\0"} for one in (old, new)))
    others = [path[1:] for path in new if path[0] == "\0" and old.get(path) != new[path]]
    return found or [f"a container or a static field of {name} changed" for name in others]


def _described(leaf: Any) -> str:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    text = ("weak " if kind.weak_type else "") + _tree.describe(kind)
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return text
    if not hasattr(sharding := leaf.sharding, "mesh"):
        return f"{text} on {', '.join(sorted(map(str, sharding.device_set)))}"
    return f"{text} sharded {tuple(sharding.spec)} over {dict(sharding.mesh.shape)}"


class Compilations:
    """Follows the compilations of one function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._count = 0
        self._last: Signature | None = None
        self._changes: list[str] = []

    def begin(self, now: Signature) -> None:
        """Notes what has changed since the last."""
        self._changes, self._last = [] if self._last is None else changes(self._last, now), now

    def log(self, seconds: float) -> None:
        self._count += 1
        reason = f", because {_tree.some(self._changes)}" if self._changes else ""
        logging.warning("%s was compiled in %.2f s (compilation %d)%s.", self.name, seconds, self._count, reason)


class RecompileNotice:
    """Sees the arguments of each trace of a step, and warns the first time that they changed unexpectedly.

    Attributes:
        first: The shapes of the first state and batch.
    """

    def __init__(self, name: str) -> None:
        self._compilations = Compilations(name)
        self.first: tuple[Any, Any] | None = None
        self._short: set[int] = set()
        self._said = False

    def see(self, state: Any, batch: Any) -> None:
        state, batch = jax.tree.map(shape_of, (state, batch))
        self.first = self.first or (state, batch)
        if _settings.is_set("JAXLOOP_LOG_COMPILES"):
            self._compilations.begin(signature({"state": state, "batch": batch}))
        if self._said or self.first[0] is state:
            return
        usual = self.first[1] if self._is_short(self.first[1], batch) else batch
        before, now = (
            signature({"state": self.first[0], "batch": self.first[1]}),
            signature({"state": state, "batch": usual}),
        )
        if found := changes(before, now):
            self._said = True
            logging.warning(
                "%s is being compiled again, because %s. Every new shape or dtype costs a compilation: "
                "pad or bucket to a few of them.",
                self._compilations.name,
                _tree.some(found),
            )

    def compiled(self, seconds: float) -> None:
        if _settings.is_set("JAXLOOP_LOG_COMPILES"):
            self._compilations.log(seconds)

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
