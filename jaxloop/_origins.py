"""Follows values that are not finite through a traced program, back to where each began."""

import functools
import os
import sysconfig
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import numpy as np

from jaxloop import _staging, _tree

_LIBRARIES = tuple(x + os.sep for x in (os.path.dirname(__file__), sysconfig.get_path("stdlib")))
_MOST_SECONDS = 60


class Origin(NamedTuple):
    """An input of the program, by its index; or an operation, with the user's line and the names of its transforms."""

    input: int | None = None
    operation: str = ""
    line: str | None = None
    scope: str = ""


class _Value(NamedTuple):
    array: Any
    origin: Origin | None = None


def is_bad(array: Any) -> bool:
    return _tree.is_inexact(array) and not np.isfinite(np.asarray(array)).all()  # NumPy has nothing to compile.


def origins(traced: Any, inputs: Sequence[Any]) -> list[Origin | None]:
    """Runs the program one operation at a time. Returns, for each output, None if it is finite.

    A NaN or an infinity that is masked out on the way, as in attention, is nobody's origin.
    """
    values = [_Value(x, Origin(i) if is_bad(x) else None) for i, x in enumerate(inputs)]
    return [value.origin for value in _evaluate(traced, values, Origin(), time.monotonic() + _MOST_SECONDS)]


def _evaluate(jaxpr: Any, inputs: list[_Value], outer: Origin, deadline: float, own_lines: bool = True) -> list[_Value]:
    return _staging.evaluate(jaxpr, inputs, functools.partial(_run, outer, deadline, own_lines), _Value)


def _run(outer: Origin, deadline: float, own_lines: bool, equation: Any, inputs: list[_Value]) -> list[_Value]:
    if time.monotonic() > deadline:
        raise TimeoutError(f"following the values took more than {_MOST_SECONDS} seconds")
    arrays = _staging.bind(equation, [value.array for value in inputs])
    if not any(flags := list(map(is_bad, arrays))):
        return list(map(_Value, arrays))
    line = (own_lines and _line(equation)) or outer.line
    here = Origin(None, equation.primitive.name, line, f"{outer.scope}/{equation.source_info.name_stack}")
    inner = _within(equation, inputs, here, deadline, own_lines) or [None] * len(arrays)
    return [
        _Value(array, (found or _inherited(array, inputs) or here) if bad else None)
        for array, bad, found in zip(arrays, flags, inner, strict=True)
    ]


def _inherited(array: Any, inputs: list[_Value]) -> Origin | None:
    """Picks among the bad inputs one that is bad in the same places, and a NaN before an infinity."""

    def fit(value: _Value) -> tuple[bool, bool]:
        alike = (own := np.asarray(value.array)).shape == np.shape(array)
        overlaps = not alike or bool((~np.isfinite(own) & ~np.isfinite(np.asarray(array))).any())
        return overlaps, bool(np.isnan(own).any())

    best = max((value for value in inputs if value.origin), key=fit, default=None)
    return best.origin if best and fit(best)[0] else None


def _within(equation: Any, inputs: list[_Value], here: Origin, deadline: float, own_lines: bool) -> list[Any] | None:
    kind = equation.primitive.name
    bodies = [x for x in equation.params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]
    if kind == "cond":
        bodies, inputs = [equation.params["branches"][int(inputs[0].array)]], inputs[1:]
    elif kind not in ("scan", "jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"):
        return None
    # JAX traces its own functions once, so the lines within them are those of their first caller.
    source = _staging.opened(bodies[0])[0].debug_info.func_filename or ""
    own_lines &= kind not in ("jit", "custom_jvp_call") or not source.startswith(os.path.dirname(jax.__file__) + os.sep)
    if kind != "scan":
        return [value.origin for value in _evaluate(bodies[0], inputs, here, deadline, own_lines)]
    consts, carry, xs = _staging.scan_inputs(equation, inputs)
    ys: list[Any] = [None] * (len(equation.outvars) - len(carry))
    for trip in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
        rows = [_Value(row := x.array[trip], x.origin if is_bad(row) else None) for x in xs]
        outputs = _evaluate(bodies[0], [*consts, *carry, *rows], here, deadline, own_lines)
        carry, ys = outputs[: len(carry)], [old or y.origin for old, y in zip(ys, outputs[len(carry) :], strict=True)]
    return [*(value.origin for value in carry), *ys]


def _line(equation: Any) -> str | None:
    """Returns the innermost frame of the user's, unless that only started the step."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        name = frame.file_name
        if name.startswith(_LIBRARIES[0]) and frame.function_name.endswith("_run_named"):
            break
        if not name.startswith((*_LIBRARIES, "<frozen")) and not {"site-packages", "dist-packages"} & set(
            name.split(os.sep)
        ):
            return f"{name}:{frame.line_num}"
    return None
