"""Puts states and batches on a mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxloop import distributed
from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _batches
from jaxloop._util import _arrays, _settings, _tree
from jaxloop.partition import _processes, _specs
from jaxloop.partition._placement import Column, Placement
from jaxloop.partition._specs import Entry, Shaped
from jaxloop.types import Batch, State

# A short last batch is normal. This many ragged batches in a row suggest a batch size that does not fit the mesh.
_RAGGED_BATCHES_TO_WARN = 3


class MeshPlacement(Placement):
    """The placement of a `MeshPartitioner`.

    A ragged batch, whose rows do not divide, is copied to every device. XLA then splits it, and masks its own padding.

    Args:
        mesh: The devices.
        data_axes: The axes that split rows.
        state_shardings: From a state's shapes to a sharding for each leaf.
        batch_entries: From the path and shape of a batch's leaf to the entry of each dimension.
        mesh_context: Enters the mesh.
        keeps_layouts: Whether to leave arrays that are on the mesh as they are, since the user's code put them there.
    """

    def __init__(
        self,
        mesh: Mesh,
        data_axes: tuple[str, ...],
        *,
        state_shardings: Callable[[State], list[NamedSharding]],
        batch_entries: Callable[[str, Shaped], list[Entry]],
        mesh_context: Callable[[], contextlib.AbstractContextManager[object]],
        keeps_layouts: bool,
    ) -> None:
        @functools.lru_cache(8)
        def cached_shardings(structure: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> list[NamedSharding]:
            return state_shardings(jax.tree.unflatten(structure, shapes))

        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.shards = _specs.count_shards(mesh, data_axes)
        self._mesh = mesh
        self._data_axes = data_axes
        self._process_count = jax.process_count() if mesh.is_multi_process else 1
        self._batch_entries = batch_entries
        self._mesh_context = mesh_context
        self._keeps_layouts = keeps_layouts
        self._leaf_shardings = cached_shardings
        self._input_sharding = functools.lru_cache(4096)(self._find_input_sharding)
        self._sort_local_batches = jax.jit(functools.partial(self.constrain, is_global=False))
        self._ragged_in_a_row = 0
        self._has_warned = False
        self._has_warned_of_move = False

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self._mesh_context(), super().context():
            yield

    def jit(self, fn: Callable[..., Any], state: list[jax.Array], **options: Any) -> Callable[..., Any]:
        shardings = [leaf.sharding for leaf in state]

        @functools.wraps(fn)
        def on_devices(*arguments: Any) -> Any:
            return fn(*_arrays.in_device_memory(arguments))

        return jax.jit(on_devices, out_shardings=(shardings, self.replicated), **options)

    def state_shardings(self, state: State) -> State:
        """Returns a tree of shardings for a state, or for its shapes."""
        leaves, structure = jax.tree.flatten(state)
        shardings = self._leaf_shardings(structure, tuple(map(self._shape_and_split, leaves)))
        return jax.tree.unflatten(structure, shardings)

    def place_state(self, structure: PyTreeDef, leaves: list[jax.Array]) -> list[jax.Array]:
        wanted = self._leaf_shardings(structure, tuple(map(self._shape_and_split, leaves)))
        moving = [i for i, leaf in enumerate(leaves) if leaf.sharding != wanted[i] and not self._is_kept(leaf)]
        if moving and not self._has_warned_of_move:
            self._warn_of_moves(jax.tree.unflatten(structure, leaves), moving, wanted)
        if self._process_count > 1:
            local = [leaves[i] for i in moving if leaves[i].is_fully_addressable]
            if local:
                _processes.check_same_state(local)
        placed = list(leaves)
        for i in moving:
            placed[i] = _processes.put(leaves[i], wanted[i])
        return placed

    def row_axis(self, path: str, leaf: Shaped) -> int | None:
        """Returns the first dimension of a batch's leaf that a data axis splits."""
        for dimension, entry in enumerate(self._batch_entries(path, leaf)):
            if any(axis in self._data_axes for axis in _specs.axes_of(entry)):
                return dimension
        return None

    def global_spec(self, spec: Batch) -> Batch | None:
        if self._process_count == 1:
            return spec
        joined = _tree.map_named(self._global_leaf, spec)
        named = _tree.named_leaves(joined)
        shardings = [self._input_sharding(path, leaf, True) for path, leaf in named]
        if None in shardings or any(leaf.size == 0 for _, leaf in named):
            return None
        return joined

    def constrain(self, batch: Batch, is_global: bool = True) -> Batch:
        if _settings.jit_is_off():
            return batch

        def constrain_leaf(path: str, leaf: jax.Array) -> jax.Array:
            if self._is_local(is_global):
                leaf = self._in_process_order(path, leaf)
            return _explicit.constrained(leaf, self._mesh, _specs.spec_of(self._batch_entries(path, leaf)))

        return _tree.map_named(constrain_leaf, batch)

    def place_batches(self, spec: Batch, columns: list[Column], count: int | None, is_global: bool) -> list[Column]:
        named = _tree.named_leaves(spec)
        is_local = self._is_local(is_global)
        self._warn_if_always_ragged(named, count or 1)
        placed: list[Column] = []
        for (path, leaf), column in zip(named, columns, strict=True):
            sharding = self._input_sharding(path, leaf, is_local)
            assert sharding is not None  # `global_spec` has accepted these local batches.
            shape = leaf.shape
            if count is not None:
                sharding = self._sharding_of([None, *sharding.spec])
                shape = (len(column), *shape)
            if is_local:
                placed.append(jax.make_array_from_process_local_data(sharding, np.asarray(column), shape))
            else:
                placed.append(_processes.put(column, sharding))
        return placed

    def shard_batch(self, batch: Batch, is_global: bool) -> Batch:
        """Places one batch. Local batches that differ in shape, or do not divide, are first joined on the hosts."""
        batch = jax.tree.map(_as_array, batch)
        spec = jax.tree.map(shape_of, batch)
        is_global = is_global or _batches.is_global(batch)
        if not self._is_local(is_global):
            return self._place_batch(spec, batch, is_global)

        global_spec = self.global_spec(spec) if self._is_alike_everywhere(batch) else None
        if global_spec is None:
            return self.shard_batch(distributed.global_batch(batch, self.row_axis), is_global=True)
        placed = self._place_batch(global_spec, batch, is_global)
        with self.context(), jax.disable_jit(False):
            return self._sort_local_batches(placed)

    def _place_batch(self, spec: Batch, batch: Batch, is_global: bool) -> Batch:
        leaves, structure = jax.tree.flatten(batch)
        return jax.tree.unflatten(structure, self.place_batches(spec, leaves, None, is_global))

    def _shape_and_split(self, leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Returns a leaf's shape, with its sharding if that splits it over axes like this mesh's."""
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != self._mesh.shape or not any(sharding.spec):
            return shape_of(leaf)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self._mesh, sharding.spec))

    def _warn_of_moves(self, state: State, moving: list[int], wanted: list[NamedSharding]) -> None:
        named = _tree.named_leaves(state)
        for i in moving:
            path, leaf = named[i]
            # An optimizer's state that was never split only follows the parameters.
            is_laid_out = not leaf.is_fully_replicated or not path.startswith(("opt_state/", "extras/"))
            if (
                leaf.sharding.num_devices > 1
                and is_laid_out
                and not leaf.sharding.is_equivalent_to(wanted[i], leaf.ndim)
            ):
                self._has_warned_of_move = True
                logging.warning(
                    "%s was laid out as %s, but the step's partitioner moves it to %s, and the rest of the state "
                    "likewise. To keep a layout, give that partitioner a rule for it.",
                    _tree.under("state", path),
                    getattr(leaf.sharding, "spec", leaf.sharding),
                    wanted[i].spec,
                )
                return

    def _is_kept(self, leaf: jax.Array) -> bool:
        return self._keeps_layouts and getattr(leaf.sharding, "mesh", None) == self._mesh

    def _is_local(self, is_global: bool) -> bool:
        """Whether a batch lacks the rows of other processes."""
        return self._process_count > 1 and not is_global

    def _is_alike_everywhere(self, batch: Batch) -> bool:
        """Whether all local batches have the same shapes, and the same values in the leaves without rows."""
        rowless = [leaf for path, leaf in _tree.named_leaves(batch) if self.row_axis(path, leaf) is None]
        signature = [_tree.form_of(batch), _tree.fingerprint(rowless)]
        signatures = distributed.Coordinator().gather("placing a batch", signature)
        return all(other == signatures[0] for other in signatures)

    def _sharding_of(self, entries: Sequence[Entry]) -> NamedSharding:
        return NamedSharding(self._mesh, _specs.spec_of(entries))

    def _global_leaf(self, path: str, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = list(leaf.shape)
        axis = self.row_axis(path, leaf)
        if axis is not None:
            shape[axis] *= self._process_count
        return leaf.update(shape=tuple(shape))

    def _find_input_sharding(self, path: str, leaf: jax.ShapeDtypeStruct, is_local: bool) -> NamedSharding | None:
        """Returns how a leaf of the global batch enters the step, or None if local batches cannot make it up."""
        wanted = self._batch_entries(path, leaf)
        axis = self.row_axis(path, leaf)
        with_rows_unsplit = list(wanted)
        if axis is not None:
            with_rows_unsplit[axis] = None
        _specs.check_divisible(self._mesh, _tree.under("batch", path), leaf, with_rows_unsplit)
        if axis is None:
            return self.replicated if is_local else self._sharding_of(wanted)

        def rows_divide(entries: list[Entry]) -> bool:
            return leaf.shape[axis] % _specs.count_shards(self._mesh, entries[axis]) == 0

        if not is_local:
            return self._sharding_of(wanted if rows_divide(wanted) else with_rows_unsplit)
        # Where a model axis crosses processes, the rows enter split over all devices, and the step moves them.
        model_axes = [name for name in self._mesh.axis_names if name not in self._data_axes]
        over_all_devices = _specs.only_at(axis, (*self._data_axes, *model_axes), leaf.ndim)
        for entries in (wanted, over_all_devices):
            sharding = self._sharding_of(entries)
            if rows_divide(entries) and _processes.block_owners(sharding, leaf.shape, axis):
                return sharding
        return None

    def _in_process_order(self, path: str, leaf: jax.Array) -> jax.Array:
        sharding = self._input_sharding(path, shape_of(leaf), True)
        axis = self.row_axis(path, leaf)
        if sharding is None or axis is None:
            return leaf
        return _processes.in_process_order(leaf, sharding, axis)

    def _warn_if_always_ragged(self, named: list[tuple[str, jax.ShapeDtypeStruct]], count: int) -> None:
        if self._has_warned:
            return
        row_counts = []
        for path, leaf in named:
            axis = self.row_axis(path, leaf)
            if axis is not None:
                row_counts.append(leaf.shape[axis])
        is_ragged = bool(row_counts) and all(rows % self.shards for rows in row_counts)
        self._ragged_in_a_row = self._ragged_in_a_row + count if is_ragged else 0
        if self._ragged_in_a_row >= _RAGGED_BATCHES_TO_WARN:
            self._has_warned = True
            logging.warning(
                "Batches of %d rows do not split over the %d devices of the axis %s. The results are exact, but this "
                "is slow, as every device gets every row. Use a multiple of %d.",
                row_counts[0],
                self.shards,
                " x ".join(map(repr, self._data_axes)),
                self.shards,
            )


def _as_array(leaf: ArrayLike) -> Column:
    """Returns a leaf as an array of the dtype that JAX would give it."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
