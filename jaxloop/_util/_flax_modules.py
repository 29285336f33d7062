"""Lets Flax modules, which change in place, go through a harvest's trace."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen
import jax


class ModuleTracker:
    """Finds the modules among a call's arguments, in its function, and in what that closes over."""

    def __init__(self) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._scopes: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._setters: list[Callable[[Any], None]] = []

    def entered(self, node: Any, depth: int = 4) -> Any:
        """Returns `node`, with copies of NNX modules that the current trace may change."""
        if self._nnx and isinstance(node, self._nnx.Module | self._nnx.Rngs):
            return self._copy(node)
        if isinstance(node, flax.linen.Module) and node.scope is not None:
            root = node.scope.root
            self._scopes.setdefault(id(root), (root, {path: held[name] for path, held, name in _slots(root)}))
        parts, rebuilt = _taken_apart(node) if depth else ([], None)
        new = [self.entered(part, depth - 1) for part in parts]
        return rebuilt(new) if rebuilt and any(a is not b for a, b in zip(new, parts, strict=True)) else node

    def changes(self) -> list[Any]:
        """Returns the values that the call has written."""
        found = []
        for root, before in self._scopes.values():
            for path, held, name in _slots(root):
                if before.get(path) is not held[name]:
                    found.append((functools.partial(held.__setitem__, name), held[name]))
        for old, new in self._copies.values():
            if isinstance(old, self._nnx.Variable) and _differ(new.get_raw_value(), old.get_raw_value()):
                found.append((old.set_raw_value, new.get_raw_value()))
        self._setters = [setter for setter, _ in found]
        return [value for _, value in found]

    def write_back(self, values: list[Any]) -> None:
        for setter, value in zip(self._setters, values, strict=True):
            setter(value)

    def _copy(self, module: Any) -> Any:
        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, self._nnx.Variable):
                return leaf
            return self._copies.setdefault(id(leaf), (leaf, leaf.copy()))[1]

        graph, state = self._nnx.split(module)
        return self._nnx.merge(graph, jax.tree.map(copy, state, is_leaf=lambda x: isinstance(x, self._nnx.Variable)))


def _differ(one: Any, other: Any) -> bool:
    return list(map(id, jax.tree.leaves(one))) != list(map(id, jax.tree.leaves(other)))


def _slots(root: Any) -> Iterator[tuple[tuple[str, ...], Any, str]]:
    def within(path: tuple[str, ...], held: Any) -> Iterator[Any]:
        for name, value in held.items():
            yield from within((*path, name), value) if isinstance(value, Mapping) else [((*path, name), held, name)]

    return within((), root.mutable_variables())


def _taken_apart(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any] | None]:
    if type(node) in (tuple, list):
        return list(node), type(node)
    if type(node) is dict:
        return list(node.values()), lambda parts: dict(zip(node, parts, strict=True))
    if isinstance(node, types.MethodType):
        return [node.__self__], lambda parts: types.MethodType(node.__func__, parts[0])
    if type(node) is functools.partial:
        return [node.func, node.args, node.keywords], lambda parts: functools.partial(parts[0], *parts[1], **parts[2])
    if not isinstance(node, types.FunctionType):
        return [], None
    cells, names = node.__closure__ or (), [x for x in node.__code__.co_names if _is_module(node.__globals__.get(x))]
    contents = [None if _is_empty(cell) else cell.cell_contents for cell in cells]

    def rebuilt(parts: list[Any]) -> Any:
        own = (
            cell if new is old else types.CellType(new) for cell, old, new in zip(cells, contents, parts, strict=False)
        )
        scope = (
            {**node.__globals__, **dict(zip(names, parts[len(cells) :], strict=True))} if names else node.__globals__
        )
        function = types.FunctionType(node.__code__, scope, node.__name__, node.__defaults__, tuple(own))
        function.__kwdefaults__ = node.__kwdefaults__
        return function

    return [*contents, *map(node.__globals__.get, names)], rebuilt


def _is_module(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, flax.linen.Module) or bool(nnx and isinstance(value, nnx.Module))


def _is_empty(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False
