"""One run of a `jaxloop.nn` module, in which each weight is found again by the order of the calls."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.extend.core as core

from jaxloop.models._node import Node, Slot
from jaxloop.models._params import Params
from jaxloop.types import PyTree

active_run: contextvars.ContextVar["ModuleRun | None"] = contextvars.ContextVar("active_run", default=None)


def current_run(what: str) -> "ModuleRun":
    """Returns the active run. `what` names the caller in the error if there is none."""
    run = active_run.get()
    if run is None:
        raise RuntimeError(
            f"{what} works only inside a module that is being run. From outside, use "
            "`params = module.init_parameters(*inputs, key=key)` and `module.apply(params, *inputs)`."
        )
    return run


def _current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


@functools.cache
def _cache_key_context() -> Callable[[object], contextlib.AbstractContextManager[None]]:
    """Returns a setting whose value is part of the key of JAX's trace caches."""
    return jax.make_user_context()


@dataclasses.dataclass
class _Frame:
    """One call of a module that has not returned yet.

    Attributes:
        node: The module's weights.
        counts: How many slots of each name this call has used.
        called: The modules that it has called.
    """

    node: Node
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    called: set[Hashable] = dataclasses.field(default_factory=set)

    def next_slot(self, name: str) -> Slot:
        slot = Slot(name, self.counts[name])
        self.counts[name] += 1
        return slot

    def check_no_call_was_skipped(self) -> None:
        """With a call left out, the later ones of that name would take the wrong weights."""
        source = self.node.source
        if source is None:
            return
        for name, count in self.counts.items():
            if f"{name}{count}" not in source:
                continue
            namesakes = [getattr(source, f"{name}{number}", None) for number in range(count + 1)]
            if jax.tree.leaves(namesakes):
                raise ValueError(
                    f"{'/'.join(self.node.path()) or 'The module'} made {count} call(s) named {name!r}, but has "
                    "weights for more. Make the same calls each time, or give the optional one a function of its own."
                )


