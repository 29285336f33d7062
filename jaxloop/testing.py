"""Checks for the authors of partitioners."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from jaxloop import checkpoint, distributed, metrics
from jaxloop._util import _arrays, _paths, _tree
from jaxloop.distributed import Coordinator
from jaxloop.eval_loop import EvalLoop
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import Step
from jaxloop.train_loop import TrainLoop
from jaxloop.types import Batch, Context, LossFn, State

__all__ = ["check_partitioner"]


def check_partitioner(
    partitioner: Partitioner,
    *,
    model: Any = None,
    loss_fn: LossFn | None = None,
    batch: Batch = None,
    directory: _paths.PathLike | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Initialises, trains, evaluates ragged data, saves and restores, and compares each with a single device.

    Args:
        partitioner: The one to check.
        model: By default a Linen MLP with the layers `Dense_0` to `Dense_2` and `BatchNorm_0`. For a partitioner
            that knows other paths, give a small model of your own, with `loss_fn` and `batch`.
        loss_fn: As for `Step`.
        batch: An example, from whose rows the data is drawn.
        directory: An empty directory for a checkpoint. With several processes, it must be given, and shared.
        tolerance: The largest difference allowed, relative to an array's largest value.

    Raises:
        AssertionError: Names the stage and the leaf that differ, or the error that the stage raised.
    """
    if not isinstance(partitioner, Partitioner):
        raise TypeError(f"`partitioner` must be an instance of `Partitioner`; got {partitioner!r}.")
    if (model is None) != (batch is None) or (model is None and loss_fn is not None):
        raise TypeError("Give `model` and `batch` together, with their `loss_fn`; or none of the three.")
    if directory is None and Coordinator().active:
        raise ValueError("In a job of several processes, give a `directory` that all of them share.")
    size, rng = 2 * jax.device_count(), np.random.default_rng(0)
    if model is None:
        model, loss_fn = _Net(4 * size), _loss
        batch = {name: rng.normal(size=(4 * size, 2 * size)).astype(np.float32) for name in "xy"}
    data = [_rows(batch, rng, rows) for rows in (size, size, 2 * size, size, size + 1, size, size - 1)]
    reference = SingleDevicePartitioner()
    reference._said_not_alone = True
    ours, theirs = (_Side(each, model, loss_fn, data) for each in (partitioner, reference))
    same = functools.partial(_assert_close, tolerance=tolerance)

    with jax.default_matmul_precision("highest"), tempfile.TemporaryDirectory() as temporary:
        first = theirs.train_step.initialize_model(data[0])
        with _stage("initialising"):
            start = ours.train_step.initialize_model(data[0])
            same("state", start, first)
            _assert_placed(start, partitioner)
        expected, expected_outputs = theirs.train(first)
        with _stage("training"):
            state, outputs = ours.train(start)
            same("outputs", outputs, expected_outputs)
            same("state", state, expected)
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(start)):
                raise AssertionError("The state that was passed in has been deleted. Donate only when asked to.")
        with _stage("evaluating"):
            same("outputs", ours.evaluate(state), theirs.evaluate(expected))
        with _stage("saving and restoring"):
            checkpoint.save(directory or temporary, state)
            restored = checkpoint.restore(directory or temporary, start)
            _assert_close("state", restored, state, tolerance=0)
            _assert_placed(restored, partitioner)
            same("state", ours.train(restored)[0], theirs.train(expected)[0])


class _Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        hidden = nn.tanh(nn.Dense(self.width)(nn.tanh(nn.Dense(self.width)(x))))
        return nn.Dense(x.shape[-1])(nn.BatchNorm(use_running_average=not train)(hidden))


def _loss(model: Any, batch: Batch, ctx: Context) -> Any:
    errors = (model(batch["x"], ctx.train) - batch["y"]) ** 2
    return errors, {"rows": metrics.Sum(np.ones(len(errors), int)), "errors": metrics.Collect(errors.sum(1))}


class _Side:
    """The work that is compared, under one partitioner."""

    def __init__(self, partitioner: Partitioner, model: Any, loss_fn: LossFn | None, data: list[Batch]) -> None:
        # Adam would hide a gradient of the wrong scale.
        key, optimizer = jax.random.key(0), optax.sgd(0.05, momentum=0.5)
        self.train_step = Step(key, model, optimizer, partitioner, train=True, loss_fn=loss_fn)
        self._eval_step = Step(key, model, None, partitioner, loss_fn=loss_fn)
        self._data = jax.tree.map(_own_share, data) if partitioner.spans_processes() else data

    def train(self, state: State) -> tuple[State, Any]:
        state, outputs = TrainLoop(self.train_step)(state, self._data)
        return state, {"loss": np.array(outputs["loss"]), **outputs.summary("mean ")}

    def evaluate(self, state: State) -> Any:
        outputs = EvalLoop(self._eval_step)(state, self._data)[1]
        summary = outputs.summary()
        return {name: summary[name] if name in summary else outputs.concatenate(name) for name in outputs}


def _rows(batch: Batch, rng: np.random.Generator, count: int) -> Batch:
    picks = rng.integers(2**30, size=count)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[picks % len(leaf)] if np.ndim(leaf) else leaf, batch)


def _own_share(leaf: Any) -> Any:
    return np.array_split(leaf, jax.process_count())[jax.process_index()] if np.ndim(leaf) else leaf


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
        raise AssertionError(f"The partitioner fails at {name}. {kind}{error}") from error


def _assert_close(root: str, found: Any, expected: Any, tolerance: float) -> None:
    if changes := _tree.differences(root, jax.tree.leaves(expected), jax.tree.leaves(found)):
        named = _tree.differences(root, expected, found)
        raise AssertionError(f"Compared with a single device, {_tree.some(named or changes)}.")
    for (path, ours), theirs in zip(_tree.named_leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = (_arrays.widen(distributed.to_host(_tree.bits(leaf))) for leaf in (ours, theirs))
        gap, scale = np.abs(ours - theirs).max(initial=0), max(np.abs(theirs).max(initial=0), 0.01)
        if not gap <= tolerance * scale:
            raise AssertionError(f"{_tree.under(root, path)} is off by up to {gap:.3g}, in values up to {scale:.3g}.")


def _assert_placed(state: State, partitioner: Partitioner) -> None:
    named, mesh, said = _tree.named_leaves(state), partitioner.mesh, jax.tree.leaves(partitioner.sharding)
    if len(said) not in (0, 1, len(named)):
        raise AssertionError(f"`sharding` has {len(said)} leaves, and the state {len(named)}.")
    for index, (path, leaf) in enumerate(named):
        if not isinstance(leaf, jax.Array):
            raise AssertionError(f"state/{path} is a {type(leaf).__name__}, not an array on the devices.")
        if mesh is not None and leaf.sharding.device_set != set(mesh.devices.flat):
            raise AssertionError(f"state/{path} is on {leaf.sharding.num_devices} of the mesh's {mesh.size} devices.")
        if said and not leaf.sharding.is_equivalent_to(claim := said[index % len(said)], leaf.ndim):
            raise AssertionError(f"state/{path} is laid out as {leaf.sharding}, but `sharding` says {claim}.")
