"""Small, orthogonal parts for writing your own JAX training loop."""

from jaxloop import (
    actions,
    checkpoint,
    data,
    distributed,
    errors,
    eval_loop,
    loop,
    metrics,
    models,
    nn,
    outer_loop,
    outputs,
    partition,
    plan,
    report,
    schedule,
    step,
    testing,
    train_loop,
    types,
    writers,
)
from jaxloop.actions import (
    Action,
    CheckpointAction,
    EarlyStoppingAction,
    ExportAction,
    ProfileAction,
    ProgressAction,
    RunInfoAction,
    SummaryAction,
    SystemStatsAction,
)
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.errors import NonFiniteError, Preempted, StopTraining
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outer_loop import EvalContext, EvalSpec, OuterLoop
from jaxloop.outputs import Outputs
from jaxloop.partition import (
    DataParallelPartitioner,
    FSDPPartitioner,
    MeshPartitioner,
    Partitioner,
    SingleDevicePartitioner,
    SPMDPartitioner,
)
from jaxloop.schedule import Every
from jaxloop.step import FunctionStep, Step
from jaxloop.train_loop import TrainLoop
from jaxloop.types import TrainState

__all__ = [
    "Action",
    "CheckpointAction",
    "CheckpointSpec",
    "DataParallelPartitioner",
    "EarlyStoppingAction",
    "EvalContext",
    "EvalLoop",
    "EvalSpec",
    "Every",
    "ExportAction",
    "FSDPPartitioner",
    "FunctionStep",
    "Loop",
    "MeshPartitioner",
    "NonFiniteError",
    "OuterLoop",
    "Outputs",
    "Partitioner",
    "Preempted",
    "ProfileAction",
    "ProgressAction",
    "RunInfoAction",
    "SPMDPartitioner",
    "SingleDevicePartitioner",
    "Step",
    "StopTraining",
    "SummaryAction",
    "SystemStatsAction",
    "TrainLoop",
    "TrainState",
    "actions",
    "checkpoint",
    "data",
    "distributed",
    "errors",
    "eval_loop",
    "loop",
    "metrics",
    "models",
    "nn",
    "outer_loop",
    "outputs",
    "partition",
    "plan",
    "report",
    "schedule",
    "step",
    "testing",
    "train_loop",
    "types",
    "writers",
]
