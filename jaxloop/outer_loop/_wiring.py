"""The mistakes in wiring an `OuterLoop` that can be told before it runs."""

import itertools
from collections.abc import Sequence

from absl import logging

from jaxloop._adapt import _datasets
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.data import unwrapped
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outer_loop._evaluation import EvalSpec
from jaxloop.partition import SingleDevicePartitioner
from jaxloop.step import StepProgram


def check_parts(train_loop: Loop | None, eval_loops: Sequence[EvalLoop], spec: CheckpointSpec | None) -> None:
    if train_loop is not None and not (isinstance(train_loop, Loop) and train_loop.loop_state.info.trains):
        raise TypeError(f"`train_loop` must be a `TrainLoop(step)`; got a {type(train_loop).__name__}.")
    for loop in eval_loops:
        if not isinstance(loop, EvalLoop):
            raise TypeError(f"`eval_loops` must hold `EvalLoop(step)`s; it holds a {type(loop).__name__}.")
    _number_unnamed(eval_loops)
    names = [loop.name for loop in (train_loop, *eval_loops) if loop is not None]
    if not names:
        raise ValueError("`OuterLoop` has nothing to run. Give it a `train_loop`, `eval_loops`, or both.")
    for name in names:
        count = names.count(name)
        if count > 1:
            raise ValueError(f"{count} loops are named {name!r}, so their metrics would mix. Give each a `name=`.")
    if not isinstance(spec, CheckpointSpec | None):
        raise TypeError(f"`checkpoint_spec` must be a `CheckpointSpec(directory)`; got {spec!r}.")
    if train_loop is None:
        return
    for loop in eval_loops:
        _check_meshes(train_loop, loop)
    if spec and spec.best and not any(spec.best.startswith(f"{name}/") for name in names):
        raise ValueError(f'`best={spec.best!r}` must be "<loop name>/<metric>"; the loops are {names}.')


def check_eval_specs(eval_loops: Sequence[EvalLoop], specs: Sequence[EvalSpec], best: str | None) -> None:
    for spec in specs:
        if not isinstance(spec, EvalSpec):
            raise TypeError(f"`eval_specs` must hold `EvalSpec(dataset)`s; it holds a {type(spec).__name__}.")
    if len(specs) != len(eval_loops):
        raise ValueError(
            f"There are {len(eval_loops)} eval loop(s), {[loop.name for loop in eval_loops]}, but "
            f"{len(specs)} eval spec(s). Pass one `EvalSpec` for each loop, in the same order."
        )
    for loop, spec in zip(eval_loops, specs, strict=True):
        is_compared = loop.loop_state.is_compared or (best or "").startswith(f"{loop.name}/")
        if is_compared and _datasets.goes_on_where_it_was(unwrapped(spec.dataset)):
            raise ValueError(
                f"The data of the loop {loop.name!r} is an iterator, so each evaluation would score other examples, "
                "which `best=` or an action then compares. Pass a list, a loader, or a function that starts afresh."
            )


def _number_unnamed(eval_loops: Sequence[EvalLoop]) -> None:
    loops = list(dict.fromkeys(eval_loops))
    taken = [loop.name for loop in loops if not loop.has_default_name]
    for loop in loops:
        if loop.has_default_name and loop.name in taken:
            numbered = (f"{loop.name}_{count}" for count in itertools.count(2))
            loop.loop_state.rename(next(name for name in numbered if name not in taken))
        taken.append(loop.name)


def _check_meshes(train_loop: Loop, eval_loop: Loop) -> None:
    ours = StepProgram.of(train_loop.step).partitioner
    theirs = StepProgram.of(eval_loop.step).partitioner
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
