"""The results of a whole batch whose rows are spread over replicas. Each replica's rows are microbatches of it.

The whole batch is gathered only in the trace. XLA keeps what the outputs need of it, such as a mask that is counted.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Sequence

import jax

from jaxloop._jaxpr._flat import Node
from jaxloop._jaxpr._rows import Analysis, Flaw
from jaxloop._util import _tree
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import _gradients, _replicas
from jaxloop.step._gradients import Backward, Gradients
from jaxloop.step._microbatches import Body, Microbatches
from jaxloop.step._replicas import Replicas
from jaxloop.step._split_loss import ForwardFn, Mutables, Part, SplitLoss, _Total
from jaxloop.types import Batch, Output, PyTree

# What goes before the path of a leaf of the model's state, which is put together as an output is.
_STATE = "\0state/"
_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "reduce_scatter", "ppermute")


class Shards(Microbatches):
    """The microbatches of all replicas, in the order of their rows. Each replica runs its own.

    Args:
        batch: This replica's rows.
        count: Into how many microbatches it cuts them.
        partitioner: It says which axes hold the rows.
        replicas: All of them.

    Attributes:
        first_index: The place of this replica's first microbatch among all.
    """

    def __init__(self, batch: Batch, count: int, partitioner: Partitioner, replicas: Replicas) -> None:
        with _explained(replicas):
            super().__init__(batch, count, _RowsOfShard(partitioner, _replicas.varying_axes(batch)))
        self.replicas = replicas
        self._leaves = replicas.varying(self._leaves)
        self.first_index = replicas.index * sum(group.length for group in self._groups)
        self.rows *= replicas.count
        pairs = zip(self._leaves, self.axes, strict=True)
        self.batch = jax.tree.unflatten(
            self._structure, [leaf if axis is None else replicas.joined(leaf, axis) for leaf, axis in pairs]
        )

    def scan(self, body: Body, carry: PyTree, **options: bool) -> tuple[PyTree, list[PyTree]]:
        """Returns this replica's last carry, and the results of all. `body` gets the index within this replica."""
        carry, by_group = super().scan(body, carry, **options)
        if len(by_group) == 1:
            return carry, jax.tree.map(self.replicas.joined, by_group)
        by_replica = jax.tree.map(lambda leaf: self.replicas.joined(leaf[None]), by_group)
        places = range(self.replicas.count)
        return carry, [stack for place in places for stack in jax.tree.map(operator.itemgetter(place), by_replica)]

    def evaluate(self, forward: ForwardFn, params: PyTree, mutables: Mutables) -> tuple[Output, Mutables]:
        """Returns the whole batch's outputs, and the model's state after it."""
        loss = _ShardedLoss(forward, self.replicas.varying(params), self.replicas.varying(mutables), self)
        return self._alike(loss.evaluate()[0], mutables)

    def gradients(self, backward: Backward, params: PyTree) -> Gradients:
        """Returns the same in all replicas: the whole batch's gradient, with its outputs and the model's state."""
        replicas = self.replicas
        params = replicas.varying(params)
        varying = dataclasses.replace(backward, mutables=replicas.varying(backward.mutables))
        own = varying.of_microbatches(self, params, _ShardedLoss(backward.forward, params, varying.mutables, self))
        outputs, mutables = self._alike(own.outputs, backward.mutables)
        mutables = _gradients.with_scales(mutables, replicas.max(_gradients.scales_of(own.mutables)))
        return Gradients(replicas.first(own.value), replicas.sum(own.grads), outputs, mutables)

    def _alike(self, outputs: Output, before: Mutables) -> tuple[Output, Mutables]:
        """Takes the model's state out of the outputs. Both are the first replica's, should a random draw be in them."""
        outputs = dict(zip(outputs, self.replicas.first(list(outputs.values())), strict=True))

        def after(path: str, old: jax.Array) -> jax.Array:
            return _replicas.varying_along(_replicas.varying_axes(old), outputs.pop(_STATE + path, old))

        mutables = _tree.map_named(after, before)
        return outputs, mutables


class _RowsOfShard(SingleDevicePartitioner):
    """Where types tell, an array that all replicas share, such as weights for the classes, has no rows."""

    def __init__(self, partitioner: Partitioner, varying_axes: frozenset[object]) -> None:
        self._partitioner = partitioner
        self._has_types = bool(varying_axes)

    def row_axis(self, path: str, leaf: PyTree) -> int | None:
        if self._has_types and not _replicas.varying_axes(leaf):
            return None
        return self._partitioner.row_axis(path, leaf)