@dataclasses.dataclass(kw_only=True)
class ModuleRun:
    """What the modules of one outermost call share.

    Attributes:
        key: The source of new weights and of random keys.
        train: Whether dropout and BatchNorm are in train mode.
        reuse: Weights to take over, by module.
        initializing: Whether new weights may be made.
        penalties: The penalties so far, by the position of the wrapper that added each.
        penalty_positions: Those positions, by wrapper.
        saw_transformation: Whether a module ran under a JAX transformation that began within this run.
        trace: The JAX trace under which the run began.
        nodes: The weights of each module that has been called.
        stack: The calls that have not returned yet.
        keys_drawn: How many keys have been derived from `key`.
    """

    key: jax.Array | None
    train: bool = False
    reuse: dict[Any, PyTree] = dataclasses.field(default_factory=dict)
    initializing: bool = False
    penalties: dict[tuple[Node, Slot], jax.Array] = dataclasses.field(default_factory=dict)
    penalty_positions: dict[Hashable, tuple[Node, Slot]] = dataclasses.field(default_factory=dict)
    saw_transformation: bool = False
    trace: Any = dataclasses.field(default_factory=_current_trace)
    nodes: dict[Any, Node] = dataclasses.field(default_factory=dict)
    stack: list[_Frame] = dataclasses.field(default_factory=list)
    keys_drawn: int = 0

    @property
    def current_node(self) -> Node:
        return self.stack[-1].node

    @contextlib.contextmanager
    def activate(self, name: str, params: PyTree, bypass_cache: bool) -> Iterator[Node]:
        """Makes this the active run, and yields the root: the node above the outermost module.

        Args:
            name: The outermost module's name.
            params: Its weights, or None to make them.
            bypass_cache: Whether functions that JAX has traced before must be traced again.
        """
        root = Node(None if params is None else {name: params})
        self.stack.append(_Frame(root))
        token = active_run.set(self)
        try:
            with contextlib.ExitStack() as self._exit_stack:
                if bypass_cache:
                    self._bypass_trace_cache()
                yield root
        finally:
            active_run.reset(token)

    @contextlib.contextmanager
    def calling(self, module: Hashable, name: str) -> Iterator[Node]:
        """Yields a module's node, which is the same for every call of one module object."""
        caller = self.stack[-1]
        self._watch_for_transformation()
        if module not in caller.called:
            self._attach(module, caller.node, caller.next_slot(name))
            caller.called.add(module)
        frame = _Frame(self.nodes[module])
        self.stack.append(frame)
        try:
            yield frame.node
        finally:
            self.stack.pop()
        frame.check_no_call_was_skipped()

    def nested(self, keep_penalties: bool = True) -> "ModuleRun":
        """Returns a run that shares no module's weights with this one."""
        with self.outermost_trace():
            key = None if self.key is None else self.next_key()
        penalties = self.penalties if keep_penalties else {}
        return dataclasses.replace(self, key=key, nodes={}, stack=[], penalties=penalties)

    def weight(self, name: str, init: Callable[[jax.Array], jax.Array]) -> Any:
        """Returns the running module's next weight of that name. `init(key)` makes it if it is new."""
        node = self.current_node
        slot = self.stack[-1].next_slot(name)
        self._watch_for_transformation()
        if slot not in node.children:
            numbered_name = node.name_of(slot)
            if node.source is not None and numbered_name in node.source:
                node.children[slot] = node.source[numbered_name]
            else:
                node.children[slot] = self.create(node, numbered_name, init)
        return node.children[slot]

    def create(self, node: Node, name: str, init: Callable[[jax.Array], PyTree]) -> PyTree:
        """Makes new weights outside any `scan` or `jit` that the module is in, so that they outlive it."""
        if node.source is not None or not self.initializing:
            message = f"The weights have no {'/'.join([*node.path(), name])}. Are they another module's?"
            if self.reuse:
                message += " To take them out of one, first run that in this process, with `init_parameters`."
            raise ValueError(message)
        with self.outermost_trace():
            return init(self.next_key())

    def add_penalty(self, wrapper: Hashable, penalty: jax.Array) -> None:
        """Keeps one penalty for each wrapper. A wrapper that each call makes anew is recognised by its position."""
        frame = self.stack[-1]
        position = (frame.node, frame.next_slot("a penalty"))
        position = self.penalty_positions.setdefault(wrapper, position)
        self.penalties[position] = penalty

    def next_key(self) -> jax.Array:
        assert self.key is not None
        self.keys_drawn += 1
        return jax.random.fold_in(self.key, self.keys_drawn)

    def outermost_trace(self) -> contextlib.AbstractContextManager[Any]:
        """Steps out of the JAX transformations that began within this run."""
        return core.set_current_trace(self.trace)

    def is_under_transformation(self) -> bool:
        return _current_trace() is not self.trace

    def note_transformation(self) -> None:
        self.saw_transformation = True

    def _attach(self, module: Hashable, parent: Node, slot: Slot) -> None:
        """Gives a module a slot in its caller, and a node if it has none yet."""
        if slot not in parent.children:
            node = self.nodes.get(module)
            if node is None:
                node = Node(self._source_for(module, parent, slot), parent, slot)
            parent.children[slot] = node
        self.nodes.setdefault(module, parent.children[slot])  # type: ignore[arg-type]

    def _source_for(self, module: Hashable, parent: Node, slot: Slot) -> PyTree:
        if parent.source is None:
            return self.reuse.get(module)
        name = parent.name_of(slot)
        if name in parent.source:
            return parent.source[name]
        return self.reuse.get(module, Params({}))

    def _watch_for_transformation(self) -> None:
        if self.is_under_transformation():
            self.note_transformation()
            # The next call of this transformed function must be traced too, since it may need other weights.
            self._bypass_trace_cache()

    def _bypass_trace_cache(self) -> None:
        # JAX reuses the trace of a function that it has seen, and with it the weights of an earlier call.
        self._exit_stack.enter_context(_cache_key_context()(object()))
