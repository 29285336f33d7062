"""Many runs of one step in one compiled program."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxloop import partition
from jaxloop._util import _checks
from jaxloop.step import _adapter, _composite, _population
from jaxloop.step._base import BaseStep
from jaxloop.step._function import FunctionStep
from jaxloop.step._kernel import Env
from jaxloop.step._multi import MultiStep
from jaxloop.step._population import PopulationKernel
from jaxloop.step._program import StepProgram
from jaxloop.step._step import Step
from jaxloop.step._swept import Hyperparams
from jaxloop.types import ActionLike, Batch, Output, PyTree, State

_Part: TypeAlias = Step | MultiStep | FunctionStep


class VmapStep(BaseStep):
    """Runs a step for several seeds or hyperparameters at once.

    Member `i` equals a run of `step` with the base key `jax.random.fold_in(key, i)`, to rounding. The state's arrays
    have a first axis of members, except for `step`; `member` gives that of one. A summary has a vector for each metric.

    A member for which a `TrainLoop` would raise `NonFiniteError` has diverged. It is reported once, and keeps its last
    good state. The output "diverged" holds the step at which that happened, or 0. Only when all have diverged does the
    loop raise. Training is refused if nothing sets the members apart.

    Args:
        step: A `Step`, a `MultiStep`, or a `FunctionStep`, which needs an `init_fn` if it trains. With a
            `DataParallelPartitioner`, the members are split among its devices.
        size: The number of members.
        hyperparams: For names of `optax.inject_hyperparams`, a value for each member. In a `MultiStep`, a name such
            as "critic/learning_rate" is for one of its steps.
        batch_axis: The axis along which a batch holds one for each member. With None, all get the same.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        deterministic: As for `Step`. It also holds if `step` has it.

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
        step: _Part,
        size: int,
        *,
        hyperparams: Mapping[str, Sequence[float]] | None = None,
        batch_axis: int | None = None,
        begin_actions: Sequence[ActionLike] = (),
        end_actions: Sequence[ActionLike] = (),
        deterministic: bool = False,
    ) -> None:
        inner = _checked_program(step)
        assert inner.kernel is not None
        if hyperparams and not step.train:
            raise ValueError("`hyperparams` are for a step that trains. Drop them from the evaluation's `VmapStep`.")
        self._step = step
        self._size = _checks.integer("size", size)
        self._batch_axis = _checks.optional_integer("batch_axis", batch_axis, minimum=0)
        swept = Hyperparams(hyperparams or {}, self._size, inner.optimizers)
        self._population = PopulationKernel(
            inner.kernel, self._size, self._batch_axis, step.train, swept, step._row_axis
        )
        self._initializes = inner.initializes
        self._has_checked_start = False
        counts_rows = inner.counts_by_shape and batch_axis is None
        count_tokens = inner.count_tokens
        super().__init__(
            _partitioner_for(step, self._size, batch_axis),
            step.train,
            begin_actions,
            end_actions,
            count_examples=None if counts_rows else functools.partial(self._count_first, inner.count_examples),
            count_tokens=count_tokens and functools.partial(self._count_first, count_tokens),
            deterministic=deterministic or bool(inner.compiler_options),
        )

    @property
    def size(self) -> int:
        """The number of members."""
        return self._size

    def program(self) -> StepProgram:
        return dataclasses.replace(super().program(), check_start=self._check_start)

    def preprocess_batch(self, batch: Batch) -> Batch:
        return self._step.preprocess_batch(batch)

    def initialize_model(self, spec: PyTree, **options: Any) -> State:
        """Returns the state of all members at step 0. An NNX or Equinox model needs `Lazy` for their weights to differ.

        Args:
            spec: As for `Step.initialize_model`. With a `batch_axis`, it has that axis.
            **options: Further arguments of the inner step's `initializer`.
        """
        init, example = self._step.initializer(spec, **options)

        def init_member(batch: Batch, env: Env) -> State:
            with _adapter.given(env):
                return init(batch)

        # The example is no argument, since a partitioner would take its first axis for rows.
        return self._run_initializer(lambda _: self._population.init_with(init_member, example, Env()), None)

    def member(self, state: State, index: int) -> State:
        """Returns one member's state, which the inner step can bind, evaluate or train on.

        Args:
            state: A state of this step.
            index: The member's number.
        """
        if not 0 <= operator.index(index) < self._size:
            raise IndexError(f"There is no member {index}; they count from 0 to {self._size - 1}.")
        return self._population.member(state, index)

    def run(self, state: State, batch: Batch) -> tuple[State, Output]:
        """Runs the step for all members. Pure. Each output is a metric, whose `compute` gives a value for each.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.
        """
        return _adapter.run(self._population, self.partitioner, state, batch)

    _built_in_run = run

    @property
    def _own_kernel(self) -> PopulationKernel:
        return self._population

    @property
    def _eval_weights_fn(self) -> Callable[[State], PyTree] | None:
        """Each array of the result has a first axis of members."""
        of_member = self._step.program().eval_weights
        return of_member and functools.partial(self._of_each_member, of_member)

    def _of_each_member(self, of_member: Callable[[State], PyTree], state: State) -> PyTree:
        return jax.vmap(lambda index: of_member(self._population.member(state, index)))(jax.numpy.arange(self._size))

    def _settings(self) -> dict[str, list[str]]:
        return self._step.program().settings()

    def _row_axis(self, path: str, leaf: jax.ShapeDtypeStruct) -> int | None:
        return self._step._row_axis(path, leaf)

    def _takes_empty_batches(self) -> bool:
        return self._step._takes_empty_batches()

    def _call_with_hooks(self, state: State, batch: Batch, *arguments: Any, **options: Any) -> Any:
        if not self._has_checked_start:
            self._check_start(state, batch)
        return super()._call_with_hooks(state, batch, *arguments, **options)

    def _check_start(self, state: State, batch: Batch) -> None:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch)))
        if type(self) is VmapStep and not is_traced:  # A subclass may set the members apart by itself.
            with jax.transfer_guard("allow"), jax.disable_jit(False), self.program().context():
                self._population.check_members_differ(state, batch)
        self._has_checked_start = True

    def _count_first(self, count: Callable[[Batch], int], batch: Batch) -> int:
        return count(_population.first_batch(batch, self._batch_axis, self._size))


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


def _checked_program(step: _Part) -> StepProgram:
    rule = "a `VmapStep` takes `Step`s, `MultiStep`s, and `FunctionStep`s that can make their state"
    if not isinstance(step, _Part):
        raise TypeError(f"`step` is a {type(step).__name__}, but {rule}. Wrap a pure function in `FunctionStep`.")
    program = step.program()
    if program.trains and not program.initializes:
        raise TypeError(f"`step` has no `init_fn`, but {rule}. Give it `init_fn=lambda key, batch: state`.")
    _composite.check_part("VmapStep", "`step`", program)
    return program


def _partitioner_for(step: _Part, size: int, batch_axis: int | None) -> partition.Partitioner:
    given = step.partitioner
    if given.mesh is None:
        return given
    for part in step.steps.values() if isinstance(step, MultiStep) else [step]:
        if not isinstance(part.partitioner, partition.DataParallelPartitioner):
            raise ValueError(
                "A `VmapStep` splits its members, not their weights, so it cannot use a "
                f"{type(part.partitioner).__name__}. Give the step a `DataParallelPartitioner`, or none."
            )
    if size % given.count_data_shards():
        raise ValueError(f"{size} members do not split among {given.count_data_shards()} devices. Use a multiple.")
    assert given.data_axis is not None
    return _ByMember(given.mesh, given.data_axis, batch_axis)
