"""Actions observe a run, on a schedule. Any callable `(state, outputs)` is one."""

from jaxloop.actions._base import Action
from jaxloop.actions._base import ActionList as ActionList
from jaxloop.actions._base import needs_outputs as needs_outputs
from jaxloop.actions._early_stopping import EarlyStoppingAction
from jaxloop.actions._export import ExportAction
from jaxloop.actions._profile import ProfileAction
from jaxloop.actions._progress import ProgressAction
from jaxloop.actions._run_info import RunInfoAction
from jaxloop.actions._saving import CheckpointAction
from jaxloop.actions._spikes import SpikeAction
from jaxloop.actions._summary import SummaryAction
from jaxloop.actions._system import SystemStatsAction
from jaxloop.actions._watchdog import WatchdogAction
from jaxloop.types import MetricType, MetricWithMetadata

__all__ = [
    "Action",
    "CheckpointAction",
    "EarlyStoppingAction",
    "ExportAction",
    "MetricType",
    "MetricWithMetadata",
    "ProfileAction",
    "ProgressAction",
    "RunInfoAction",
    "SpikeAction",
    "SummaryAction",
    "SystemStatsAction",
    "WatchdogAction",
]
