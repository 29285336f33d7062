"""One partitioner for a state whose parts have partitioners of their own."""

from collections.abc import Mapping

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxloop.partition._base import Partitioner
from jaxloop.partition._mesh import MeshPartitioner
from jaxloop.types import State


def combine(partitioners: Mapping[str, Partitioner]) -> Partitioner:
    """Returns a partitioner for a dict of states, which lays each out as its own does. They must share their mesh.

    Args:
        partitioners: The partitioner of each entry. Other entries are replicated, and the first splits the batches.
    """
    (first_name, first), *others = partitioners.items()
    if all(isinstance(each, MeshPartitioner) for each in partitioners.values()):
        for name, other in others:
            if other.mesh != first.mesh or other.data_axis != first.data_axis:
                raise ValueError(
                    f"{first_name!r} and {name!r} run on one batch, so their partitioners need the same mesh and "
                    "`data_axis`. Make the mesh once, and give it to both."
                )
        return _Combined({name: each for name, each in partitioners.items() if isinstance(each, MeshPartitioner)})
    for name, other in others:
        if other is not first and not (type(other) is type(first) and first.mesh is other.mesh is None):
            raise ValueError(
                f"{first_name!r} has a {type(first).__name__}, but {name!r} has a {type(other).__name__}. Give all "
                "of them the same partitioner, or `MeshPartitioner`s on one mesh."
            )
    return first


class _Combined(MeshPartitioner):
    def __init__(self, parts: dict[str, MeshPartitioner]) -> None:
        self._parts = parts
        self._first = next(iter(parts.values()))
        super().__init__(self._first.mesh, self._first.data_axis, explicit=bool(self._first.mesh.explicit_axes))

    def batch_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        return self._first.batch_spec(path, leaf)

    def _state_shardings(self, state: State) -> list[NamedSharding]:
        shardings = []
        for name in sorted(state):  # The order of a dict's leaves.
            if name in self._parts:
                shardings += self._parts[name]._state_shardings(state[name])
            else:
                shardings += [NamedSharding(self.mesh, PartitionSpec())] * len(jax.tree.leaves(state[name]))
        return shardings
