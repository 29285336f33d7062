"""A dry run: how a step would be laid out on a mesh, without allocating its state."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable

import jax

from jaxloop._engine import Tuning
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._jaxpr._types import Jaxpr
from jaxloop._state import _footprint
from jaxloop._state._footprint import Leaf
from jaxloop._util import _checks, _text, _tree
from jaxloop._util._arrays import bytes_per_device, in_device_memory
from jaxloop.partition import Placement
from jaxloop.step import Step, StepProgram
from jaxloop.types import Batch, Output, PyTree, State

__all__ = ["Leaf", "Plan", "dry_run"]

_LARGE_LEAF_BYTES = 2**20
# Besides the first state: the two from which a loop can replay; or the results of 16 calls in flight, and of 15 before.
_COPIES_OF_MEDIUM_STATE = 3
_COPIES_OF_SMALL_STATE = 32
# In the compiler's text, a collective looks like `%sum = (f32[512,8], f32[]) all-reduce(...)`.
_COLLECTIVE = re.compile(r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Plan:
    """The result of `dry_run`. Print it for a table.

    Attributes:
        mesh: The size of each axis.
        leaves: The arrays of the state.
        bytes_per_device: For "parameters", "optimizer", "other state", "batch", "temporaries" and "copies". The last
            are the state that you pass to a loop, which stays valid, and recent states, if they are not large.
        collectives: For each kind, how many the program has, and the bytes of their results on one device.
        platform: The platform whose compiler estimated the temporaries and chose the collectives.
        memory: The bytes that one device has, if they were given.
    """

    mesh: dict[str, int]
    leaves: list[Leaf]
    bytes_per_device: dict[str, int]
    collectives: dict[str, tuple[int, int]]
    platform: str
    memory: int | None = None

    @property
    def fits(self) -> bool | None:
        """Whether the total on one device is within `memory`; None without that."""
        return None if self.memory is None else sum(self.bytes_per_device.values()) <= self.memory

    @property
    def host_bytes_per_device(self) -> int:
        """The state that is kept in the host's memory, for each device."""
        return sum(leaf.bytes_per_device for leaf in self.leaves if leaf.on_host)

    @property
    def savings(self) -> list[tuple[str, int]]:
        """What could be changed, each with the most bytes that it would free on one device, the largest first."""
        return _footprint.savings(self.leaves, self.bytes_per_device, math.prod(self.mesh.values()))

    @property
    def replicated(self) -> list[Leaf]:
        """The leaves of a MiB or more of which every device holds a full copy, largest first. Empty on one device."""
        if math.prod(self.mesh.values()) == 1:
            return []
        unsplit = [leaf for leaf in self.leaves if leaf.bytes_per_device == leaf.bytes]
        large = [leaf for leaf in unsplit if leaf.bytes >= _LARGE_LEAF_BYTES]
        return sorted(large, key=lambda leaf: leaf.bytes, reverse=True)

    def __str__(self) -> str:
        params = [leaf for leaf in self.leaves if leaf.category == "parameters"]
        param_count = sum(math.prod(leaf.shape) for leaf in params)
        device_count = math.prod(self.mesh.values())
        axes = " x ".join(f"{name}={size}" for name, size in self.mesh.items()) or "no mesh"
        memory = {**self.bytes_per_device, "total": sum(self.bytes_per_device.values())}

        param_rows = [_param_row(leaf) for leaf in params]
        optimizer_rows = self._optimizer_rows()
        memory_rows = [[name, _text.size(size)] for name, size in memory.items()]
        if self.host_bytes_per_device:
            memory_rows.append(["and in the host's memory", _text.size(self.host_bytes_per_device)])
        collective_rows = [[kind, f"{count:,}", _text.size(size)] for kind, (count, size) in self.collectives.items()]
        replicated_rows = [[leaf.path, _text.size(leaf.bytes)] for leaf in self.replicated]
        lines = [
            f"{param_count:,} parameters on {device_count} device(s): {axes}",
            *_text.table(["Parameter", "Shape", "Sharding", "Per device"], param_rows),
            *_text.table(["Optimizer state", "Arrays", "Per device"], optimizer_rows),
            *_text.table(["Memory", "Per device"], memory_rows),
            f"Temporaries are the {self.platform.upper()} compiler's estimate; another backend's will differ.",
            "The copies are the state that you pass in and, up to 128 MiB, recent ones. `donate=True` holds none. Nor "
            "does a run of a larger state that is given a function in its place.",
            "A save holds one more state, in the host's memory.",
            *_text.table(["Collective", "Count", "Results per device"], collective_rows),
            "That compiler chose them. One inside a loop counts once.",
            *_text.table(["Big and replicated", "Per device"], replicated_rows),
            *self._verdict(),
        ]
        return "\n".join(map(_text.printable, lines))

    def _optimizer_rows(self) -> list[list[str]]:
        sizes = collections.defaultdict(list)
        for leaf in self.leaves:
            if leaf.category == "optimizer" and leaf.shape:
                parts = leaf.bytes // max(leaf.bytes_per_device, 1)
                layout = f"split in {parts}" if parts > 1 else "replicated"
                sizes[layout + ", in the host's memory" * leaf.on_host].append(leaf.bytes_per_device)
        return [[layout, f"{len(each):,}", _text.size(sum(each))] for layout, each in sizes.items()]

    def _verdict(self) -> list[str]:
        if self.memory is None:
            return []
        spare = self.memory - sum(self.bytes_per_device.values())
        if self.fits:
            return ["", f"It fits into {_text.size(self.memory)}, with {_text.size(spare)} to spare."]
        rows = [[change, _text.size(size)] for change, size in self.savings]
        verdict = f"It does not fit into {_text.size(self.memory)}: {_text.size(-spare)} too much."
        return ["", f"{verdict} Use more devices, or:", *_text.table(["Change", "Frees at most"], rows)]


