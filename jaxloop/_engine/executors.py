"""The two ways to run steps: several in one compiled call, or one by one through the step's own hooks."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging

from jaxloop import _batches, _record, _settings, _states, _tree
from jaxloop._engine.program import Program
from jaxloop._engine.window import Form, Window
from jaxloop._recompile import shape_of
from jaxloop.partition._layout import Layout
from jaxloop.step import BaseStep
from jaxloop.step._base import pair
from jaxloop.types import Batch, State

Fetch = Callable[[], dict[str, Any]]
"""Waits for a call, and returns its stacked outputs."""


class Executor:
    """What both ways share. A carry is the state in the form that the executor keeps between calls.

    Attributes:
        compile_seconds: The time spent tracing and compiling so far.
        seconds_per_step: An upper estimate, which `Drive` keeps; None until a call has been timed.
    """

    reads_ahead = False

    def __init__(self, step: Any, donate: bool) -> None:
        self._step = step
        self._donate = donate
        self.compile_seconds = 0.0
        self.seconds_per_step: float | None = None
        own = is_compiled(step)
        self.preprocess = step.preprocess_batch if own and step._overrides("preprocess_batch") else None
        self.counts_by_shape = not (isinstance(step, BaseStep) and step._overrides("count_examples"))
        counter = step.count_examples if isinstance(step, BaseStep) else _batches.Counter()
        self.count: Callable[[Batch], int] = lambda batch: int(counter(batch))

    def enter(self, state: State) -> Any:
        return state

    def state(self, carry: Any) -> State:
        return carry

    def open(self, batch: Batch) -> Window:
        return Window.holding(batch)

    def place(self, window: Window) -> None:
        pass

    def call(self, carry: Any, window: Window, steps: int, index: int) -> tuple[Any, Fetch]:
        """Dispatches the window's next `steps` batches, of which the first has the batch index `index`."""
        raise NotImplementedError


class Stepwise(Executor):
    """One step per call: for host hooks, plain callables, simple partitioners and `jax.disable_jit()`."""

    def call(self, carry: Any, window: Window, steps: int, index: int) -> tuple[Any, Fetch]:
        step, batch = self._step, window.batch(window.cursor)
        if is_compiled(step):
            traces, started = step._traces, time.perf_counter()
            state, _, exact = step._hooked(_distinct(carry) if self._donate else carry, batch, index, self._donate)
            outputs = exact()
            if step._traces != traces:
                self.compile_seconds += time.perf_counter() - started
        else:
            state, outputs = pair(step(carry, batch), "A step", "(state, outputs)")
        outputs = {name: _batches.copied(value) for name, value in _record.named(outputs).items()}

        def fetch() -> dict[str, Any]:
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(outputs)):
                arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
                jax.block_until_ready([leaf for leaf in arrays[:1] if not leaf.is_deleted()])
            return _record.stack_of_one(outputs)

        return state, fetch


class _Plan(NamedTuple):
    """All that follows from the form of the state and of the batch."""

    program: Program
    spec: Batch
    paths: list[str]
    capacity: int


