"""Follows values that are not finite through a traced program, back to where each began."""

import functools
import os
import sysconfig
import time
import traceback
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import numpy as np

from jaxloop._jaxpr import _evaluate
from jaxloop._jaxpr._types import AnyJaxpr
from jaxloop._util import _tree

_MAX_SECONDS = 60
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_LIBRARY_PREFIXES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)
_PACKAGE_DIRECTORIES = frozenset(["site-packages", "dist-packages"])


class Origin(NamedTuple):
    """Where a value that is not finite began: in an input of the program, or in an operation.

    Attributes:
        input: The index of the input, or None for an operation.
        operation: The name of the primitive.
        line: The user's `file:line` that called it, if there is one.
        scope: Its name stack, which shows transformations such as `jvp(` and `transpose(`.
        is_meant: Whether healthy steps have this value too, as with the infinities of a mask.
    """

    input: int | None = None
    operation: str = ""
    line: str | None = None
    scope: str = ""
    is_meant: bool = False


class Value(NamedTuple):
    """An array of the program. It has an origin only if it is not finite."""

    array: Any
    origin: Origin | None = None


def is_bad(array: Any) -> bool:
    """Whether an array holds a NaN or an infinity. It uses NumPy, which has nothing to compile."""
    return _tree.is_inexact(array) and not np.isfinite(np.asarray(array)).all()


def origins(traced: AnyJaxpr, inputs: Sequence[Any], meant: Collection[int]) -> list[Value]:
    """Runs a program one operation at a time, and returns its outputs with their origins.

    A NaN or an infinity that is masked out on the way, as in attention, is not the origin of anything.

    Args:
        traced: The program. The caller should have just traced it, so that the lines that led here can be told from
            those within the program.
        inputs: Its input arrays.
        meant: The indices of the inputs that are not finite in healthy steps either.
    """
    values = []
    for index, array in enumerate(inputs):
        origin = Origin(index, is_meant=index in meant) if is_bad(array) else None
        values.append(Value(array, origin))
    callers = frozenset((frame.filename, frame.lineno, frame.name) for frame in traceback.extract_stack())
    follower = _Follower(time.monotonic() + _MAX_SECONDS, callers, outer=Origin(), trusts_lines=True)
    return follower.follow(traced, values)


class _Follower(NamedTuple):
    """Interprets the program, or one that is nested in it.

    Attributes:
        deadline: When to give up.
        callers: The file, line and function of the frames that only started the step.
        outer: The operation that this program is nested in.
        trusts_lines: Whether the equations' tracebacks are those of this call.
    """

    deadline: float
    callers: frozenset[tuple[str, int | None, str]]
    outer: Origin
    trusts_lines: bool

    def follow(self, jaxpr: AnyJaxpr, inputs: list[Value]) -> list[Value]:
        return _evaluate.evaluate(jaxpr, inputs, self.run_equation, Value)

    def run_equation(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if time.monotonic() > self.deadline:
            raise TimeoutError(f"following the values took more than {_MAX_SECONDS} seconds")
        run: Any = functools.partial(_evaluate.bind, equation)
        if equation.primitive.name == "shard_map":  # One over only some of the axes cannot run eagerly.
            run = jax.jit(run)
        arrays = run([value.array for value in inputs])
        outputs = [Value(array) for array in arrays]
        bad_indices = [index for index, array in enumerate(arrays) if is_bad(array)]
        if not bad_indices:
            return outputs
        here = Origin(
            operation=equation.primitive.name,
            line=self.user_line(equation) or self.outer.line,
            scope=f"{self.outer.scope}/{equation.source_info.name_stack}",
            is_meant=any(map(_is_bad_constant, inputs)),
        )
        nested = self.nested_origins(equation, inputs, here)
        for index in bad_indices:
            origin = nested[index] or _inherited_origin(arrays[index], inputs) or here
            outputs[index] = Value(arrays[index], origin)
        return outputs

    def nested_origins(self, equation: core.JaxprEqn, inputs: list[Value], here: Origin) -> list[Origin | None]:
        """Returns the origin of each output within the equation's own program, as far as it has one."""
        name = equation.primitive.name
        if name == "cond":
            branch, *inputs = inputs
            body = equation.params["branches"][int(branch.array)]
        elif name == "scan" or name in _CALLS:
            body = next(param for param in equation.params.values() if isinstance(param, AnyJaxpr))
        else:
            return [None] * len(equation.outvars)
        # JAX traces its own functions once, so the lines within them are those of their first caller.
        is_cached = name in ("jit", "custom_jvp_call") and _is_defined_in_jax(body)
        inner = self._replace(outer=here, trusts_lines=self.trusts_lines and not is_cached)
        if name == "scan":
            return inner.scan_origins(equation, body, inputs)
        return [value.origin for value in inner.follow(body, inputs)]

    def scan_origins(self, equation: core.JaxprEqn, body: AnyJaxpr, inputs: list[Value]) -> list[Origin | None]:
        """Runs every trip of a scan. A stacked output gets the origin of its first bad row."""
        consts, carry, scanned = _evaluate.scan_inputs(equation, inputs)
        stacked: list[Origin | None] = [None] * (len(equation.outvars) - len(carry))
        trips = list(range(equation.params["length"]))
        if equation.params["reverse"]:
            trips.reverse()
        for trip in trips:
            rows = [_row(value, trip) for value in scanned]
            outputs = self.follow(body, [*consts, *carry, *rows])
            new_rows = outputs[len(carry) :]
            carry = outputs[: len(carry)]
            stacked = [earlier or row.origin for earlier, row in zip(stacked, new_rows, strict=True)]
        return [value.origin for value in carry] + stacked

    def user_line(self, equation: core.JaxprEqn) -> str | None:
        """Returns the innermost frame in the user's code, unless that only started the step."""
        if not self.trusts_lines:
            return None
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if _is_library(frame.file_name):
                continue
            function = frame.function_name.rpartition(".")[2]
            if (frame.file_name, frame.line_num, function) in self.callers:
                return None
            return f"{frame.file_name}:{frame.line_num}"
        return None


def _inherited_origin(array: jax.Array, inputs: list[Value]) -> Origin | None:
    """Picks among the inputs that are bad in the same places: one that is not meant, and a NaN before an infinity."""
    bad_places = ~np.isfinite(np.asarray(array))
    best = None
    best_rank = (False, False)
    for value in inputs:
        if value.origin is None:
            continue
        source = np.asarray(value.array)
        covered = bad_places
        if source.shape == bad_places.shape:
            covered = bad_places & ~np.isfinite(source)
        # A value that is meant explains the result only if it covers all of its bad places.
        needed = bad_places.sum() if value.origin.is_meant else 1
        rank = (not value.origin.is_meant, bool(np.isnan(source).any()))
        if covered.sum() >= needed and (best is None or rank > best_rank):
            best = value.origin
            best_rank = rank
    return best


def _is_bad_constant(value: Value) -> bool:
    return value.origin is None and is_bad(np.asarray(_tree.bits(value.array)))


def _row(value: Value, index: int) -> Value:
    row = value.array[index]
    return Value(row, value.origin if is_bad(row) else None)


def _is_defined_in_jax(jaxpr: AnyJaxpr) -> bool:
    open_jaxpr, _ = _evaluate.opened(jaxpr)
    file = open_jaxpr.debug_info.func_filename or ""
    return file.startswith(_JAX_DIRECTORY)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_PREFIXES) or not _PACKAGE_DIRECTORIES.isdisjoint(file.split(os.sep))
