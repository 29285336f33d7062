"""The ready-made ways to lay a state out on a mesh."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloop._jaxpr import _explicit
from jaxloop._util import _checks, _tree
from jaxloop.partition import _specs
from jaxloop.partition._mesh import MeshPartitioner, Variable
from jaxloop.partition._specs import Entry, Layout
from jaxloop.types import PyTree

Target = PartitionSpec | str | Sequence[Any] | None
Rule = tuple[str | re.Pattern[str], Target]

# Replicating fewer elements than this is not worth a warning.
_LARGE_LEAF_SIZE = 2**18


class DataParallelPartitioner(MeshPartitioner):
    """Splits the rows of each batch, and keeps the whole state on every device.

    Args:
        mesh: The devices. None means all devices along `data_axis`.
        data_axis: The axis, or a sequence of them, over which rows are split.
        explicit: Keep the mesh's Explicit axes. See `MeshPartitioner`.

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
        data_axis: The axis, or a sequence of them, over which rows and the state are split.
        shard_axis: Split the state over this axis alone, and copy it along the others: hybrid sharding. Rows are
            split over it too.
        shard_params: With False, only the optimizer's state is split, and each device holds the model.
        explicit: Keep the mesh's Explicit axes. A `Step`'s model then sees its weights gathered, each as a whole. To
            gather a stack of layers one at a time, split it with `SPMDPartitioner`, and `reshard` in the model.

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
        data_axis: str | Sequence[str] = "data",
        *,
        shard_axis: str | Sequence[str] | None = None,
        shard_params: bool = True,
        explicit: bool = False,
    ) -> None:
        shard_axis = _specs.as_entry(shard_axis)
        further_axes = [axis for axis in _specs.axes_of(shard_axis) if axis not in _specs.axes_of(data_axis)]
        if further_axes:
            if not isinstance(mesh, Mesh):
                raise ValueError(f"`shard_axis={shard_axis!r}` needs a mesh with that axis. Use `make_mesh`.")
            _specs.check_axes(mesh, "`shard_axis`", [shard_axis])
            data_axis = (*_specs.axes_of(data_axis), *further_axes)
        super().__init__(mesh, data_axis, explicit=explicit)
        self._shard_axis = shard_axis
        self._shard_params = shard_params

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        return self._split(path, leaf) if self._shard_params else PartitionSpec()

    def opt_state_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | NamedSharding | None:
        return None if self._shard_params else self._split(f"opt_state/{path}", leaf)

    def for_model(self, variables: PyTree) -> PyTree:
        """Gathers the variables over Explicit axes, where a product of split rows and split weights has no type."""
        return _explicit.replicated(variables)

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
        data_axis: The axis, or a sequence of them, over which rows are split.
        rules: Pairs of two kinds. `(regular expression, PartitionSpec)` lays out the paths in which the expression
            is found. `(logical name, mesh axis or None)` translates a name in annotations and logical constraints.
            A config file can write a spec as a list, `["kernel", [None, "model"]]`: a name that no annotation has,
            but that is found in a path, is taken as the first kind. Beside logical names, it must be a parameter's own
            name, or hold one of `/|$^*`.
        explicit: Keep the mesh's Explicit axes. See `MeshPartitioner`.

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
        data_axis: str | Sequence[str] = "data",
        rules: Sequence[Rule] | Mapping[str, Target] = (),
        *,
        explicit: bool = False,
    ) -> None:
        super().__init__(mesh, data_axis, explicit=explicit)
        self._rules = [self._checked(rule) for rule in (rules.items() if isinstance(rules, Mapping) else rules)]
        self._path_rules = [(_compile(name), spec) for name, spec in self._rules if isinstance(spec, PartitionSpec)]
        self._logical_rules = [(name, axes) for name, axes in self._rules if _is_logical(axes)]
        self._variables: dict[str, Variable] = {}
        self._warned_names: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_variables": {}}

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns the spec of the first rule that matches, or None to leave the choice to the annotation."""
        parent = path.rpartition("/")[0]
        for pattern, spec in self._path_rules:
            # A rule for a weight is not one for the values that a wrapper such as LoRA keeps below it.
            is_for_parent = parent in self._variables and pattern.search(parent)
            if pattern.search(path) and not is_for_parent:
                return spec
        return None

    @contextlib.contextmanager
    def mesh_context(self) -> Iterator[None]:
        """Returns a context that sets the mesh and Flax's logical axis rules."""
        with super().mesh_context(), nn.logical_axis_rules(self._active_logical_rules()):
            yield

    def _checked(self, rule: Rule) -> tuple[Any, Any]:
        is_pair = _checks.is_sequence(rule) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], str | re.Pattern)):
            raise TypeError(f"A rule must be `(path regex, PartitionSpec)` or `(logical name, axis)`; got {rule!r}.")
        name, target = rule
        spec = _as_spec(target)
        _specs.check_axes(self.mesh, f"The rule for {name!r}", list(spec))
        has_only_axes = all(isinstance(entry, str) for entry in spec)
        if isinstance(target, PartitionSpec) or isinstance(name, re.Pattern) or not has_only_axes:
            return name, spec
        return name, _specs.as_entry(target)

    def _active_logical_rules(self) -> list[tuple[str, Entry]]:
        return self._logical_rules or list(nn.get_logical_axis_rules())

    def _see_variables(self, variables: list[Variable]) -> None:
        self._variables = {variable.path: variable for variable in variables}
        paths = list(self._variables)
        annotated = {name for variable in variables for name in _names_in(variable.box)}
        plain_paths = [variable.path for variable in variables if not _names_in(variable.box)]
        has_logical_names = bool(annotated) or not all(
            _is_for_paths(name, paths, has_logical_names=False) for name, _ in self._logical_rules
        )
        self._path_rules = []
        for name, target in self._rules:
            if _is_logical(target) and (name in annotated or not _is_for_paths(name, plain_paths, has_logical_names)):
                continue
            pattern = _compile(name)
            if not any(map(pattern.search, paths)):
                raise ValueError(
                    f"The rule {pattern.pattern!r} matches no parameter. There are: {_tree.some(paths, 40, ', ')}."
                )
            self._path_rules.append((pattern, _as_spec(target)))

    def _variable_spec(self, variable: Variable) -> PartitionSpec | None:
        spec = super()._variable_spec(variable)
        if spec is None:
            spec = self._annotated_spec(variable)
        if spec is None:
            spec = variable.placed_as
        weight = self._variables.get(variable.path.rpartition("/")[0])
        if spec is None and weight is not None and weight.path != variable.path:
            layout = Layout(weight.leaf.shape, self._variable_entries(weight))
            return PartitionSpec(*_specs.alike(variable.leaf.shape, layout))
        return spec

    def _annotated_spec(self, variable: Variable) -> PartitionSpec | None:
        box = variable.box
        names = _names_in(box)
        if not names:
            return None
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


def _names_in(box: Any) -> tuple[Any, ...]:
    """Returns the axes that a Flax annotation names."""
    if not hasattr(box, "get_partition_spec"):
        return ()
    return tuple(getattr(box, "names", None) or box.get_partition_spec())


def _is_logical(target: Target) -> bool:
    return not isinstance(target, PartitionSpec)


def _is_for_paths(name: str, paths: list[str], has_logical_names: bool) -> bool:
    """Whether a name that no annotation has is meant for parameters. If not, it may be one for activations.

    Among logical names, such as "mlp" and "norm", it is no evidence that a module is called so too.
    """
    if re.search(r"[/|$^*]", name):
        return True
    if has_logical_names:
        return any(path.rpartition("/")[2] == name for path in paths)
    return any(name in path for path in paths)


def _as_spec(target: Target) -> PartitionSpec:
    if isinstance(target, PartitionSpec):
        return target
    return PartitionSpec(*map(_specs.as_entry, _specs.axes_of(target)))


def _compile(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"The rule {pattern!r} is not a regular expression: {error}.") from None
