"""Compiles a step for one batch at a time, through its partitioner."""

import collections
import contextlib
import functools
import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from jaxloop._adapt import _overrides
from jaxloop._state import _batches, _states, _static
from jaxloop._util import _arrays, _copies, _settings
from jaxloop.distributed import Coordinator
from jaxloop.outputs import flatten_outputs
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import _adapter, _embedded, _tracing, _weights
from jaxloop.step._counters import StepCounters
from jaxloop.step._weights import Nested
from jaxloop.types import Batch, State

IndexedStepFn: TypeAlias = Callable[[State, Batch, int | jax.Array], tuple[State, Any]]

Form: TypeAlias = Literal["scalars", "typed", "both"]
"""How a call returns its outputs. Every array that it returns costs time, so a caller asks only for what it reads.

"scalars" is how user code sees them, and "typed" is flat, for a loop. "both" is a pair: the scalars, and the entries
that have a type.
"""


class _Variant(NamedTuple):
    """What sets a step's executables apart, besides the shapes."""

    form: Form = "scalars"
    donates: bool = False
    packs_index: bool = False
    is_nested: bool = False
    same_keys: bool = False


_variant = functools.cache(_Variant)


class CompiledStep:
    """A step's executables for one set of options for `jax.jit`.

    Attributes:
        jit_options: Those options.
        cache: The executables, this object's and those of loops.
    """

    def __init__(
        self,
        fn: IndexedStepFn,
        partitioner: Partitioner,
        counters: StepCounters,
        jit_options: dict[str, Any],
        compiler_options: Mapping[str, Any],
        trains: bool,
    ) -> None:
        self.jit_options = jit_options
        self.cache: dict[Hashable, Any] = _copies.Cache()
        self._fn = fn
        self._partitioner = partitioner
        self._counters = counters
        self._compiler_options = compiler_options
        self._trains = trains
        self._is_plain_jit = not jit_options and _is_one_plain_device(partitioner)
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def __call__(
        self, state: State, batch: Batch, form: Form, index: int = 0, donate: bool = False, is_global: bool = False
    ) -> tuple[State, Any]:
        """Returns the next state, and the outputs in this form."""
        counters = self._counters
        traces = counters.traces
        started = time.perf_counter()
        is_nested = bool(self._compiler_options) and _tracing.is_under_way()
        same_keys = not self._trains and _adapter.current_env().same_keys
        variant = _variant(form, donate, False, is_nested, same_keys)
        if self._is_plain_jit and _has_default_settings():
            result = self._call_jit(state, batch, index, variant)
        elif _embedded.applies_to(self._partitioner):
            result = self._call_embedded(state, batch, index, variant)
        else:
            with _settings.as_asked():
                result = self._call_partitioner(state, batch, index, variant, is_global)
        if counters.traces != traces:
            _static.check_nothing_is_tied(state)
            counters.note_compilation(time.perf_counter() - started)
        return result

    def check_options(self) -> None:
        """Raises if `jax.jit` does not know one of the options."""
        self._executable(_Variant())

    def _call_jit(self, state: State, batch: Batch, index: int, variant: _Variant) -> tuple[State, Any]:
        """The short way, for one device. `jax.jit` moves the batch for a fraction of what `device_put` costs."""
        columns, structure = _batches.as_flat_arrays(batch)
        batch = structure.unflatten(columns)
        has_static_leaves = False
        if not _states.is_settled(jax.tree_util.tree_leaves(state), columns):
            state, has_static_leaves = self._settled(state, batch)
        compiled = self._executable(variant)
        if self._trains and not index:
            state, (outputs, _) = compiled(state, batch)
        else:  # Also the first batch of an evaluation, which so shares an executable with the others.
            state, (outputs, _) = compiled(state, batch, np.int32(index))
        return _static.shown(state) if has_static_leaves else state, outputs

    def _call_embedded(self, state: State, batch: Batch, index: int, variant: _Variant) -> tuple[State, Any]:
        """The way for a mesh under the user's transformation."""
        key = ("embedded", variant)
        if key not in self.cache:

            def step(state: State, batch: Batch, index: jax.Array) -> tuple[State, Any]:
                return _embedded.run(
                    functools.partial(self._one_step(variant), index=index), self._partitioner, state, batch
                )

            self.cache[key] = jax.jit(step, **self._options(variant, {}))
        state, has_static_leaves = self._settled(state, batch)
        state, (outputs, _) = self.cache[key](state, _batches.as_arrays(batch), np.int32(index))
        return _static.shown(state) if has_static_leaves else state, outputs

    def _call_partitioner(
        self, state: State, batch: Batch, index: int, variant: _Variant, is_global: bool
    ) -> tuple[State, Any]:
        batch = _batches.as_arrays(batch)
        placed = place_batch(self._partitioner, batch, is_global)
        has_static_leaves = False
        if not _states.is_settled(jax.tree.leaves(state), jax.tree.leaves(placed)):
            state, has_static_leaves = self._settled(state, placed)
        indices: tuple[jax.Array, ...] = ()
        if self._is_plain_jit:
            indices = (jax.device_put(np.int32(index)),) if index or not self._trains else ()
        elif index and _can_carry_index(state):
            # A partitioner compiles functions of exactly two arguments, so the index travels with the step.
            state = _with_step(state, _with_index(_states.field(state, "step"), index))
            variant = variant._replace(packs_index=True)
        if placed is None and batch is not None:
            state, (outputs, token) = self._call_unsplit(state, batch, variant._replace(donates=False))
        else:
            with _tracing.own_mesh_of(self._partitioner):
                state, (outputs, token) = self._executable(variant)(state, placed, *indices)
        self._limit_calls_in_flight(token)
        return _static.shown(state) if has_static_leaves else state, outputs

    def _settled(self, visible: State, batch: Batch) -> tuple[State, bool]:
        """Returns the state as a compiled step takes and returns it, and whether some leaves had to be hidden."""
        hidden = _static.hidden(visible)
        state = _states.as_arrays(hidden)
        if self._partitioner.mesh is None:
            state = _committed_alike(state, batch)
        return state, hidden is not visible

    def _executable(self, variant: _Variant) -> Callable[..., Any]:
        compiled = self.cache.get(variant)
        if compiled is None:
            options = self._options(variant, self.jit_options)
            compiled = self.cache[variant] = self._partitioner.partition(self._one_step(variant), **options)
        return compiled

    def _options(self, variant: _Variant, given: Mapping[str, Any]) -> dict[str, Any]:
        options = {"donate_argnums": 0, **given} if variant.donates else dict(given)
        # JAX takes compiler options only from the outermost `jit`.
        if self._compiler_options and not variant.is_nested:
            options["compiler_options"] = {**self._compiler_options, **(given.get("compiler_options") or {})}
        return options

    def _call_unsplit(self, state: State, batch: Batch, variant: _Variant) -> tuple[State, Any]:
        """Runs a batch of which every device gets all rows. The state stays laid out as it is."""
        leaves, structure = jax.tree.flatten(state)
        shardings = tuple(leaf.sharding if leaf.committed else None for leaf in leaves)
        key = ("unsplit", variant, structure, shardings)
        if key not in self.cache:
            logging.warning("A batch's rows do not divide among the devices, so each device runs all of them.")
            options = self._options(variant, {"out_shardings": (jax.tree.unflatten(structure, shardings), None)})
            self.cache[key] = jax.jit(self._one_step(variant), **options)
        mesh = self._partitioner.mesh
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            return self.cache[key](state, batch)

    def _one_step(self, variant: _Variant) -> Callable[..., Any]:
        def step(state: State, batch: Batch, index: int | jax.Array = 0) -> tuple[State, tuple[Any, jax.Array | None]]:
            if variant.packs_index:
                number, index = _states.field(state, "step")
                state = _with_step(state, number)
            state, outputs = self._fn(state, batch, index)
            token = None if self._is_plain_jit else jnp.zeros(())  # Something to wait on that is never donated.
            return state, (_in_form(outputs, variant.form), token)

        return step

    def _limit_calls_in_flight(self, token: object) -> None:
        if isinstance(token, jax.core.Tracer) or not isinstance(token, jax.Array):
            return
        if token.sharding.num_devices > 1:
            self._in_flight.append(token)
            if len(self._in_flight) > _arrays.MOST_CALLS_IN_FLIGHT:
                self._in_flight.popleft().block_until_ready()


