"""What all steps share: compilation, the host hooks and the actions around a pure `run`."""

import abc
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, SupportsInt

import jax
import optax

from jaxloop._adapt import _google, _results
from jaxloop._adapt._steps import StepOverrides
from jaxloop._jaxpr import _explicit
from jaxloop._state import _batches, _footprint, _static
from jaxloop._util import _repr, _settings, _tree
from jaxloop.actions import ActionList
from jaxloop.outputs import flatten_outputs
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import _adapter, _kernel, _pmap, _tracing, _weights
from jaxloop.step._actions import StepActions
from jaxloop.step._compiled import CompiledStep
from jaxloop.step._counters import StepCounters
from jaxloop.step._kernel import Env, Kernel
from jaxloop.step._program import StepProgram, call_as_it_is
from jaxloop.step._weights import Nested, Shown
from jaxloop.types import ActionLike, Batch, Output, PyTree, State

Count = Callable[[Batch], SupportsInt]

# Without the expander, XLA makes a scatter repeatable by running it as a sequential loop. Other platforms ignore these.
DETERMINISTIC_OPTIONS: Mapping[str, Any] = types.MappingProxyType(
    {
        "xla_gpu_deterministic_ops": True,
        "xla_gpu_exclude_nondeterministic_ops": True,
        "xla_gpu_enable_scatter_determinism_expander": True,
    }
)


