"""The base of the partitioners that lay arrays out on a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxloop import distributed
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _states, _tree
from jaxloop.partition import _specs
from jaxloop.partition._base import Partitioner
from jaxloop.partition._make_mesh import make_mesh
from jaxloop.partition._mesh_placement import MeshPlacement, check_same_everywhere
from jaxloop.partition._placement import Placement, run_init
from jaxloop.types import Batch, State


class MeshPartitioner(Partitioner):
    """Splits a batch's rows over `data_axis`, and each parameter as `param_spec` says.

    Override `param_spec`, and the optimizer state, fusing and restoring follow.

    Args:
        mesh: None means all devices along `data_axis`. Explicit axes are used as Auto axes.
        data_axis: The axis, or a tuple of them, over which rows are split.
    """

    def __init__(self, mesh: Mesh | None = None, data_axis: str | tuple[str, ...] = "data") -> None:
        axes = _specs.axes_of(data_axis)
        if mesh is None:
            if len(axes) != 1:
                raise ValueError(f"Without a mesh, `data_axis` must be one name; got {data_axis!r}. Use `make_mesh`.")
            mesh = make_mesh(devices=None, **{axes[0]: -1})
        if not isinstance(mesh, Mesh):
            raise TypeError(f"`mesh` must be a `Mesh`, as `partition.make_mesh` returns; got {mesh!r:.80}.")
        _specs.check_axes(mesh, "`data_axis`", list(axes))
        if 1 < (count := len({device.process_index for device in mesh.devices.flat})) < jax.process_count():
            raise ValueError(f"The mesh has devices of {count} of {jax.process_count()} processes. Use those of all.")
        self._mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        self._data_axis = tuple(data_axis) if isinstance(data_axis, list) else data_axis
        self._sharding: Any = NamedSharding(self._mesh, PartitionSpec())
        self._placer = MeshPlacement(self._mesh, axes, self._shardings, self._batch_entries, self.mesh_context)
        self._placer.keeps_layouts = type(self).shard_init_fn is not MeshPartitioner.shard_init_fn

    @property
    def mesh(self) -> Mesh:
        """The devices."""
        return self._mesh

    @property
    def data_axis(self) -> str | tuple[str, ...]:
        """The mesh axes over which a batch's rows are split."""
        return self._data_axis

    @property
    def sharding(self) -> Any:
        """A tree of shardings for the state that was initialised last; before that, one that replicates."""
        return self._sharding

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns how to split a parameter, such as `"Dense_0/kernel"`, or another variable of the model.

        A state without `params` has all its arrays asked about. Scalars are never asked about. None replicates.
        """
        return PartitionSpec()

    def batch_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns how to split an array of a batch. Scalars are never asked about."""
        return PartitionSpec(self._data_axis)

    def shard_init_fn(self, init_fn: Callable[[Batch], State]) -> Callable[[Batch], State]:
        def init(batch: Batch) -> State:
            if jax.sharding.get_abstract_mesh().explicit_axes:
                logging.warning(
                    "A mesh with Explicit axes is set, under which JAX refuses to compute on this state outside the "
                    "steps. Use `jax.set_mesh(partitioner.mesh)`, or set no mesh."
                )
            traced, shapes, batch = self._trace_init(init_fn, batch)
            if self._mesh.is_multi_process:
                check_same_everywhere(traced.consts)
            self._sharding = self._placer.state_shardings(shapes)
            with self.mesh_context(), jax.disable_jit(False):
                return run_init(traced, shapes, batch, self._sharding)

        return init

    def shard_batch(self, batch: Batch) -> Batch:
        return self._placer.shard_batch(batch)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        jax.jit(fn, **jit_options)  # Refuses an unknown option now, not at the first call.
        layout, compiled = self._placer, {}

        def constrained(state: State, batch: Batch) -> Any:
            return fn(state, layout.constrain(batch))

        def call(state: State, batch: Batch) -> Any:
            leaves, structure = jax.tree.flatten(_states.as_arrays(state))
            leaves = layout.place_state(structure, leaves)
            shardings = tuple(leaf.sharding for leaf in leaves)
            if (structure, shardings) not in compiled:
                options = {
                    "out_shardings": (jax.tree.unflatten(structure, shardings), layout.replicated),
                    **jit_options,
                }
                compiled[structure, shardings] = jax.jit(constrained, **options)
            with layout.context():
                return compiled[structure, shardings](jax.tree.unflatten(structure, leaves), batch)

        return call

    def make_placement(self) -> Placement | None:
        return None if self._overrides(MeshPartitioner) else self._placer

    def row_axis(self, path: str, leaf: Any) -> int | None:
        return self._placer.row_axis(path, leaf)

    def shard_global_batch(self, batch: Batch) -> Batch | None:
        return self._placer.shard_batch(batch, whole=True)

    def _batch_entries(self, path: str, leaf: Any) -> list[Any]:
        spec = self.batch_spec(path, shape_of(leaf)) if leaf.shape else None
        return _specs.entries(self._mesh, _tree.under("batch", path), leaf, spec)

    def _trace_init(self, init_fn: Callable[[Batch], State], batch: Batch) -> tuple[Any, State, Batch]:
        """Returns the jaxpr of `init_fn`, the shapes of its state, and the batch to run it on."""
        batch = jax.tree.map(_example, batch)
        if self._mesh.is_multi_process:
            batch = distributed.global_batch(
                batch if jax.process_index() == 0 else None, self.row_axis, jax.tree.structure(batch)
            )
        if {np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf)} == {1}:
            # A model with a `shard_map` needs a row for each shard.
            rows = _specs.shards(self._mesh, self._data_axis)
            batch = jax.tree.map(lambda leaf: leaf.repeat(rows, 0) if np.ndim(leaf) else leaf, batch)
        trace = jax.make_jaxpr(init_fn, return_shape=True)
        with jax.disable_jit(False):
            try:
                with self.mesh_context():
                    return *trace(batch), batch
            except Exception as error:
                # Flax applies annotations as it makes a parameter. They may be meant for another mesh, or be
                # wrong in a way that is better explained once the parameter has a path.
                try:
                    with jax.set_mesh(None):
                        return *trace(batch), batch
                except Exception:
                    raise error from None

    def _shardings(self, state: State) -> list[NamedSharding]:
        """Returns a sharding for each leaf of a state, given its shapes."""
        has_params, boxes = _states.field(state, "params") is not None, _tree.boxes(state)
        variables, params = {}, {}
        for index, (path, leaf) in enumerate(named := _tree.named_leaves(state)):
            collection, _, name = path.partition("/") if has_params else ("params", "", path)
            if collection in ("params", "batch_stats", "model_state") and path != "step":
                variables[index] = name, shape_of(leaf), boxes[index]
                if collection == "params":
                    params[name] = index
        self._check_paths([name for name, leaf, _ in variables.values() if leaf.shape])
        found = {index: self._variable_entries(*variable) for index, variable in variables.items()}
        leaders = {name: (variables[index][1].shape, found[index]) for name, index in params.items()}
        for index, (path, leaf) in enumerate(named):
            if index not in found:
                follows = _specs.followed(path, leaf.shape, leaders) if path != "step" else []
                found[index] = self._other_entries(leaf, follows)
        return [NamedSharding(self._mesh, _specs.spec_of(found[index])) for index in range(len(named))]

    def _variable_entries(self, path: str, leaf: Any, box: Any) -> list[Any]:
        spec = self._variable_spec(path, leaf, box) if leaf.shape else None
        found = _specs.entries(self._mesh, path or "The state", leaf, spec)
        _specs.check_sizes(self._mesh, path or "The state", leaf, found)
        return found

    def _variable_spec(self, path: str, leaf: Any, box: Any) -> PartitionSpec | None:
        return self.param_spec(path, leaf)

    def _other_entries(self, leaf: Any, follows: list[Any] | None) -> list[Any]:
        """Lays out a leaf that is not the model's, given the entries of the parameter that it follows."""
        return follows or []

    def _check_paths(self, paths: list[str]) -> None:
        pass


def _example(leaf: Any) -> Any:
    """Returns an example batch's leaf on the host; of one that is spread over processes, this one's first part."""
    if not isinstance(leaf, jax.Array) or _tree.is_key(leaf):
        return leaf
    return jax.device_get(leaf) if leaf.is_fully_addressable else np.resize(leaf.addressable_data(0), leaf.shape)