class _ShardedLoss(SplitLoss):
    """Every microbatch begins with the model's state before the step. The next state is made from all their rows."""

    def __init__(self, forward: ForwardFn, params: PyTree, mutables: Mutables, shards: Shards) -> None:
        def with_state(
            params: PyTree, mutables: Mutables, batch: Batch, index: jax.Array | None
        ) -> tuple[Output, Mutables]:
            assert index is not None
            before = dict(_tree.named_leaves(mutables))
            outputs, after = forward(params, mutables, batch, shards.first_index + index)
            if changes := _tree.differences("state", mutables, after):
                raise TypeError(f"The model changed its state's form: {_tree.some(changes)}. It must keep that.")
            changed = {_STATE + path: leaf for path, leaf in _tree.named_leaves(after) if leaf is not before[path]}
            return {**outputs, **changed}, after

        self._shards = shards
        with _explained(shards.replicas):
            super().__init__(with_state, params, mutables, shards)

    def objective(
        self, params: PyTree, part: Part, index: jax.Array, share: float, known: dict[int, jax.Array]
    ) -> jax.Array:
        value = super().objective(params, part, self._shards.first_index + index, share, known)
        return self._shards.replicas.varying(value)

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
        totals, others, _ = super()._run(params, mutables, batch, index, places, more, runs_all)
        return totals, others, mutables

    def _merged(self, total: _Total, stack: jax.Array) -> jax.Array:
        """The trace takes a value only with the type that it had there."""
        value = super()._merged(total, stack)
        if total.name is not None:
            return value
        axes = self._whole.program.avals[total.number].mat.varying
        if _replicas.varying_axes(value) - axes:
            value = self._shards.replicas.first(value)
        return _replicas.varying_along(axes, value)

    def _is_exact(self, name: str, analyses: list[Analysis]) -> bool:
        if name.startswith(_STATE):
            return self._is_state_exact(name, analyses)
        is_exact = super()._is_exact(name, analyses)
        if is_exact:
            self._check_no_collective(f"The output {name!r}", self._whole.outputs[name], analyses[0])
        return is_exact

    def _is_state_exact(self, name: str, analyses: list[Analysis]) -> bool:
        """A running statistic that the whole batch's trace cannot give is the mean of the microbatches' own."""
        number = self._whole.outputs[name]
        path = name.removeprefix(_STATE)
        kinds = [analysis.kinds[number] for analysis in analyses]
        flaw = next((kind.flaw for kind in kinds if kind.flaw), None)
        is_exact = bool(kinds) and not flaw
        is_statistic = path.startswith("batch_stats/") or any(kind.is_running for kind in kinds)
        if is_statistic and _tree.is_inexact(self._whole.program.avals[number]):
            return is_exact
        if not is_exact:
            raise ValueError(
                f"state/{path} cannot be put together from the replicas of `axis_name`: "
                f"{flaw or 'Python loops over the rows'}. Make it from sums, means or extremes over the rows."
            )
        self._check_no_collective(f"state/{path}", number, analyses[0])
        return True

    def _check_no_collective(self, subject: str, output: PyTree, analysis: Analysis) -> None:
        """What the loss combines itself would be counted once for each replica. A layer may share its statistics."""
        program = self._whole.program
        wanted = jax.tree.leaves(output)
        upstream, _ = program.behind(wanted, lambda number: False)
        statistics = [program.nodes[node].inputs[place] for node, place in analysis.statistics if node in upstream]
        ending, _ = program.behind([*wanted, *statistics], analysis.has_rows)
        for index in upstream:
            node = program.nodes[index]
            if self._is_collective(node) and (index in ending or any(map(analysis.has_rows, node.outputs))):
                raise ValueError(
                    f"{subject} would be combined twice: {Flaw('it is made with a collective', node)}. "
                    "Remove that, since the step combines the replicas."
                )

    def _is_collective(self, node: Node) -> bool:
        if not node.name.startswith(_COLLECTIVES):
            return False
        params = node.equation.params
        axes = jax.tree.leaves(params.get("axes", params.get("axis_name")))
        return any(name in axes for name in self._shards.replicas.names)


@contextlib.contextmanager
def _explained(replicas: Replicas) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "microbatch" in str(error):
            error.add_note(
                f"With `axis_name`, the rows of each of the {replicas.count} replicas count as microbatches, also "
                "with `microbatches=1`. For a loss that needs all rows at once, drop `axis_name` and your `shard_map` "
                "or `pmap`, and give the step a `DataParallelPartitioner()`."
            )
        raise
