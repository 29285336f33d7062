"""The ready-made ways to lay a state out on a mesh."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from absl import logging
from jax.sharding import Mesh, PartitionSpec

from jaxloop._util import _tree
from jaxloop.partition import _specs
from jaxloop.partition._mesh import MeshPartitioner

_BIG_LEAF = 2**18


class DataParallelPartitioner(MeshPartitioner):
    """Splits the rows of each batch, and keeps the whole state on every device."""


class FSDPPartitioner(MeshPartitioner):
    """Splits the rows of each batch, and each array of the state along its longest dimension that divides."""

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        found = self._split(leaf)
        if not any(found) and leaf.size >= _BIG_LEAF and _tree.is_inexact(leaf):
            logging.warning(
                "%s is %s, of which no dimension splits over %d devices, so each keeps all of it. Pad a dimension.",
                path,
                _tree.describe(leaf),
                _specs.shards(self.mesh, self.data_axis),
            )
        return PartitionSpec(*found)

    def _other_entries(self, leaf: Any, follows: list[Any] | None) -> list[Any]:
        return self._split(leaf) if follows is None else follows

    def _split(self, leaf: Any) -> list[Any]:
        count = _specs.shards(self.mesh, self.data_axis)
        fitting = [i for i, size in enumerate(leaf.shape) if size and size % count == 0 and _tree.is_inexact(leaf)]
        chosen = max(fitting, key=lambda i: leaf.shape[i], default=None)
        return [self.data_axis if i == chosen else None for i in range(len(leaf.shape))]


class SPMDPartitioner(MeshPartitioner):
    """Splits each parameter by the first rule that matches its path, or else by its Flax annotation.

    Args:
        mesh: The devices.
        data_axis: The axis, or a tuple of them, over which rows are split.
        rules: Pairs of two kinds. `(regular expression, PartitionSpec)` lays out the paths in which the expression
            is found. `(logical name, mesh axis or None)` translates a name in annotations and logical constraints.
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        data_axis: str | tuple[str, ...] = "data",
        rules: Sequence[tuple[Any, Any]] | Mapping[Any, Any] = (),
    ) -> None:
        super().__init__(mesh, data_axis)
        self._by_path: list[tuple[re.Pattern[str], PartitionSpec]] = []
        self._logical: list[tuple[str, Any]] = []
        for rule in rules.items() if isinstance(rules, Mapping) else rules:
            if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str | re.Pattern)):
                raise TypeError(
                    f"A rule must be `(path regex, PartitionSpec)` or `(logical name, axis)`; got {rule!r}."
                )
            name, target = rule
            entries = list(target) if isinstance(target, PartitionSpec) else [target]
            _specs.check_axes(self.mesh, f"The rule for {name!r}", [a for e in entries for a in _specs.axes_of(e)])
            if isinstance(target, PartitionSpec):
                self._by_path.append((_compiled(name), target))
            else:
                self._logical.append((name, target))
        self._unmapped: set[str] = set()
        self._paths: set[str] = set()

    def param_spec(self, path: str, leaf: jax.ShapeDtypeStruct) -> PartitionSpec | None:
        """Returns the spec of the first rule that matches. None leaves it to the annotation."""
        # A rule for a weight is not one for the values that a wrapper such as LoRA keeps below it.
        base = path.rpartition("/")[0]
        rules = [rule for rule in self._by_path if not (base in self._paths and rule[0].search(base))]
        return next((spec for pattern, spec in rules if pattern.search(path)), None)

    def _variable_spec(self, path: str, leaf: Any, box: Any) -> PartitionSpec | None:
        spec = self.param_spec(path, leaf)
        if spec is not None or not hasattr(box, "get_partition_spec"):
            return spec
        names = tuple(getattr(box, "names", None) or box.get_partition_spec())
        rules = [*(getattr(box, "rules", None) or ()), *self._rules_in_force()]
        known = {name for name, _ in rules}
        if not isinstance(box, nn.LogicallyPartitioned):
            plain = [name if name not in known else None for name in names]
            _specs.entries(self.mesh, path, leaf, PartitionSpec(*plain))
            rules += [(name, name) for name in plain if name]
        elif new := {name for name in names if name} - known - self._unmapped:
            self._unmapped |= new
            logging.warning(
                "%s has the logical axis %r, which no rule names, so it is not split. To mean that, add `(%r, None)`.",
                path,
                *[min(new)] * 2,
            )
        return nn.logical_to_mesh_axes(names, rules)

    def _rules_in_force(self) -> list[tuple[str, Any]]:
        return self._logical or list(nn.get_logical_axis_rules())

    def _check_paths(self, paths: list[str]) -> None:
        self._paths = set(paths)
        for pattern, _ in self._by_path:
            if not any(map(pattern.search, paths)):
                raise ValueError(
                    f"The rule {pattern.pattern!r} matches no parameter. There are: {_tree.some(paths, 40, ', ')}."
                )

    @contextlib.contextmanager
    def mesh_context(self) -> Iterator[None]:
        with super().mesh_context(), nn.logical_axis_rules(self._rules_in_force()):
            yield


def _compiled(pattern: Any) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"The rule {pattern!r} is not a regular expression: {error}.") from None
