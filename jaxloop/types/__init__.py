"""The values that pass between jaxloop's parts."""

from jaxloop._adapt._google import Array, BatchSpec, PRNGType, Scalar
from jaxloop.types._history import Attempt, History, Repair
from jaxloop.types._run import ActionLike, Dataset, Run
from jaxloop.types._usage import Usage
from jaxloop.types._values import (
    Batch,
    Context,
    LossFn,
    MetricType,
    MetricWithMetadata,
    Output,
    PyTree,
    State,
    TrainState,
)

__all__ = [
    "ActionLike",
    "Array",
    "Attempt",
    "Batch",
    "BatchSpec",
    "Context",
    "Dataset",
    "History",
    "LossFn",
    "MetricType",
    "MetricWithMetadata",
    "Output",
    "PRNGType",
    "PyTree",
    "Repair",
    "Run",
    "Scalar",
    "State",
    "TrainState",
    "Usage",
]
