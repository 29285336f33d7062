"""Many runs of one step in one compiled program."""

import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.sharding import Mesh, PartitionSpec

from jaxloop import metrics, partition
from jaxloop._state import _batches, _finite, _hyperparams
from jaxloop._util import _checks, _settings, _tree
from jaxloop.actions import ActionLike
from jaxloop.outputs import flatten_outputs
from jaxloop.step import _composite, _members, _optimizer, _weights
from jaxloop.step._base import BaseStep
from jaxloop.step._program import StepProgram
from jaxloop.step._step import Step
from jaxloop.types import Batch, Output, PyTree, TrainState

# In `extras` and among the outputs: the step at which each member diverged, or 0.
_DIVERGED = "diverged"


class VmapStep(BaseStep):
    """Runs a step for several seeds or hyperparameters at once.

    Member `i` equals a run of `step` with the base key `jax.random.fold_in(key, i)`, to rounding. The state is a
    `TrainState` whose arrays have a first axis of members, except for `step`. A summary has a vector for each metric.

    A member whose loss or weights stop being finite is reported once, and keeps its last good state. The output
    "diverged" holds the step at which that happened, or 0. Only when all have diverged does the loop raise.

    Args:
        step: A train or an eval `Step`. With a `DataParallelPartitioner`, the members are split among its devices.
        size: The number of members.
        hyperparams: For names of `optax.inject_hyperparams`, a value for each member.
        batch_axis: The axis along which a batch holds one for each member. With None, all get the same.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.

    Example:
        >>> import jax, numpy as np, optax
        >>> import jaxloop as jl
        >>> sgd = optax.inject_hyperparams(optax.sgd)(0.0)
        >>> step = jl.Step(jax.random.key(0), 0.0, sgd, train=True, loss_fn=lambda w, x, ctx: (w - x) ** 2)
        >>> sweep = jl.VmapStep(step, 2, hyperparams={"learning_rate": [0.25, 0.5]})
        >>> state, outputs = jl.TrainLoop(sweep)(sweep.initialize_model((1,)), [np.ones(4)] * 2)
        >>> outputs.summary()["loss"].tolist(), float(sweep.member(state, 1).params)
        ([0.625, 0.5], 1.0)
    """

    def __init__(
        self,
        step: Step,
        size: int,
        *,
        hyperparams: Mapping[str, Sequence[float]] | None = None,
        batch_axis: int | None = None,
        begin_actions: Sequence[ActionLike] = (),
        end_actions: Sequence[ActionLike] = (),
    ) -> None:
        _composite.check_part("VmapStep", "`step`", step)
        self._step = step
        self._size = _checks.integer("size", size)
        self._batch_axis = _checks.optional_integer("batch_axis", batch_axis, minimum=0)
        self._hyperparams = _checked_hyperparams(hyperparams or {}, self._size, step)
        inner = step.program()
        counts_rows = inner.counts_by_shape and batch_axis is None
        count_tokens = inner.count_tokens
        super().__init__(
            _partitioner_for(step.partitioner, self._size, batch_axis),
            step.train,
            begin_actions,
            end_actions,
            count_examples=None if counts_rows else lambda batch: inner.count_examples(self._first_batch(batch)),
            count_tokens=count_tokens and (lambda batch: count_tokens(self._first_batch(batch))),
        )

    @property
    def size(self) -> int:
        """The number of members."""
        return self._size

    def preprocess_batch(self, batch: Batch) -> Batch:
        return self._step.preprocess_batch(batch)

    def initialize_model(self, spec: PyTree, **options: Any) -> TrainState:
        """Returns the state of all members at step 0. An NNX or Equinox model needs `Lazy` for their weights to differ.

        Args:
            spec: As for `Step.initialize_model`. With a `batch_axis`, it has that axis.
            **options: Further arguments of `Step.initializer`.
        """
        _, example = self._step.initializer(spec, **options)
        example = self._first_batch(example)

        def init_member(index: jax.Array, batch: Batch) -> TrainState:
            init, _ = self._step._as_member(index).initializer(spec, **options)
            return init(batch)

        def init(_: None) -> TrainState:
            state = jax.vmap(init_member, (0, None))(jnp.arange(self._size), example)
            extras = {**state.extras, _DIVERGED: jnp.zeros(self._size, jnp.int32)}
            return state.replace(
                step=jnp.zeros((), jnp.int32), opt_state=self._with_hyperparams(state.opt_state), extras=extras
            )

        with _settings.as_asked():
            return self.partitioner.shard_init_fn(init)(None)

    def member(self, state: TrainState, index: int) -> TrainState:
        """Returns one member's state, which the inner step can bind, evaluate or train on.

        Args:
            state: A state of this step.
            index: The member's number.
        """
        if not 0 <= operator.index(index) < self._size:
            raise IndexError(f"There is no member {index}; they count from 0 to {self._size - 1}.")
        return jax.tree.map(operator.itemgetter(index), self._stacked(state)).replace(step=state.step)

    def program(self) -> StepProgram:
        return dataclasses.replace(super().program(), num_members=self._size, losses_of=self._losses_of)

    def run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output]:
        """Runs the step for all members. Pure. Each output is a metric, whose `compute` gives a value for each.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.
        """
        rows = _batches.rows_of(self._first_batch(batch)) or 1

        def run_member(index: jax.Array, old: TrainState, diverged: jax.Array, batch: Batch) -> tuple[PyTree, Output]:
            new, nested = self._step._as_member(index)._run_with_types(old.replace(step=state.step), batch)
            outputs = flatten_outputs(_weights.for_loops(nested))
            if not self.train:
                return None, _members.as_metrics(outputs, rows, diverged > 0)
            diverged = jnp.where((diverged == 0) & _has_diverged(new, outputs), state.step + 1, diverged)
            kept = jax.tree.map(lambda old, new: _unless(diverged > 0, old, new), old, new.replace(step=None))
            outputs = {**_members.as_metrics(outputs, rows, diverged > 0), _DIVERGED: metrics.Max(diverged)}
            return (kept, diverged), outputs

        stacked = self._stacked(state)
        run_all = jax.vmap(run_member, (0, 0, 0, self._batch_axis))
        result, outputs = run_all(jnp.arange(self._size), stacked, state.extras[_DIVERGED], batch)
        if self.train:
            stacked, diverged = result
            state = stacked.replace(step=state.step + 1, extras={**stacked.extras, _DIVERGED: diverged})
        return state, _members.for_host(outputs)

    def _stacked(self, state: TrainState) -> TrainState:
        """Returns the part of the state that has an axis of members."""
        found = state.extras.get(_DIVERGED) if isinstance(state, TrainState) else None
        if found is None or found.shape != (self._size,):
            raise TypeError(f"The state is not one of {self._size} members. Use the `VmapStep`'s `initialize_model`.")
        return state.replace(step=None, extras={name: x for name, x in state.extras.items() if name != _DIVERGED})

    def _first_batch(self, batch: Batch) -> Batch:
        """Returns the first member's batch."""
        axis = self._batch_axis
        if axis is None:
            return batch
        for path, leaf in _tree.named_leaves(batch):
            if np.shape(leaf)[axis : axis + 1] != (self._size,):
                raise ValueError(
                    f"{_tree.under('batch', path)} is {_tree.describe(leaf)}, but with `batch_axis={axis}` that axis "
                    f"needs an entry for each of the {self._size} members."
                )
        return jax.tree.map(lambda leaf: leaf[(slice(None),) * axis + (0,)], batch)

    def _with_hyperparams(self, opt_state: PyTree) -> PyTree:
        constants = _hyperparams.constants(opt_state)
        _check_injected(self._hyperparams, constants)

        def value_of(path: str, leaf: jax.Array) -> jax.Array:
            values = self._hyperparams.get(path.rpartition("/")[2]) if path in constants else None
            if values is None:
                return leaf
            if not _tree.is_inexact(leaf) and (values.astype(leaf.dtype) != values).any():
                raise ValueError(f"{path} is {leaf.dtype}, which cannot hold {values}. In the optimizer, write `0.0`.")
            return jnp.asarray(values, leaf.dtype)

        return _tree.map_named(value_of, opt_state)

    def _losses_of(self, stacked: Output, steps_before: int) -> dict[str, Output]:
        """Reports the members that have diverged in these steps. The run's loss is bad only once all have."""
        diverged = stacked[_DIVERGED].value
        steps = diverged[-1]
        is_last = steps.all() & (steps == steps.max())
        for member in np.flatnonzero((steps > steps_before) & ~is_last):
            logging.warning("Member %d diverged at step %d, and is left behind.", member, steps[member])
        return {"every member": {"loss": np.where(diverged.all(1), np.nan, 0)}}

    def _frozen_paths(self, state: TrainState) -> Collection[str]:
        return self._step._frozen_paths(jax.eval_shape(lambda state: self.member(state, 0), state))


