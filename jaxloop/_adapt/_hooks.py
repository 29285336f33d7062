"""The optional members of actions, and of a run's other parts."""

import dataclasses
import difflib
import dis
import functools
import inspect
import types
import zlib
from collections.abc import Callable
from typing import Any

from absl import logging

Hook = Callable[..., Any]

_WAYS_TO_LOCALS = frozenset({"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "f_locals"})


def ignore(*arguments: object) -> None:
    """Stands in for a hook that a part does not have."""


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The hooks of an action or a component. Every one is present: `ignore` takes the place of those that it lacks."""

    on_run_begin: Hook
    on_run_end: Hook
    on_progress: Hook
    on_skip: Hook
    on_unfinished_loop: Hook
    on_nonfinite: Hook
    on_train_begin: Hook
    on_train_end: Hook
    on_fork: Hook
    flush: Hook
    get_state: Hook
    set_state: Hook

    @classmethod
    def of(cls, part: object) -> "Hooks":
        return cls(*[getattr(part, name, ignore) for name in _NAMES])


_NAMES = [field.name for field in dataclasses.fields(Hooks)]


def check_names(action: object) -> None:
    """Refuses a method that is plainly a misspelt hook, and names any other that looks like a hook."""
    kind = type(action)
    for name in dir(kind):
        if not name.startswith("on_") or name in _NAMES or not callable(getattr(kind, name)):
            continue
        found = f"{kind.__name__} has a method `{name}`, which is no hook, and so is never called."
        hooks = ", ".join(f"`{hook}`" for hook in _NAMES if hook.startswith("on_") and "train" not in hook)
        if name.startswith("on_run_") or difflib.get_close_matches(name, _NAMES, cutoff=0.85):
            raise TypeError(f"{found} Rename it. The hooks of an action are {hooks}.")
        logging.warning("%s The hooks of an action are %s.", found, hooks)


def on_skip(action: object, outputs: object) -> None:
    getattr(action, "on_skip", ignore)(outputs)


def interval_of(part: object, default: Any = 1) -> Any:
    """It is read each time, since a script may set it during the run."""
    return getattr(part, "interval", default)


def runs_at_end(action: object) -> bool:
    return bool(getattr(action, "run_at_end", False))


def declares(part: object, flag: str) -> bool:
    """Whether a part has set a flag such as `rolls_back`."""
    return getattr(part, flag, False) is True


def is_resumable(part: object) -> bool:
    if hasattr(part, "get_state") != hasattr(part, "set_state"):
        raise TypeError(f"{type(part).__name__} needs both `get_state` and `set_state`, or neither.")
    return hasattr(part, "get_state")


def identity_of(action: object) -> list[str | int]:
    """Returns its `state_subject`, if it has one, and a checksum of the plain values that it holds."""
    attributes = getattr(action, "__dict__", {}).items()
    settings = sorted((name, value) for name, value in attributes if isinstance(value, str | int | float))
    text = ascii([settings, repr(action) if is_built_in(action) else None])
    return [str(getattr(action, "state_subject", "")), zlib.crc32(text.encode())]


def is_built_in(action: object) -> bool:
    """Whether it is one of jaxloop's own, none of which has a say in the training data."""
    return type(action).__module__.startswith("jaxloop.")


def ignores_state(action: object) -> bool:
    """Whether the action's code never mentions its first argument, so that it can neither keep nor change the state."""
    if isinstance(action, types.FunctionType):
        return _ignores_argument(action.__code__, 0)
    if isinstance(action, types.MethodType):
        method = action.__func__
    else:
        method = inspect.getattr_static(type(action), "__call__")
    return isinstance(method, types.FunctionType) and _ignores_argument(method.__code__, 1)


@functools.lru_cache(256)
def _ignores_argument(code: types.CodeType, index: int) -> bool:
    if index >= code.co_argcount or code.co_varnames[index] in code.co_cellvars:
        return False
    if not _WAYS_TO_LOCALS.isdisjoint(code.co_names):
        return False
    name = code.co_varnames[index]
    # One instruction may load two variables.
    arguments = [each.argval for each in dis.get_instructions(code) if each.opcode in dis.haslocal]
    return not any(name == argument or (type(argument) is tuple and name in argument) for argument in arguments)
