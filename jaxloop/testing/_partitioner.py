"""Compares a partitioner with a single device."""

import copy
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxloop import checkpoint, distributed, metrics
from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state._batches import RowAxis
from jaxloop._storage import _paths
from jaxloop._util import _tree
from jaxloop.eval_loop import EvalLoop
from jaxloop.partition import Partitioner, Placement
from jaxloop.step import Step
from jaxloop.testing import _compare
from jaxloop.testing._compare import stage
from jaxloop.train_loop import TrainLoop
from jaxloop.types import Batch, Context, LossFn, Output, State


def check_partitioner(
    partitioner: Partitioner,
    *,
    model: object = None,
    loss_fn: LossFn | None = None,
    batch: Batch = None,
    directory: _paths.PathLike | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Initialises, trains, evaluates ragged data, saves and restores, and compares each with a single device.

    Rows are drawn and counted along the partitioner's `row_axis`. A `deepcopy` of the step must train alike. The
    default model also trains with microbatches, and uses the partitioner's mesh in a `shard_map` when it evaluates.

    Args:
        partitioner: The partitioner to check.
        model: By default a Linen MLP with the layers `Dense_0` to `Dense_2` and `BatchNorm_0`. For a partitioner
            that knows other paths, give a small model of your own, with `loss_fn` and `batch`.
        loss_fn: As for `Step`.
        batch: An example batch. The data is drawn from its rows.
        directory: An empty directory for a checkpoint. With several processes, it must be given, and shared.
        tolerance: The largest difference allowed, relative to an array's largest value.

    Raises:
        AssertionError: Names the stage and the leaf that differ, or the error that the stage raised.

    Example:
        >>> import jaxloop as jl
        >>> jl.testing.check_partitioner(jl.FSDPPartitioner())  # doctest: +SKIP
    """
    if not isinstance(partitioner, Partitioner):
        raise TypeError(f"`partitioner` must be an instance of `Partitioner`; got {partitioner!r}.")
    if (model is None) != (batch is None) or (model is None and loss_fn is not None):
        raise TypeError("Give `model` and `batch` together, with their `loss_fn`; or none of the three.")
    if directory is None and distributed.Coordinator().active:
        raise ValueError("In a job of several processes, give a `directory` that all of them share.")

    rng = np.random.default_rng(0)
    size = 2 * jax.device_count()
    is_own_model = model is not None
    if model is None:
        model = _MLP(width=4 * size)
        batch = {name: rng.normal(size=(4 * size, 4 * size)).astype(np.float32) for name in ("x", "y")}
        batch = _tree.map_named(functools.partial(_with_rows, partitioner.row_axis, 2 * size), batch)
    row_counts = (size, size, 2 * size, size, size + 1, size, size - 1)
    data = [_draw_rows(batch, partitioner.row_axis, rng.integers(2**30, size=rows)) for rows in row_counts]
    tested, reference = (
        _Workload(each, model, loss_fn if is_own_model else functools.partial(_squared_error, each), data)
        for each in (partitioner, _OneDevice(partitioner.row_axis))
    )
    assert_close = functools.partial(_compare.assert_close, tolerance=tolerance)

    with jax.default_matmul_precision("highest"), tempfile.TemporaryDirectory() as temporary:
        expected_initial = reference.initialize()
        with stage("partitioner", "initialising"):
            initial = tested.initialize()
            assert_close("state", initial, expected_initial)
            _assert_placed(initial, partitioner)

        expected_state, expected_outputs = reference.train(expected_initial)
        with stage("partitioner", "training"):
            state, outputs = tested.train(initial)
            assert_close("outputs", outputs, expected_outputs)
            assert_close("state", state, expected_state)
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(initial)):
                raise AssertionError("The state that was passed in has been deleted. Donate only when asked to.")

        with stage("partitioner", "evaluating"):
            assert_close("outputs", tested.evaluate(state), reference.evaluate(expected_state))

        if not is_own_model:  # The user's loss may not be one that microbatches can give.
            with stage("partitioner", "training with microbatches"):
                assert_close("result", tested.train(initial, 2), reference.train(expected_initial, 2))

        with stage("partitioner", "training with a copy"):
            _compare.assert_close("state", copy.deepcopy(tested).train(initial)[0], state, tolerance=0)

        with stage("partitioner", "saving and restoring"):
            checkpoint.save(directory or temporary, state)
            restored = checkpoint.restore(directory or temporary, initial)
            _compare.assert_close("state", restored, state, tolerance=0)
            _assert_placed(restored, partitioner)
            resumed, _ = tested.train(restored)
            expected_resumed, _ = reference.train(expected_state)
            assert_close("state", resumed, expected_resumed)


class _OneDevice(Partitioner):
    """The reference. Unlike `SingleDevicePartitioner`, it does not warn in a job of several processes."""

    def __init__(self, row_axis: RowAxis) -> None:
        self._row_axis = row_axis

    def row_axis(self, path: str, leaf: Any) -> int | None:
        return self._row_axis(path, leaf)

    def shard_init_fn(self, init_fn: Callable[[Batch], State]) -> Callable[[Batch], State]:
        return jax.jit(init_fn)

    def shard_batch(self, batch: Batch) -> Batch:
        return jax.device_put(batch)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        return jax.jit(fn, **jit_options)

    def make_placement(self) -> Placement:
        return Placement()

    def spans_processes(self) -> bool:
        return False


class _MLP(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        # Flax numbers layers as they are made, and a user's rules may depend on these names and shapes.
        hidden = nn.tanh(nn.Dense(self.width, name="Dense_1")(x))
        hidden = nn.tanh(nn.Dense(self.width, name="Dense_0")(hidden))
        hidden = nn.BatchNorm(use_running_average=not train)(hidden)
        return nn.Dense(x.shape[-1], name="Dense_2")(hidden)


def _squared_error(
    partitioner: Partitioner, model: Callable[..., jax.Array], batch: Batch, ctx: Context
) -> tuple[jax.Array, Output]:
    x, y = (jnp.moveaxis(batch[name], partitioner.row_axis(name, batch[name]) or 0, 0) for name in ("x", "y"))
    if partitioner.count_data_shards() > 1 and not ctx.train:
        rows = jax.P(partitioner.data_axis)
        x = jax.reshard(x, rows) if _explicit.is_on() else jax.lax.with_sharding_constraint(x, rows)
        x = jax.shard_map(lambda x: x, in_specs=rows, out_specs=rows)(x)
    errors = (model(x, ctx.train) - y) ** 2
    # The sum shows rows that were dropped or added, and the collected errors show their order.
    return errors, {"rows": metrics.Sum(np.ones(len(errors), int)), "errors": metrics.Collect(errors.sum(1))}


class _Workload:
    """The training and evaluation that are compared, under one partitioner."""

    def __init__(self, partitioner: Partitioner, model: object, loss_fn: LossFn | None, data: list[Batch]) -> None:
        key = jax.random.key(0)
        optimizer = optax.sgd(0.05, momentum=0.5)  # Adam would hide a gradient of the wrong scale.
        self._train_steps = {
            count: Step(key, model, optimizer, partitioner, train=True, loss_fn=loss_fn, microbatches=count)
            for count in (1, 2)
        }
        self._eval_step = Step(key, model, None, partitioner, loss_fn=loss_fn)
        self._example = data[0]
        self._data = data
        if partitioner.spans_processes():
            self._data = [_tree.map_named(functools.partial(_local_rows, partitioner.row_axis), each) for each in data]

    def initialize(self) -> State:
        return self._train_steps[1].initialize_model(self._example)

    def train(self, state: State, microbatches: int = 1) -> tuple[State, Output]:
        state, outputs = TrainLoop(self._train_steps[microbatches])(state, self._data)
        return state, {"loss": np.array(outputs["loss"]), "examples": outputs.num_examples, **outputs.summary("mean ")}

    def evaluate(self, state: State) -> Output:
        _, outputs = EvalLoop(self._eval_step)(state, self._data)
        summary = outputs.summary()
        return {name: summary[name] if name in summary else outputs.concatenate(name) for name in outputs}


def _axis_of(row_axis: RowAxis, path: str, leaf: np.ndarray) -> int | None:
    """An array that no data axis splits has its rows first."""
    if not np.ndim(leaf):
        return None
    return row_axis(path, shape_of(leaf)) or 0


def _with_rows(row_axis: RowAxis, features: int, path: str, square: np.ndarray) -> np.ndarray:
    return square[:features] if _axis_of(row_axis, path, square) else square[:, :features]


def _draw_rows(batch: Batch, row_axis: RowAxis, indices: np.ndarray) -> Batch:
    def draw(path: str, leaf: np.ndarray) -> np.ndarray:
        axis = _axis_of(row_axis, path, leaf)
        return leaf if axis is None else np.take(leaf, indices % leaf.shape[axis], axis)

    return _tree.map_named(draw, batch)


def _local_rows(row_axis: RowAxis, path: str, leaf: np.ndarray) -> np.ndarray:
    axis = _axis_of(row_axis, path, leaf)
    return leaf if axis is None else np.array_split(leaf, jax.process_count(), axis)[jax.process_index()]


def _assert_placed(state: State, partitioner: Partitioner) -> None:
    """Checks that the state is where the partitioner's `mesh` and `sharding` say."""
    named = _tree.named_leaves(state)
    mesh = partitioner.mesh
    declared = jax.tree.leaves(partitioner.sharding)
    if len(declared) == 1:
        declared *= len(named)
    if declared and len(declared) != len(named):
        raise AssertionError(f"`sharding` has {len(declared)} leaves, and the state {len(named)}.")
    for index, (path, leaf) in enumerate(named):
        if not isinstance(leaf, jax.Array):
            raise AssertionError(f"state/{path} is a {type(leaf).__name__}, not an array on the devices.")
        if mesh is not None and leaf.sharding.device_set != set(mesh.devices.flat):
            raise AssertionError(f"state/{path} is on {leaf.sharding.num_devices} of the mesh's {mesh.size} devices.")
        if declared and not leaf.sharding.is_equivalent_to(declared[index], leaf.ndim):
            raise AssertionError(f"state/{path} is laid out as {leaf.sharding}, but `sharding` says {declared[index]}.")
