"""Saving and restoring states, with or without a loop."""

from jaxloop.checkpoint._api import reasons_to_keep, restore, save, steps
from jaxloop.checkpoint._export import export_weights, import_weights, weight_shapes
from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._manager_store import ManagerStore
from jaxloop.checkpoint._packed import checksums
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.checkpoint._resume import Restored, follow, fork_point, latest_valid
from jaxloop.checkpoint._spec import CheckpointSpec
from jaxloop.checkpoint._store import Store
from jaxloop.checkpoint._warm_start import warm_start

__all__ = [
    "Checkpoint",
    "CheckpointSpec",
    "ManagerStore",
    "Manifest",
    "Restored",
    "Store",
    "checksums",
    "export_weights",
    "follow",
    "fork_point",
    "import_weights",
    "latest_valid",
    "reasons_to_keep",
    "restore",
    "save",
    "steps",
    "warm_start",
    "weight_shapes",
]
