"""The loop that runs a step N times."""

from jaxloop import _compat
from jaxloop.loop._loop import Loop

__all__ = ["Loop"]


def __getattr__(name: str) -> object:
    _compat.no_attribute(__name__, name)
