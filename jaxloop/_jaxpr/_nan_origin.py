"""Follows values that are not finite through a traced program, back to where each began."""

import functools
import os
import sysconfig
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import numpy as np

from jaxloop._jaxpr import _evaluate
from jaxloop._util import _tree

_LIBRARIES = tuple(x + os.sep for x in (os.path.dirname(os.path.dirname(__file__)), sysconfig.get_path("stdlib")))
_MOST_SECONDS = 60


class Origin(NamedTuple):
    """An input of the program, by its index; or an operation, with the user's line and the names of its transforms.

    `is_meant` marks what healthy steps have too, such as the infinities of a mask.
    """

    input: int | None = None
    operation: str = ""
    line: str | None = None
    scope: str = ""
    is_meant: bool = False


class Value(NamedTuple):
    array: Any
    origin: Origin | None = None


def is_bad(array: Any) -> bool:
    return _tree.is_inexact(array) and not np.isfinite(np.asarray(array)).all()  # NumPy has nothing to compile.


def origins(traced: Any, inputs: Sequence[Any], meant: Collection[int]) -> list[Value]:
    """Runs the program one operation at a time. An output that is finite has no origin.

    A NaN or an infinity that is masked out on the way, as in attention, is nobody's origin.
    """
    values = [Value(x, Origin(i, is_meant=i in meant) if is_bad(x) else None) for i, x in enumerate(inputs)]
    return _follow(traced, values, Origin(), time.monotonic() + _MOST_SECONDS)


def _follow(jaxpr: Any, inputs: list[Value], outer: Origin, deadline: float, own_lines: bool = True) -> list[Value]:
    return _evaluate.evaluate(jaxpr, inputs, functools.partial(_run, outer, deadline, own_lines), Value)


def _run(outer: Origin, deadline: float, own_lines: bool, equation: Any, inputs: list[Value]) -> list[Value]:
    if time.monotonic() > deadline:
        raise TimeoutError(f"following the values took more than {_MOST_SECONDS} seconds")
    arrays = _evaluate.bind(equation, [value.array for value in inputs])
    if not any(flags := list(map(is_bad, arrays))):
        return list(map(Value, arrays))
    line = (own_lines and _line(equation)) or outer.line
    from_constant = any(value.origin is None and is_bad(np.asarray(_tree.bits(value.array))) for value in inputs)
    here = Origin(
        None, equation.primitive.name, line, f"{outer.scope}/{equation.source_info.name_stack}", from_constant
    )
    inner = _within(equation, inputs, here, deadline, own_lines) or [None] * len(arrays)
    return [
        Value(array, (found or _inherited(array, inputs) or here) if bad else None)
        for array, bad, found in zip(arrays, flags, inner, strict=True)
    ]


def _inherited(array: Any, inputs: list[Value]) -> Origin | None:
    """Picks among the inputs that are bad in the same places: one that is not meant, and a NaN before an infinity."""
    bad, ranked = ~np.isfinite(np.asarray(array)), []
    for value in inputs:
        if value.origin:
            own = np.asarray(value.array)
            same = ~np.isfinite(own) & bad if own.shape == bad.shape else bad
            # What is meant explains nothing that it does not cover.
            if same.sum() == bad.sum() if value.origin.is_meant else same.any():
                ranked.append(((not value.origin.is_meant, np.isnan(own).any()), value.origin))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _within(equation: Any, inputs: list[Value], here: Origin, deadline: float, own_lines: bool) -> list[Any] | None:
    kind = equation.primitive.name
    bodies = [x for x in equation.params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]
    if kind == "cond":
        bodies, inputs = [equation.params["branches"][int(inputs[0].array)]], inputs[1:]
    elif kind not in ("scan", "jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"):
        return None
    # JAX traces its own functions once, so the lines within them are those of their first caller.
    source = _evaluate.opened(bodies[0])[0].debug_info.func_filename or ""
    own_lines &= kind not in ("jit", "custom_jvp_call") or not source.startswith(os.path.dirname(jax.__file__) + os.sep)
    if kind != "scan":
        return [value.origin for value in _follow(bodies[0], inputs, here, deadline, own_lines)]
    consts, carry, xs = _evaluate.scan_inputs(equation, inputs)
    ys: list[Any] = [None] * (len(equation.outvars) - len(carry))
    for trip in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
        rows = [Value(row := x.array[trip], x.origin if is_bad(row) else None) for x in xs]
        outputs = _follow(bodies[0], [*consts, *carry, *rows], here, deadline, own_lines)
        carry, ys = outputs[: len(carry)], [old or y.origin for old, y in zip(ys, outputs[len(carry) :], strict=True)]
    return [*(value.origin for value in carry), *ys]


def _line(equation: Any) -> str | None:
    """Returns the innermost frame of the user's, unless that only started the step."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        name = frame.file_name
        if name.startswith(_LIBRARIES[0]) and frame.function_name.endswith("run_named"):
            break
        if not name.startswith((*_LIBRARIES, "<frozen")) and not {"site-packages", "dist-packages"} & set(
            name.split(os.sep)
        ):
            return f"{name}:{frame.line_num}"
    return None
