"""The loop that interleaves training and evaluation."""

import collections
from collections.abc import Sequence
from typing import Any

from absl import logging

from jaxloop._outer.evaluation import EvalContext, EvalSpec
from jaxloop._outer.job import Job, Memory
from jaxloop._outer.launch import launch
from jaxloop._util import _checks, _datasets
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outputs import STOP_LOOP, Outputs
from jaxloop.partition import SingleDevicePartitioner
from jaxloop.step import BaseStep
from jaxloop.types import State

__all__ = ["STOP_LOOP", "CheckpointSpec", "EvalContext", "EvalSpec", "OuterLoop"]


class OuterLoop:
    """Runs a train loop again and again, with eval loops in between, until a limit is met.

    Args:
        train_loop: Without one, the eval loops run once; or, with a `checkpoint_spec`, on each checkpoint
            as it appears.
        eval_loops: Each needs a name of its own.
        checkpoint_spec: Where to resume from and save to.
    """

    def __init__(
        self,
        train_loop: Loop | None = None,
        eval_loops: Sequence[EvalLoop] | None = None,
        checkpoint_spec: CheckpointSpec | None = None,
    ) -> None:
        self._spec = checkpoint_spec
        self._train_loop = train_loop
        self._eval_loops: list[EvalLoop] = _checks.listed("eval_loops", eval_loops)
        self._memory = Memory()
        if train_loop is not None and not (isinstance(train_loop, Loop) and train_loop._trains):
            raise TypeError(f"`train_loop` must be a `TrainLoop(step)`; got a {type(train_loop).__name__}.")
        for loop in self._eval_loops:
            if not isinstance(loop, EvalLoop):
                raise TypeError(f"`eval_loops` must hold `EvalLoop(step)`s; it holds a {type(loop).__name__}.")
        names = collections.Counter(loop.name for loop in [train_loop, *self._eval_loops] if loop)
        if not names:
            raise ValueError("`OuterLoop` has nothing to run. Give it a `train_loop`, `eval_loops`, or both.")
        for name, count in names.items():
            if count > 1:
                raise ValueError(f"{count} loops are named {name!r}, so their metrics would mix. Give each a `name=`.")
        if train_loop is not None:
            for loop in self._eval_loops:
                _check_meshes(train_loop, loop)
        if not isinstance(checkpoint_spec, CheckpointSpec | None):
            raise TypeError(f"`checkpoint_spec` must be a `CheckpointSpec(directory)`; got {checkpoint_spec!r}.")
        best = checkpoint_spec and checkpoint_spec.best
        if best and train_loop and not any(best.startswith(f"{name}/") for name in names):
            raise ValueError(f'`best={best!r}` must be "<loop name>/<metric>"; the loops are {list(names)}.')

    def __call__(
        self,
        state: State,
        train_dataset: Any = None,
        train_total_steps: int | None = None,
        train_loop_steps: int | None = None,
        eval_specs: Sequence[EvalSpec] | None = None,
        *,
        train_epochs: int | None = None,
        train_total_examples: int | None = None,
        train_total_seconds: float | None = None,
        log_num_flops: bool = False,
    ) -> tuple[State, Outputs]:
        """Trains until the first limit is met, the data ends, or an action stops the run.

        Args:
            state: The state to start from, unless there is a checkpoint.
            train_dataset: An iterable of batches, or a function that returns one.
            train_total_steps: The global step at which to end.
            train_loop_steps: Train loops end at multiples of this. By default a loop is an epoch or, without
                `train_epochs`, lasts until an evaluation or one of its actions is due by an `Every`.
            eval_specs: One `EvalSpec` for each eval loop.
            train_epochs: How often to go through `train_dataset`.
            train_total_examples: End with the step that reaches this many examples.
            train_total_seconds: End once this much time has passed.
            log_num_flops: Log the FLOPs of a train step, at the end.

        Returns:
            The last state, and the last train loop's outputs with `evals` and `stop_reason` set.
        """
        seconds = train_total_seconds
        given = {
            "steps": _checks.optional_integer("train_total_steps", train_total_steps, minimum=0),
            "epochs": _checks.optional_integer("train_epochs", train_epochs, minimum=0),
            "examples": _checks.optional_integer("train_total_examples", train_total_examples, minimum=0),
            "seconds": None if seconds is None else _checks.positive("train_total_seconds", seconds),
        }
        limits = {unit: limit for unit, limit in given.items() if limit is not None}
        loop_steps = _checks.optional_integer("train_loop_steps", train_loop_steps)
        if self._train_loop is not None:
            _datasets.check("train_dataset", train_dataset)
        elif train_dataset is not None:
            raise ValueError("There is a `train_dataset`, but this `OuterLoop` has no `train_loop`. Give it one.")
        evals = self._paired(eval_specs)
        job = Job(self._train_loop, evals, self._spec, train_dataset, limits, loop_steps, self._memory)
        result = launch(job, state)
        if log_num_flops and isinstance(step := job.loops[0].step, BaseStep):
            step._counters.log_flops()
        return result

    def _paired(self, eval_specs: Sequence[EvalSpec] | None) -> list[tuple[EvalLoop, EvalSpec]]:
        specs = _checks.listed("eval_specs", eval_specs)
        for spec in specs:
            if not isinstance(spec, EvalSpec):
                raise TypeError(f"`eval_specs` must hold `EvalSpec(dataset)`s; it holds a {type(spec).__name__}.")
        if len(specs) != len(self._eval_loops):
            raise ValueError(
                f"There are {len(self._eval_loops)} eval loop(s), {[loop.name for loop in self._eval_loops]}, but "
                f"{len(specs)} eval spec(s). Pass one `EvalSpec` for each loop, in the same order."
            )
        return list(zip(self._eval_loops, specs, strict=True))

    # For scripts in which an instance named `outer_loop` hides this module.
    CheckpointSpec = CheckpointSpec
    EvalSpec = EvalSpec
    STOP_LOOP = STOP_LOOP


def _check_meshes(train_loop: Loop, eval_loop: Loop) -> None:
    ours, theirs = (getattr(loop.step, "partitioner", None) for loop in (train_loop, eval_loop))
    if ours is None or theirs is None or ours.mesh is None or ours.mesh.size == 1:
        return
    found = f"The loop {train_loop.name!r} runs on the mesh {dict(ours.mesh.shape)}, but {eval_loop.name!r} on"
    if isinstance(theirs, SingleDevicePartitioner):
        if ours.spans_processes():
            raise ValueError(f"{found} a single device. Give both steps the same partitioner.")
        logging.warning("%s none, so its batches are not split. Give both steps the same partitioner.", found)
    elif theirs.mesh is not None:
        same_axes = list(ours.mesh.shape.items()) == list(theirs.mesh.shape.items())
        if not same_axes or ours.mesh.device_ids.tolist() != theirs.mesh.device_ids.tolist():
            other = "other devices, or the same in another order" if same_axes else dict(theirs.mesh.shape)
            raise ValueError(f"{found} {other}. They share a state, so give both steps the same mesh.")
