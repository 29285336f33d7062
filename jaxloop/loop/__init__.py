"""The loop that runs a step N times."""

from jaxloop.loop._loop import Loop

__all__ = ["Loop"]
