"""Runs a traced program so that the devices add up their sums over the rows as late as they can.

Where rows are split over devices, a sum over them is an all-reduce. Here each device keeps its part instead, and the
parts go through transposes, sums and scans. They are added up when any other operation needs the value, or at the end.
So a loop that accumulates gradients has one all-reduce after it, and none for them within it.

The rows are the axes whose size differs in a second trace. A mistake in that would cost time, and change no result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxloop._jaxpr import _evaluate, _explicit
from jaxloop._jaxpr._flat import Flat, Node
from jaxloop._jaxpr._types import PyTree
from jaxloop._util import _tree

_SUMS = {"reduce_sum", "dot_general", "conv_general_dilated", "scatter-add"}
# Linear in all their operands of floats together.
_ADDITIVE = {
    *("add", "add_any", "sub", "neg", "conj", "reduce_sum", "convert_element_type", "copy", "select_n", "pad"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "concatenate"),
    *("dynamic_update_slice", "scatter-add"),
}


class _Parts(NamedTuple):
    """Stands for `stack.sum(0)`. That axis is split over the devices."""

    stack: jax.Array


_Value = jax.Array | _Parts


def run(fn: Callable[[PyTree], PyTree], arguments: PyTree, resized: PyTree, axes: Any) -> PyTree:
    """Returns `fn(arguments)`.

    Args:
        fn: It may close over tracers.
        arguments: Arrays whose rows are split over `axes` of the mesh that is set.
        resized: Their types for another number of rows.
    """
    jaxpr, shapes = jax.make_jaxpr(lambda given: fn(given), return_shape=True)(arguments)
    other = jax.make_jaxpr(lambda given: fn(given))(resized)
    results = _Interpreter((axes,) if isinstance(axes, str) else axes).run(
        Flat(jaxpr), Flat(other), jax.tree.leaves(arguments)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), _totals(results))


class _Interpreter:
    def __init__(self, axes: tuple[str, ...]) -> None:
        self._axes = axes
        self._shards = math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)

    def run(self, program: Flat, other: Flat, arguments: Sequence[_Value]) -> list[_Value]:
        if not program.is_like(other):
            other = program
        values = {**program.constants, **dict(zip(program.inputs, arguments, strict=True))}
        for node, other_node in zip(program.nodes, other.nodes, strict=True):
            operands = [values[number] for number in node.inputs]
            with node.context():
                values.update(zip(node.outputs, self._results(node, other_node, operands), strict=True))
        return [values[number] for number in program.outputs]

    def _results(self, node: Node, other: Node, operands: list[_Value]) -> Sequence[_Value]:
        if node.name == "scan":
            return self._scan(node, other, operands)
        if node.name in ("remat2", "checkpoint") and node.equation.params["differentiated"]:
            return self._recomputed(node, other, operands)
        if node.name == "reshard" and isinstance(operands[0], _Parts):
            return [self._resharded(node, operands[0])]
        if any(self._is_split(result.aval) for result in node.equation.outvars):
            return _evaluate.bind(node.equation, _totals(operands))
        if _passes_parts_on(node, operands):
            return self._on_parts(node, operands)
        row_axes = [_row_axis(*pair) for pair in zip(node.equation.invars, other.equation.invars, strict=True)]
        if self._sums_rows(node, other, row_axes):
            return self._on_each_device(node, operands, row_axes)
        return _evaluate.bind(node.equation, _totals(operands))

    def _is_split(self, kind: Any) -> bool:
        """Whether a type has an axis that is split as the rows are, and so leaves none for the parts."""
        return not set(self._axes).isdisjoint(jax.tree.leaves(tuple(_explicit.spec_of(kind))))

    def _resharded(self, node: Node, parts: _Parts) -> _Value:
        result = node.equation.outvars[0].aval
        spec = () if self._is_split(result) else _explicit.spec_of(result)
        stack = jax.reshard(parts.stack, _explicit.typed(parts.stack.shape, PartitionSpec(self._axes, *spec)))
        return _evaluate.bind(node.equation, [stack.sum(0)])[0] if self._is_split(result) else _Parts(stack)

    def _sums_rows(self, node: Node, other: Node, row_axes: list[int | None]) -> bool:
        if node.name not in _SUMS:
            return False
        (result,), (other_result,) = node.equation.outvars, other.equation.outvars
        if _row_axis(result, other_result) is not None or not _can_be_parts(result):
            return False
        if row_axes != _summed_axes(node, row_axes):
            return False
        pairs = zip(node.equation.invars, row_axes, strict=True)
        return all(axis is None or _shape(operand)[axis] % self._shards == 0 for operand, axis in pairs)

    def _on_each_device(self, node: Node, operands: list[_Value], row_axes: list[int | None]) -> list[_Parts]:
        """Runs a sum on each device's own rows. The only operand without rows is what a scatter adds to."""
        primitive = node.equation.primitive
        params = {name: None if name == "out_sharding" else value for name, value in node.equation.params.items()}
        arrays = [
            self._as_parts(operand).stack if axis is None else _totals([operand])[0]
            for operand, axis in zip(operands, row_axes, strict=True)
        ]
        specs = tuple(PartitionSpec(*[None] * (axis or 0), self._axes) for axis in row_axes)

        def own_part(*arrays: jax.Array) -> jax.Array:
            own = [array[0] if axis is None else array for array, axis in zip(arrays, row_axes, strict=True)]
            return primitive.bind(*own, **params)[None]

        def all_parts(*arrays: jax.Array) -> jax.Array:
            out_spec = PartitionSpec(self._axes)
            manual = set(self._axes)
            return jax.shard_map(own_part, in_specs=specs, out_specs=out_spec, axis_names=manual, check_vma=False)(
                *arrays
            )

        result = node.equation.outvars[0]
        spec = _explicit.typed(
            (self._shards, *_shape(result)), PartitionSpec(self._axes, *_explicit.spec_of(result.aval))
        )
        return [_Parts(_explicit.automatically(all_parts, *arrays, specs=spec))]

    def _on_parts(self, node: Node, operands: list[_Value]) -> list[_Parts]:
        if node.name in _ADDITIVE:
            operands = [self._as_parts(each) if _holds_floats(each) else each for each in operands]
        in_axes = [0 if isinstance(operand, _Parts) else None for operand in operands]
        arrays = [operand.stack if isinstance(operand, _Parts) else operand for operand in operands]
        return list(map(_Parts, jax.vmap(functools.partial(_evaluate.bind, node.equation), (in_axes,))(arrays)))

    def _recomputed(self, node: Node, other: Node, operands: list[_Value]) -> list[_Value]:
        """The backward pass of `jax.checkpoint`. The barrier keeps XLA from reusing the forward pass."""
        if node.equation.params["prevent_cse"] is not False:
            operands = jax.lax.optimization_barrier(operands)
        return self.run(node.bodies()[0], other.bodies()[0], operands)

    def _scan(self, node: Node, other: Node, operands: list[_Value]) -> list[_Value]:
        consts, carry, stacks = _evaluate.scan_inputs(node.equation, operands)
        stacks = list(_totals(stacks))
        run_body = functools.partial(self.run, node.bodies()[0], other.bodies()[0])
        options = {name: node.equation.params[name] for name in ("length", "reverse", "unroll")}

        def first_trip() -> list[_Value]:
            return run_body([*consts, *carry, *(stack[0] for stack in stacks)])[: len(carry)]

        def in_form(values: Sequence[_Value], forms: Sequence[object]) -> list[_Value]:
            pairs = zip(values, forms, strict=False)
            return [self._as_parts(value) if isinstance(form, _Parts) else _totals([value])[0] for value, form in pairs]

        def body(carry: list[_Value], layer: list[_Value]) -> tuple[list[_Value], list[_Value]]:
            results = run_body([*consts, *carry, *layer])
            return in_form(results, carry), results[len(carry) :]

        if options["length"]:
            carry = in_form(carry, jax.eval_shape(first_trip))
        carry, stacked = jax.lax.scan(body, carry, stacks, **options)
        return [*carry, *(_Parts(each.stack.swapaxes(0, 1)) if isinstance(each, _Parts) else each for each in stacked)]

    def _as_parts(self, value: _Value) -> _Parts:
        """The first device's part is all of a value that has been added up."""
        if isinstance(value, _Parts):
            return value
        is_first = jnp.expand_dims(jnp.arange(self._shards) == 0, range(1, jnp.ndim(value) + 1))
        is_first = _explicit.constrained(is_first, jax.sharding.get_abstract_mesh(), PartitionSpec(self._axes))
        return _Parts(jnp.where(is_first, value, jnp.zeros_like(value)))


