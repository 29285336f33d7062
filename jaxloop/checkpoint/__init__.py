"""Saving and restoring states, with or without a loop."""

from jaxloop.checkpoint._api import restore, save, steps
from jaxloop.checkpoint._export import export_weights, import_weights
from jaxloop.checkpoint._spec import CheckpointSpec
from jaxloop.checkpoint._warm_start import warm_start

__all__ = ["CheckpointSpec", "export_weights", "import_weights", "restore", "save", "steps", "warm_start"]
