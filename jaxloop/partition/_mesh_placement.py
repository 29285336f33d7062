"""Puts states and batches on a mesh."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloop import distributed
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _batches, _settings, _tree
from jaxloop.distributed import Coordinator
from jaxloop.partition import _specs
from jaxloop.partition._placement import Placement
from jaxloop.types import Batch, State

_SLOW_BATCHES_IN_A_ROW = 3


class MeshPlacement(Placement):
    """A batch whose rows do not divide goes whole to every device. XLA then splits it, and masks its own padding.

    Args:
        mesh: The devices.
        data_axes: The axes that split rows.
        shardings: From a state's shapes to a sharding for each leaf.
        entries: From a batch leaf's path and shape to the axes of each dimension.
        context: Enters the mesh.

    Attributes:
        keeps_layouts: Whether to leave a state as it is on the mesh, since the user's own code put it there.
    """

    keeps_layouts = False

    def __init__(
        self,
        mesh: Mesh,
        data_axes: tuple[str, ...],
        shardings: Callable[[State], list[NamedSharding]],
        entries: Callable[[str, Any], list[Any]],
        context: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._mesh, self._data_axes, self._entries, self._context = mesh, data_axes, entries, context
        self._shardings = functools.lru_cache(8)(
            lambda structure, shapes: shardings(jax.tree.unflatten(structure, shapes))
        )
        self._input = functools.lru_cache(4096)(self._find_input)
        self._ordered = jax.jit(functools.partial(self.constrain, is_global=False))
        self._slow = 0
        self._said_slow = False
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.shards = _specs.shards(mesh, data_axes)
        self.processes = jax.process_count() if mesh.is_multi_process else 1

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self._context(), jax.transfer_guard_host_to_device("allow"):
            yield

    def state_shardings(self, state: State) -> State:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, self._shardings(structure, tuple(map(shape_of, leaves))))

    def place_state(self, structure: Any, leaves: list[jax.Array]) -> list[jax.Array]:
        wanted = self._shardings(structure, tuple(map(shape_of, leaves)))
        moving = [
            i
            for i, leaf in enumerate(leaves)
            if leaf.sharding != wanted[i]
            and not (self.keeps_layouts and getattr(leaf.sharding, "mesh", 0) == self._mesh)
        ]
        if self.processes > 1 and (own := [leaves[i] for i in moving if leaves[i].is_fully_addressable]):
            check_same_everywhere(own)
        leaves = list(leaves)
        for i in moving:
            leaves[i] = _moved(leaves[i], wanted[i])
        return leaves

    def jit(self, fn: Callable[..., Any], state: list[jax.Array], **options: Any) -> Callable[..., Any]:
        return jax.jit(fn, out_shardings=([leaf.sharding for leaf in state], self.replicated), **options)

    def row_axis(self, path: str, leaf: Any) -> int | None:
        axes = map(_specs.axes_of, self._entries(path, leaf))
        return next((i for i, used in enumerate(axes) if set(used) & set(self._data_axes)), None)

    def global_spec(self, spec: Batch) -> Batch | None:
        if self.processes == 1:
            return spec
        whole = _tree.map_named(self._whole_leaf, spec)
        found = [(self._input(path, leaf, True), leaf.size) for path, leaf in _tree.named_leaves(whole)]
        return whole if all(sharding and size for sharding, size in found) else None

    def constrain(self, batch: Batch, is_global: bool = True) -> Batch:
        def constrained(path: str, leaf: Any) -> Any:
            leaf = leaf if is_global or self.processes == 1 else self._in_process_order(path, leaf)
            return jax.lax.with_sharding_constraint(leaf, self._named(self._entries(path, leaf)))

        return batch if _settings.jit_is_off() else _tree.map_named(constrained, batch)

    def place_batches(self, spec: Batch, columns: list[Any], count: int | None, whole: bool) -> list[Any]:
        named, share = _tree.named_leaves(spec), self.processes > 1 and not whole
        self._note_speed(named, count or 1, whole)
        placed = []
        for (path, leaf), column in zip(named, columns, strict=True):
            sharding, shape = self._input(path, leaf, share), leaf.shape
            assert sharding is not None
            if count is not None:
                sharding, shape = self._named([None, *sharding.spec]), (len(column), *shape)
            if share:
                placed.append(jax.make_array_from_process_local_data(sharding, np.asarray(column), shape))
            else:
                placed.append(_moved(column, sharding))
        return placed

    def shard_batch(self, batch: Batch, whole: bool = False) -> Batch:
        """Places one batch. Given shares, the processes first find out together whether those are alike."""
        batch = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else _canonical(leaf), batch)
        spec, whole = jax.tree.map(shape_of, batch), whole or _batches.is_global(batch)
        if self.processes > 1 and not whole:
            unsplit = [leaf for path, leaf in _tree.named_leaves(batch) if self.row_axis(path, leaf) is None]
            forms = Coordinator().gather("placing a batch", [_tree.form_of(spec), _tree.fingerprint(unsplit)])
            spec = self.global_spec(spec) if forms == forms[:1] * len(forms) else None
            if spec is None:
                return self.shard_batch(distributed.global_batch(batch, self.row_axis), whole=True)
        leaves, structure = jax.tree.flatten(batch)
        placed = jax.tree.unflatten(structure, self.place_batches(spec, leaves, None, whole))
        if whole or self.processes == 1:
            return placed
        with self.context(), jax.disable_jit(False):
            return self._ordered(placed)

    def _named(self, entries: list[Any]) -> NamedSharding:
        return NamedSharding(self._mesh, _specs.spec_of(entries))

    def _whole_leaf(self, path: str, leaf: Any) -> jax.ShapeDtypeStruct:
        axis = self.row_axis(path, leaf)
        return leaf.update(shape=tuple(n * self.processes if i == axis else n for i, n in enumerate(leaf.shape)))

    def _find_input(self, path: str, leaf: Any, share: bool) -> NamedSharding | None:
        """Returns the sharding in which a leaf of the whole batch enters the step; None if shares cannot make one."""
        wanted, axis = self._entries(path, leaf), self.row_axis(path, leaf)
        others = [None if i == axis else entry for i, entry in enumerate(wanted)]
        _specs.check_sizes(self._mesh, _tree.under("batch", path), leaf, others)
        if axis is None:
            return self.replicated if share else self._named(wanted)
        if not share:
            return self._named(others if leaf.shape[axis] % _specs.shards(self._mesh, wanted[axis]) else wanted)
        # Where a model axis crosses processes, the rows enter split over all devices, and the step moves them.
        every = (*self._data_axes, *(name for name in self._mesh.axis_names if name not in self._data_axes))
        for entries in (wanted, [every if i == axis else None for i in range(len(wanted))]):
            divides = leaf.shape[axis] % _specs.shards(self._mesh, entries[axis]) == 0
            if divides and _holders(self._named(entries), leaf.shape, axis):
                return self._named(entries)
        return None

    def _in_process_order(self, path: str, leaf: Any) -> Any:
        """Shares enter where their devices lie in the mesh, which on a pod is not the order of the processes."""
        sharding, axis = self._input(path, shape_of(leaf), True), self.row_axis(path, leaf)
        if axis is None or sharding is None or (holders := _holders(sharding, leaf.shape, axis)) == sorted(holders):
            return leaf
        moves = [(int(source), target) for target, source in enumerate(np.argsort(holders, kind="stable"))]
        move = functools.partial(jax.lax.ppermute, axis_name=sharding.spec[axis], perm=moves)
        return jax.shard_map(move, mesh=self._mesh, in_specs=sharding.spec, out_specs=sharding.spec)(leaf)

    def _note_speed(self, named: list[tuple[str, Any]], count: int, whole: bool) -> None:
        if self._said_slow:
            return
        rows = [leaf.shape[axis] for path, leaf in named if (axis := self.row_axis(path, leaf)) is not None]
        self._slow = self._slow + count if rows and all(n % self.shards for n in rows) else 0
        if self._slow >= _SLOW_BATCHES_IN_A_ROW:
            self._said_slow = True
            logging.warning(
                "Batches of %d rows do not split over the %d devices of the axis %s. The results are exact, but this "
                "is slow, as every device gets every row. Use a multiple of %d.",
                rows[0],
                self.shards,
                " x ".join(map(repr, self._data_axes)),
                self.shards,
            )


def _holders(sharding: Any, shape: tuple[int, ...], axis: int) -> list[int]:
    """Returns the process that holds each block of rows; nothing unless each has as many, and has them alone."""
    blocks = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        blocks[index[axis].start or 0].add(device.process_index)
    holders = [process for start in sorted(blocks) for process in blocks[start]]
    return holders if len(holders) == len(blocks) and len(set(collections.Counter(holders).values())) == 1 else []


def check_same_everywhere(arrays: list[Any]) -> None:
    own = [array for array in arrays if not _batches.is_global(array)]
    if len(set(Coordinator().gather("placing a state", _tree.fingerprint(own)))) > 1:
        raise ValueError(
            "The processes have different values for a state that they share. Give all of them the same key and the "
            "same model; each row gets its own randomness regardless."
        )


def _canonical(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _moved(array: Any, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable or _batches.is_global(array):
        return jax.device_put(array, sharding)
    return _tree.placed_on(array, sharding)
