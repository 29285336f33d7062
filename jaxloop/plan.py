"""A dry run: how a step would lie on a mesh, without allocating its state."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _checks, _text, _tree
from jaxloop._util._arrays import bytes_of
from jaxloop.partition import MeshPartitioner
from jaxloop.step import Step

__all__ = ["Leaf", "Plan", "dry_run"]

_BIG_BYTES = 2**20
_COLLECTIVE = re.compile(r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of the state. `spec` is its `PartitionSpec`, or None on one device."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    spec: Any
    bytes: int
    bytes_per_device: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The result of `dry_run`. Print it for a table.

    Attributes:
        mesh: The size of each axis.
        leaves: The arrays of the state.
        bytes_per_device: For "parameters", "optimizer", "other state", "batch" and "temporaries".
        collectives: For each kind, how many the program has, and the bytes of their results on one device.
        platform: Whose compiler estimated the temporaries and chose the collectives.
    """

    mesh: dict[str, int]
    leaves: list[Leaf]
    bytes_per_device: dict[str, int]
    collectives: dict[str, tuple[int, int]]
    platform: str

    @property
    def replicated(self) -> list[Leaf]:
        """The leaves of a MiB or more of which every device holds all, largest first."""
        whole = [leaf for leaf in self.leaves if leaf.bytes == leaf.bytes_per_device >= _BIG_BYTES]
        return sorted(whole, key=lambda leaf: -leaf.bytes) if math.prod(self.mesh.values()) > 1 else []

    def __str__(self) -> str:
        params = [leaf for leaf in self.leaves if _part(leaf) == "parameters"]
        mesh = " x ".join(f"{name}={size}" for name, size in self.mesh.items()) or "no mesh"
        count = sum(math.prod(leaf.shape) for leaf in params)
        memory = {**self.bytes_per_device, "total": sum(self.bytes_per_device.values())}
        collectives = [[kind, f"{n:,}", _text.size(size)] for kind, (n, size) in self.collectives.items()]
        big = [[leaf.path, _text.size(leaf.bytes)] for leaf in self.replicated]
        lines = [
            f"{count:,} parameters on {math.prod(self.mesh.values())} device(s): {mesh}",
            *_table(["Parameter", "Shape", "Sharding", "Per device"], [_row(leaf) for leaf in params]),
            *_table(["Memory", "Per device"], [[name, _text.size(size)] for name, size in memory.items()]),
            f"Temporaries are the {self.platform.upper()} compiler's estimate; another backend's will differ. The "
            "total counts the state once, as with donate=True.",
            *_table(["Collective", "Count", "Results per device"], collectives),
            "That compiler chose them. One inside a loop counts once.",
            *_table(["Big and replicated", "Per device"], big),
        ]
        return "\n".join(map(_text.printable, lines))


def dry_run(build: Callable[[], tuple[Step, Any]], devices: int | None = None) -> Plan:
    """Traces and compiles a step, and allocates only a batch.

    Args:
        build: Returns a `Step`, and a spec of the whole batch as `initialize_model` takes it. Wrap an NNX or Equinox
            model in `models.Lazy`, or its weights are allocated.
        devices: Simulate that many on the CPU, which works only before JAX's first use in the process. By default,
            use those that there are.
    """
    if devices is not None:
        _simulate(_checks.integer("devices", devices))
    built = build()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], Step)):
        raise ValueError(f"The function to plan must return `(step, batch spec)` with a `Step`; got {built!r:.80}.")
    step, spec = built
    state, batch, compiled = _compiled(step, spec)
    leaves = [
        Leaf(path, x.shape, str(x.dtype), getattr(x.sharding, "spec", None), bytes_of(x), _bytes_per_device(x))
        for path, x in _tree.named_leaves(state)
    ]
    memory = dict.fromkeys(("parameters", "optimizer", "other state"), 0)
    for leaf in leaves:
        memory[_part(leaf)] += leaf.bytes_per_device
    memory["batch"] = sum(map(_bytes_per_device, jax.tree.leaves(batch)))
    memory["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    mesh = step.partitioner.mesh
    shape = {} if mesh is None else dict(mesh.shape)
    return Plan(shape, leaves, memory, _collectives(compiled.as_text()), jax.default_backend())


def _simulate(devices: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:
        pass
    else:
        jax.config.update("jax_platforms", "cpu")
    if jax.device_count() != devices:
        raise ValueError(
            f"JAX has already started with {jax.device_count()} device(s), so it cannot simulate {devices}. Plan "
            f"before any other use of JAX, or run `jaxloop plan script.py:function --devices {devices}`."
        )


def _compiled(step: Step, spec: Any) -> tuple[Any, Any, Any]:
    """Returns the shapes of the state and of the batch, with their shardings, and the compiled step."""
    partitioner = step.partitioner
    init, batch = step._initializer(None, {}, None), step._example(spec)
    if isinstance(partitioner, MeshPartitioner) and not partitioner._placer.keeps_layouts:
        shapes = partitioner._trace_init(init, batch)[1]
        shardings = partitioner._placer.state_shardings(shapes)
    else:
        lowered = jax.jit(partitioner.shard_init_fn(init)).lower(batch)
        shapes, shardings = lowered.out_info, lowered.compile().output_shardings
    state = jax.tree.map(lambda leaf, to: shape_of(leaf).update(sharding=to), shapes, shardings)
    placed = step._placed(batch, whole=False)
    batch = jax.tree.map(
        lambda x: shape_of(x).update(sharding=getattr(x, "sharding", None)), batch if placed is None else placed
    )
    layout = partitioner._placer if isinstance(partitioner, MeshPartitioner) else None

    def run(state: Any, batch: Any) -> Any:
        return step._traced(state, layout.constrain(batch) if layout else batch, 0)

    with layout.context() if layout else jax.set_mesh(partitioner.mesh):
        compiled = jax.jit(run, donate_argnums=0, out_shardings=(shardings, None)).lower(state, batch).compile()
    return state, batch, compiled


def _collectives(program: str) -> dict[str, tuple[int, int]]:
    sizes = collections.defaultdict(list)
    for result, kind in _COLLECTIVE.findall(program):
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", result)
        sizes[kind].append(
            sum(math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) // 8 for bits, dims in arrays)
        )
    return {kind: (len(found), sum(found)) for kind, found in sorted(sizes.items())}


def _bytes_per_device(leaf: Any) -> int:
    return bytes_of(
        leaf if leaf.sharding is None else shape_of(leaf).update(shape=leaf.sharding.shard_shape(leaf.shape))
    )


def _part(leaf: Leaf) -> str:
    return {"params": "parameters", "opt_state": "optimizer"}.get(leaf.path.partition("/")[0], "other state")


def _row(leaf: Leaf) -> list[str]:
    split = "(" + ", ".join(map(str, leaf.spec)) + ")" if leaf.spec and any(leaf.spec) else "replicated"
    return [leaf.path.removeprefix("params/"), _tree.describe(leaf), split, _text.size(leaf.bytes_per_device)]


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    if not rows:
        return ["", f"{header[0]}: none"]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["", *("  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in (header, *rows))]
