"""Runs a traced program on a padded batch, and gives the results of the rows that are real.

The padding comes last. Each sum or extreme over the rows leaves it out, each constant that was made from the number of
rows is scaled, and results with an entry for each row are cut. A program for which that is not enough is refused.

Nothing is masked or scaled within a nested program. A `custom_jvp` is taken to treat each row by itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
            _Checker(program, doubled, analysis, sizes).check(index, is_masked=is_masked)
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


def check_differentiable(program: Flat, doubled: Flat) -> None:
    """Refuses a `custom_vjp` of the rows. Its backward pass is not in the trace, and may mix in the padding."""
    for node, other in zip(program.nodes, doubled.nodes, strict=True):
        has_rows = any(program.avals[number] != doubled.avals[number] for number in node.inputs)
        if has_rows and node.name == "custom_vjp_call":
            raise Unmaskable(str(Flaw("the gradient of a `custom_vjp` cannot be masked", node)))
        for bodies in zip(_bodies(node), _bodies(other), strict=True):
            check_differentiable(*bodies)


def _constant(kind: Kind, program: Flat, doubled: Flat, number: int, fraction: float) -> Any:
    value = program.constants[number]
    if kind.form is Form.SIZE:
        scaled = np.asarray(value, float) * fraction**kind.power
        dtype = program.avals[number].dtype
        was_whole = kind.power > 0 and not np.any(np.asarray(value, float) % 1)
        if was_whole and np.allclose(scaled, scaled.round(), rtol=1e-12):
            return scaled.round().astype(dtype)
        if not was_whole and jnp.issubdtype(dtype, jnp.inexact):  # Else it may be `rows // 2` as well as `rows / 2`.
            return scaled.astype(dtype)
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


class _Checker(NamedTuple):
    """Refuses the operations of a program in which the padding meets the real rows.

    Attributes:
        sizes: The rows that the two traces have.
        is_mapped: The program is within a `shard_map`. Indices are free there, since a router needs them.
    """

    program: Flat
    other: Flat
    analysis: Analysis
    sizes: tuple[int, int]
    is_mapped: bool = False

    def check(self, index: int, *, is_masked: bool = False) -> None:
        node, analysis = self.program.nodes[index], self.analysis
        for bodies in zip(_bodies(node), _bodies(self.other.nodes[index]), strict=True):
            self._check_nested(*bodies, is_mapped=self.is_mapped or node.name == "shard_map")
        if not any(map(analysis.has_rows, node.inputs)):
            return
        if node.name == "shard_map" and self._passes_rows_on(node):
            raise Unmaskable(str(Flaw("it passes rows to the devices that hold other rows", node)))
        if _reduces_rows(node, analysis) and not is_masked:
            raise Unmaskable(str(Flaw("it reduces the rows where the padding cannot be left out", node)))
        for number in node.outputs:
            if flaw := analysis.kinds[number].mixing or analysis.rearranged.get(number):
                raise Unmaskable(str(flaw))
            if analysis.has_rows(number) and _reaches_along(node, analysis.row_axes(number)[0]):
                raise Unmaskable(str(Flaw("it depends on the order of the rows", node)))
        if not self.is_mapped and self._indexes_other_rows(node):
            raise Unmaskable(str(Flaw("it indexes the rows with something other than their `arange`", node)))

    def _check_nested(self, body: Flat, other: Flat, *, is_mapped: bool) -> None:
        """Nothing is masked or scaled in a nested program."""
        if not body.is_like(other):
            raise Unmaskable("it is another program for another number of rows")
        kinds = [Kind() if body.avals[number] == other.avals[number] else _rows.BATCH for number in body.inputs]
        analysis = Analysis(body, other, self.sizes, kinds)
        free = _indices_in(body) if is_mapped else set()
        indices, used = body.behind(body.outputs, free.__contains__)
        for index in indices:
            _Checker(body, other, analysis, self.sizes, is_mapped).check(index)
        for number in (used - free - set(_wrapped_indices(body).values())) & body.constants.keys():
            if analysis.kinds[number].form in (Form.SIZE, Form.STATISTIC):
                raise Unmaskable("it uses the number of rows within a `shard_map`, a loop or a `checkpoint`")

    def _passes_rows_on(self, node: Node) -> bool:
        """Whether a `shard_map` has a `ppermute` over an axis that splits its rows."""
        axes = set()
        for number, spec in zip(node.inputs, node.equation.params["in_specs"], strict=True):
            axes.update(jax.tree.leaves([spec[axis] for axis in self.analysis.row_axes(number) if axis < len(spec)]))

        def has_ppermute(node: Node) -> bool:
            if node.name == "ppermute":
                return not axes.isdisjoint(jax.tree.leaves(node.equation.params["axis_name"]))
            return any(has_ppermute(inner) for body in _bodies(node) for inner in body.nodes)

        return has_ppermute(node)

    def _indexes_other_rows(self, node: Node) -> bool:
        if not (node.name.startswith(("gather", "scatter")) and self.analysis.has_rows(node.inputs[0])):
            return False
        numbers = node.equation.params["dimension_numbers"]
        indexed = numbers.start_index_map if node.name == "gather" else numbers.scatter_dims_to_operand_dims
        axis = self.analysis.row_axes(node.inputs[0])[0]
        return axis in indexed and not self._is_arange(node.inputs[1], indexed.index(axis))

    def _is_arange(self, number: int, column: int | None = None) -> bool:
        """Whether an index, or that column of one, is each row's own number."""
        if number in self.program.constants:
            value = self.program.constants[number]
            is_known = self.analysis.has_rows(number) and not isinstance(value, jax.core.Tracer)
            return is_known and np.array_equal(np.ravel(value), np.arange(np.size(value)))
        node = next((node for node in self.program.nodes if number in node.outputs), None)
        if node is None:
            return False
        if node.name == "iota":
            return [node.equation.params["dimension"]] == self.analysis.row_axes(number)
        if (
            node.name == "concatenate"
            and column is not None
            and len(node.inputs) == self.program.avals[number].shape[-1]
        ):
            return self._is_arange(node.inputs[column])
        if number in _wrapped_indices(self.program):
            return self._is_arange(node.inputs[1])
        is_copy = node.name in ("broadcast_in_dim", "reshape", "convert_element_type", "reshard")
        return is_copy and self._is_arange(node.inputs[0], column)


