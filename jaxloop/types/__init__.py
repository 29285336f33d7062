"""The values that pass between jaxloop's parts."""

from jaxloop._adapt._google import Array, BatchSpec, PRNGType, Scalar
from jaxloop.types._history import Attempt, History, Repair
from jaxloop.types._history import Finding as Finding
from jaxloop.types._position import Holder as Holder
from jaxloop.types._position import Position as Position
from jaxloop.types._request import Request as Request
from jaxloop.types._run import ActionLike, Dataset, Run
from jaxloop.types._snapshot import Snapshot as Snapshot
from jaxloop.types._snapshot import is_donated as is_donated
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
