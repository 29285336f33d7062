"""Runs a loss that needs equally many rows on each device, as one with a `shard_map` does, on any number of rows."""

import functools

import jax

from jaxloop._jaxpr import _padding, _rows
from jaxloop._jaxpr._flat import Flat
from jaxloop._util import _tree
from jaxloop.partition import Partitioner
from jaxloop.step._microbatches import Microbatches
from jaxloop.step._split_loss import ForwardFn, Mutables
from jaxloop.step._weights import ArrayMean
from jaxloop.types import Batch, Output, PyTree


def fitted(
    forward: ForwardFn,
    params: PyTree,
    mutables: Mutables,
    batch: Batch,
    count: int,
    partitioner: Partitioner,
    *,
    train: bool,
) -> tuple[ForwardFn, Microbatches | None]:
    """Returns the forward pass for a batch, and its `count` microbatches unless it runs in one go.

    Only if the loss fails on rows that do not divide among the devices, it gets microbatches that do divide, or else
    the whole batch, padded.
    """
    shards = 1 if jax.sharding.get_abstract_mesh().manual_axes else partitioner.count_data_shards()
    if count == 1 and (shards == 1 or not _is_ragged(batch, partitioner)):
        return forward, None
    microbatches = Microbatches(batch, count, partitioner)

    def works_for(rows: int) -> bool:
        try:
            jax.eval_shape(lambda batch: forward(params, mutables, batch, None), microbatches.shapes(rows))
        except Exception:
            return False
        return True

    uneven = [rows for rows in (microbatches.rows, *microbatches.sizes) if rows % shards]
    if uneven and not works_for(uneven[0]) and works_for(_rounded_up(uneven[0], shards)):
        if microbatches.rows % shards:
            return functools.partial(_on_padded, forward, partitioner, train), None
        microbatches = Microbatches(batch, count, partitioner, multiple_of=shards)
    return forward, microbatches if microbatches.sizes not in ([], [microbatches.rows]) else None


def _is_ragged(batch: Batch, partitioner: Partitioner) -> bool:
    named = [(path, leaf) for path, leaf in _tree.named_leaves(batch) if _tree.is_array(leaf)]
    rows = {leaf.shape[axis] for path, leaf in named if (axis := partitioner.row_axis(path, leaf)) is not None}
    return len(rows) == 1 and rows.pop() % partitioner.count_data_shards() != 0


def _rounded_up(rows: int, shards: int) -> int:
    return -(-rows // shards) * shards


def _on_padded(
    forward: ForwardFn,
    partitioner: Partitioner,
    train: bool,
    params: PyTree,
    mutables: Mutables,
    batch: Batch,
    index: jax.Array | None,
) -> tuple[Output, Mutables]:
    whole = Microbatches(batch, 1, partitioner)
    rows = whole.rows
    shards = partitioner.count_data_shards()

    def trace(rows: int) -> tuple[Flat, PyTree]:
        traced = jax.make_jaxpr(lambda *arguments: forward(*arguments), return_shape=True)
        jaxpr, shapes = traced(params, mutables, whole.shapes(rows), index)
        return Flat(jaxpr), shapes

    # With one row on each device, JAX would leave out some operations, and the two traces could not be compared.
    padded_rows = max(_rounded_up(rows, shards), 2 * shards)
    (program, shapes), (doubled, (doubled_outputs, _)) = trace(padded_rows), trace(2 * padded_rows)
    variables = jax.tree.leaves((params, mutables))
    kinds = [_rows.Kind(has_weights=True)] * len(variables)
    kinds += [_rows.Kind() if axis is None else _rows.BATCH for axis in whole.axes]
    kinds += [_rows.Kind(is_random=True)] * (index is not None)
    arguments = jax.tree.leaves((variables, whole.padded(padded_rows), index))
    try:
        results = _padding.run(program, doubled, arguments, kinds, rows, padded_rows)
        if train:
            _padding.check_differentiable(program, doubled)
    except _padding.Unmaskable as error:
        raise ValueError(
            f"A batch has {rows} rows, but the model needs a multiple of {shards}, and padding would show: "
            f"{error}. Use batches that divide, as with `drop_remainder=True`. A loss that reduces the rows inside "
            "`shard_map` can instead return an output for each row."
        ) from None
    outputs, mutables = jax.tree.unflatten(jax.tree.structure(shapes), results)
    for name, value in outputs.items():
        if isinstance(value, ArrayMean) and value.size != doubled_outputs[name].size:
            size = value.size * rows // padded_rows
            outputs[name] = ArrayMean.from_fields(total=value.total, weight=value.weight, size=size)
    return outputs, mutables
