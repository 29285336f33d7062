"""The immutable trees in which `jaxloop.nn` modules keep their weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxloop._util import _tree

STATISTICS = "batch_stats"


@jax.tree_util.register_pytree_with_keys_class
class Params:
    """Weights that are read by attribute or by key. It has no methods, so that any name is free for a weight."""

    __slots__ = ("_entries",)
    _entries: dict[str, Any]

    def __init__(self, entries: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_entries", dict(sorted(entries.items())))

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._entries:
            known = "" if name.startswith("_") else f" There are: {', '.join(self._entries) or 'none'}."
            raise AttributeError(f"These weights have no {name!r}.{known}")
        return self._entries[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Weights are immutable. Make new ones, with `jax.tree.map` for example.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __dir__(self) -> list[str]:
        return list(self._entries)

    def __reduce__(self) -> Any:
        return Params, (self._entries,)

    def __repr__(self) -> str:
        shown = (f"{k}={_tree.describe(x) if hasattr(x, 'shape') else repr(x)}" for k, x in self._entries.items())
        return f"Params({', '.join(shown)})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self._entries.items()], tuple(self._entries)

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "Params":
        return cls(dict(zip(names, children, strict=True)))


def frozen(tree: Any) -> Any:
    return Params({name: frozen(x) for name, x in tree.items()}) if isinstance(tree, Mapping) else tree


def thawed(tree: Any) -> Any:
    return {name: thawed(tree[name]) for name in tree} if isinstance(tree, Params | Mapping) else tree


def split(tree: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the trained weights, and apart from them the statistics of the Flax layers among them."""
    if not isinstance(tree, Params):
        return tree, {}
    parts = {name: split(tree[name]) for name in tree if name != STATISTICS}
    statistics = {name: found for name, (_, found) in parts.items() if found}
    if STATISTICS in tree._entries:
        statistics[STATISTICS] = thawed(tree[STATISTICS])
    return Params({name: weights for name, (weights, _) in parts.items()}), statistics


def joined(weights: Any, statistics: Mapping[str, Any]) -> Any:
    """Undoes `split`."""
    if not statistics:
        return weights
    found = {name: frozen(x) if name == STATISTICS else joined(weights[name], x) for name, x in statistics.items()}
    return Params({**weights._entries, **found})
