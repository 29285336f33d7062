"""Finds how each value of a traced program depends on the rows of its batch.

The program is traced for two numbers of rows. An axis whose size differs holds the rows, and a constant that differs
was made from their number. From there, one pass gives each value a `Form`. What cannot be put together from parts of
the batch carries a `Flaw`. An operation that is not known here is taken to treat each row by itself.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from jaxloop._jaxpr import _evaluate
from jaxloop._jaxpr._flat import Flat, Node, Operand
from jaxloop._util import _tree


class Form(enum.Enum):
    """How a value depends on the rows, of which there are `n`."""

    CONSTANT = "not at all"
    ROWS = "it has an entry for each"
    SIZE = "a multiple of n ** power"
    SUM = "a sum over them, times n ** power"
    MAX = "the greatest over them"
    MIN = "the least over them"
    STATISTIC = "any function of the batch alone, which needs neither weights nor keys"
    DERIVED = "any function of the values above that have no rows"


class Flaw(NamedTuple):
    """An operation that gives a part of the batch another result than the whole."""

    what: str
    node: Node

    def __str__(self) -> str:
        return f"{self.what} (`{self.node.name}` at {source_info_util.summarize(self.node.source)})"


@dataclasses.dataclass(frozen=True)
class Kind:
    """What is known of a value.

    Attributes:
        form: How it depends on the rows.
        power: For a `SIZE` or a `SUM`. A mean has -1.
        blocks: How many times the rows' axis runs through the batch, as after a concatenation. 0 if any will do.
        has_weights: It depends on the model's variables.
        is_random: It depends on the keys, which differ between parts.
        is_zero: It is the constant zero.
        is_running: It is made of a mean or an extreme that the model keeps in its state, as BatchNorm does.
        is_linear: It is linear in those reductions over the rows that depend on the weights.
        mixing: Rows have met each other.
        local: It rests on a statistic of the part, or on a row's place in it. Within a model, that is what a layer
            such as BatchNorm or a router means. So this ends where rows meet further weights, or in an index.
        is_offset: That statistic is only a mean that was added to each row. A plain sum over the rows is still right.
    """

    form: Form = Form.CONSTANT
    power: int = 0
    blocks: Fraction = Fraction(0)
    has_weights: bool = False
    is_random: bool = False
    is_zero: bool = False
    is_running: bool = False
    is_linear: bool = True
    is_offset: bool = False
    mixing: Flaw | None = dataclasses.field(default=None, compare=False)
    local: Flaw | None = dataclasses.field(default=None, compare=False)

    @property
    def flaw(self) -> Flaw | None:
        return self.mixing or self.local

    def but(self, **changes: Any) -> "Kind":
        return dataclasses.replace(self, **changes)


BATCH = Kind(Form.ROWS, blocks=Fraction(1))
"""The kind of an array of the batch."""

_REDUCTIONS = {
    **dict.fromkeys(["reduce_sum", "dot_general", "scatter-add"], Form.SUM),
    **dict.fromkeys(["reduce_max", "reduce_or"], Form.MAX),
    **dict.fromkeys(["reduce_min", "reduce_and"], Form.MIN),
}
RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "copy"}
# Linear in all operands together.
_ADDITIVE = RESHAPES | {
    *("add", "add_any", "sub", "neg", "reduce_sum", "concatenate", "stack", "convert_element_type", "real"),
    *("stop_gradient", "sharding_constraint", "reshard", "name", "psum", "psum_invariant", "pvary"),
}
_IDENTITIES = {"optimization_barrier", "device_put", "jaxloop_sow"}
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "shard_map"}
INDEXED = ("gather", "scatter", "dynamic_", "ragged_dot", "pallas_call")
_CUTS = {"slice", "dynamic_slice", "split", "tile"}
# The parameter that names the axes along which an operation moves values.
_MOVES_ALONG = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], "axis"),
    **{"sort": "dimension", "iota": "dimension", "rev": "dimensions"},
}


class Analysis:
    """The kinds of the values of a program.

    Args:
        program: The trace for one number of rows.
        other: A trace for another, which `is_like` the first.
        rows: Those two numbers.
        arguments: The kind of each argument.
        state: The results that the model keeps. None within a nested program, whose operands cannot be replaced.

    Attributes:
        kinds: By the number of the value.
        statistics: Where rows meet a `STATISTIC` or a `SIZE`. A part of the batch must get that of the whole there.
        running: The statistics that rows meet, and that stay each part's own, since the model keeps them.
        rearranged: The values that were made by moving or pairing rows, even if they may be just indices.
    """

    def __init__(
        self,
        program: Flat,
        other: Flat,
        rows: tuple[int, int],
        arguments: Sequence[Kind],
        state: Collection[int] | None = None,
    ) -> None:
        self._program = program
        self._other = other
        self._rows = rows
        self._is_outermost = state is not None
        self._kept = program.behind(state, self.has_rows)[1] if state else set()
        self.running: set[int] = set()
        self.rearranged: dict[int, Flaw] = {}
        self.statistics: list[Operand] = []
        self.kinds = {number: self._of_constant(number) for number in program.constants}
        self.kinds.update(zip(program.inputs, arguments, strict=True))
        for index, node in enumerate(program.nodes):
            self.kinds.update(zip(node.outputs, self._of_results(index, node), strict=True))

    def has_rows(self, number: int) -> bool:
        return _shape(self._program, number) != _shape(self._other, number)

    def row_axes(self, number: int) -> list[int]:
        sizes = zip(_shape(self._program, number), _shape(self._other, number), strict=True)
        return [axis for axis, (size, other) in enumerate(sizes) if size != other]

    def _is_a(self, number: int, dtype: type) -> bool:
        return bool(jnp.issubdtype(getattr(self._program.avals[number], "dtype", bool), dtype))

    def _of_constant(self, number: int) -> Kind:
        value, other = self._program.constants[number], self._other.constants[number]
        if self.has_rows(number):
            return Kind(Form.ROWS)
        if isinstance(value, jax.core.Tracer):  # Such as a frozen weight, or the step's number.
            return Kind(has_weights=_tree.is_inexact(value))
        if not self._is_a(number, jnp.number) or (value is other and np.ndim(value)):
            return Kind(has_weights=self._is_a(number, jnp.inexact) and np.ndim(value) > 1)
        with jax.transfer_guard("allow"):
            value, other = np.asarray(value).astype(complex), np.asarray(other).astype(complex)
        if np.array_equal(value, other, equal_nan=True):
            return Kind(is_zero=not value.any())
        for power in (1, -1):
            if np.allclose(value, other * (self._rows[0] / self._rows[1]) ** power, rtol=1e-6, atol=0):
                return Kind(Form.SIZE, power)
        return Kind(Form.STATISTIC)

    def _of_results(self, index: int, node: Node) -> list[Kind]:
        operands = [self.kinds[number] for number in node.inputs]
        if node.name in _IDENTITIES and len(operands) == len(node.outputs):
            return operands
        if not any(map(self.has_rows, node.inputs + node.outputs)):
            results = [self._without_rows(node, operands, number) for number in node.outputs]
        else:
            operands = [self._beside_rows(Operand(index, place), kind) for place, kind in enumerate(operands)]
            results = self._of_nested(index, node, operands) or [
                self._with_rows(node, operands, number) if self.has_rows(number) else _reduced(node, operands)
                for number in node.outputs
            ]
        is_of_batch_alone = self._is_outermost and not any(kind.has_weights or kind.is_random for kind in operands)
        for place, (number, kind) in enumerate(zip(node.outputs, results, strict=True)):
            if kind.form in (Form.CONSTANT, Form.ROWS, Form.SIZE):
                continue
            if number in self._kept and (node.name == "div" or kind.form in (Form.MAX, Form.MIN)):  # Not a count.
                results[place] = kind.but(is_running=True)
            elif is_of_batch_alone and not kind.is_running:
                results[place] = Kind(Form.STATISTIC)
        return results

    def _beside_rows(self, operand: Operand, kind: Kind) -> Kind:
        """Returns what an operand amounts to in an operation on rows."""
        node = self._program.nodes[operand.node]
        is_integer = self._is_a(node.inputs[operand.place], jnp.integer)
        if node.name.startswith("random_") or (is_integer and operand.place and node.name.startswith(INDEXED)):
            return kind.but(form=Form.ROWS if kind.form is Form.ROWS else Form.CONSTANT, local=None)
        if kind.form in (Form.CONSTANT, Form.ROWS) or (node.name == "scan" and kind.form is Form.SUM):
            return kind
        if kind.is_running:
            self.running.add(node.inputs[operand.place])
            return kind.but(form=Form.CONSTANT, is_running=False, local=None)
        if (
            kind.form in (Form.STATISTIC, Form.SIZE)
            and self._is_outermost
            and not (is_integer and self._may_index(node))
        ):
            self.statistics.append(operand)
            return Kind()
        if node.name in _CALLS or node.name == "cond":
            return kind
        is_offset = (kind.form, kind.power) == (Form.SUM, -1) and not kind.local and node.name in ("add", "sub")
        flaw = kind.local or Flaw("it applies a statistic of all rows to each row", node)
        return kind.but(local=flaw, is_offset=is_offset)

    def _may_index(self, node: Node) -> bool:
        """Whether its result is used as an integer. A position or a count of one part must then stay that part's."""
        users = [each for each in self._program.nodes if node.outputs[0] in each.inputs]
        return not all(
            each.name == "convert_element_type" and self._is_a(each.outputs[0], jnp.inexact) for each in users
        )

    def _with_rows(self, node: Node, operands: list[Kind], number: int) -> Kind:
        kind = _combined(operands, Form.ROWS)
        for operand, source in zip(operands, node.inputs, strict=True):
            if operand.form is Form.CONSTANT and operand.has_weights and _shape(self._program, source):
                kind = kind.but(local=None)
        axis, *more_axes = self.row_axes(number)
        size, other_size = _shape(self._program, number)[axis], _shape(self._other, number)[axis]
        blocks = self._blocks(node, operands, number, axis)
        if more_axes:
            what = "it makes an array of rows by rows"
        elif size * self._rows[1] != other_size * self._rows[0] or blocks.denominator != 1:
            what = "it picks or groups rows by their place in the batch"
        elif moves_along(node, axis):
            what = "it depends on the order of the rows"
        else:
            return kind.but(blocks=blocks, is_offset=_keeps_offset(node, operands))
        self.rearranged[number] = Flaw(what, node)
        # Integers are mostly indices, by which a router, say, puts rows in another order for a while.
        is_index = kind.has_weights or kind.is_random or kind.local or node.name in ("sort", "cumsum")
        if node.name != "iota" and (self._is_a(number, jnp.inexact) or not is_index):
            return kind.but(mixing=kind.mixing or Flaw(what, node))
        return kind.but(local=kind.local or Flaw(what, node))

    def _blocks(self, node: Node, operands: list[Kind], number: int, axis: int) -> Fraction:
        """A cut or a reshape that leaves a fraction of a block, such as the batch's first half, depends on its size."""
        params = node.equation.params
        shape = _shape(self._program, number)
        blocks = max((operand.blocks for operand in operands), default=Fraction(0))
        if node.name == "concatenate" and params["dimension"] == axis:
            return Fraction(max(sum(operand.blocks or 1 for operand in operands), shape[axis] // self._rows[0]))
        if not (blocks and self.has_rows(node.inputs[0])):
            return blocks
        before = _shape(self._program, node.inputs[0])
        axis_before = self.row_axes(node.inputs[0])[0]
        if node.name == "reshape" and params["dimensions"] is None and 0 not in shape:
            return blocks * Fraction(math.prod(before[:axis_before]), math.prod(shape[:axis]))
        if node.name in _CUTS and (params.get("strides") or [1] * len(shape))[axis] == 1:
            return blocks * Fraction(shape[axis], before[axis_before])
        return blocks

    def _without_rows(self, node: Node, operands: list[Kind], number: int) -> Kind:
        forms = {operand.form for operand in operands}
        if forms <= {Form.CONSTANT}:
            is_zero = node.name in _ADDITIVE and all(operand.is_zero for operand in operands)
            return _combined(operands, Form.CONSTANT).but(is_zero=is_zero)
        if self._is_a(number, jnp.inexact) and (scaled := _linear_result(node, operands)):
            return scaled
        kind = _combined(operands, Form.DERIVED)
        varying = [operand.has_weights and operand.form is not Form.CONSTANT for operand in operands]
        if any(varying) and not _is_linear(node, varying):
            kind = kind.but(is_linear=False)
        if node.name not in _ADDITIVE and any(each.is_random and each.form is Form.CONSTANT for each in operands):
            kind = kind.but(local=Flaw("it combines a result over all rows with a random draw of one part", node))
        return kind

    def _of_nested(self, index: int, node: Node, operands: list[Kind]) -> list[Kind] | None:
        """Returns None for an operation that holds no program, or none whose meaning is known."""
        if node.name not in _CALLS | {"cond", "scan"}:
            return None
        other = self._other.nodes[index]
        bodies = list(zip(node.bodies(), other.bodies(), strict=True))
        if not all(body.is_like(other_body) for body, other_body in bodies):
            return None
        if node.name == "scan":
            results = self._of_scan(node, other, *bodies[0], operands)
        elif node.name == "cond":
            choice, *operands = operands
            branches = [self._of_body(*pair, operands) for pair in bodies]
            results = [_chosen(choice, _joined(kinds), node) for kinds in zip(*branches, strict=True)]
        else:
            results = self._of_body(*bodies[0], operands)
        flaw = Flaw("it returns more than rows, sums and means from a nested function", node)
        return [
            kind.but(form=Form.DERIVED, local=kind.local or flaw)
            if kind.form in (Form.DERIVED, Form.STATISTIC)
            else kind
            for kind in results
        ]

    def _of_body(self, body: Flat, other: Flat, arguments: Sequence[Kind]) -> list[Kind]:
        kinds = Analysis(body, other, self._rows, arguments).kinds
        return [kinds[number] for number in body.outputs]

    def _of_scan(self, node: Node, other: Node, body: Flat, other_body: Flat, operands: list[Kind]) -> list[Kind]:
        consts, carry, stacks = _evaluate.scan_inputs(node.equation, operands)
        if node.equation.params["length"] != other.equation.params["length"]:
            return self._of_scan_over_rows(node, body, other_body, operands)
        while True:
            results = self._of_body(body, other_body, [*consts, *carry, *stacks])
            joined = [_joined(pair) for pair in zip(carry, results, strict=False)]
            if joined == carry and [bool(kind.flaw) for kind in joined] == [bool(kind.flaw) for kind in carry]:
                return [*joined, *results[len(carry) :]]
            carry = joined

    def _of_scan_over_rows(self, node: Node, body: Flat, other_body: Flat, operands: list[Kind]) -> list[Kind]:
        """Within the body, a row is like a constant. A carry of floats may only add such values up."""
        consts, carry, stacks = _evaluate.scan_inputs(node.equation, operands)
        _, carried, _ = _evaluate.scan_inputs(node.equation, body.inputs)
        passed_on = Kind(Form.DERIVED, mixing=Flaw("it carries a value from row to row", node))
        inner_carry = [
            passed_on if self._is_a(number, jnp.inexact) else Kind() for number in node.outputs[: len(carry)]
        ]
        arguments = [*consts, *inner_carry, *(kind.but(form=Form.CONSTANT) for kind in stacks)]
        kinds = Analysis(body, other_body, self._rows, arguments).kinds
        results = [
            _combined([kinds[number], *stacks], Form.ROWS).but(blocks=Fraction(1))
            for number in body.outputs[len(carry) :]
        ]
        totals = []
        for first, before, after in zip(carry, carried, body.outputs, strict=False):
            terms = [kinds[number] for number in _added_to(body, before, after)]
            if first.is_zero and {term.form for term in terms} == {Form.CONSTANT}:
                totals.append(_combined(terms, Form.SUM))
            else:
                totals.append(_combined([passed_on, *operands], Form.DERIVED))
        return [*totals, *results]


def _added_to(body: Flat, before: int, after: int) -> list[int]:
    """Returns the terms that turn a carry into the next. There are none if anything else is done to it."""
    terms = []
    carried = {before}
    for index in body.behind([after], lambda number: False)[0]:
        node = body.nodes[index]
        others = [number for number in node.inputs if number not in carried]
        if len(others) < len(node.inputs):
            if node.name not in ("add", "convert_element_type") or len(others) != len(node.inputs) - 1:
                return []
            terms += others
            carried.update(node.outputs)
    return terms


def _shape(program: Flat, number: int) -> tuple[int, ...]:
    return getattr(program.avals[number], "shape", ())


def moves_along(node: Node, axis: int) -> bool:
    """Whether the operation's result depends on the order of the entries along that axis."""
    return node.name in _MOVES_ALONG and axis in np.ravel(node.equation.params[_MOVES_ALONG[node.name]])


def _combined(operands: Sequence[Kind], form: Form, power: int = 0) -> Kind:
    """Returns a kind of that form, with all that it inherits from its operands."""
    return Kind(
        form,
        power,
        has_weights=any(kind.has_weights for kind in operands),
        is_random=any(kind.is_random for kind in operands),
        is_running=form is not Form.ROWS and any(kind.is_running for kind in operands),
        is_linear=form is not Form.DERIVED or all(kind.is_linear for kind in operands),
        mixing=next((kind.mixing for kind in operands if kind.mixing), None),
        local=next((kind.local for kind in operands if kind.local), None),
    )


def _reduced(node: Node, operands: list[Kind]) -> Kind:
    """Returns the kind of a result that has no rows, though an operand has."""
    form = _REDUCTIONS.get(node.name)
    if form is None or (node.name == "scatter-add" and not operands[0].is_zero):
        kind = _combined(operands, Form.DERIVED)
        return kind.but(local=kind.local or Flaw("it reduces the rows by other means than a sum or an extreme", node))
    kind = _combined(operands, form).but(is_linear=form is Form.SUM)
    return kind.but(local=None) if _keeps_offset(node, operands) else kind


def _keeps_offset(node: Node, operands: list[Kind]) -> bool:
    """Whether a mean that was added to each row is still added to each alike."""
    flawed = [operand for operand in operands if operand.local]
    if not (flawed and all(operand.is_offset for operand in flawed)):
        return False
    return node.name != "concatenate" and _is_linear(node, [operand.form is not Form.CONSTANT for operand in operands])


def _is_linear(node: Node, varying: list[bool]) -> bool:
    """Whether the operation is linear, but for an added constant, in the operands that vary."""
    if node.name in ("mul", "dot_general"):
        return sum(varying) == 1
    if node.name == "div":
        return not varying[1]
    if node.name == "select_n":
        return not varying[0]
    return node.name in _ADDITIVE


def _linear_result(node: Node, operands: list[Kind]) -> Kind | None:
    """Returns the kind of a result that is again a `SUM` or a `SIZE`, or None."""
    forms = {operand.form for operand in operands}
    if not forms <= {Form.CONSTANT, Form.SIZE, Form.SUM}:
        return None
    form = Form.SUM if Form.SUM in forms else Form.SIZE
    if form is Form.SUM and not _is_linear(node, [operand.form is Form.SUM for operand in operands]):
        return None
    if form is Form.SIZE and any(operand.has_weights or operand.is_random for operand in operands):
        return None
    if node.name in ("mul", "dot_general", "div"):
        left, right = operands
        return _combined(operands, form, left.power - right.power if node.name == "div" else left.power + right.power)
    if node.name == "select_n" and operands[0].form is Form.CONSTANT:
        joined = _chosen(operands[0], _joined(operands[1:]), node)
    elif node.name in _ADDITIVE:
        joined = _joined(operands)
    else:
        return None
    return joined if joined.form is form else None


def _joined(kinds: Sequence[Kind]) -> Kind:
    """Returns the kind of the sum of these values, or of any one of them."""
    terms = [kind for kind in kinds if not kind.is_zero]
    if not terms:
        return kinds[0]
    forms = {(kind.form, kind.power) for kind in terms}
    if any(kind.form is Form.ROWS for kind in terms):
        return _combined(kinds, Form.ROWS).but(blocks=max(kind.blocks for kind in terms))
    if forms == {(Form.CONSTANT, 0), (Form.SUM, -1)}:  # A constant is its own mean.
        return _combined(kinds, Form.SUM, -1)
    if len(forms) == 1 and terms[0].form in (Form.CONSTANT, Form.SIZE, Form.SUM):
        return _combined(kinds, *forms.pop())
    return _combined(kinds, Form.DERIVED)


def _chosen(choice: Kind, result: Kind, node: Node) -> Kind:
    """Returns the kind of a result that was picked among others of its kind."""
    kind = _combined([choice, result], result.form, result.power).but(blocks=result.blocks)
    if choice.form is Form.CONSTANT:
        return kind
    return kind.but(local=kind.local or Flaw("it branches on a statistic of all rows", node))
