"""Partitioners say where the state and the batches live."""

from jaxloop.partition._base import Partitioner, SingleDevicePartitioner

__all__ = ["Partitioner", "SingleDevicePartitioner"]