class _ByMember(partition.MeshPartitioner):
    """Splits the members among the devices."""

    def __init__(self, mesh: Mesh, axis: str | tuple[str, ...], batch_axis: int | None) -> None:
        super().__init__(mesh, axis)
        self._batch_axis = batch_axis

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        return PartitionSpec(self.data_axis)

    opt_state_spec = param_spec

    def batch_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        if self._batch_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * self._batch_axis, self.data_axis)


def _partitioner_for(given: partition.Partitioner, size: int, batch_axis: int | None) -> partition.Partitioner:
    if given.mesh is None:
        return given
    if not isinstance(given, partition.DataParallelPartitioner):
        raise ValueError(
            f"A `VmapStep` splits its members, not their weights, so it cannot use a {type(given).__name__}. Give "
            "the step a `DataParallelPartitioner`, or none."
        )
    if size % given.count_data_shards():
        raise ValueError(f"{size} members do not split among {given.count_data_shards()} devices. Use a multiple.")
    return _ByMember(given.mesh, given.data_axis, batch_axis)


def _has_diverged(state: TrainState, outputs: Output) -> jax.Array:
    vital = [each for each in _finite.watched(state) if each.role in (_finite.Role.PARAMETER, _finite.Role.STATISTIC)]
    is_bad = jnp.array(False)
    for leaf in jax.tree.leaves(outputs.get("loss")):
        is_bad |= ~jnp.isfinite(leaf).all()
    return (is_bad & ~_members.is_skipped(outputs)) | _finite.traced_bad_flags(vital).any()


def _unless(condition: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return new if new is old else jnp.where(condition, old, new)


def _checked_hyperparams(hyperparams: Mapping[str, Sequence[float]], size: int, step: Step) -> dict[str, np.ndarray]:
    values = {name: np.asarray(each) for name, each in hyperparams.items()}
    for name, array in values.items():
        if array.shape != (size,):
            raise ValueError(f"`hyperparams[{name!r}]` needs a value for each of the {size} members; got {array}.")
    if values and not step.train:
        raise ValueError("`hyperparams` are for a step that trains. Drop them from the evaluation's `VmapStep`.")
    state = _optimizer.probed_state(step._optimizer) if values else None
    if state is not None:
        _check_injected(values, _hyperparams.constants(state))
    return values


def _check_injected(names: Collection[str], constants: Collection[str]) -> None:
    known = sorted({path.rpartition("/")[2] for path in constants})
    for name in names:
        if name not in known:
            raise ValueError(
                f"`hyperparams` has {name!r}, but the optimizer's injected constants are {known}. Make it as "
                f"`optax.inject_hyperparams(optax.adam)({name}=...)`, with a number rather than a schedule."
            )
