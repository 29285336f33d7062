"""The base of the partitioners that lay arrays out on a mesh."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging
from flax.core.meta import AxisMetadata
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxloop import distributed
from jaxloop._adapt import _overrides
from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _states
from jaxloop._util import _arrays, _tree
from jaxloop.partition import _processes, _specs
from jaxloop.partition._base import Partitioner, with_shardings
from jaxloop.partition._init import InitFn, TracedInit
from jaxloop.partition._make_mesh import make_mesh
from jaxloop.partition._mesh_placement import MeshPlacement
from jaxloop.partition._placement import Placement
from jaxloop.partition._specs import Entry, Layout, Shaped
from jaxloop.types import Batch, PyTree, State

_MODEL_COLLECTIONS = ("params", "batch_stats", "model_state")
# What JAX says when a model names an axis, or passes a mesh, that it takes to be Explicit.
_NEEDS_EXPLICIT_AXES = re.compile(r"type `?(AxisType\.)?Auto|[Cc]ontext mesh.*should match.*Explicit", re.DOTALL)


class _NoStep(Exception):
    """A function that is being traced does not return a state with outputs, so it cannot be laid out as one."""


class Variable(NamedTuple):
    """An array of the model.

    Attributes:
        collection: The field of the state that it is in, such as "params".
        path: Its path below that field.
        leaf: Its shape and dtype.
        box: Its Flax annotation, if it has one.
        placed_as: How the user has split it over this mesh by hand, if they have.
    """

    collection: str
    path: str
    leaf: jax.ShapeDtypeStruct
    box: AxisMetadata | None
    placed_as: PartitionSpec | None


class MeshPartitioner(Partitioner):
    """Splits a batch's rows over `data_axis`, and each parameter as `param_spec` says.

    A subclass overrides `param_spec`, `batch_spec` or both. The optimizer's state follows the parameters, steps are
    fused, and checkpoints are restored into the same layout.

    Args:
        mesh: The devices. None means all devices along `data_axis`.
        data_axis: The axis, or a sequence of them, over which rows are split.
        explicit: Keep the mesh's Explicit axes, as `jax.make_mesh` makes them, so that a model can use `out_sharding=`,
            `jax.reshard` and `shard_map(mesh=)`. Without a mesh, the axis is Explicit. By default all axes are used as
            Auto axes, under which any model runs.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax.sharding import PartitionSpec as P
        >>> from jaxloop.partition import MeshPartitioner, make_mesh
        >>> class Columns(MeshPartitioner):
        ...     def param_spec(self, path, leaf):
        ...         return P(None, "model") if leaf.ndim == 2 else P()
        >>> partitioner = Columns(make_mesh(data=1, model=-1))
        >>> init = partitioner.shard_init_fn(lambda batch: {"kernel": jnp.ones((3, 64))})
        >>> tuple(init(None)["kernel"].sharding.spec)
        (None, 'model')
    """

    def __init__(
        self, mesh: Mesh | None = None, data_axis: str | Sequence[str] = "data", *, explicit: bool = False
    ) -> None:
        if not isinstance(explicit, bool):
            raise TypeError(f"`explicit` must be True or False; got {explicit!r}.")
        data_axes = _specs.axes_of(data_axis)
        if mesh is None:
            if len(data_axes) != 1:
                raise ValueError(f"Without a mesh, `data_axis` must be one name; got {data_axis!r}. Use `make_mesh`.")
            mesh = _with_axis_type(make_mesh(devices=None, **{data_axes[0]: -1}), AxisType.Explicit)
        _check_mesh(mesh, data_axes)
        if explicit and not mesh.explicit_axes:
            raise ValueError(
                "`explicit=True` keeps a mesh's Explicit axes, but this one has none. Use `jax.make_mesh`."
            )
        self._mesh = mesh if explicit else _with_axis_type(mesh, AxisType.Auto)
        self._data_axis = data_axis if isinstance(data_axis, str) else data_axes
        self._sharding: PyTree = NamedSharding(self._mesh, PartitionSpec())
        self._has_own_init = _overrides.overrides(self, MeshPartitioner, "shard_init_fn")
        self._placement = self._new_placement()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_placement": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._placement = self._new_placement()

    def _new_placement(self) -> MeshPlacement:
        return MeshPlacement(
            self._mesh,
            _specs.axes_of(self._data_axis),
            state_shardings=self._state_shardings,
            batch_entries=self._batch_entries,
            mesh_context=self.mesh_context,
            keeps_layouts=self._has_own_init,
        )

    @property
    def mesh(self) -> Mesh:
        """The devices."""
        return self._mesh

    @property
    def data_axis(self) -> str | tuple[str, ...]:
        """The mesh axes over which a batch's rows are split."""
        return self._data_axis

    @property
    def sharding(self) -> PyTree:
        """A tree of shardings for the state that was initialised last. Before that, one sharding that replicates."""
        return self._sharding

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns how to split a parameter, or another variable of the model. None replicates it.

        If the state has no `params`, this is called for all of its arrays. It is never called for a scalar.

        Args:
            path: The variable's path, such as `"Dense_0/kernel"`.
            leaf: Its shape and dtype.
        """
        return PartitionSpec()

    def opt_state_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | NamedSharding | None:
        """Returns how to split an array of the optimizer's state. With None, the default, it follows its parameter.

        A `NamedSharding` with `memory_kind="pinned_host"` keeps it in the host's memory between updates. This is never
        called for a scalar.

        Args:
            path: Its path in `opt_state`, such as `"0/mu/Dense_0/kernel"`.
            leaf: Its shape and dtype.
        """
        return None

    def batch_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns how to split an array of a batch. It is never called for a scalar.

        Args:
            path: The array's path in the batch, such as `"image"`.
            leaf: Its shape and dtype.
        """
        return PartitionSpec(self._data_axis)

    def shard_init_fn(self, init_fn: InitFn) -> InitFn:
        def init(batch: Batch) -> State:
            if _explicit.is_on() and not self._mesh.explicit_axes:
                logging.warning(
                    "A mesh with Explicit axes is set, under which JAX refuses to compute on this state outside the "
                    "steps. Pass `explicit=True` to the partitioner, or use `jax.set_mesh(partitioner.mesh)`."
                )
            traced = self._trace_init(init_fn, batch)
            if self._mesh.is_multi_process:
                _processes.check_same_state(traced.program.consts)
                distributed.connect(self._mesh)
            self._sharding = self._placement.state_shardings(traced.placed_shapes())
            with self.mesh_context(), jax.disable_jit(False):
                return traced.run(self._sharding)

        return init

    def shard_batch(self, batch: Batch) -> Batch:
        return self._placement.shard_batch(batch, is_global=False)

    def shard_global_batch(self, batch: Batch) -> Batch | None:
        return self._placement.shard_batch(batch, is_global=True)

    def partition(self, fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        jax.jit(fn, **jit_options)  # Refuses an unknown option now, not at the first call.
        placement = self._placement
        compiled: dict[Hashable, Callable[..., Any]] = {}

        def constrained(state: State, batch: Batch) -> tuple[State, PyTree]:
            return fn(_arrays.in_device_memory(state), placement.constrain(batch))

        def as_a_step(state: State, batch: Batch) -> tuple[State, PyTree]:
            structure: Any = jax.tree.structure(state)
            result = constrained(state, batch)
            is_step = type(result) is tuple and len(result) == 2 and structure == jax.tree.structure(result[0])
            if not (is_step or "out_shardings" in jit_options):
                raise _NoStep
            return result

        def call(state: State, batch: Batch) -> tuple[State, PyTree]:
            leaves, structure = jax.tree.flatten(_states.as_arrays(state))
            leaves = placement.place_state(structure, leaves)
            shardings = tuple(leaf.sharding for leaf in leaves)
            key = (structure, shardings)
            if key not in compiled:
                out_shardings = (jax.tree.unflatten(structure, shardings), placement.replicated)
                options = {"out_shardings": out_shardings, **jit_options}
                compiled[key] = jax.jit(as_a_step, **options)
            with placement.context():
                with contextlib.suppress(_NoStep):
                    return compiled[key](jax.tree.unflatten(structure, leaves), batch)
                compiled[key] = jax.jit(constrained, **jit_options)
                return compiled[key](jax.tree.unflatten(structure, leaves), batch)

        return call

    def make_placement(self) -> Placement | None:
        if _overrides.overrides(self, MeshPartitioner, "shard_batch", "partition"):
            return None  # Fused steps would bypass the subclass's methods.
        return self._placement

    @contextlib.contextmanager
    def mesh_context(self) -> Iterator[None]:
        try:
            with super().mesh_context():
                yield
        except Exception as error:
            if self._mesh.explicit_axes or not _NEEDS_EXPLICIT_AXES.search(str(error)):
                raise
            raise ValueError(
                f"The model needs Explicit mesh axes, but this {type(self).__name__} uses its mesh with Auto axes. "
                "Give it `explicit=True`, and the mesh from `jax.make_mesh`."
            ) from error

    def state_shardings(self, state: State) -> PyTree:
        return self._placement.state_shardings(jax.tree.map(shape_of, state))

    def abstract_state(self, init_fn: InitFn, batch: Batch) -> State:
        if self._has_own_init:
            return super().abstract_state(init_fn, batch)
        traced = self._trace_init(init_fn, batch)
        return with_shardings(traced.shapes, self._placement.state_shardings(traced.placed_shapes()))

    def row_axis(self, path: str, leaf: Shaped) -> int | None:
        return self._placement.row_axis(path, leaf)

    def _trace_init(self, init_fn: InitFn, batch: Batch) -> TracedInit:
        def on_split_batch(batch: Batch) -> State:
            return init_fn(self._placement.constrain(batch) if self._mesh.explicit_axes else batch)

        batch = self._example_batch(batch)
        with jax.disable_jit(False):
            try:
                with self.mesh_context():
                    return TracedInit.of(on_split_batch, batch)
            except Exception as error:
                # Flax applies annotations as it makes a parameter. They may be meant for another mesh, or be
                # wrong in a way that is better explained once the parameter has a path.
                try:
                    with jax.set_mesh(None):
                        return TracedInit.of(init_fn, batch)
                except Exception:
                    raise error from None

    def _example_batch(self, batch: Batch) -> Batch:
        """Returns the batch on which to initialise: on the host, and the same in all processes."""
        batch = jax.tree.map(_example_on_host, batch)
        if self._mesh.is_multi_process:
            local = batch if distributed.is_main() else None
            batch = distributed.global_batch(local, self.row_axis, jax.tree.structure(batch))
        axes = {path: self.row_axis(path, shape_of(leaf)) for path, leaf in _tree.named_leaves(batch) if np.ndim(leaf)}
        rows = {np.shape(leaf)[axes[path]] for path, leaf in _tree.named_leaves(batch) if axes.get(path) is not None}
        if rows != {1}:
            return batch
        # A model with a `shard_map` needs a row for each shard.
        shards = self._placement.shards
        return _tree.map_named(
            lambda path, leaf: leaf if axes.get(path) is None else leaf.repeat(shards, axes[path]), batch
        )

    def _batch_entries(self, path: str, leaf: Shaped) -> list[Entry]:
        if not leaf.shape:
            return []
        spec = self.batch_spec(path, shape_of(leaf))
        return _specs.entries_of(self._mesh, _tree.under("batch", path), leaf, spec)

    def _state_shardings(self, state: State) -> list[NamedSharding]:
        """Returns a sharding for each leaf of a state, given its shapes, and the shardings of those that are split."""
        variables = _model_variables(state)
        self._see_variables([variable for variable in variables.values() if variable.leaf.shape])

        variable_entries = {}
        params = {}
        for index, variable in variables.items():
            variable_entries[index] = self._variable_entries(variable)
            if variable.collection == "params":
                params[variable.path] = Layout(variable.leaf.shape, variable_entries[index])

        shardings = []
        for index, (path, leaf) in enumerate(_tree.named_leaves(state)):
            if leaf.shape and path.startswith("opt_state/") and (chosen := self._opt_state_sharding(path, leaf)):
                shardings.append(chosen)
                continue
            if index in variables:
                entries = variable_entries[index]
            elif path == "step":
                entries = []
            else:
                inherited = _specs.inherited_entries(path, leaf.shape, params)
                entries = self._default_entries(leaf) if inherited is None else inherited
            shardings.append(NamedSharding(self._mesh, _specs.spec_of(entries)))
        return shardings

    def _opt_state_sharding(self, path: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding | None:
        chosen = self.opt_state_spec(path.removeprefix("opt_state/"), shape_of(leaf))
        if chosen is None:
            return None
        spec = chosen.spec if isinstance(chosen, NamedSharding) else chosen
        entries = _specs.entries_of(self._mesh, path, leaf, spec)
        _specs.check_divisible(self._mesh, path, leaf, entries)
        return NamedSharding(self._mesh, _specs.spec_of(entries), memory_kind=getattr(chosen, "memory_kind", None))

    def _variable_entries(self, variable: Variable) -> list[Entry]:
        if not variable.leaf.shape:
            return []
        subject = variable.path or "The state"
        entries = _specs.entries_of(self._mesh, subject, variable.leaf, self._variable_spec(variable))
        _specs.check_divisible(self._mesh, subject, variable.leaf, entries)
        return entries

    def _variable_spec(self, variable: Variable) -> PartitionSpec | None:
        return self.param_spec(variable.path, variable.leaf)

    def _default_entries(self, leaf: jax.ShapeDtypeStruct) -> list[Entry]:
        """Lays out a leaf that is not the model's, and that follows no parameter."""
        return []

    def _see_variables(self, variables: list[Variable]) -> None:
        """Is told of all variables, before `param_spec` is called for any."""


def _with_axis_type(mesh: Mesh, axis_type: AxisType) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(axis_type,) * len(mesh.axis_names))


def _check_mesh(mesh: Mesh, data_axes: tuple[str, ...]) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `Mesh`, as `partition.make_mesh` returns; got {mesh!r:.80}.")
    _specs.check_axes(mesh, "`data_axis`", data_axes)
    processes = len({device.process_index for device in mesh.devices.flat})
    if 1 < processes < jax.process_count():
        raise ValueError(f"The mesh has devices of {processes} of {jax.process_count()} processes. Use those of all.")


def _model_variables(state: State) -> dict[int, Variable]:
    """Returns the model's arrays by their index among the leaves. In a state without `params`, all are parameters."""
    has_params = _states.field(state, "params") is not None
    boxes = _tree.boxes(state)
    variables = {}
    for index, (path, leaf) in enumerate(_tree.named_leaves(state)):
        if path == "step":
            continue
        if not has_params:
            path = f"params/{path}"
        collection, _, name = path.partition("/")
        if collection in _MODEL_COLLECTIONS:
            variables[index] = Variable(
                collection, name, shape_of(leaf), boxes[index], leaf.sharding and leaf.sharding.spec
            )
    return variables


def _example_on_host(leaf: object) -> object:
    """Fetches a leaf of an example batch. Of one that is spread over processes, it repeats the first local shard."""
    if not isinstance(leaf, jax.Array) or _tree.is_key(leaf):
        return leaf
    if leaf.is_fully_addressable:
        return jax.device_get(leaf)
    return np.resize(leaf.addressable_data(0), leaf.shape)