def dry_run(
    build: Callable[[], tuple[Step, PyTree]], devices: int | None = None, *, memory: float | None = None
) -> Plan:
    """Traces and compiles a step, and reports its layout, memory and collectives. Only a batch is allocated.

    Args:
        build: Returns a `Step`, and a spec of the global batch as `initialize_model` takes it. Wrap an NNX or Equinox
            model in `models.Lazy`, or its weights are allocated.
        devices: How many devices to simulate on the CPU. That works only before JAX's first use in the process. By
            default, the real devices are used.
        memory: The bytes that one device has, such as `16e9`. The plan then says whether the run fits, and what to
            change if not.

    Example:
        >>> import flax.linen as nn, jax, optax
        >>> import jaxloop as jl
        >>> def build():
        ...     loss_fn = lambda model, x, ctx: model(x) ** 2
        ...     return jl.Step(jax.random.key(0), nn.Dense(4), optax.adam(0.1), train=True, loss_fn=loss_fn), (8, 3)
        >>> jl.plan.dry_run(build).bytes_per_device["parameters"]
        64
    """
    available = None if memory is None else int(_checks.positive("memory", memory))
    if devices is not None:
        _simulate(_checks.integer("devices", devices))
    built = build()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], Step)):
        raise ValueError(f"The function to plan must return `(step, batch spec)` with a `Step`; got {built!r:.80}.")
    step, spec = built
    state, batch, traced = _trace(step, spec)
    with step.program().context():
        compiled = traced.lower().compile()

    leaves = _footprint.leaves_of(state)
    held = _footprint.by_category(leaves)
    held["batch"] = sum(map(bytes_per_device, jax.tree.leaves(batch)))
    held["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    held["copies"] = _copied_bytes(leaves, traced.jaxpr.jaxpr)
    mesh = step.partitioner.mesh
    return Plan(
        mesh={} if mesh is None else dict(mesh.shape),
        leaves=leaves,
        bytes_per_device=held,
        collectives=_count_collectives(compiled.as_text()),
        platform=jax.default_backend(),
        memory=available,
    )


def _simulate(devices: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:
        pass  # JAX has started, but it may have the right number of devices anyway.
    else:
        jax.config.update("jax_platforms", "cpu")
    if jax.device_count() != devices:
        raise ValueError(
            f"JAX has already started with {jax.device_count()} device(s), so it cannot simulate {devices}. Plan "
            f"before any other use of JAX, or run `jaxloop plan script.py:function --devices {devices}`."
        )


def _trace(step: Step, spec: PyTree) -> tuple[State, Batch, jax.stages.Traced]:
    """Returns the shapes of the state and of the batch, with their shardings, and the traced step."""
    program = step.program()
    placement = step.partitioner.make_placement()
    init_fn, example = step.initializer(spec)
    state = step.partitioner.abstract_state(init_fn, example)
    batch = _abstract_batch(program, placement, example)

    def run(state: State, batch: Batch) -> tuple[State, Output | None]:
        state = in_device_memory(state)
        if placement is not None:
            batch = placement.constrain(batch, True)
        if program.fn is None:  # The step overrides `__call__`, which cannot be traced.
            return step.run(state, batch)
        return program.fn(state, batch, 0)

    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    jitted = jax.jit(
        run, donate_argnums=0, out_shardings=(shardings, None), compiler_options=dict(program.compiler_options)
    )
    with program.context():
        return state, batch, jitted.trace(state, batch)


def _copied_bytes(leaves: list[Leaf], jaxpr: Jaxpr) -> int:
    """Returns the most that a run with default settings holds of earlier states. Frozen weights are never copied."""
    changed = [leaf for i, leaf in enumerate(leaves) if jaxpr.outvars[i] is not jaxpr.invars[i]]
    rewritten = sum(leaf.bytes_per_device for leaf in changed)
    on_device = sum(leaf.bytes_per_device for leaf in changed if not leaf.on_host)
    tuning = Tuning()
    if rewritten > tuning.large_state_bytes:
        return on_device
    return on_device * (_COPIES_OF_MEDIUM_STATE if rewritten > tuning.small_state_bytes else _COPIES_OF_SMALL_STATE)


def _abstract_batch(program: StepProgram, placement: Placement | None, example: Batch) -> Batch:
    """Places a batch as a loop would, and returns its shapes with their shardings."""
    if placement is None:
        placed = program.place_batch(example)
    else:
        leaves, structure = jax.tree.flatten(example)
        columns = placement.place_batches(jax.tree.map(shape_of, example), leaves, None, True)
        placed = jax.tree.unflatten(structure, columns)
    if placed is None:
        placed = example
    return jax.tree.map(lambda leaf: shape_of(leaf).update(sharding=getattr(leaf, "sharding", None)), placed)


def _count_collectives(hlo: str) -> dict[str, tuple[int, int]]:
    """Returns the number of each kind of collective in the compiler's text, and the bytes of their results."""
    sizes = collections.defaultdict(list)
    for result_type, kind in _COLLECTIVE.findall(hlo):
        sizes[kind].append(_bytes_of_type(result_type))
    return {kind: (len(sizes[kind]), sum(sizes[kind])) for kind in sorted(sizes)}


def _bytes_of_type(hlo_type: str) -> int:
    total = 0
    for bits, dimensions in _ARRAY_TYPE.findall(hlo_type):
        elements = math.prod(int(size) for size in dimensions.split(",") if size)
        total += elements * int(bits or 8) // 8  # A boolean takes a byte.
    return total


def _param_row(leaf: Leaf) -> list[str]:
    sharding = "replicated"
    if leaf.spec and any(leaf.spec):
        sharding = f"({', '.join(map(str, leaf.spec))})"
    return [leaf.path.removeprefix("params/"), _tree.describe(leaf), sharding, _text.size(leaf.bytes_per_device)]
