"""Small, orthogonal parts for writing your own JAX training loop."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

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
    outer_loop,
    outputs,
    partition,
    run,
    schedule,
    step,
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
    SpikeAction,
    SummaryAction,
    SystemStatsAction,
    WatchdogAction,
)
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.errors import NonFiniteError, Preempted, Rollback, StopTraining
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
from jaxloop.run import Checkpointer, RunContext, SignalHandler
from jaxloop.schedule import Every
from jaxloop.step import FunctionStep, MultiStep, Step, VmapStep
from jaxloop.train_loop import TrainLoop
from jaxloop.types import TrainState

if _TYPE_CHECKING:
    from jaxloop import debug, harvest, nn, optim, plan, report, serving, stats, testing

__all__ = [
    "Action",
    "CheckpointAction",
    "CheckpointSpec",
    "Checkpointer",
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
    "MultiStep",
    "NonFiniteError",
    "OuterLoop",
    "Outputs",
    "Partitioner",
    "Preempted",
    "ProfileAction",
    "ProgressAction",
    "Rollback",
    "RunContext",
    "RunInfoAction",
    "SPMDPartitioner",
    "SignalHandler",
    "SingleDevicePartitioner",
    "SpikeAction",
    "Step",
    "StopTraining",
    "SummaryAction",
    "SystemStatsAction",
    "TrainLoop",
    "TrainState",
    "VmapStep",
    "WatchdogAction",
    "actions",
    "checkpoint",
    "data",
    "debug",
    "distributed",
    "errors",
    "eval_loop",
    "harvest",
    "loop",
    "metrics",
    "models",
    "nn",
    "optim",
    "outer_loop",
    "outputs",
    "partition",
    "plan",
    "report",
    "run",
    "schedule",
    "serving",
    "stats",
    "step",
    "testing",
    "train_loop",
    "types",
    "writers",
]


def __getattr__(name: str) -> object:
    """Imports a tool when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"jaxloop.{name}")


def __dir__() -> list[str]:
    return __all__
