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

_MASKABLE = {"reduce_sum", "dot_general", "scatter-add", "reduce_max", "reduce_min", "reduce_or", "reduce_and"}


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
    sizes = (padded_rows, 2 * padded_rows)
    analysis = Analysis(program, doubled, sizes, kinds, state=())
    indices, used = program.behind(program.outputs, lambda number: False)
    values = dict(zip(program.inputs, arguments, strict=True))
    for number in used & program.constants.keys():
        values[number] = _constant(analysis.kinds[number], program, doubled, number, rows / padded_rows)

    def real_size(number: int) -> tuple[int, int]:
        axis, *more_axes = analysis.row_axes(number)
        if more_axes or analysis.kinds[number].blocks > 1:
            raise Unmaskable("it puts several copies of the rows into one array")
        size, remainder = divmod(program.avals[number].shape[axis] * rows, padded_rows)
        if remainder:
            raise Unmaskable("it picks or groups rows by their place in the batch")
        return axis, size

    def takes_real_rows(node: Node, other: Node) -> bool:
        """Whether it is a cut such as `images[:4]`."""
        if node.name != "slice" or not analysis.has_rows(*node.inputs) or analysis.has_rows(*node.outputs):
            return False
        axis, size = real_size(*node.inputs)
        return node.equation.params["limit_indices"][axis] == other.equation.params["limit_indices"][axis] <= size

    for index in indices:
        node, other = program.nodes[index], doubled.nodes[index]
        is_masked = _reduces_rows(node, analysis) and node.name in _MASKABLE
        if not takes_real_rows(node, other):
            _check(node, other, analysis, sizes, is_masked=is_masked)
        operands = [values[number] for number in node.inputs]
        with node.context():
            for place, number in enumerate(node.inputs):
                if is_masked and analysis.has_rows(number):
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
        if jnp.issubdtype(dtype, jnp.inexact):
            return scaled.astype(dtype)
        if np.allclose(scaled, scaled.round(), rtol=1e-12):
            return scaled.round().astype(dtype)
    elif kind.form is Form.ROWS and not isinstance(value, jax.core.Tracer):
        if np.array_equal(value, np.asarray(doubled.constants[number])[tuple(map(slice, np.shape(value)))]):
            return value
    elif kind.form is Form.CONSTANT:
        return value
    raise Unmaskable("it computes a constant from the number of rows")


def _reduces_rows(node: Node, analysis: Analysis) -> bool:
    """A loop's counter has no rows, but does not depend on them either."""
    results = [number for number in node.outputs if analysis.kinds[number].form is not Form.CONSTANT]
    return any(map(analysis.has_rows, node.inputs)) and not all(map(analysis.has_rows, results))


def _check(
    node: Node,
    other: Node,
    analysis: Analysis,
    sizes: tuple[int, int],
    *,
    is_masked: bool = False,
    is_mapped: bool = False,
) -> None:
    """Refuses an operation in which the padding meets the real rows. `is_mapped` says that it is in a `shard_map`."""
    for bodies in zip(_bodies(node), _bodies(other), strict=True):
        _check_nested(*bodies, sizes, is_mapped or node.name == "shard_map")
    if not any(map(analysis.has_rows, node.inputs)):
        return
    if _reduces_rows(node, analysis) and not is_masked:
        raise Unmaskable(str(Flaw("it reduces the rows where the padding cannot be left out", node)))
    for number in node.outputs:
        if flaw := analysis.kinds[number].mixing or analysis.rearranged.get(number):
            raise Unmaskable(str(flaw))
        if analysis.has_rows(number) and _reaches_along(node, analysis.row_axes(number)[0]):
            raise Unmaskable(str(Flaw("it depends on the order of the rows", node)))
        if not is_mapped and _scatters_to_rows(node, analysis):
            raise Unmaskable(str(Flaw("it writes to rows by their index", node)))


def _check_nested(body: Flat, other: Flat, sizes: tuple[int, int], is_mapped: bool) -> None:
    """Nothing is masked or scaled in a nested program. In a `shard_map`, indices are free, as a router needs them."""
    if not body.is_like(other):
        raise Unmaskable("it is another program for another number of rows")
    kinds = [Kind() if body.avals[number] == other.avals[number] else _rows.BATCH for number in body.inputs]
    analysis = Analysis(body, other, sizes, kinds)
    free = _indices_in(body) if is_mapped else set()
    indices, used = body.behind(body.outputs, free.__contains__)
    for index in indices:
        _check(body.nodes[index], other.nodes[index], analysis, sizes, is_mapped=is_mapped)
    for number in (used - free - _added_to_negative_indices(body)) & body.constants.keys():
        if analysis.kinds[number].form in (Form.SIZE, Form.STATISTIC):
            raise Unmaskable("it uses the number of rows within a `shard_map`, a loop or a `checkpoint`")


def _bodies(node: Node) -> list[Flat]:
    params = node.equation.params
    if node.name == "while":
        return [Flat(params["cond_jaxpr"]), Flat(params["body_jaxpr"])]
    return node.bodies()


def _indices_in(body: Flat) -> set[int]:
    operands = [number for node in body.nodes if node.name.startswith(_rows.INDEXED) for number in node.inputs[1:]]
    return {number for number in operands if jnp.issubdtype(body.avals[number].dtype, jnp.integer)}


def _added_to_negative_indices(body: Flat) -> set[int]:
    """JAX turns each index into `where(index < 0, index + size, index)`."""
    choices = {(node.inputs[1], node.inputs[-1]) for node in body.nodes if node.name == "select_n"}
    sums = [node for node in body.nodes if node.name == "add" and (node.inputs[0], *node.outputs) in choices]
    return {node.inputs[1] for node in sums if jnp.issubdtype(body.avals[node.inputs[1]].dtype, jnp.integer)}


def _reaches_along(node: Node, axis: int) -> bool:
    """Whether an entry of the result comes from others along that axis, as with a window."""
    params = node.equation.params
    rank = node.equation.outvars[0].aval.ndim if node.name in ("fft", "top_k") else 0
    if node.name == "conv_general_dilated":
        return axis != params["dimension_numbers"].out_spec[0]
    if node.name.startswith("reduce_window"):
        return params["window_dimensions"][axis] > 1
    if node.name == "pad":
        return any(params["padding_config"][axis])
    if node.name == "fft":
        return axis >= rank - len(params["fft_lengths"])
    return node.name == "top_k" and axis == params.get("axis", -1) % rank


def _scatters_to_rows(node: Node, analysis: Analysis) -> bool:
    if not (node.name.startswith("scatter") and analysis.has_rows(node.inputs[1])):
        return False
    axes = node.equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    return not set(axes).isdisjoint(analysis.row_axes(node.inputs[0]))


def _masked(name: str, operand: jax.Array, axis: int, size: int) -> jax.Array:
    """Replaces the padding with what the reduction of that name ignores."""
    operand = jnp.asarray(operand)
    is_real = np.expand_dims(np.arange(operand.shape[axis]) < size, tuple(range(1, operand.ndim - axis)))
    if name in ("reduce_sum", "dot_general", "scatter-add"):
        return jnp.where(is_real, operand, jnp.zeros((), operand.dtype))
    least: float
    greatest: float
    if operand.dtype == bool:
        least, greatest = False, True
    elif jnp.issubdtype(operand.dtype, jnp.integer):
        least, greatest = jnp.iinfo(operand.dtype).min, jnp.iinfo(operand.dtype).max
    else:
        least, greatest = -np.inf, np.inf
    return jnp.where(is_real, operand, np.asarray(least if name in ("reduce_max", "reduce_or") else greatest, operand.dtype))
