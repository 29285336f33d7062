"""Runs a traced program on a padded batch, and gives the results of the rows that are real.

The padding comes last. Each sum or extreme over the rows leaves it out, each constant that was made from the number of
rows is scaled, and results with an entry for each row are cut. A program for which that is not enough is refused.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._jaxpr import _evaluate, _explicit, _rows
from jaxloop._jaxpr._flat import Flat, Node
from jaxloop._jaxpr._rows import Analysis, Flaw, Form, Kind
from jaxloop._util import _tree

_MASKABLE = {"reduce_sum", "dot_general", "reduce_max", "reduce_min", "reduce_or", "reduce_and"}


class Unmaskable(Exception):
    """The padding would show in a result. The message says why."""


def run(
    program: Flat, doubled: Flat, arguments: Sequence[jax.Array], kinds: Sequence[Kind], rows: int, padded_rows: int
) -> list[jax.Array]:
    """Returns the program's results for the first `rows` rows.

    Args:
        program: The trace for `padded_rows`.
        doubled: That for twice as many.
        arguments: The padded arguments.
        kinds: The kind of each.
    """
    if not program.is_like(doubled):
        raise Unmaskable("it is another program for another number of rows")
    analysis = Analysis(program, doubled, (padded_rows, 2 * padded_rows), kinds, state=())
    indices, used = program.behind(program.outputs, lambda number: False)
    values = dict(zip(program.inputs, arguments, strict=True))
    for number in used & program.constants.keys():
        values[number] = _constant(analysis.kinds[number], program, doubled, number, rows / padded_rows)

    def real_size(number: int) -> tuple[int, int]:
        axis, *more_axes = analysis.row_axes(number)
        if more_axes or analysis.kinds[number].blocks > 1:
            raise Unmaskable("it puts several copies of the rows into one array")
        return axis, program.avals[number].shape[axis] * rows // padded_rows

    for index in indices:
        node = program.nodes[index]
        _check(node, doubled.nodes[index], analysis)
        operands = [values[number] for number in node.inputs]
        with node.context():
            if _reduces_rows(node, analysis):
                for place, number in enumerate(node.inputs):
                    if analysis.has_rows(number):
                        operands[place] = _masked(node.name, operands[place], *real_size(number))
            values.update(zip(node.outputs, _evaluate.bind(node.equation, operands), strict=True))

    results = []
    for number in program.outputs:
        result = jnp.asarray(values[number])
        if analysis.has_rows(number):
            axis, size = real_size(number)
            result = jax.lax.slice_in_dim(_explicit.replicated(result), 0, size, axis=axis)
        results.append(result)
    return results


def _constant(kind: Kind, program: Flat, doubled: Flat, number: int, fraction: float) -> Any:
    value = program.constants[number]
    if kind.form is Form.SIZE:
        scaled = np.asarray(value, float) * fraction**kind.power
        dtype = program.avals[number].dtype
        return (scaled if jnp.issubdtype(dtype, jnp.inexact) else scaled.round()).astype(dtype)
    if kind.form is Form.ROWS and not isinstance(value, jax.core.Tracer):
        if np.array_equal(value, np.asarray(doubled.constants[number])[tuple(map(slice, np.shape(value)))]):
            return value
    elif kind.form is Form.CONSTANT:
        return value
    raise Unmaskable("it computes a constant from the number of rows")


def _reduces_rows(node: Node, analysis: Analysis) -> bool:
    return node.name in _MASKABLE and any(map(analysis.has_rows, node.inputs)) and not analysis.has_rows(*node.outputs)


def _check(node: Node, doubled: Node, analysis: Analysis) -> None:
    """Refuses an operation in which the padding meets the real rows."""
    if not any(map(analysis.has_rows, node.inputs)):
        return
    for number in node.outputs:
        if flaw := analysis.kinds[number].mixing:
            raise Unmaskable(str(flaw))
        if not (analysis.has_rows(number) or node.name in _MASKABLE):
            raise Unmaskable(str(Flaw("it reduces the rows where the padding cannot be left out", node)))
        if analysis.has_rows(number) and _rows.moves_along(node, analysis.row_axes(number)[0]):
            raise Unmaskable(str(Flaw("it depends on the order of the rows", node)))
    for body, other in zip(node.bodies(), doubled.bodies(), strict=True):
        if inner := _statistic_in(body, other):
            raise Unmaskable(str(Flaw("it applies a statistic of all rows to each row", inner)))


def _statistic_in(body: Flat, other: Flat) -> Node | None:
    """Returns an operation of a nested program that makes floats from all rows, on which the rows then depend."""

    def has_rows(number: int) -> bool:
        return body.avals[number] != other.avals[number]

    if not body.is_like(other):
        return body.nodes[0]
    indices, _ = body.behind(filter(has_rows, body.outputs), lambda number: False)
    for node, other_node in ((body.nodes[index], other.nodes[index]) for index in indices):
        floats = [number for number in node.outputs if _tree.is_inexact(body.avals[number])]
        if any(map(has_rows, node.inputs)) and not all(map(has_rows, floats)):
            return node
        for nested in zip(node.bodies(), other_node.bodies(), strict=True):
            if found := _statistic_in(*nested):
                return found
    return None


def _masked(name: str, operand: jax.Array, axis: int, size: int) -> jax.Array:
    """Replaces the padding with what the reduction of that name ignores."""
    operand = jnp.asarray(operand)
    is_real = np.expand_dims(np.arange(operand.shape[axis]) < size, tuple(range(1, operand.ndim - axis)))
    if name in ("reduce_sum", "dot_general"):
        return jnp.where(is_real, operand, jnp.zeros((), operand.dtype))
    first_row = jax.lax.slice_in_dim(_explicit.replicated(operand), 0, 1, axis=axis)
    return jnp.where(is_real, operand, jax.lax.stop_gradient(first_row))
