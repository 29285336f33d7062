"""What all steps share: compilation, the host hooks and the actions around a pure `run`."""

import abc
import contextvars
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, SupportsInt

import jax

from jaxloop._adapt import _google, _overrides, _results
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _batches, _states, _static
from jaxloop._util import _repr, _settings, _tree
from jaxloop.actions import ActionLike, ActionList
from jaxloop.errors import StopTraining
from jaxloop.outputs import Accumulator, flatten_outputs, stack_outputs
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.schedule import Clock
from jaxloop.step import _edits, _pmap, _tracing, _weights
from jaxloop.step._compiled import CompiledStep
from jaxloop.step._counters import StepCounters
from jaxloop.step._program import StepProgram, call_as_it_is
from jaxloop.step._weights import Nested, Shown
from jaxloop.types import Batch, Output, State

Count = Callable[[Batch], SupportsInt]

# `run` takes only a state and a batch, so the batch's place in an evaluation reaches it this way.
batch_index: contextvars.ContextVar[int | jax.Array] = contextvars.ContextVar("batch_index", default=0)


class BaseStep(abc.ABC):
    """The interface of `Step` and `FunctionStep`. A subclass defines `run`.

    Args:
        partitioner: Where the state and the batches live; None for one device.
        train: Whether the step updates the state.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        count_examples: Returns the examples in a preprocessed batch on the host; by default, its number of rows.
        count_tokens: Returns the tokens in such a batch. They move the run's clock, and weight nothing.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _google.refuse_hooks(cls, "should_shard_batch", "return_state_from_step", "shard_batch")

    def __init__(
        self,
        partitioner: Partitioner | None,
        train: bool,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
    ) -> None:
        if not isinstance(partitioner, Partitioner | None):
            raise TypeError(f"`partitioner` must be an instance of `Partitioner`; got {partitioner!r}.")
        if not isinstance(train, bool):
            raise TypeError(f"`train` must be True or False; got {train!r}.")
        self._partitioner = partitioner or SingleDevicePartitioner()
        self._train = train
        self._begin_actions = ActionList("begin_actions", begin_actions)
        self._end_actions = ActionList("end_actions", end_actions)
        self._kind = "train" if train else "eval"
        self._counters = StepCounters(f"The {self._kind} step")
        self._counts_rows = count_examples is None
        self._example_counter = _checked_count("count_examples", count_examples) or _batches.Counter()
        self._count_tokens = _checked_count("count_tokens", count_tokens)
        self._type_keeper = _weights.TypeKeeper()
        self._compiled_step: CompiledStep | None = None
        # The clock of a step that is called without a loop.
        self._examples_seen = 0
        self._tokens_seen = 0
        self._first_call_time: float | None = None

    def __repr__(self) -> str:
        return _repr.by_arguments(self)

    @property
    def train(self) -> bool:
        """Whether this step trains."""
        return self._train

    @property
    def partitioner(self) -> Partitioner:
        """Where the state and the batches live."""
        return self._partitioner

    @property
    def num_flops(self) -> int | None:
        """The FLOPs of a step on the first batch that it ran, as `stats.flop` counts them; None before that."""
        return self._counters._first_flops()

    @abc.abstractmethod
    def run(self, state: State, batch: Batch) -> tuple[State, Output | None]:
        """The step itself: pure, so that it works under any `jit`, `vmap` or `scan`.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.

        Returns:
            The next state, with the same structure, shapes and dtypes; and the outputs by name, or None.
        """

    def preprocess_batch(self, batch: Batch) -> Batch:
        """A host hook that turns what the dataset gives into arrays. Loops call it ahead of the device.

        Args:
            batch: One item of the dataset.
        """
        return batch

    def begin(self, state: State, batch: Batch) -> tuple[State, Batch]:
        """A host hook before each step. If it is overridden, loops run one step per call.

        Args:
            state: The state before the step.
            batch: The preprocessed batch.

        Returns:
            The state and the batch to run the step on.
        """
        return state, batch

    def end(self, state: State, outputs: Output | None) -> tuple[State, Output | None]:
        """A host hook after each step. If it is overridden, loops run one step per call.

        Args:
            state: The state after the step.
            outputs: What the step returned.

        Returns:
            The state and the outputs to go on with.
        """
        return state, outputs

    def count_examples(self, batch: Batch) -> int:
        """Returns the number of examples in a batch: by default, the leading size that its arrays share.

        Args:
            batch: A preprocessed batch.
        """
        return self._example_counter(batch)

    def compile(self, **jit_options: Any) -> None:
        """Drops what was compiled, and sets options for `jax.jit`. With any, loops run one step per call.

        Args:
            **jit_options: Such as `donate_argnums` or `compiler_options`.
        """
        compiled = self._new_compiled_step(jit_options)
        compiled.partitioned(is_indexed=False, donate=False)  # A misspelt option fails here, and changes nothing.
        self._compiled_step = compiled

    def program(self) -> StepProgram:
        """Returns all that a loop needs from this step, as it is now."""
        compiled = self._compiled()
        program = StepProgram(
            fn=self._run_checked,
            call=self._call_for_loop,
            partitioner=self.partitioner,
            trains=self.train,
            preprocess=self.preprocess_batch if _overrides.overrides(self, BaseStep, "preprocess_batch") else None,
            count_examples=lambda batch: int(self.count_examples(batch)),
            counts_by_shape=self._counts_rows and not _overrides.overrides(self, BaseStep, "count_examples"),
            count_tokens=self._count_tokens,
            frozen_paths=self._frozen_paths,
            begin_actions=self._begin_actions,
            end_actions=self._end_actions,
            jit_options=compiled.jit_options,
            cache=compiled.cache,
            unfused_reason=self._unfused_reason(),
            has_host_hooks=_overrides.overrides(self, BaseStep, "__call__", "begin", "end"),
            counters=self._counters,
            _run=self._run_for_loops,
            _state_for=self._state_shapes_for,
        )
        if not _overrides.overrides(self, BaseStep, "__call__"):
            return program
        return dataclasses.replace(
            program,
            fn=None,
            call=functools.partial(call_as_it_is, self),
            preprocess=None,
            begin_actions=ActionList("begin_actions", ()),
            end_actions=ActionList("end_actions", ()),
        )

    def __call__(
        self, state: State, batch: Batch, per_loop_step_number: int | None = None, log_num_flops: bool = False
    ) -> tuple[State, Output | None]:
        """Runs the compiled step, with its hooks and actions.

        Args:
            state: The state before the step. It stays valid.
            batch: One item of the dataset.
            per_loop_step_number: It is accepted for scripts for google/jaxloop, and not used.
            log_num_flops: Log the FLOPs of a step, once.

        Returns:
            The next state and the outputs, as the end actions left them.
        """
        batch = self.preprocess_batch(batch)
        if self._begin_actions.actions or self._end_actions.actions:
            state, outputs, shown = self._call_with_actions(state, batch)
        else:
            state, outputs, shown = self._call_with_hooks(state, batch)
        _weights.announce(shown)
        if log_num_flops:
            self._counters.log_flops()
        return state, outputs

    def _unfused_reason(self) -> str | None:
        if _overrides.overrides(self, BaseStep, "__call__"):
            return "its `__call__` is overridden. Override `run` or `preprocess_batch` instead, or use an action"
        if _overrides.overrides(self, BaseStep, "begin"):
            return "its `begin` is overridden. Move that work into `preprocess_batch` or `run`"
        if _overrides.overrides(self, BaseStep, "end"):
            return "its `end` is overridden. Move that work into `run`, or into an action of the loop"
        if self._compiled().jit_options:
            return (
                "`compile()` gave it options for `jax.jit`. Drop them; to donate the state, pass `donate` to the loop"
            )
        if self.partitioner.make_placement() is None:
            name = type(self.partitioner).__name__
            return f"`{name}.make_placement()` returns None. Have it return a `Placement`"
        return None

    def _call_with_actions(self, state: State, batch: Batch) -> tuple[State, Nested, list[Shown]]:
        examples = int(self.count_examples(batch))
        clock = self._clock(state)
        count = 1 + (clock.steps if self.train else self._counters.calls)
        stop = self._begin_actions.run_due(state, None, count, clock)
        _raise_if_asked(stop, state, None)

        state, outputs, shown = self._call_with_hooks(state, batch)
        self._counters.add_calls(1)
        self._examples_seen += examples
        self._tokens_seen += self._count_tokens(batch) if self._count_tokens else 0

        clock = self._clock(state)
        if self._end_actions.any_due(count, clock):
            accumulator = Accumulator()
            accumulator.add(stack_outputs(flatten_outputs(_weights.with_types(outputs, shown))), [examples])
            seen = accumulator.last_step(self._kind, clock.steps)
            stop = self._end_actions.run_due(state, seen, count, clock)
            outputs = _edits.apply(outputs, *accumulator.changes_in(seen))
            _raise_if_asked(stop, state, outputs)
        return state, outputs, shown

    def _clock(self, state: State) -> Clock:
        """The clock of a step that is called without a loop."""
        steps = _states.step_of(state)
        if steps is None:
            steps = self._counters.calls
        if self._first_call_time is None:
            self._first_call_time = time.monotonic()
        return Clock(steps, self._examples_seen, 0, time.monotonic() - self._first_call_time, self._tokens_seen)

    def _call_for_loop(
        self, state: State, batch: Batch, *, index: int = 0, donate: bool = False, is_global: bool = False
    ) -> tuple[State, Output]:
        state, outputs, shown = self._call_with_hooks(state, batch, index, donate, is_global)
        return state, flatten_outputs(_weights.with_types(outputs, shown))

    def _call_with_hooks(
        self, state: State, batch: Batch, index: int = 0, donate: bool = False, is_global: bool = False
    ) -> tuple[State, Nested, list[Shown]]:
        """Runs `begin`, the compiled step and `end`. The last result holds the weights of the averages."""
        state, batch = _results.pair(self.begin(state, batch), "`begin`", "(state, batch)")
        state, outputs, typed = self._compiled()(state, batch, index, donate, is_global)
        shown = _weights.pair_up(outputs, typed)
        state, outputs = _results.pair(self.end(state, outputs), "`end`", "(state, outputs)")
        return state, outputs, shown

    def _compiled(self) -> CompiledStep:
        # Made late, since a subclass may override `partitioner` with something that its own `__init__` sets.
        if self._compiled_step is None:
            self._compiled_step = self._new_compiled_step({})
        return self._compiled_step

    def _new_compiled_step(self, jit_options: dict[str, Any]) -> CompiledStep:
        def run(state: State, batch: Batch, index: int | jax.Array) -> tuple[State, Nested]:
            if not _settings.jit_is_off():
                self._note_flops(state, batch)
            return self._run_checked(state, batch, index)

        return CompiledStep(run, self.partitioner, self._counters, jit_options)

    def _note_flops(self, state: State, batch: Batch) -> None:
        """Has the FLOPs for these shapes counted, when someone asks for them."""
        shapes = jax.tree.map(shape_of, (state, batch))
        self._counters._note_jaxpr(lambda: _tracing.trace(self._run_for_loops, self.partitioner, *shapes)[0])

    def _run_checked(self, state: State, batch: Batch, index: int | jax.Array) -> tuple[State, Nested]:
        """Runs the step under a trace, and checks what it returns."""
        if not _settings.jit_is_off():
            self._counters._note_trace(state, batch)
        before = jax.tree.map(lambda leaf: leaf, state)  # `run` may change a dict in place.
        token = batch_index.set(index)
        try:
            state, outputs = self._run_for_loops(state, batch)
        finally:
            batch_index.reset(token)
        _check_state(before, state)
        _check_outputs(outputs)
        return state, outputs

    def _run_for_loops(self, state: State, batch: Batch) -> tuple[State, Nested]:
        """Like `run`, but averages and skips have their types."""
        given = _static.shown(state)
        try:
            result, outputs = self._run_with_types(given, batch)
        except NameError as error:
            _pmap.explain_unbound_axis(error)
            raise
        return result if given is state else _static.hidden(result), _weights.for_loops(outputs)

    def _run_with_types(self, state: State, batch: Batch) -> tuple[State, Nested]:
        return self._type_keeper.run(self.run, state, batch)

    def _state_shapes_for(self, batch: Batch | None) -> State | None:
        """Returns the shapes of this step's state, if it can tell them without having run."""
        return None

    def _frozen_paths(self, state: State) -> Collection[str]:
        return ()


def _checked_count(name: str, count: Count | None) -> Callable[[Batch], int] | None:
    if count is None:
        return None
    if not callable(count):
        raise TypeError(f"`{name}` must be a function of a batch, such as `lambda batch: batch.size`; got {count!r}.")

    def checked(batch: Batch) -> int:
        value: Any = count(batch)
        is_number = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
        if not (is_number and value >= 0 and value % 1 == 0):
            found = repr(value) if is_number else _tree.describe(value)
            raise ValueError(f"`{name}` must return one whole number of 0 or more; it returned {found}.")
        return int(value)

    return checked


def _raise_if_asked(stop: StopTraining | None, state: State, outputs: Nested) -> None:
    if stop:
        raise stop.with_result(state, outputs)


def _check_state(before: State, after: State) -> None:
    changes = _tree.differences("state", before, after)
    if changes:
        raise TypeError(
            f"The step changed the state's form: {_tree.some(changes)}. It must return the structure, "
            "shapes and dtypes that it got; cast the result, or give the first state that form."
        )


def _check_outputs(outputs: Nested) -> None:
    for path, leaf in _tree.named_leaves(outputs):
        if not (_tree.is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(f"The output {path!r} is {_tree.describe(leaf)}; a step can return only arrays.")
