"""The ready-made ways to lay a state out on a mesh."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

import flax.linen as nn
import jax
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloop._util import _tree
from jaxloop.partition import _specs
from jaxloop.partition._mesh import MeshPartitioner, Variable
from jaxloop.partition._specs import Entry

Rule = tuple[str | re.Pattern[str], PartitionSpec | Entry]

# Replicating fewer elements than this is not worth a warning.
_LARGE_LEAF_SIZE = 2**18


class DataParallelPartitioner(MeshPartitioner):
    """Splits the rows of each batch, and keeps the whole state on every device.

    Args:
        mesh: The devices. None means all devices along `data_axis`.
        data_axis: The axis, or a tuple of them, over which rows are split.

    Example:
        >>> import jax, numpy as np
        >>> from jaxloop.partition import DataParallelPartitioner
        >>> batch = DataParallelPartitioner().shard_batch(np.ones((2 * jax.device_count(), 3)))
        >>> batch.addressable_data(0).shape
        (2, 3)
    """


class FSDPPartitioner(MeshPartitioner):
    """Splits the rows of each batch, and each floating-point array of the state along its longest divisible dimension.

    Args:
        mesh: The devices. None means all devices along `data_axis`.
        data_axis: The axis, or a tuple of them, over which rows and the state are split.
        shard_axis: Split the state over this axis alone, and copy it along the others: hybrid sharding. Rows are
            split over it too.
        shard_params: With False, only the optimizer's state is split, and each device holds the model.

    Example:
        >>> import jax
        >>> from jaxloop.partition import FSDPPartitioner
        >>> kernel = jax.ShapeDtypeStruct((3, 64 * jax.device_count()), "float32")
        >>> tuple(FSDPPartitioner().param_spec("Dense_0/kernel", kernel))
        (None, 'data')
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        data_axis: str | tuple[str, ...] = "data",
        *,
        shard_axis: str | tuple[str, ...] | None = None,
        shard_params: bool = True,
    ) -> None:
        further_axes = [axis for axis in _specs.axes_of(shard_axis) if axis not in _specs.axes_of(data_axis)]
        if further_axes:
            if not isinstance(mesh, Mesh):
                raise ValueError(f"`shard_axis={shard_axis!r}` needs a mesh with that axis. Use `make_mesh`.")
            _specs.check_axes(mesh, "`shard_axis`", [shard_axis])
            data_axis = (*_specs.axes_of(data_axis), *further_axes)
        super().__init__(mesh, data_axis)
        self._shard_axis = shard_axis
        self._shard_params = shard_params

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        return self._split(path, leaf) if self._shard_params else PartitionSpec()

    def opt_state_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | NamedSharding | None:
        return None if self._shard_params else self._split(f"opt_state/{path}", leaf)

    def _split(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        entries = self._default_entries(leaf)
        if not any(entries) and leaf.size >= _LARGE_LEAF_SIZE and _tree.is_inexact(leaf):
            logging.warning(
                "%s is %s, of which no dimension splits over %d devices, so each keeps all of it. Pad a dimension.",
                path,
                _tree.describe(leaf),
                _specs.count_shards(self.mesh, self._shard_axis or self.data_axis),
            )
        return PartitionSpec(*entries)

    def _default_entries(self, leaf: jax.ShapeDtypeStruct) -> list[Entry]:
        axis = self._shard_axis or self.data_axis
        longest = None
        if _tree.is_inexact(leaf):
            shards = _specs.count_shards(self.mesh, axis)
            divisible = [dimension for dimension, size in enumerate(leaf.shape) if size and size % shards == 0]
            longest = max(divisible, key=lambda dimension: leaf.shape[dimension], default=None)
        return _specs.only_at(longest, axis, len(leaf.shape))


class SPMDPartitioner(MeshPartitioner):
    """Splits each parameter by the first rule that matches its path, or else by its Flax annotation.

    A parameter with neither stays split as it is, if it was placed on this mesh by hand.

    Args:
        mesh: The devices. None means all devices along `data_axis`.
        data_axis: The axis, or a tuple of them, over which rows are split.
        rules: Pairs of two kinds. `(regular expression, PartitionSpec)` lays out the paths in which the expression
            is found. `(logical name, mesh axis or None)` translates a name in annotations and logical constraints.

    Example:
        >>> import jax
        >>> from jax.sharding import PartitionSpec as P
        >>> from jaxloop.partition import SPMDPartitioner, make_mesh
        >>> partitioner = SPMDPartitioner(make_mesh(data=1, model=-1), rules=[("kernel$", P(None, "model"))])
        >>> tuple(partitioner.param_spec("Dense_0/kernel", jax.ShapeDtypeStruct((3, 64), "float32")))
        (None, 'model')
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        data_axis: str | tuple[str, ...] = "data",
        rules: Sequence[Rule] | Mapping[str, PartitionSpec | Entry] = (),
    ) -> None:
        super().__init__(mesh, data_axis)
        self._path_rules: list[tuple[re.Pattern[str], PartitionSpec]] = []
        self._logical_rules: list[tuple[str, Entry]] = []
        self._paths: set[str] = set()
        self._warned_names: set[str] = set()
        if isinstance(rules, Mapping):
            rules = list(rules.items())
        for rule in rules:
            self._add_rule(rule)

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns the spec of the first rule that matches, or None to leave the choice to the annotation."""
        parent = path.rpartition("/")[0]
        for pattern, spec in self._path_rules:
            # A rule for a weight is not one for the values that a wrapper such as LoRA keeps below it.
            is_for_parent = parent in self._paths and pattern.search(parent)
            if pattern.search(path) and not is_for_parent:
                return spec
        return None

    @contextlib.contextmanager
    def mesh_context(self) -> Iterator[None]:
        """Returns a context that sets the mesh and Flax's logical axis rules."""
        with super().mesh_context(), nn.logical_axis_rules(self._active_logical_rules()):
            yield

    def _add_rule(self, rule: Rule) -> None:
        is_pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], str | re.Pattern)):
            raise TypeError(f"A rule must be `(path regex, PartitionSpec)` or `(logical name, axis)`; got {rule!r}.")
        name, target = rule
        subject = f"The rule for {name!r}"
        if isinstance(target, PartitionSpec):
            _specs.check_axes(self.mesh, subject, list(target))
            self._path_rules.append((_compile(name), target))
        else:
            _specs.check_axes(self.mesh, subject, [target])
            self._logical_rules.append((str(name), target))

    def _active_logical_rules(self) -> list[tuple[str, Entry]]:
        return self._logical_rules or list(nn.get_logical_axis_rules())

    def _see_paths(self, paths: list[str]) -> None:
        self._paths = set(paths)
        for pattern, _ in self._path_rules:
            if not any(map(pattern.search, paths)):
                raise ValueError(
                    f"The rule {pattern.pattern!r} matches no parameter. There are: {_tree.some(paths, 40, ', ')}."
                )

    def _variable_spec(self, variable: Variable) -> PartitionSpec | None:
        spec = super()._variable_spec(variable)
        if spec is None:
            spec = self._annotated_spec(variable)
        return variable.placed_as if spec is None else spec

    def _annotated_spec(self, variable: Variable) -> PartitionSpec | None:
        box = variable.box
        if box is None or not hasattr(box, "get_partition_spec"):
            return None
        names = tuple(getattr(box, "names", None) or box.get_partition_spec())
        own_rules = getattr(box, "rules", None) or ()
        rules = [*own_rules, *self._active_logical_rules()]
        translated = {name for name, _ in rules}
        if isinstance(box, nn.LogicallyPartitioned):
            self._warn_of_unknown_names(variable.path, {name for name in names if name} - translated)
        else:
            # Here a name that no rule translates is that of a mesh axis.
            axes = [None if name in translated else name for name in names]
            _specs.entries_of(self.mesh, variable.path, variable.leaf, PartitionSpec(*axes))
            rules += [(axis, axis) for axis in axes if axis]
        return nn.logical_to_mesh_axes(names, rules)

    def _warn_of_unknown_names(self, path: str, names: set[str]) -> None:
        new = names - self._warned_names
        if not new:
            return
        self._warned_names |= new
        name = min(new)
        logging.warning(
            "%s has the logical axis %r, which no rule names, so it is not split. To mean that, add `(%r, None)`.",
            path,
            name,
            name,
        )


def _compile(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"The rule {pattern!r} is not a regular expression: {error}.") from None
