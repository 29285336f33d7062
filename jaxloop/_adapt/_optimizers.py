"""Puts an optimizer into words."""

import contextlib
import functools
import types
from collections.abc import Iterator

_MOST_DEPTH = 24


def parts_of(optimizer: object) -> list[str]:
    """Returns its transformations and schedules, such as "scale_by_adam(b1=0.9)", from its functions' closures."""
    return list(dict.fromkeys(_parts(getattr(optimizer, "update", None), _MOST_DEPTH, set())))


def _parts(value: object, depth: int, seen: set[int]) -> Iterator[str]:
    if not depth or id(value) in seen:
        return
    seen.add(id(value))
    inner: list[object] = []
    if isinstance(value, types.FunctionType):
        variables = _closed_over(value)
        inner = list(variables.values())
        yield from _described(value.__qualname__.partition(".<locals>")[0], variables)
    elif isinstance(value, types.MethodType):
        variables = getattr(value.__self__, "__dict__", {})
        inner = list(variables.values())
        yield from _described(type(value.__self__).__name__, variables)
    elif isinstance(value, functools.partial):
        inner = [value.func]
        yield from _described("with", value.keywords)
    elif isinstance(value, tuple) and hasattr(value, "update"):
        inner = [value.update]
    elif isinstance(value, tuple | list | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    for each in inner:
        yield from _parts(each, depth - 1, seen)


def _closed_over(function: types.FunctionType) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never assigned.
            variables[name] = cell.cell_contents
    return variables


def _described(name: str, variables: dict[str, object]) -> Iterator[str]:
    numbers = [f"{key}={value}" for key, value in variables.items() if isinstance(value, int | float)]
    if name not in ("chain", "with_extra_args_support") and (numbers or name != "with"):
        yield f"{name}({', '.join(numbers)})"