class Fused(Executor):
    """Runs rows of a window in one compiled loop, and keeps the state flat between calls."""

    reads_ahead = True

    def __init__(self, step: BaseStep, layout: Layout, steps_per_call: int | None, donate: bool) -> None:
        super().__init__(step, donate)
        self._layout = layout
        self._steps_per_call = steps_per_call
        self._structure: Any = None
        self._types: list[Any] = []
        self._plans: dict[Form, _Plan] = {}
        self._cache = step._cache
        self._span = functools.lru_cache(256)(lambda *span: layout.place_small(np.array(span, np.int32)))

    def enter(self, state: State) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(_states.as_arrays(state))
        leaves = self._layout.place_state(structure, leaves)
        types = [leaf.aval for leaf in leaves]
        if types != self._types or structure != self._structure or self._cache is not self._step._cache:
            self._structure, self._types, self._cache, self._plans = structure, types, self._step._cache, {}
            self._shapes = tuple(map(shape_of, leaves))
            self._platform = self._layout.platform(leaves)
        return _distinct(leaves) if self._donate else leaves

    def state(self, carry: list[jax.Array]) -> State:
        return self._structure.unflatten(carry)

    def open(self, batch: Batch) -> Window:
        form = Form.of(batch)
        window = Window(form, self._plan(form, batch).capacity)
        window.add(batch)
        return window

    def place(self, window: Window) -> None:
        if window.form is None:  # It was read under `jax.disable_jit()`.
            counts, marks = window.counts, window.marks
            vars(window).update(vars(self.open(window.batch(0))), counts=counts, marks=marks)
        if window.placed is None:
            plan = self._plan_for(window)
            window.placed = self._layout.place_batches(plan.spec, window.columns(plan.paths), window.capacity > 1)

    def call(self, carry: list[jax.Array], window: Window, steps: int, index: int) -> tuple[Any, Fetch]:
        self.place(window)
        program, start = self._plan_for(window).program, window.cursor
        key = (program, window.capacity, self._donate)
        fresh, started = key not in self._cache, time.perf_counter()
        changed, unchanged = [carry[i] for i in program.changed], [carry[i] for i in program.unchanged]
        span = self._span(start, start + steps, 0 if self._step.train else index - start)
        with self._layout.context():
            if fresh:
                options = {"donate_argnums": 0} if self._donate else {}
                self._cache[key] = self._layout.jit(program.function(window.capacity), changed, **options)
            changed, buffers = self._cache[key](changed, unchanged, window.placed, span)
        if fresh:
            self.compile_seconds += time.perf_counter() - started
        carry = list(carry)
        for i, leaf in zip(program.changed, changed, strict=True):
            carry[i] = leaf
        return carry, lambda: program.unpack(jax.device_get(buffers), start, start + steps)

    def _plan_for(self, window: Window) -> _Plan:
        assert window.form is not None
        return self._plans.get(window.form) or self._plan(window.form, window.batch(0))

    def _plan(self, form: Form, batch: Batch) -> _Plan:
        if form not in self._plans:
            started = time.perf_counter()
            spec = jax.tree.map(shape_of, _batches.as_arrays(batch))
            key = (self._structure, self._shapes, form.structure, tuple(jax.tree.leaves(spec)))
            if key not in self._cache:
                with self._layout.context():
                    self._cache[key] = Program(self._step, self._structure.unflatten(self._shapes), spec)
            program = self._cache[key]
            paths = [path for path, _ in _tree.named_leaves(spec)]
            self._plans[form] = _Plan(program, spec, paths, self._capacity(program))
            self.compile_seconds += time.perf_counter() - started
        return self._plans[form]

    def _capacity(self, program: Program) -> int:
        if self._steps_per_call is None:
            return program.steps_per_call(self._platform)
        if self._steps_per_call > 1 and not self._plans and program.is_slow_in_a_loop(self._platform):
            logging.warning(
                'On a CPU, convolutions can be ten times slower with steps_per_call=%d than with "auto".',
                self._steps_per_call,
            )
        return self._steps_per_call


def is_compiled(step: Any) -> bool:
    """Whether a loop may run the step's parts itself, rather than call it."""
    return isinstance(step, BaseStep) and type(step).__call__ is BaseStep.__call__


def layout_for_fusing(step: Any) -> Layout | None:
    """Returns None if the step must be run one call at a time."""
    if not is_compiled(step) or step._overrides("begin") or step._overrides("end") or step._jit_options:
        return None
    return None if _settings.is_debugging() else step.partitioner._layout()


def _distinct(tree: Any) -> Any:
    """Copies arrays that occur twice, since one buffer cannot be donated twice."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        repeated = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if repeated and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, tree)
