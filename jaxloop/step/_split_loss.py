"""Splits a loss into what each microbatch computes, and what makes the whole batch's outputs from that.

A loss and its scalar metrics are functions of a few *totals*: sums or extremes over the rows. A microbatch runs the
loss's trace for its size, and gives its part of each total. The trace for the whole batch is then run from the merged
totals on. What depends on the batch alone, such as the size of a mask, comes from that trace too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop._jaxpr import _rows
from jaxloop._jaxpr._flat import Flat, Operand
from jaxloop._jaxpr._rows import Analysis, Form, Kind
from jaxloop._util import _tree
from jaxloop.step import _loss
from jaxloop.step._microbatches import Microbatches
from jaxloop.step._weights import ArrayMean
from jaxloop.types import Batch, Output, PyTree

# The model's variables that are not trained, by the name of their field in `TrainState`.
Mutables: TypeAlias = dict[str, PyTree]
# `(params, mutables, batch, the microbatch's index or None) -> (outputs, mutables)`.
ForwardFn: TypeAlias = Callable[[PyTree, Mutables, Batch, jax.Array | None], tuple[Output, Mutables]]

_MERGES: dict[Form, Callable[..., jax.Array]] = {Form.SUM: jnp.sum, Form.MAX: jnp.max, Form.MIN: jnp.min}
_OWN_VALUE = "If each microbatch's own value is meant, wrap that scalar in `metrics.Mean`. Or use `microbatches=1`."
_CARRY = (
    "The model's state passes from one microbatch to the next, so it cannot hold a carry for each row. Put the carry "
    "into the batch, or use `microbatches=1`."
)


class _Trace(NamedTuple):
    """The loss for one number of rows. `outputs` and `mutables` hold the numbers of their values."""

    program: Flat
    outputs: Output
    mutables: Mutables


class _Total(NamedTuple):
    """A value that is merged over the microbatches: one within the trace, or else a leaf of the output `name`."""

    number: int
    kind: Kind
    name: str | None = None
    leaf: int = 0


class Part(NamedTuple):
    """What a microbatch gives: its part of each total, the outputs that merge themselves, and the model's state."""

    totals: list[jax.Array]
    others: Output
    mutables: Mutables


