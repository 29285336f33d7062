"""The immutable trees in which `jaxloop.nn` modules keep their weights."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax

from jaxloop._util import _tree
from jaxloop.types import PyTree

BATCH_STATS = "batch_stats"


@jax.tree_util.register_pytree_with_keys_class
class Params:
    """Weights that are read by attribute or by key. It has no methods, so that any name is free for a weight."""

    __slots__ = ("_entries",)
    _entries: dict[str, PyTree]

    def __init__(self, entries: Mapping[str, PyTree]) -> None:
        object.__setattr__(self, "_entries", dict(sorted(entries.items())))

    def __getitem__(self, name: str) -> PyTree:
        return self._entries[name]

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("_"):
            raise AttributeError(f"These weights have no {name!r}.")
        if name not in self._entries:
            raise AttributeError(f"These weights have no {name!r}. There are: {', '.join(self._entries) or 'none'}.")
        return self._entries[name]

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Weights are immutable. Make new ones, with `jax.tree.map` for example.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __dir__(self) -> list[str]:
        return list(self._entries)

    def __reduce__(self) -> tuple[type["Params"], tuple[dict[str, PyTree]]]:
        return Params, (self._entries,)

    def __repr__(self) -> str:
        shown = []
        for name, value in self._entries.items():
            text = _tree.describe(value) if hasattr(value, "shape") else repr(value)
            shown.append(f"{name}={text}")
        return f"Params({', '.join(shown)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[str, ...]]:
        children = [(jax.tree_util.DictKey(name), value) for name, value in self._entries.items()]
        return children, tuple(self._entries)

    @classmethod
    def tree_unflatten(cls, names: Iterable[str], children: Iterable[PyTree]) -> "Params":
        return cls(dict(zip(names, children, strict=True)))


def from_dicts(tree: PyTree) -> PyTree:
    """Turns nested mappings into `Params`."""
    if not isinstance(tree, Mapping):
        return tree
    return Params({name: from_dicts(value) for name, value in tree.items()})


def to_dicts(tree: PyTree) -> PyTree:
    """Turns nested `Params` into dicts."""
    if not isinstance(tree, Params | Mapping):
        return tree
    return {name: to_dicts(tree[name]) for name in tree}


def split_stats(tree: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """Returns the trained weights, and apart from them the statistics of the Flax layers among them."""
    if not isinstance(tree, Params):
        return tree, {}
    weights = {}
    stats = {}
    for name in tree:
        if name == BATCH_STATS:
            stats[name] = to_dicts(tree[name])
            continue
        weights[name], child_stats = split_stats(tree[name])
        if child_stats:
            stats[name] = child_stats
    return Params(weights), stats


def join_stats(weights: PyTree, stats: Mapping[str, PyTree]) -> PyTree:
    """Undoes `split_stats`."""
    if not stats:
        return weights
    entries = dict(weights._entries)
    for name, child_stats in stats.items():
        if name == BATCH_STATS:
            entries[name] = from_dicts(child_stats)
        else:
            entries[name] = join_stats(weights[name], child_stats)
    return Params(entries)
