"""Partitioners say where the state and the batches live."""

from jaxloop.partition._base import Partitioner
from jaxloop.partition._combined import combine
from jaxloop.partition._make_mesh import make_mesh
from jaxloop.partition._mesh import MeshPartitioner
from jaxloop.partition._placement import Placement
from jaxloop.partition._single_device import SingleDevicePartitioner
from jaxloop.partition._strategies import DataParallelPartitioner, FSDPPartitioner, SPMDPartitioner

__all__ = [
    "DataParallelPartitioner",
    "FSDPPartitioner",
    "MeshPartitioner",
    "Partitioner",
    "Placement",
    "SPMDPartitioner",
    "SingleDevicePartitioner",
    "combine",
    "make_mesh",
]