class BaseStep(abc.ABC):
    """The interface of `Step` and `FunctionStep`. A subclass defines `run`.

    Args:
        partitioner: Where the state and the batches live; None for one device.
        train: Whether the step updates the state.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        count_examples: Returns the examples in a preprocessed batch on the host; by default, its number of rows.
        count_tokens: Returns the tokens in such a batch. They move the run's clock, and weight nothing.
        deterministic: Compile so that a GPU gives the same bits in every run, which may cost speed.
    """

    # A class whose `run` only applies `_own_kernel` names it here, so that loops can go straight to that kernel.
    _built_in_run: ClassVar[object] = None
    # For the fields of `StepProgram` with these names.
    _initializes = False
    _has_loss = True
    _optimizers: Mapping[str, optax.GradientTransformation] = types.MappingProxyType({})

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
        deterministic: bool = False,
    ) -> None:
        if not isinstance(partitioner, Partitioner | None):
            raise TypeError(f"`partitioner` must be an instance of `Partitioner`; got {partitioner!r}.")
        for name, value in {"train": train, "deterministic": deterministic}.items():
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False; got {value!r}.")
        self._partitioner = partitioner or SingleDevicePartitioner()
        self._train = train
        self._compiler_options = dict(DETERMINISTIC_OPTIONS) if deterministic else {}
        kind = "train" if train else "eval"
        self._counters = StepCounters(f"The {kind} step")
        self._counts_rows = count_examples is None
        self._example_counter = _batches.Counter(_checked_count("count_examples", count_examples))
        self._count_tokens = _checked_count("count_tokens", count_tokens)
        self._begin_actions = ActionList("begin_actions", begin_actions)
        self._end_actions = ActionList("end_actions", end_actions)
        self._lone_actions = StepActions(kind, self._begin_actions, self._end_actions, self._counters)
        self._compiled_step: CompiledStep | None = None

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
        """Returns the number of examples in a batch: by default its rows, along the partitioner's `row_axis`.

        Args:
            batch: A preprocessed batch.
        """
        return self._example_counter(batch, self._row_axis, self._takes_empty_batches())

    def compile(self, **jit_options: Any) -> None:
        """Drops what was compiled, and sets options for `jax.jit`. With any, loops run one step per call.

        Args:
            **jit_options: Such as `donate_argnums` or `compiler_options`.
        """
        compiled = self._new_compiled_step(jit_options)
        compiled.check_options()  # A misspelt option fails here, and changes nothing.
        self._compiled_step = compiled

    def program(self) -> StepProgram:
        """Returns all that a loop needs from this step, as it is now."""
        compiled = self._compiled()
        overrides = self._find_overrides()
        kernel = self._kernel_for(overrides)
        program = StepProgram(
            fn=self._apply_checked,
            call=self._call_around_hooks if overrides.has_host_hooks else self._call_for_loop,
            kernel=kernel,
            initializes=self._initializes,
            has_loss=self._has_loss or overrides.run,
            optimizers=dict(self._optimizers),
            partitioner=self.partitioner,
            trains=self.train,
            preprocess=self.preprocess_batch if overrides.preprocess_batch else None,
            count_examples=self._number_of_examples,
            counts_by_shape=self._counts_rows and not overrides.count_examples,
            count_tokens=self._count_tokens,
            frozen_paths=kernel.frozen_paths,
            eval_weights=self._eval_weights_fn,
            settings=self._settings,
            begin_actions=self._begin_actions,
            end_actions=self._end_actions,
            jit_options=compiled.jit_options,
            compiler_options=dict(self._compiler_options),
            cache=compiled.cache,
            unfused_reason=_unfused_reason(overrides, compiled.jit_options, self.partitioner),
            has_host_hooks=overrides.has_host_hooks,
            counters=self._counters,
            _run=self._apply_kernel,
            _state_for=self._state_shapes_for,
        )
        if not overrides.call:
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
            sizes = int(self.count_examples(batch)), self._count_tokens(batch) if self._count_tokens else 0
            state, outputs, shown = self._lone_actions.around(self._call_with_hooks, state, batch, *sizes)
        else:
            state, outputs, shown = self._call_with_hooks(state, batch, keeps_types=_adapter.is_listened_to())
        if shown:
            _adapter.announce(shown)
        if log_num_flops:
            self._counters.log_flops()
        return state, outputs

    def _call_for_loop(
        self, state: State, batch: Batch, *, index: int = 0, donate: bool = False, is_global: bool = False
    ) -> tuple[State, Output]:
        return self._compiled()(state, batch, "typed", index, donate, is_global)

    def _call_around_hooks(self, state: State, batch: Batch, **options: Any) -> tuple[State, Output]:
        state, outputs, shown = self._call_with_hooks(state, batch, **options)
        return state, flatten_outputs(_weights.with_types(outputs, shown))

    def _call_with_hooks(
        self, state: State, batch: Batch, keeps_types: bool = True, **options: Any
    ) -> tuple[State, Nested, list[Shown]]:
        """Runs `begin`, the compiled step and `end`. With `keeps_types`, the last result has the outputs' types."""
        state, batch = _results.pair(self.begin(state, batch), "`begin`", "(state, batch)")
        if keeps_types:
            state, (outputs, typed) = self._compiled()(state, batch, "both", **options)
            shown = _weights.pair_up(outputs, typed)
        else:
            state, outputs = self._compiled()(state, batch, "scalars", **options)
            shown = []
        state, outputs = _results.pair(self.end(state, outputs), "`end`", "(state, outputs)")
        return state, outputs, shown

    def _compiled(self) -> CompiledStep:
        # Made late, since a subclass may override `partitioner` with something that its own `__init__` sets.
        if self._compiled_step is None:
            self._compiled_step = self._new_compiled_step({})
        return self._compiled_step

    def _new_compiled_step(self, jit_options: dict[str, Any]) -> CompiledStep:
        run = self._apply_noting_work
        return CompiledStep(run, self.partitioner, self._counters, jit_options, self._compiler_options, self.train)

    def _apply_noting_work(self, state: State, batch: Batch, index: int | jax.Array) -> tuple[State, Nested]:
        if not _settings.jit_is_off():
            # The FLOPs for these shapes are counted when someone asks for them.
            shapes = jax.tree.map(_explicit.type_of, (state, batch))
            self._counters._note_jaxpr(lambda: _tracing.trace(self._apply_kernel, self.partitioner, *shapes)[0])
        return self._apply_checked(state, batch, index)

    def _apply_checked(self, state: State, batch: Batch, index: int | jax.Array) -> tuple[State, Nested]:
        """Runs the step under a trace, and checks what it returns."""
        if not _settings.jit_is_off():
            self._counters._note_trace(state, batch, self._row_axis)
        before = jax.tree.map(lambda leaf: leaf, state)  # `run` may change a dict in place.
        state, outputs = self._apply_kernel(state, batch, index)
        _kernel.check_state(before, state)
        _kernel.check_outputs(outputs)
        return state, outputs

    def _apply_kernel(self, state: State, batch: Batch, index: int | jax.Array = 0) -> tuple[State, Nested]:
        kernel = self._kernel_for(self._find_overrides())
        given = _static.shown(state)
        try:
            result, outputs = kernel.apply(given, batch, Env(index, same_keys=_adapter.current_env().same_keys))
        except NameError as error:
            _pmap.explain_unbound_axis(error)
            raise
        return result if given is state else _static.hidden(result), _weights.for_loops(outputs)

    def _find_overrides(self) -> StepOverrides:
        return StepOverrides.of(self, BaseStep, type(self)._built_in_run)

    def _kernel_for(self, overrides: StepOverrides) -> Kernel:
        if overrides.run or self._own_kernel is None:
            return self._adapted_kernel
        return self._own_kernel

    @property
    def _own_kernel(self) -> Kernel | None:
        """The kernel behind a built-in `run`."""
        return None

    @property
    def _eval_weights_fn(self) -> Callable[[State], PyTree] | None:
        """A step that knows no model has none."""
        return None

    def _settings(self) -> dict[str, list[str]]:
        return {}

    @functools.cached_property
    def _adapted_kernel(self) -> Kernel:
        own = self._own_kernel
        frozen_paths = own.frozen_paths if own else lambda state: ()
        return _adapter.RunKernel(self._call_run, self._first_state, frozen_paths, self._row_axis)

    def _call_run(self, state: State, batch: Batch) -> tuple[State, Nested]:
        return self.run(state, batch)

    def _first_state(self, batch: Batch, env: Env) -> State:
        if self._own_kernel is None:
            raise TypeError(f"A {type(self).__name__} cannot make its own state. Use a `FunctionStep` with `init_fn`.")
        return self._own_kernel.init(batch, env)

    def _row_axis(self, path: str, leaf: jax.ShapeDtypeStruct) -> int | None:
        return self.partitioner.row_axis(path, leaf)

    def _number_of_examples(self, batch: Batch) -> int:
        return int(self.count_examples(batch))

    def _takes_empty_batches(self) -> bool:
        return False

    def _example_batch(self, spec: PyTree) -> Batch:
        return _batches.as_arrays(self.preprocess_batch(_batches.from_spec(spec)))

    def _run_initializer(self, init: Callable[[Batch], State], batch: Batch) -> State:
        """Makes the state where it will live."""

        def hidden(batch: Batch) -> State:
            return _static.hidden(init(batch))

        try:
            with _settings.as_asked(), _tracing.own_mesh_of(self.partitioner):
                state = jax.block_until_ready(self.partitioner.shard_init_fn(hidden)(batch))
        except Exception as error:
            _footprint.explain(
                error, lambda: self.partitioner.abstract_state(hidden, batch), lambda: {"temporaries": 0}
            )
            raise
        return _static.shown(state)

    def _state_shapes_for(self, batch: Batch | None) -> State | None:
        """Returns the shapes of this step's state, if it can tell them without having run."""
        return None