def _totals(values: Sequence[_Value]) -> list[jax.Array]:
    return [value.stack.sum(0) if isinstance(value, _Parts) else value for value in values]


def _can_be_parts(variable: Any) -> bool:
    """With eight bits or fewer, rounding is meant, and that of each part is not that of the sum."""
    return _tree.is_inexact(variable.aval) and variable.aval.dtype.itemsize > 1


def _holds_floats(value: _Value) -> bool:
    return isinstance(value, _Parts) or jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _passes_parts_on(node: Node, operands: list[_Value]) -> bool:
    """Whether some operands are parts, the operation is linear in those, and it spreads none over more entries."""
    are_parts = [isinstance(operand, _Parts) for operand in operands]
    if not any(are_parts) or not all(map(_can_be_parts, node.equation.outvars)):
        return False
    sizes = [
        math.prod(_shape(operand))
        for operand, is_parts in zip(node.equation.invars, are_parts, strict=True)
        if is_parts
    ]
    if node.name == "scatter-add":
        return are_parts[-1]
    if node.name not in ("pad", "concatenate", "dynamic_update_slice") and math.prod(
        _shape(node.equation.outvars[0])
    ) > max(sizes):
        return False
    if node.name in ("mul", "dot_general"):
        return sum(are_parts) == 1
    if node.name == "div":  # Divided by zero, parts would add up to NaN where their sum gives infinity.
        divisor = node.equation.invars[1]
        return isinstance(divisor, core.Literal) and bool(divisor.val)
    return node.name in _ADDITIVE


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _row_axis(variable: Any, other: Any) -> int | None:
    sizes = zip(_shape(variable), _shape(other), strict=True)
    return next((axis for axis, (size, other_size) in enumerate(sizes) if size != other_size), None)


def _summed_axes(node: Node, row_axes: list[int | None]) -> list[int | None] | None:
    """Returns for each operand an axis, such that the result is a sum along those. It tries the rows' axes."""
    params = node.equation.params
    if node.name == "reduce_sum":
        return row_axes if row_axes[0] in params["axes"] else None
    if node.name == "dot_general":
        return row_axes if tuple(row_axes) in zip(*params["dimension_numbers"][0], strict=True) else None
    if node.name == "scatter-add":
        numbers = params["dimension_numbers"]
        return None if 0 in numbers.update_window_dims or numbers.operand_batching_dims else [None, 0, 0]
    left, right, _ = params["dimension_numbers"]
    return [left[1], right[1]] if params["feature_group_count"] == 1 else None
