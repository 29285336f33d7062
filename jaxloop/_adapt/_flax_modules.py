"""Lets Flax modules, which change in place, go through a trace that they were not made in."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.core
import flax.linen
import jax

_Path = tuple[str, ...]
_Rebuild = Callable[[list[Any]], Any]
"""Makes an object like one that was taken apart, from new parts."""


class _LinenVariable(NamedTuple):
    """One entry in the nested dicts of a Linen scope."""

    path: _Path
    holder: dict[str, Any]
    value: Any


class ModuleTracker:
    """Finds the modules that a call can reach, and carries what the call writes to them out of the trace.

    Inside the trace, pass the function and its arguments through `track`, make the call, and return `changes()`.
    Outside, give the computed values to `write_back`.
    """

    def __init__(self) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        # Both are keyed by `id`, like the memo of `copy.deepcopy`, so that what was shared stays shared.
        self._nnx_copies: dict[int, tuple[Any, Any]] = {}
        self._linen_snapshots: dict[int, tuple[flax.core.Scope, dict[_Path, Any]]] = {}
        self._setters: list[Callable[[Any], None]] = []

    def track(self, node: Any, depth: int = 4) -> Any:
        """Returns `node`, with copies of NNX modules that the current trace may change.

        Args:
            node: A module, a container, or a function, which is searched for the modules that it refers to.
            depth: How many levels to search.
        """
        if self._nnx and isinstance(node, self._nnx.Module | self._nnx.Rngs):
            return self._copy_nnx_module(node)
        if isinstance(node, flax.linen.Module) and node.scope is not None:
            self._snapshot_linen_scope(node.scope.root)
        if depth == 0:
            return node
        parts, rebuild = _take_apart(node)
        tracked = [self.track(part, depth - 1) for part in parts]
        if all(new is old for new, old in zip(tracked, parts, strict=True)):
            return node
        return rebuild(tracked)

    def changes(self) -> list[Any]:
        """Returns the values that the call has written."""
        values = []
        self._setters = []
        for scope, before in self._linen_snapshots.values():
            for variable in _linen_variables(scope.mutable_variables()):
                if before.get(variable.path) is not variable.value:
                    self._setters.append(functools.partial(variable.holder.__setitem__, variable.path[-1]))
                    values.append(variable.value)
        for original, copy in self._nnx_copies.values():
            if not _has_same_leaves(copy.get_raw_value(), original.get_raw_value()):
                self._setters.append(original.set_raw_value)
                values.append(copy.get_raw_value())
        return values

    def write_back(self, values: list[Any]) -> None:
        """Puts a value for each of `changes()` into the user's modules."""
        for setter, value in zip(self._setters, values, strict=True):
            setter(value)

    def _snapshot_linen_scope(self, scope: flax.core.Scope) -> None:
        values = {variable.path: variable.value for variable in _linen_variables(scope.mutable_variables())}
        self._linen_snapshots.setdefault(id(scope), (scope, values))

    def _copy_nnx_module(self, module: Any) -> Any:
        def is_variable(node: Any) -> bool:
            return isinstance(node, self._nnx.Variable)

        def copy_once(node: Any) -> Any:
            if not is_variable(node):
                return node
            _, copy = self._nnx_copies.setdefault(id(node), (node, node.copy()))
            return copy

        graph, state = self._nnx.split(module)
        return self._nnx.merge(graph, jax.tree.map(copy_once, state, is_leaf=is_variable))


def _has_same_leaves(one: Any, other: Any) -> bool:
    leaves = jax.tree.leaves(one)
    other_leaves = jax.tree.leaves(other)
    return len(leaves) == len(other_leaves) and all(a is b for a, b in zip(leaves, other_leaves, strict=True))


def _linen_variables(holder: Any, prefix: _Path = ()) -> Iterator[_LinenVariable]:
    for name, value in holder.items():
        path = (*prefix, name)
        if isinstance(value, Mapping):
            yield from _linen_variables(value, path)
        else:
            yield _LinenVariable(path, holder, value)


def _take_apart(node: Any) -> tuple[list[Any], _Rebuild]:
    if type(node) in (tuple, list):
        return list(node), type(node)
    if type(node) is dict:
        return list(node.values()), lambda parts: dict(zip(node, parts, strict=True))
    if isinstance(node, types.MethodType):
        return [node.__self__], lambda parts: types.MethodType(node.__func__, parts[0])
    if type(node) is functools.partial:
        return [node.func, node.args, node.keywords], _rebuild_partial
    if isinstance(node, types.FunctionType):
        return _take_function_apart(node)
    return [], lambda parts: node


def _rebuild_partial(parts: list[Any]) -> Callable[..., Any]:
    function, args, kwargs = parts
    return functools.partial(function, *args, **kwargs)


def _take_function_apart(function: types.FunctionType) -> tuple[list[Any], _Rebuild]:
    """A function's parts are the variables that it closes over, and the global modules that it names."""
    cells = function.__closure__ or ()
    captured = [_contents(cell) for cell in cells]
    global_names = [name for name in function.__code__.co_names if _is_module(function.__globals__.get(name))]
    global_modules = [function.__globals__[name] for name in global_names]

    def rebuild(parts: list[Any]) -> types.FunctionType:
        closure = []
        for cell, old, new in zip(cells, captured, parts[: len(cells)], strict=True):
            # An unchanged cell stays shared, so that `nonlocal` still works.
            closure.append(cell if new is old else types.CellType(new))
        namespace = function.__globals__
        if global_names:
            namespace = {**namespace, **dict(zip(global_names, parts[len(cells) :], strict=True))}
        copy = types.FunctionType(
            function.__code__, namespace, function.__name__, function.__defaults__, tuple(closure)
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    return [*captured, *global_modules], rebuild


def _is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, flax.linen.Module) or (nnx is not None and isinstance(value, nnx.Module))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
