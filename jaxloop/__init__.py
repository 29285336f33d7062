"""Small, orthogonal parts for writing your own JAX training loop."""

from jaxloop import (
    actions,
    checkpoint,
    data,
    errors,
    eval_loop,
    loop,
    metrics,
    models,
    outer_loop,
    outputs,
    partition,
    schedule,
    step,
    train_loop,
    types,
    writers,
)
from jaxloop.actions import Action, CheckpointAction, EarlyStoppingAction, ExportAction, ProgressAction, SummaryAction
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.errors import NonFiniteError, Preempted, StopTraining
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outer_loop import EvalContext, EvalSpec, OuterLoop
from jaxloop.outputs import Outputs
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.schedule import Every
from jaxloop.step import FunctionStep, Step
from jaxloop.train_loop import TrainLoop
from jaxloop.types import TrainState

__all__ = [
    "Action",
    "CheckpointAction",
    "CheckpointSpec",
    "EarlyStoppingAction",
    "EvalContext",
    "EvalLoop",
    "EvalSpec",
    "Every",
    "ExportAction",
    "FunctionStep",
    "Loop",
    "NonFiniteError",
    "OuterLoop",
    "Outputs",
    "Partitioner",
    "Preempted",
    "ProgressAction",
    "SingleDevicePartitioner",
    "Step",
    "StopTraining",
    "SummaryAction",
    "TrainLoop",
    "TrainState",
    "actions",
    "checkpoint",
    "data",
    "errors",
    "eval_loop",
    "loop",
    "metrics",
    "models",
    "outer_loop",
    "outputs",
    "partition",
    "schedule",
    "step",
    "train_loop",
    "types",
    "writers",
]
