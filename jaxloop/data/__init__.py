"""Batches from arrays that fit in memory, and a thread for slow loaders. Anything more is a job for Grain."""

from jaxloop.data._loader import ArrayLoader, random_split
from jaxloop.data._prefetch import prefetch

__all__ = ["ArrayLoader", "prefetch", "random_split"]