def _bodies(node: Node) -> list[Flat]:
    params = node.equation.params
    if node.name == "while":
        return [Flat(params["cond_jaxpr"]), Flat(params["body_jaxpr"])]
    return node.bodies()


def _indices_in(body: Flat) -> set[int]:
    operands = [number for node in body.nodes if node.name.startswith(_rows.INDEXED) for number in node.inputs[1:]]
    return {number for number in operands if jnp.issubdtype(body.avals[number].dtype, jnp.integer)}


def _wrapped_indices(body: Flat) -> dict[int, int]:
    """Returns the `size` for each `where(index < 0, index + size, index)`, into which JAX turns an index."""
    sums = {node.outputs[0]: node.inputs for node in body.nodes if node.name == "add"}
    sizes = {}
    for node in body.nodes:
        if node.name != "select_n" or node.inputs[-1] not in sums:
            continue
        index, size = sums[node.inputs[-1]]
        is_same = index == node.inputs[1] or body.constants.get(index, 0) is body.constants.get(node.inputs[1])
        if is_same and jnp.issubdtype(body.avals[index].dtype, jnp.integer):
            sizes[node.outputs[0]] = size
    return sizes


def _reaches_along(node: Node, axis: int) -> bool:
    """Whether an entry of the result comes from others along that axis, as with a window."""
    params = node.equation.params
    shapes = [getattr(operand.aval, "shape", ()) for operand in node.equation.invars]
    rank = len(shapes[0])
    if node.name == "conv_general_dilated":
        return axis != params["dimension_numbers"].out_spec[0]
    if node.name.startswith("reduce_window"):
        return params["window_dimensions"][axis] > 1
    if node.name == "dynamic_update_slice":
        return shapes[0][axis] != shapes[1][axis]
    if node.name == "pad":
        return any(params["padding_config"][axis])
    if node.name == "fft":
        return axis >= rank - len(params["fft_lengths"])
    return node.name == "top_k" and axis == params.get("axis", -1) % rank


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
    return jnp.where(
        is_real, operand, np.asarray(least if name in ("reduce_max", "reduce_or") else greatest, operand.dtype)
    )
