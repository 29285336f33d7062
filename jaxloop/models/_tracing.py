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

    def owns(self, slot: _Slot) -> bool:
        """A shared module has a slot in each of its callers, and its weights in the first."""
        child = self.children[slot]
        return not isinstance(child, Node) or (child.parent is self and child.slot == slot)

    def tree(self) -> Params:
        names = {self.name_of(slot): slot for slot in self.children}
        if len(names) < len(self.children) or (self.source is None and any(f"{name}0" in names for name in names)):
            raise ValueError(f"The names {sorted({n for n, _ in self.children})} clash once numbered. Rename one.")
        entries = {} if self.source is None else {name: self.source[name] for name in self.source}
        for name, slot in names.items():
            child = self.children[slot]
            if not self.owns(slot):
                entries.pop(name, None)
            elif not isinstance(child, Node):
                entries[name] = child
            elif jax.tree.leaves(found := child.tree()) or self.source is None or name in entries:
                entries[name] = found
        return Params({**entries, **self.written})

    def reached(self, seen: set["Node"]) -> Params:
        """Like `tree`, with the weights that it shares with other modules, each once."""
        seen.add(self)
        entries = dict(self.tree()._entries)
        for slot, child in self.children.items():
            if isinstance(child, Node):
                entries[self.name_of(slot)] = Params({}) if child in seen else child.reached(seen)
        return Params(entries)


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
        penalties: By the place of the wrapper that they come from.
        places: Those, by wrapper.
        is_nested: Whether a module ran under a transformation that began within this run.
    """

    key: Any
    train: bool = False
    reuse: dict[Any, Any] = dataclasses.field(default_factory=dict)
    creates: bool = False
    penalties: dict[Any, Any] = dataclasses.field(default_factory=dict)
    places: dict[Any, Any] = dataclasses.field(default_factory=dict)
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
            with contextlib.ExitStack() as self._contexts:
                if isolated:
                    self._contexts.enter_context(_isolation()(object()))
                yield top
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def calling(self, module: Any, name: str) -> Iterator[Node]:
        """Yields a module's node: the same for every call of one module object."""
        call, node = self.calls[-1], self.nodes.get(module)
        self._note_nesting()
        if module not in call.called:
            parent, slot = call.node, call.next_slot(name)
            if slot not in parent.children:
                parent.children[slot] = node or Node(self._source_for(module, parent, slot), parent, slot)
            node = self.nodes[module] = node or parent.children[slot]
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
        self._note_nesting()
        if slot not in node.children:
            if node.source is not None and node.name_of(slot) in node.source:
                node.children[slot] = node.source[node.name_of(slot)]
            else:
                node.children[slot] = self.made(node, node.name_of(slot), make)
        return node.children[slot]

    def note_penalty(self, wrapper: Any, penalty: Any) -> None:
        """Keeps one penalty for each wrapper. One that is made anew by each call is known by its place."""
        call = self.calls[-1]
        place = call.node, call.next_slot("a penalty")
        self.penalties[self.places.setdefault(wrapper, place)] = penalty

    def _source_for(self, module: Any, parent: Node, slot: _Slot) -> Any:
        if parent.source is None:
            return self.reuse.get(module)
        name = parent.name_of(slot)
        return parent.source[name] if name in parent.source else self.reuse.get(module, Params({}))

    def _note_nesting(self) -> None:
        if not self.is_outermost():
            self.is_nested = True
            # The next call of this transformed function must be traced too, since it may be due other weights.
            self._contexts.enter_context(_isolation()(object()))

    def made(self, node: Node, name: str, make: Callable[[jax.Array], Any]) -> Any:
        """Makes new weights outside any `scan` or `jit` that the module is in, so that they outlive it."""
        if node.source is not None or not self.creates:
            hint = (
                " To take them out of one, first run that in this process, with `init_parameters`."
                if self.reuse
                else ""
            )
            raise ValueError(f"The weights have no {'/'.join([*node.path(), name])}. Are they another module's?{hint}")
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


def _check_numbers(call: _Call) -> None:
    """With a call left out, the later ones of that name would take the wrong weights."""
    source = call.node.source
    for name, count in call.counts.items() if source is not None else ():
        if f"{name}{count}" in source and jax.tree.leaves(
            [getattr(source, f"{name}{i}", None) for i in range(count + 1)]
        ):
            raise ValueError(
                f"{'/'.join(call.node.path()) or 'The module'} made {count} call(s) named {name!r}, but has weights "
                "for more. Make the same calls each time, or give the optional one a function of its own."
            )
