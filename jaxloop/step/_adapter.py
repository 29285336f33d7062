"""Joins kernels to the user's code, whose `run(state, batch)` has no `Env`, and whose outputs are plain scalars.

Going in, the `Env` is put where a built-in `run` or `prng_key` finds it. Going out, the outputs which that `run`
showed as scalars get their types back.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from absl import logging

from jaxloop._adapt import _results
from jaxloop._state import _batches
from jaxloop.partition import Partitioner
from jaxloop.step import _embedded, _weights
from jaxloop.step._kernel import Env, Kernel
from jaxloop.step._weights import Nested, Shown, StepFn
from jaxloop.types import Batch, State

_T = TypeVar("_T")


class _Caller(NamedTuple):
    """The kernel or the loop that runs the user's code. If it wants to know what that is shown, it has a list."""

    env: Env
    shown: list[Shown] | None
    is_kernel: bool = False


_caller = contextvars.ContextVar("caller", default=_Caller(Env(), None))  # noqa: B039


@contextlib.contextmanager
def given(env: Env, shown: list[Shown] | None = None, *, is_kernel: bool = False) -> Iterator[None]:
    """Makes `env` the current one within the block. What is announced there is added to `shown`."""
    token = _caller.set(_Caller(env, shown, is_kernel or is_within_kernel()))
    try:
        yield
    finally:
        _caller.reset(token)


def current_env() -> Env:
    return _caller.get().env


def with_same_keys(fn: Callable[..., _T]) -> Callable[..., _T]:
    """Returns `fn`, called so that the eval steps in it have `Env.same_keys`."""

    def call(*arguments: Any, **options: Any) -> _T:
        env, shown, _ = _caller.get()
        with given(env._replace(same_keys=True), shown):
            return fn(*arguments, **options)

    return call


def is_within_kernel() -> bool:
    """Whether the user's code was called by a step, which has then laid out the state and the batch."""
    return _caller.get().is_kernel


def is_listened_to() -> bool:
    return _caller.get().shown is not None


def announce(shown: Sequence[Shown]) -> None:
    """Tells the step or the loop that runs the user's code, if there is one, what that code is being given."""
    listener = _caller.get().shown
    if listener is not None:
        listener.extend(shown)


def laid_out(fn: StepFn, partitioner: Partitioner, state: State, batch: Batch) -> tuple[State, Nested]:
    """Calls the function behind a public `run`. Under the user's own transformation, it brings its mesh along."""
    if not is_within_kernel() and _embedded.applies_to(partitioner):
        return _embedded.run(fn, partitioner, state, batch)
    return fn(state, batch)


def run(kernel: Kernel, partitioner: Partitioner, state: State, batch: Batch) -> tuple[State, Nested]:
    """Applies a kernel for a public `run`."""
    state, outputs = laid_out(functools.partial(kernel.apply, env=current_env()), partitioner, state, batch)
    scalars = _weights.as_scalars(outputs)
    announce(_weights.pair_up(scalars, _weights.typed_entries(outputs)))
    return state, scalars


def call_on_host(fn: StepFn, state: State, batch: Batch) -> tuple[State, Nested]:
    """Calls a function that no step compiles. The outputs of the steps that it calls keep their types."""
    shown: list[Shown] = []
    with given(Env(same_keys=current_env().same_keys), shown):
        state, outputs = _results.pair(fn(state, batch), "A step", "(state, outputs)")
    # What is traced inside would be announced in the first call only.
    concrete = [each for each in shown if not isinstance(each.scalar, jax.core.Tracer)]
    return state, _weights.with_types(outputs, concrete)


class RunKernel:
    """The kernel of a step whose `run` is the user's.

    Args:
        run: That function.
        init: The kernel's `init`.
        frozen_paths: Its `frozen_paths`.
        row_axis: Says where a batch has its rows.
    """

    def __init__(
        self,
        run: StepFn,
        init: Callable[[Batch, Env], State],
        frozen_paths: Callable[[State], Collection[str]],
        row_axis: _batches.RowAxis,
    ) -> None:
        self._run = run
        self._init = init
        self._frozen_paths = frozen_paths
        self._row_axis = row_axis
        self._shown_by_shapes: dict[tuple[object, ...], list[Shown]] = {}
        self._has_warned = False

    def init(self, batch: Batch, env: Env) -> State:
        return self._init(batch, env)

    def frozen_paths(self, state: State) -> Collection[str]:
        return self._frozen_paths(state)

    def apply(self, state: State, batch: Batch, env: Env) -> tuple[State, Nested]:
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch))
        shown: list[Shown] = []
        with given(env, shown, is_kernel=True):
            state, outputs = _results.pair(self._run(state, batch), "A step", "(state, outputs)")
        if shown:
            self._shown_by_shapes[shapes] = _weights.without_values(shown)
        else:
            # An inner `jax.jit` does not run `Step.run` again for shapes that it has seen.
            shown = self._shown_by_shapes.get(shapes, [])
        outputs = _weights.with_types(outputs, shown)
        self._warn_of_lost_weights(outputs, shown, rows=_batches.row_counts(batch, self._row_axis))
        return state, outputs

    def _warn_of_lost_weights(self, outputs: Nested, shown: Sequence[Shown], rows: set[int]) -> None:
        if self._has_warned:
            return
        lost = _weights.lost_averages(outputs, shown, rows)
        plain = _weights.plain_scalars(outputs)
        if lost and plain:
            self._has_warned = True
            logging.warning(
                "The step does not return the averages %s under those names, so their weights are lost: its scalars "
                "%s are averaged over examples, not over elements. If one was made from such an average, keep the "
                "name, or return a `metrics.Mean` from `loss_fn`.",
                lost,
                plain,
            )
