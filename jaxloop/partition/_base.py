"""The partitioner interface."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _repr
from jaxloop.distributed import Coordinator
from jaxloop.partition import _copying, _specs
from jaxloop.partition._init import InitFn
from jaxloop.partition._placement import Placement
from jaxloop.types import Batch, PyTree, State


class Partitioner(abc.ABC):
    """Places states and batches on devices, and compiles functions of them.

    A subclass that implements the three abstract methods works with every other part, one step per call. If it also
    returns a `Placement` from `make_placement`, loops fuse its steps. To change only how arrays are split, subclass
    `MeshPartitioner` instead.
    """

    def __repr__(self) -> str:
        return _repr.of(self, mesh=self.mesh)

    def __getstate__(self) -> dict[str, Any]:
        return _copying.with_devices_by_id(vars(self))

    @abc.abstractmethod
    def shard_init_fn(self, init_fn: InitFn) -> InitFn:
        """Wraps the function that makes a state, so that the state is made where it will live.

        Args:
            init_fn: A pure function from an example batch to a state.
        """

    @abc.abstractmethod
    def shard_batch(self, batch: Batch) -> Batch:
        """Puts a batch on the devices.

        Args:
            batch: This process's local batch, as host arrays.
        """

    @abc.abstractmethod
    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        """Compiles a single step.

        Args:
            fn: A pure function `(state, batch) -> (state, outputs)`.
            **jit_options: Arguments to pass on to `jax.jit`.
        """

    @property
    def mesh(self) -> Mesh | None:
        """The devices, or None on one device."""
        return None

    @property
    def sharding(self) -> PyTree:
        """The state's sharding: one for all leaves, a tree of them, or None on one device."""
        return None

    @property
    def data_axis(self) -> str | tuple[str, ...] | None:
        """The mesh axes over which a batch's rows are split."""
        return None

    def make_placement(self) -> Placement | None:
        """Returns what a loop needs in order to fuse steps, or None to have it run one step per call.

        A loop that fuses steps uses the placement instead of `shard_batch` and `partition`.
        """
        return None

    def mesh_context(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which a model is traced apart from a compiled step. By default, it sets the mesh."""
        try:
            return jax.set_mesh(self.mesh)
        except ValueError:  # Within a trace, only the abstract mesh can be set.
            if self.mesh is None:
                raise
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def abstract_state(self, init_fn: InitFn, batch: Batch) -> State:
        """Returns the state that `shard_init_fn` would make, without allocating it.

        By default, this compiles `shard_init_fn(init_fn)` under `jax.jit`.

        Args:
            init_fn: A pure function from an example batch to a state.
            batch: The example batch.

        Returns:
            A `ShapeDtypeStruct`, with its sharding, for each leaf.
        """
        lowered = jax.jit(self.shard_init_fn(init_fn)).lower(batch)
        return with_shardings(lowered.out_info, lowered.compile().output_shardings)

    def state_shardings(self, state: State) -> PyTree:
        """Returns how a state is laid out, in the form of `sharding`, which is also the default.

        Args:
            state: A state, which may be traced, or its shapes.
        """
        return self.sharding

    def for_model(self, variables: PyTree) -> PyTree:
        """Returns a model's traced variables as the model should see them. By default, that is as they are stored.

        Args:
            variables: A tree of them.
        """
        return variables

    def count_data_shards(self) -> int:
        """Returns into how many parts a batch's rows are split: the product of the sizes of the data axes."""
        mesh = self.mesh
        if mesh is None:
            return 1
        return _specs.count_shards(mesh, self.data_axis)

    def spans_processes(self) -> bool:
        """Returns whether the processes of a job run each step together, rather than each on a copy of its own."""
        if not Coordinator().active:
            return False
        return self.mesh is None or self.mesh.is_multi_process

    def row_axis(self, path: str, leaf: _specs.Shaped) -> int | None:
        """Returns the dimension that holds the rows of a batch's leaf, or None if it has no rows.

        Local batches are joined along this dimension, and microbatches are cut along it.

        Args:
            path: The leaf's path in the batch, such as `"image"`.
            leaf: An array or a `ShapeDtypeStruct`.
        """
        return 0 if leaf.shape else None

    def shard_global_batch(self, batch: Batch) -> Batch | None:
        """Places a batch that has the rows of all processes, or that `shard_batch` refused as indivisible.

        Args:
            batch: The global batch, as host arrays.

        Returns:
            The placed batch. With None, the default, every device runs all rows, and `partition` is not used.
        """
        return None


def with_shardings(shapes: State, shardings: State) -> State:
    """Returns a tree of `ShapeDtypeStruct`s that carry these shardings."""
    return jax.tree.map(lambda leaf, sharding: shape_of(leaf).update(sharding=sharding), shapes, shardings)