class SplitLoss:
    """Traces a loss, and refuses it unless the microbatches can give the results of the whole batch.

    Args:
        forward: The model with its loss.
        params: The weights that it takes.
        mutables: The model's other variables before the step.
        microbatches: The batch.
    """

    def __init__(self, forward: ForwardFn, params: PyTree, mutables: Mutables, microbatches: Microbatches) -> None:
        self.microbatches = microbatches
        self._params = params
        self._mutables = mutables
        self._trace = functools.cache(functools.partial(self._traced, forward))
        self._whole = self._trace_all_sizes()
        analyses = self._analyses()
        if not analyses:  # A model's very first trace may hold an attempt that it dropped.
            self._trace.cache_clear()
            self._whole = self._trace_all_sizes()
            analyses = self._analyses()
        self._kinds: dict[Any, Kind] = analyses[0].kinds if analyses else {}
        self._exact = {name: value for name, value in self._whole.outputs.items() if self._is_exact(name, analyses)}
        self._own = {
            name: value
            for name, value in self._whole.outputs.items()
            if name not in self._exact and _is_additive(value)
        }
        self._totals = self._find_totals()
        self._fed = self._find_statistics(analyses[0]) if analyses else []
        fed = [self._whole.program.nodes[node].inputs[place] for node, place in self._fed]
        self._statistics = self._whole.program.run(self._whole_arguments(params), fed)

    def run(self, params: PyTree, mutables: Mutables, batch: Batch, index: jax.Array) -> Part:
        """Runs the loss on one microbatch."""
        trace = self._trace(self.microbatches.rows_of(batch))
        others = {name: value for name, value in trace.outputs.items() if name not in self._exact | self._own}
        return Part(
            *self._run(params, mutables, batch, index, range(len(self._totals)), (others, trace.mutables), True)
        )

    def evaluate(self) -> tuple[Output, Mutables]:
        """Returns the whole batch's outputs, and the model's state after the last microbatch."""

        def run_one(mutables: Mutables, batch: Batch, index: jax.Array) -> tuple[Mutables, PyTree]:
            part = self.run(self._params, mutables, batch, index)
            return part.mutables, (part.totals, part.others)

        mutables, results = self.microbatches.scan(run_one, self._mutables)
        return self.outputs(self._params, results), mutables

    def first_pass(self, params: PyTree) -> dict[int, jax.Array]:
        """Returns each microbatch's part of the totals that the objective's gradient needs to know beforehand.

        Mostly there are none. The model has to run only if the objective is not linear in what it computes.
        """
        losses = {name: value for name, value in (self._exact | self._own).items() if _loss.is_in_objective(name)}
        divisors = [loss.weight for loss in losses.values() if isinstance(loss, metrics.Mean)]
        is_linear = all(self._kinds[number].is_linear for number in jax.tree.leaves(self._exact_losses()))
        is_linear &= not any(self._kinds.get(number, Kind(has_weights=True)).has_weights for number in divisors)
        _, used = self._whole.program.behind(jax.tree.leaves(self._exact_losses()), self._is_total)
        places = [
            place
            for place, total in enumerate(self._totals)
            if total.name in losses or (total.name is None and total.number in used)
            if not (is_linear and total.kind.has_weights)
        ]
        if not places:
            return {}

        def run_one(mutables: Mutables, batch: Batch, index: jax.Array) -> tuple[Mutables, list[jax.Array]]:
            trace = self._trace(self.microbatches.rows_of(batch))
            totals, _, mutables = self._run(params, mutables, batch, index, places, ({}, trace.mutables), False)
            return mutables, totals

        _, by_group = self.microbatches.scan(run_one, self._mutables)
        return dict(zip(places, map(jnp.concatenate, zip(*by_group, strict=True)), strict=True))

    def objective(
        self, params: PyTree, part: Part, index: jax.Array, share: float, known: dict[int, jax.Array]
    ) -> jax.Array:
        """Returns a scalar for one microbatch. Its gradients, weighted by the shares, add up to the whole batch's.

        Args:
            params: The weights.
            part: What the microbatch gave for them.
            index: Its index.
            share: Its fraction of the rows.
            known: The result of `first_pass`.
        """
        values = []
        for place, (total, own) in enumerate(zip(self._totals, part.totals, strict=True)):
            stack = known[place] if place in known else (own / share)[None]
            if place in known and _tree.is_inexact(own):
                change = jnp.where(jnp.isfinite(own), own - jax.lax.stop_gradient(own), 0)
                stack = jax.lax.stop_gradient(stack).at[index].add(change / share)
            values.append(self._merged(total, stack))
        return _loss.objective(self._finish(params, values, _loss.is_in_objective))

    def outputs(self, params: PyTree, by_group: Sequence[tuple[list[jax.Array], Output]]) -> Output:
        """Returns the whole batch's outputs, given the `totals` and the `others` that `Microbatches.scan` stacked."""
        totals, others = zip(*by_group, strict=True)
        stacks = map(jnp.concatenate, zip(*totals, strict=True))
        outputs = self._finish(params, list(map(self._merged, self._totals, stacks)), lambda name: True)
        outputs.update({name: self.microbatches.merged([each[name] for each in others]) for name in others[0]})
        return {name: outputs[name] for name in self._whole.outputs}

    def _traced(self, forward: ForwardFn, rows: int) -> _Trace:
        arguments = self._params, self._mutables, self.microbatches.shapes(rows), jnp.int32(0)
        # JAX would take a trace from its cache for the same function, with the tracers of an earlier step in it.
        jaxpr, shapes = jax.make_jaxpr(lambda *arguments: forward(*arguments), return_shape=True)(*arguments)
        program = Flat(jaxpr)
        return _Trace(program, *jax.tree.unflatten(jax.tree.structure(shapes), program.outputs))

    def _trace_all_sizes(self) -> _Trace:
        """Returns the trace for the whole batch."""
        errors = {}
        sizes = [self.microbatches.rows, *self.microbatches.sizes]
        for rows in sizes:
            try:
                self._trace(rows)
            except Exception as error:
                errors[rows] = error
        if len(errors) == len(sizes):
            raise errors[sizes[0]]
        for rows in sizes:
            if rows in errors or _has_empty_arrays(self._trace(rows).program, self._trace(sizes[0]).program):
                raise self._unfit(rows) from errors.get(rows)
            self._check_state(rows)
        return self._trace(sizes[0])

    def _unfit(self, rows: int) -> ValueError:
        sizes = {self.microbatches.rows, *self.microbatches.sizes}
        named = _tree.named_leaves(self._mutables)
        carries = [f"{path} is {_tree.describe(leaf)}" for path, leaf in named if sizes & set(jnp.shape(leaf)[:1])]
        return ValueError(
            f"`microbatches` cuts {self.microbatches.rows} rows into parts of "
            f"{' and '.join(map(str, self.microbatches.sizes))}, but the loss does not work for {rows}. Take sizes "
            "from the batch's shape, and choose a number of microbatches that keeps groups of rows together."
            + (f" Besides, {_tree.some(carries)}. {_CARRY}" if carries else "")
        )

    def _check_state(self, rows: int) -> None:
        """A state that changes its form for every number of rows is refused later, with a better message."""
        whole, part = (self._trace(size) for size in (self.microbatches.rows, rows))
        shapes = {path: whole.program.avals[number].shape for path, number in _tree.named_leaves(whole.mutables)}
        for path, number in _tree.named_leaves(part.mutables):
            if part.program.avals[number].shape != shapes.get(path):
                raise ValueError(f"{path} has the shape {shapes.get(path)}, which follows the batch's rows. {_CARRY}")

    def _analyses(self) -> list[Analysis]:
        """Compares the whole batch's trace with each of the others. None is like it if Python loops over the rows."""
        rows = self.microbatches.rows
        program = self._whole.program
        # An axis of size one would pass for a broadcast.
        sizes = [size for size in self.microbatches.sizes if 1 < size < rows]
        sizes = [size for size in sizes if program.is_like(self._trace(size).program)]
        if not sizes:
            try:
                sizes = [2 * rows] if program.is_like(self._trace(2 * rows).program) else []
            except Exception as error:
                raise self._unfit(2 * rows) from error
        variables = [Kind(has_weights=True)] * len(jax.tree.leaves((self._params, self._mutables)))
        batch = [Kind() if axis is None else _rows.BATCH for axis in self.microbatches.axes]
        arguments = [*variables, *batch, Kind(is_random=True)]
        state = jax.tree.leaves(self._whole.mutables)
        return [Analysis(program, self._trace(size).program, (rows, size), arguments, state) for size in sizes]

    def _is_exact(self, name: str, analyses: list[Analysis]) -> bool:
        """Whether the output is made by the whole batch's trace. If not, its microbatches' values are merged."""
        value = self._whole.outputs[name]
        is_extra = name != "loss" and _loss.is_in_objective(name)
        if not _is_additive(value):
            return False
        if not analyses:
            if is_extra or metrics.is_metric(value):
                return False
            raise ValueError(
                f"With `microbatches`, the scalar {name!r} must be seen to be a sum or a mean, but the loss is another "
                "program for another number of rows, as when Python loops over them. Return an array with a value for "
                "each row, a `metrics.Mean` or a `metrics.Sum`."
            )
        if (
            _merges_itself(value)
            and isinstance(value, metrics.Mean)
            and self._kinds[value.weight].form is Form.CONSTANT
        ):
            return False  # It holds no rows, but one value for each microbatch.
        kinds = [analysis.kinds[number] for analysis in analyses for number in jax.tree.leaves(value)]
        flaw = next((kind.flaw for kind in kinds if kind.flaw), None)
        if is_extra:
            return not flaw and all(kind.is_linear for kind in kinds)
        if flaw:
            subject = "The loss" if name == "loss" else f"The metric {name!r}"
            hint = "" if name == "loss" else "Metrics such as `metrics.Std` and `metrics.Collect` merge exactly. "
            raise ValueError(f"{subject} cannot be put together from microbatches: {flaw}. {hint}{_OWN_VALUE}")
        return True

    def _exact_losses(self) -> Output:
        return {name: value for name, value in self._exact.items() if _loss.is_in_objective(name)}

    @functools.cached_property
    def _producers(self) -> dict[int, int]:
        return {number: index for index, node in enumerate(self._whole.program.nodes) for number in node.outputs}

    def _is_total(self, number: int) -> bool:
        """A reshape is left to the whole batch's trace, since that for one row may lack it."""
        if self._kinds[number].form not in _MERGES:
            return False
        return self._whole.program.nodes[self._producers[number]].name not in _rows.RESHAPES

    def _find_totals(self) -> list[_Total]:
        _, used = self._whole.program.behind(jax.tree.leaves(self._exact), self._is_total)
        totals = [_Total(number, self._kinds[number]) for number in sorted(used) if self._is_total(number)]
        for name, value in self._own.items():
            power = 0 if metrics.is_metric(value) else -1
            for leaf, number in enumerate(jax.tree.leaves(value)):
                has_weights = self._kinds[number].has_weights if self._kinds else True
                totals.append(_Total(number, Kind(Form.SUM, power, has_weights=has_weights), name, leaf))
        return totals

    def _find_statistics(self, analysis: Analysis) -> list[Operand]:
        """Returns where a microbatch needs a statistic of the whole batch, on the way to a total."""
        totals = [total.number for total in self._totals if total.name is None]
        of_batch = {number for number, kind in self._kinds.items() if kind.form is Form.STATISTIC}
        nodes, _ = self._whole.program.behind(totals, (of_batch | analysis.running).__contains__)
        return [operand for operand in analysis.statistics if operand.node in nodes]

    def _run(
        self,
        params: PyTree,
        mutables: Mutables,
        batch: Batch,
        index: jax.Array,
        places: Sequence[int],
        more: tuple[Output, Mutables],
        runs_all: bool,
    ) -> tuple[list[jax.Array], Output, Mutables]:
        """Returns a microbatch's part of the totals at `places`, and the values of the numbers in `more`."""
        rows = self.microbatches.rows_of(batch)
        trace = self._trace(rows)
        counterparts = self._whole.program.counterparts(trace.program)

        def node_for(index: int) -> int:
            if index not in counterparts:
                raise ValueError(
                    f"The loss is another program for {rows} row(s) than for {self.microbatches.rows}, so its parts "
                    f"cannot be matched. Make the microbatches larger. {_OWN_VALUE}"
                )
            return counterparts[index]

        def number_of(total: _Total) -> int:
            if total.name is not None:
                return jax.tree.leaves(trace.outputs[total.name])[total.leaf]
            if total.number in self._whole.program.outputs:
                return trace.program.outputs[self._whole.program.outputs.index(total.number)]
            producer = self._producers[total.number]
            place = self._whole.program.nodes[producer].outputs.index(total.number)
            return trace.program.nodes[node_for(producer)].outputs[place]

        totals = [self._totals[place] for place in places]
        wanted, structure = jax.tree.flatten((list(map(number_of, totals)), *more))
        replaced = {
            Operand(node_for(node), place): value
            for (node, place), value in zip(self._fed, self._statistics, strict=True)
        }
        arguments = dict(zip(trace.program.inputs, jax.tree.leaves((params, mutables, batch, index)), strict=True))
        results = trace.program.run(arguments, wanted, replaced, runs_all=runs_all)
        values, others, mutables = jax.tree.unflatten(structure, list(map(jnp.asarray, results)))
        share = self.microbatches.share_of(batch)
        return (
            [_part_of(total.kind, value, share) for total, value in zip(totals, values, strict=True)],
            others,
            mutables,
        )

    def _merged(self, total: _Total, stack: jax.Array) -> jax.Array:
        return _MERGES[total.kind.form](stack, axis=0).astype(self._whole.program.avals[total.number].dtype)

    def _whole_arguments(self, params: PyTree) -> dict[int, jax.Array]:
        arguments = jax.tree.leaves((params, self._mutables, self.microbatches.batch, jnp.int32(0)))
        return dict(zip(self._whole.program.inputs, arguments, strict=True))

    def _finish(self, params: PyTree, values: list[jax.Array], is_wanted: Callable[[str], bool]) -> Output:
        """Returns outputs, given the value of each total."""
        pairs = list(zip(self._totals, values, strict=True))
        given = {total.number: value for total, value in pairs if total.name is None}
        wanted, structure = jax.tree.flatten({name: value for name, value in self._exact.items() if is_wanted(name)})
        results = self._whole.program.run(self._whole_arguments(params) | given, wanted)
        outputs = jax.tree.unflatten(structure, list(map(jnp.asarray, results)))
        for name in filter(is_wanted, self._own):
            leaves = [value for total, value in pairs if total.name == name]
            outputs[name] = jax.tree.unflatten(jax.tree.structure(self._own[name]), leaves)
        return outputs


def _is_additive(output: object) -> bool:
    """Whether it is a scalar, which a trace holds as the number of its value, or a metric that adds up."""
    return isinstance(output, int | metrics.Mean | metrics.Sum)


def _merges_itself(output: object) -> bool:
    return metrics.is_metric(output) and not isinstance(output, ArrayMean)


def _has_empty_arrays(part: Flat, whole: Flat) -> bool:
    """Whether a microbatch has too few rows for the loss, as one row has for pairs."""

    def count(program: Flat) -> int:
        return sum(0 in getattr(aval, "shape", ()) for aval in program.avals)

    return count(part) > count(whole)


def _part_of(kind: Kind, value: jax.Array, share: float) -> jax.Array:
    """Returns what a microbatch with that share of the rows adds to a total."""
    if kind.form is not Form.SUM or not _tree.is_inexact(value):
        return value
    return value.astype(jnp.promote_types(value.dtype, "float32")) * share**-kind.power
