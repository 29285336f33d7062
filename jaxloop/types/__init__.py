"""The values that pass between jaxloop's parts."""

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
    "Batch",
    "Context",
    "Dataset",
    "LossFn",
    "MetricType",
    "MetricWithMetadata",
    "Output",
    "PyTree",
    "Run",
    "State",
    "TrainState",
    "Usage",
]
