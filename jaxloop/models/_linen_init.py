"""Initialises a Linen module without counting the example batch as a step."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
from flax.core.scope import Scope, Variable

from jaxloop._util import _tree
from jaxloop.models import _flax_calls
from jaxloop.types import PyTree


@contextlib.contextmanager
def without_updates() -> Iterator[None]:
    """Keeps the example batch from counting as a step: variables hold the values with which they were made.

    Only a write that follows a read is an update. And a module that asks whether it is being initialised knows what it
    does, so its writes stand.
    """
    aware: set[tuple[str, ...]] = set()
    sown: set[str] = set()
    read: set[tuple[object, ...]] = set()
    is_assigning: list[bool] = []

    def note_question(method: Callable[..., bool], module: nn.Module, *arguments: Any, **keywords: Any) -> bool:
        if module.scope is not None:
            aware.add(module.scope.path)
        return method(module, *arguments, **keywords)

    def note_sow(sow: Callable[..., bool], module: nn.Module, col: str, *rest: Any, **keywords: Any) -> bool:
        sown.add(col)
        return sow(module, col, *rest, **keywords)

    def note_read(get: Callable[..., PyTree], scope: Scope, col: str, name: str, *rest: Any, **keywords: Any) -> PyTree:
        if not is_assigning:
            read.add((scope.path, col, name))
        return get(scope, col, name, *rest, **keywords)

    def assign(set_attribute: Callable[..., None], variable: Variable, name: str, value: PyTree) -> None:
        """Flax reads a variable whenever it is assigned to."""
        is_assigning.append(True)
        try:
            set_attribute(variable, name, value)
        finally:
            is_assigning.pop()

    def put_variable(put: Callable[..., None], scope: Scope, col: str, name: str, value: PyTree) -> None:
        is_aware = any(scope.path[:length] in aware for length in range(len(scope.path) + 1))
        old = scope.get_variable(col, name) if (scope.path, col, name) in read else None
        is_update = old is not None and not isinstance(value, Mapping) and not _tree.differences("", old, value)
        if is_aware or col in sown or col == "params" or not is_update:
            put(scope, col, name, value)

    with contextlib.ExitStack() as stack:
        for question in ("is_initializing", "has_variable", "has_rng", "is_mutable_collection"):
            stack.enter_context(_flax_calls.intercepted(nn.Module, question, note_question))
        stack.enter_context(_flax_calls.intercepted(nn.Module, "sow", note_sow))
        stack.enter_context(_flax_calls.intercepted(Variable, "__setattr__", assign))
        stack.enter_context(_flax_calls.intercepted(Scope, "get_variable", note_read))
        stack.enter_context(_flax_calls.intercepted(Scope, "put_variable", put_variable))
        yield