def _unfused_reason(overrides: StepOverrides, jit_options: Mapping[str, Any], partitioner: Partitioner) -> str | None:
    if overrides.call:
        return "its `__call__` is overridden. Override `run` or `preprocess_batch` instead, or use an action"
    if overrides.begin:
        return "its `begin` is overridden. Move that work into `preprocess_batch` or `run`"
    if overrides.end:
        return "its `end` is overridden. Move that work into `run`, or into an action of the loop"
    if jit_options:
        return "`compile()` gave it options for `jax.jit`. Drop them; to donate the state, pass `donate` to the loop"
    if partitioner.make_placement() is None:
        return f"`{type(partitioner).__name__}.make_placement()` returns None. Have it return a `Placement`"
    return None


def _checked_count(name: str, count: Count | None) -> Callable[[Batch], int] | None:
    if count is None:
        return None
    if not callable(count):
        raise TypeError(f"`{name}` must be a function of a batch, such as `lambda batch: batch.size`; got {count!r}.")
    return functools.partial(_whole_count, name, count)


def _whole_count(name: str, count: Count, batch: Batch) -> int:
    value: Any = count(batch)
    is_number = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    if not (is_number and value >= 0 and value % 1 == 0):
        found = repr(value) if is_number else _tree.describe(value)
        raise ValueError(f"`{name}` must return one whole number of 0 or more; it returned {found}.")
    return int(value)