def place_batch(partitioner: Partitioner, batch: Batch, is_global: bool) -> Batch | None:
    """Returns None for a batch that the partitioner cannot place, since its rows do not divide."""
    if not is_global or _batches.is_global(batch):
        try:
            return partitioner.shard_batch(batch)
        except ValueError as error:
            if Coordinator().active or not re.search("divisible|evenly divide", str(error)):
                raise
    return partitioner.shard_global_batch(batch)


def _is_one_plain_device(partitioner: Partitioner) -> bool:
    return not _overrides.overrides(partitioner, SingleDevicePartitioner, "shard_batch", "partition")


def _has_default_settings() -> bool:
    """Whether `jax.jit` will run, and may move arrays from the host."""
    guard: Any = jax.transfer_guard_host_to_device
    if guard.value not in (None, "allow"):
        return False
    return not (_settings.jit_is_off() or _settings.is_set("JAXLOOP_DISABLE_JIT"))


def _in_form(outputs: Nested, form: Form) -> Any:
    if form == "typed":
        return flatten_outputs(outputs)
    scalars = _weights.as_scalars(outputs)
    return scalars if form == "scalars" else (scalars, _weights.typed_entries(outputs))


def _committed_alike(state: State, batch: Batch) -> State:
    leaves, structure = jax.tree.flatten(state)
    others = jax.tree.leaves(batch)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (*leaves, *others)):
        return state
    committed = _arrays.committed_alike(leaves, others)
    return state if committed is leaves else jax.tree.unflatten(structure, committed)


def _can_carry_index(state: State) -> bool:
    return _states.counts_steps(state) and (type(state) is dict or hasattr(state, "replace"))


def _with_step(state: State, step: jax.Array) -> State:
    return {**state, "step": step} if type(state) is dict else state.replace(step=step)


@_arrays.jit
def _with_index(step: jax.Array, index: int) -> jax.Array:
    return jnp.stack([step, jnp.full_like(step, index)])
