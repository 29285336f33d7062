"""Batches from arrays in memory, a thread for slow loaders, and a stream that knows its place in any dataset."""

from jaxloop.data._loader import ArrayLoader, random_split
from jaxloop.data._mix import Mix, mix
from jaxloop.data._no_data import NoData
from jaxloop.data._prefetch import prefetch
from jaxloop.data._prefetch import unwrapped as unwrapped
from jaxloop.data._stream import Stream
from jaxloop.types import Position

__all__ = ["ArrayLoader", "Mix", "NoData", "Position", "Stream", "mix", "prefetch", "random_split"]
