"""One run of a `jaxloop.nn` module, in which each weight is found again by the order of the calls."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as core

from jaxloop.models._params import Params

_current: contextvars.ContextVar["Run | None"] = contextvars.ContextVar("run", default=None)
_Slot = tuple[str, int]
"""A name, and how many calls of that name came before."""


class Node:
    """The weights of one module. Without a `source` they are being made.

    Attributes:
        written: Entries that were made or replaced outside the slots: a Flax layer's, or a wrapper's.
    """

    def __init__(self, source: Any, parent: "Node | None" = None, slot: _Slot = ("", 0)) -> None:
        self.source, self.parent, self.slot = source, parent, slot
        self.children: dict[_Slot, Any] = {}
        self.written: dict[str, Any] = {}

    def name_of(self, slot: _Slot) -> str:
        name, index = slot
        alone = (name, 1) not in self.children if self.source is None else f"{name}0" not in self.source
        return name if alone and not index else f"{name}{index}"

    def path(self) -> list[str]:
        """The names below the outermost module."""
        return [*self.parent.path(), self.parent.name_of(self.slot)] if self.parent and self.parent.parent else []

    def tree(self) -> Params:
        found = {self.name_of(s): x.tree() if isinstance(x, Node) else x for s, x in self.children.items()}
        if len(found) < len(self.children) or (self.source is None and any(f"{n}0" in found for n in found)):
            raise ValueError(f"The names {sorted({n for n, _ in self.children})} clash once numbered. Rename one.")
        old = {} if self.source is None else {name: self.source[name] for name in self.source}
        return Params({**old, **{k: x for k, x in found.items() if self.source is None or k in old}, **self.written})


@dataclasses.dataclass
class _Call:
    node: Node
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    called: set[Any] = dataclasses.field(default_factory=set)

    def next_slot(self, name: str) -> _Slot:
        self.counts[name] += 1
        return name, self.counts[name] - 1


@dataclasses.dataclass(kw_only=True)
class Run:
    """What the modules of one outermost call share.

    Attributes:
        key: The source of new weights and of random keys.
        train: Whether dropout and BatchNorm are in train mode.
        reuse: Weights to take over, by module.
        creates: Whether new weights may be made.
        penalties: By the wrapper that they come from.
        is_nested: Whether a module ran under a transformation that began within this run.
    """

    key: Any
    train: bool = False
    reuse: dict[Any, Any] = dataclasses.field(default_factory=dict)
    creates: bool = False
    penalties: dict[Any, Any] = dataclasses.field(default_factory=dict)
    is_nested: bool = False
    trace: Any = dataclasses.field(default_factory=lambda: _trace())
    nodes: dict[Any, Node] = dataclasses.field(default_factory=dict)
    calls: list[_Call] = dataclasses.field(default_factory=list)
    drawn: int = 0

    @contextlib.contextmanager
    def active(self, name: str, params: Any, isolated: bool) -> Iterator[Node]:
        """Yields the node above the outermost module, whose weights are `params` or are to be made."""
        token, top = _current.set(self), Node(None if params is None else {name: params})
        self.calls.append(_Call(top))
        try:
            # JAX reuses the trace of a function that it has seen, and with it the weights of an earlier run.
            with _isolation()(object()) if isolated else contextlib.nullcontext():
                yield top
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def calling(self, module: Any, name: str) -> Iterator[Node]:
        """Yields a module's node: the same for every call of one module object."""
        call, node = self.calls[-1], self.nodes.get(module)
        self.is_nested |= not self.is_outermost()
        if module not in call.called and (node is None or node.parent is call.node):
            parent, slot = call.node, call.next_slot(name)
            if slot not in parent.children:
                source = self.reuse.get(module) if parent.source is None else _child(parent, slot)
                parent.children[slot] = Node(source, parent, slot)
            node = self.nodes[module] = parent.children[slot]
        assert node is not None
        call.called.add(module)
        self.calls.append(inner := _Call(node))
        try:
            yield node
        finally:
            self.calls.pop()
        _check_numbers(inner)

    def weight(self, name: str, make: Callable[[jax.Array], Any]) -> Any:
        node, slot = self.calls[-1].node, self.calls[-1].next_slot(name)
        self.is_nested |= not self.is_outermost()
        if slot not in node.children:
            if node.source is not None and node.name_of(slot) in node.source:
                node.children[slot] = node.source[node.name_of(slot)]
            else:
                node.children[slot] = self.made(node, node.name_of(slot), make)
        return node.children[slot]

    def made(self, node: Node, name: str, make: Callable[[jax.Array], Any]) -> Any:
        """Makes new weights outside any `scan` or `jit` that the module is in, so that they outlive it."""
        if node.source is not None or not self.creates:
            raise ValueError(f"The weights have no {'/'.join([*node.path(), name])}. Are they another module's?")
        with self.outermost():
            return make(self.next_key())

    def next_key(self) -> jax.Array:
        self.drawn += 1
        return jax.random.fold_in(self.key, self.drawn)

    def outermost(self) -> contextlib.AbstractContextManager[Any]:
        return core.set_current_trace(self.trace)

    def is_outermost(self) -> bool:
        return _trace() is self.trace


def current(what: str) -> Run:
    if (run := _current.get()) is None:
        raise RuntimeError(
            f"{what} works only inside a module that is being run. From outside, use "
            "`params = module.init_parameters(*inputs, key=key)` and `module.apply(params, *inputs)`."
        )
    return run


def _trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


@functools.cache
def _isolation() -> Any:
    return jax.make_user_context()


def _child(parent: Node, slot: _Slot) -> Any:
    name = parent.name_of(slot)
    return parent.source[name] if name in parent.source else Params({})


def _check_numbers(call: _Call) -> None:
    """With a call left out, the later ones of that name would take the wrong weights."""
    source = call.node.source
    for name, count in call.counts.items() if source is not None else ():
        if f"{name}{count}" in source and jax.tree.leaves([source[f"{name}{i}"] for i in range(count + 1)]):
            raise ValueError(
                f"{'/'.join(call.node.path()) or 'The module'} made {count} call(s) named {name!r}, but has weights "
                "for more. Make the same calls each time, or give the optional one a function of its own."
            )
