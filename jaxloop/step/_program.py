"""All that a loop, or a tool, needs from a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol

import jax.extend.core
import optax

from jaxloop._state import _batches, _states
from jaxloop._storage import _paths
from jaxloop.actions import ActionList
from jaxloop.outputs import flatten_outputs
from jaxloop.partition import Partitioner
from jaxloop.step import _adapter, _compiled, _replay, _tracing
from jaxloop.step._compiled import IndexedStepFn
from jaxloop.step._counters import StepCounters
from jaxloop.step._kernel import Kernel
from jaxloop.step._weights import StepFn
from jaxloop.types import Batch, Output, State


class Call(Protocol):
    def __call__(
        self, state: State, batch: Batch, *, index: int = 0, donate: bool = False, is_global: bool = False
    ) -> tuple[State, Output]: ...


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StepProgram:
    """All that a loop needs from a step. Get one from `step.program()` or `StepProgram.of(step)`.

    It describes the step as it was then. Ask again after `step.compile()`, or after replacing a hook.

    Attributes:
        fn: The pure step, `(state, batch, index) -> (state, outputs)`, for a loop to trace and compile. `index` is
            the batch's place in an evaluation. Averages are `outputs.Averaged`, with their weights. It is None if
            the step can only be called: a plain function, or a step that overrides `__call__`. Such a step runs
            its own actions and preprocessing, so the program lists none.
        call: Runs one step: `(state, batch, *, index=0, donate=False, is_global=False) -> (state, outputs)`, with
            the hooks `begin` and `end`, but without actions or preprocessing. The outputs are flat by name, and
            averages have their weights. `is_global` says that the batch holds the rows of all processes.
        kernel: The core of `fn`, for a step that is made of other steps; None for a plain function.
        initializes: Whether the step can make its own state, with `initializer` or the kernel's `init`.
        has_loss: Whether the step was told what to compute. A `Step` that has only a model may just hold it.
        optimizers: Those that the step was given, by their model's name. A lone model's name is empty.
        partitioner: Where the state and the batches live; None for a plain function.
        trains: Whether the step updates the state.
        params_of: Returns the parameters in a state.
        preprocess: The step's `preprocess_batch`, if that is overridden.
        count_examples: Returns the number of examples in a preprocessed batch.
        counts_by_shape: Whether that number follows from the batch's shapes alone.
        count_tokens: Returns the number of tokens in a preprocessed batch, if the step counts them.
        frozen_paths: Returns the paths in a state of the leaves that the step is known never to train.
        eval_weights: Returns the whole model in a state, as `Step.eval_weights` does; None if the step knows no model.
        settings: Returns what a resume compares, such as the key and the optimizer: lists of words, by their subject.
        check_start: Raises if a run should not begin with this state at step 0, and this preprocessed batch.
        begin_actions: The step's actions, for the loop to call before a step.
        end_actions: Those to call after a step.
        jit_options: What `step.compile()` was given.
        compiler_options: What to pass under that name to the outermost `jax.jit` around `fn`. It is empty unless the
            step is `deterministic`.
        cache: Where a loop keeps its executables. After `step.compile()` it is a new dict.
        unfused_reason: Why the steps must run one per call, with the fix; None if they can be fused.
        has_host_hooks: Whether `call` shows the state to code on the host, which may hold on to it.
        counters: The step's counts. A plain function gets new ones with each program.

    Example:
        >>> import jaxloop as jl
        >>> import numpy as np
        >>> step = jl.FunctionStep(lambda total, batch: (total + batch.sum(), {"batch": {"max": batch.max()}}))
        >>> program = step.program()
        >>> program.trains, program.unfused_reason
        (True, None)
        >>> total, outputs = program.call(0.0, np.arange(4.0))
        >>> float(total), float(outputs["batch/max"])
        (6.0, 3.0)
    """

    fn: IndexedStepFn | None
    call: Call
    kernel: Kernel | None = None
    initializes: bool = False
    has_loss: bool = True
    optimizers: Mapping[str, optax.GradientTransformation] = dataclasses.field(default_factory=dict, repr=False)
    partitioner: Partitioner | None
    trains: bool
    params_of: Callable[[State], Any] = _states.params_of
    preprocess: Callable[[Batch], Batch] | None = None
    count_examples: Callable[[Batch], int]
    counts_by_shape: bool = True
    count_tokens: Callable[[Batch], int] | None = None
    frozen_paths: Callable[[State], Collection[str]] = lambda state: ()
    eval_weights: Callable[[State], Any] | None = None
    settings: Callable[[], dict[str, list[str]]] = dict
    check_start: Callable[[State, Batch], None] = lambda state, batch: None
    begin_actions: ActionList = dataclasses.field(default_factory=lambda: ActionList("begin_actions", ()))
    end_actions: ActionList = dataclasses.field(default_factory=lambda: ActionList("end_actions", ()))
    jit_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict, repr=False)
    unfused_reason: str | None
    has_host_hooks: bool = True
    counters: StepCounters
    # Like `fn`, but tracing it does not count as a compilation.
    _run: StepFn = dataclasses.field(repr=False)
    # The shapes of a state for this batch, if the step can tell.
    _state_for: Callable[[Batch | None], State | None] = dataclasses.field(default=lambda batch: None, repr=False)

    @classmethod
    def of(cls, step: StepFn) -> "StepProgram":
        """Returns the program of a step, or of a plain function that stands in for one.

        Args:
            step: A `BaseStep`, or any callable `(state, batch) -> (state, outputs)`.
        """
        from jaxloop.step._base import BaseStep  # That module imports this one.

        if isinstance(step, BaseStep):
            return step.program()
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"`step` must be a step, or a function of a state and a batch; got {step!r:.80}.")
        return cls(
            fn=None,
            call=functools.partial(call_as_it_is, step),
            partitioner=None,
            trains=True,
            count_examples=_batches.Counter(),
            unfused_reason="it is a plain function. If it is pure, wrap it in `FunctionStep`",
            counters=StepCounters("The step"),
            _run=step,
        )

    def with_same_keys(self) -> "StepProgram":
        """Internal. Returns the program of an eval step whose keys do not depend on the state's step."""
        return dataclasses.replace(
            self,
            fn=self.fn and _adapter.with_same_keys(self.fn),
            call=_adapter.with_same_keys(self.call),
            cache=self.cache.setdefault("with the same keys", {}),
        )

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which to trace or run `fn`. It sets the partitioner's mesh."""
        return _tracing.context_of(self.partitioner)

    def trace(self, state: State, batch: Batch) -> tuple[jax.extend.core.ClosedJaxpr, tuple[State, Output]]:
        """Traces the step without compiling it. This does not count in `counters`.

        Args:
            state: A state, or its shapes.
            batch: A preprocessed batch, or its shapes.

        Returns:
            The jaxpr, and the shapes of the next state and of the outputs by name.
        """
        return _tracing.trace(self._run, self.partitioner, state, batch)

    def place_batch(self, batch: Batch, *, is_global: bool = False) -> Batch | None:
        """Puts a batch on the devices as `call` does. Returns None if its rows do not divide among them.

        Args:
            batch: A preprocessed batch of arrays.
            is_global: Whether it holds the rows of all processes.
        """
        if self.partitioner is None:
            return batch
        return _compiled.place_batch(self.partitioner, batch, is_global)

    def save_inputs(self, directory: _paths.PathLike, step_number: int, state: State, batch: Batch) -> None:
        """Keeps the inputs of a step that went wrong, for `debug.replay`. They replace any that were kept before.

        Args:
            directory: The run's checkpoint directory. The files go into `nonfinite/` there.
            step_number: That step, counted from 1.
            state: The state before it. One with NaN parameters is refused.
            batch: Its preprocessed batch.
        """
        _replay.save(_paths.resolve("directory", directory), step_number, state, batch)

    def load_inputs(self, directory: _paths.PathLike, like: tuple[State, Batch] | None = None) -> tuple[State, Batch]:
        """Returns the state and the batch that `save_inputs` kept.

        Args:
            directory: The run's checkpoint directory.
            like: An example state and batch, for classes of your own that the step has not yet seen.
        """
        like = like or self.counters._first_shapes()
        return _replay.load(_paths.resolve("directory", directory), like, self._state_for)


def call_as_it_is(
    step: StepFn, state: State, batch: Batch, *, index: int = 0, donate: bool = False, is_global: bool = False
) -> tuple[State, Output]:
    """`StepProgram.call` for a step that can only be called, and so has no use for the options."""
    state, outputs = _adapter.call_on_host(step, state, batch)
    return state, flatten_outputs(outputs)
