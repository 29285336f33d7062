"""Runs several steps in one compiled call."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._engine.early import identical
from jaxloop._engine.executors import LARGE_STATE_BYTES, Call, Executor, distinct, is_compiled
from jaxloop._engine.program import Program
from jaxloop._engine.window import Form, Window
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _batches, _settings, _states, _tree
from jaxloop._util._arrays import bytes_of
from jaxloop.partition._placement import Placement
from jaxloop.step import BaseStep
from jaxloop.types import Batch, State

# With jax 0.10, some 40 calls with collectives in flight deadlock on a CPU.
_MOST_IN_FLIGHT = 16
_BYTES_IN_FLIGHT = 48 * 2**20


class _Plan(NamedTuple):
    """All that follows from the form of the state and of the batch."""

    program: Program
    spec: Batch
    paths: list[str]
    capacity: int


class Fused(Executor):
    """Runs rows of a window in one compiled loop, and keeps the state flat between calls."""

    reads_ahead = True

    def __init__(
        self, step: BaseStep, layout: Placement, steps_per_call: int | None, donate: bool, guarded: bool
    ) -> None:
        super().__init__(step, donate)
        self._layout, self._guarded = layout, guarded
        self._steps_per_call = steps_per_call
        self._structure: Any = jax.tree.structure(None)
        self._types: list[Any] = []
        self._handed_out: list[Any] = []
        self._plans: dict[Form, _Plan | None] = {}
        self._cache = step._compiled().cache
        self._logged_seconds = 0.0

    def enter(self, state: State) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(state)
        known = structure == self._structure and self._cache is self._step._compiled().cache
        as_it_left = bool(known and self._handed_out) and identical([weak() for weak in self._handed_out], leaves)
        self.early.note_state(as_it_left)
        if as_it_left:
            return leaves
        leaves = jax.tree.leaves(_states.as_arrays(state))
        leaves = self._layout.place_state(structure, leaves)
        types = [leaf.aval for leaf in leaves]
        if not known or types != self._types:
            self._structure, self._types, self._cache, self._plans = structure, types, self._step._compiled().cache, {}
            self._handed_out = []
            self._shapes = tuple(map(shape_of, leaves))
            self._state_bytes = bytes_of(self._shapes)
            self._platform = self._layout.platform(leaves)
            self._bytes_a_device = [
                bytes_of(x.update(shape=leaf.sharding.shard_shape(x.shape)))
                for x, leaf in zip(self._shapes, leaves, strict=True)
            ]
            self.state_is_large = sum(self._bytes_a_device) > LARGE_STATE_BYTES
        return distinct(leaves) if self.donates else leaves

    def state(self, carry: list[jax.Array]) -> State:
        # Checking the leaves costs more than a small step, so those that come back as they left are spared.
        self._handed_out = [weakref.ref(leaf) for leaf in carry]
        return self._structure.unflatten(carry)

    def freeze(self, carry: list[jax.Array]) -> Callable[[], State]:
        return functools.partial(self._structure.unflatten, carry)

    def open(self, batch: Batch, whole: bool = False) -> Window:
        form = Form.of(batch, whole or _batches.is_global(batch))
        plan = self._plan(form, batch)
        window = Window(form, plan.capacity if plan else 1)
        window.add(batch)
        return window

    def can_run(self, window: Window) -> bool:
        return window.form is not None and self._plan(window.form, window.batch(0)) is not None

    def place(self, window: Window) -> None:
        if window.form is None:  # It was read under `jax.disable_jit()`.
            counts, marks = window.counts, window.marks
            vars(window).update(vars(self.open(window.batch(0))), counts=counts, marks=marks)
        assert window.form is not None
        if window.placed is None and (plan := self._plans.get(window.form) or self._plan(window.form, window.batch(0))):
            count = window.size if window.capacity > 1 else None
            window.placed = self._layout.place_batches(plan.spec, window.columns(plan.paths), count, window.whole)

    def call(self, carry: list[jax.Array], window: Window, row: int, steps: int, index: int) -> Call:
        self.place(window)
        program = self._plan_for(window).program
        looks = self._guarded and not self.state_is_large
        key = (program, window.capacity, self.donates, looks)
        fresh, started = key not in self._cache, time.perf_counter()
        changed, unchanged = [carry[i] for i in program.changed], [carry[i] for i in program.unchanged]
        span = np.array([row, row + steps, 0 if self._step.train else index - row], np.int32)
        with self._layout.context():
            if fresh:
                options: dict[str, Any] = {"donate_argnums": 0} if self.donates else {}
                if window.capacity > 1 and self._platform == "cpu":
                    options["compiler_options"] = _cpu_loop_options(changed)
                function = program.function(window.capacity, self._platform, looks)
                self._cache[key] = self._layout.jit(function, changed, **options)
            changed, (buffers, has_nans) = self._cache[key](changed, unchanged, window.placed, span)
        dispatched = self._timed(started, compiled=fresh)
        if fresh:
            self._step._counters.note_compilation(self.compile_seconds - self._logged_seconds)
            self._logged_seconds = self.compile_seconds
        held = (0 if self.donates else self._state_bytes) + window.capacity * program.row_bytes
        self.most_in_flight = max(2, min(_MOST_IN_FLIGHT, _BYTES_IN_FLIGHT // max(1, held)))
        carry = list(carry)
        for i, leaf in zip(program.changed, changed, strict=True):
            carry[i] = leaf
        fetch = functools.partial(program.unpack, buffers, row, row + steps)
        return Call(carry, fetch, buffers[0], dispatched, program.work, has_nans)

    def can_run_early(self, window: Window) -> bool:
        if self.donates or window.capacity == 1:
            return False
        # Tracing for a form that has not been seen may fail, and that is for the loop that gets there.
        plan = self._plans.get(window.form) if window.form else None
        return plan is not None and plan.program.is_pure

    def _plan_for(self, window: Window) -> _Plan:
        assert window.form is not None
        plan = self._plans.get(window.form) or self._plan(window.form, window.batch(0))
        assert plan is not None
        return plan

    def _plan(self, form: Form, batch: Batch) -> _Plan | None:
        """Returns None for shares that must first be put together on the host."""
        if form not in self._plans:
            started = time.perf_counter()
            spec = jax.tree.map(shape_of, _batches.as_arrays(batch))
            spec = spec if form.whole else self._layout.global_spec(spec)
            self._plans[form] = None if spec is None else self._new_plan(spec, form.whole)
            self.compile_seconds += time.perf_counter() - started
        return self._plans[form]

    def _new_plan(self, spec: Batch, whole: bool) -> _Plan:
        key = (self._structure, self._shapes, jax.tree.structure(spec), tuple(jax.tree.leaves(spec)), whole)
        if key not in self._cache:
            with self._layout.context():
                state = self._structure.unflatten(self._shapes)
                self._cache[key] = Program(
                    self._step, state, spec, functools.partial(self._layout.constrain, is_global=whole)
                )
        program, paths = self._cache[key], [path for path, _ in _tree.named_leaves(spec)]
        auto = program.steps_per_call(self._platform, self._bytes_a_device, self._layout.shards)
        return _Plan(program, spec, paths, self._steps_per_call or auto)


def layout_for_fusing(step: Any) -> Placement | None:
    """Returns None if the step must be run one call at a time."""
    if not is_compiled(step) or step.program().unfused_reason:
        return None
    return None if _settings.is_debugging() else step.partitioner.make_placement()


def _cpu_loop_options(changed: list[jax.Array]) -> dict[str, Any]:
    """Returns the compiler's options for a loop that rewrites these arrays."""
    # Without this, XLA copies most weights on every trip.
    wanted: dict[str, Any] = {"xla_cpu_copy_insertion_use_region_analysis": True}
    if len(changed) > 64 and bytes_of(changed) < 1024 * len(changed):
        # XLA makes one kernel of a loop over few bytes. With hundreds of arrays, that takes minutes to compile.
        wanted["xla_disable_hlo_passes"] = "small-while-loop-hoisting"
    return {name: value for name, value in wanted.items() if _xla_knows(name, value)}


@functools.cache
def _xla_knows(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
