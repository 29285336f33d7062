"""Saving and restoring states, with or without a loop."""

from jaxloop.checkpoint._api import reasons_to_keep as reasons_to_keep
from jaxloop.checkpoint._api import restore, save, steps
from jaxloop.checkpoint._export import export_weights, import_weights, weight_shapes
from jaxloop.checkpoint._format import Manifest as Manifest
from jaxloop.checkpoint._listing import check_no_foreign_steps as check_no_foreign_steps
from jaxloop.checkpoint._manager_store import ManagerStore as ManagerStore
from jaxloop.checkpoint._packed import checksums as checksums
from jaxloop.checkpoint._reading import Checkpoint as Checkpoint
from jaxloop.checkpoint._resume import Restored as Restored
from jaxloop.checkpoint._resume import follow as follow
from jaxloop.checkpoint._resume import fork_point as fork_point
from jaxloop.checkpoint._resume import latest_valid as latest_valid
from jaxloop.checkpoint._spec import CheckpointSpec
from jaxloop.checkpoint._store import Store as Store
from jaxloop.checkpoint._store import refuse_nans as refuse_nans
from jaxloop.checkpoint._warm_start import warm_start

__all__ = [
    "CheckpointSpec",
    "export_weights",
    "import_weights",
    "restore",
    "save",
    "steps",
    "warm_start",
    "weight_shapes",
]
