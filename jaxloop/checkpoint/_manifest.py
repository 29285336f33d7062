"""Former names, until their last callers have gone."""

from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._packed import Packed

__all__ = ["Manifest", "Packed"]
