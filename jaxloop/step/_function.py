"""A step made of one function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxloop._util import _repr
from jaxloop.partition import Partitioner
from jaxloop.step import _adapter, _keys, _pmap
from jaxloop.step._base import BaseStep, Count
from jaxloop.step._kernel import Env
from jaxloop.step._keys import Keys
from jaxloop.types import ActionLike, Batch, Output, PyTree, State


class FunctionStep(BaseStep):
    """A step from a pure function over any pytree state.

    The state may hold Equinox modules with their functions and settings, NNX modules with their optimizer, or a
    `TrainState` of any class. A single number in place of the outputs is named "loss".

    Args:
        fn: `(state, batch) -> (state, outputs)`, which advances `state.step` or `state["step"]` if there
            is one. With `train=False`, `(state, batch) -> outputs`.
        partitioner: Where the state and the batches live; by default, on one device.
        train: Whether `fn` trains.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        count_examples: Returns the examples in a preprocessed batch on the host; by default, its number of rows.
        count_tokens: Returns the tokens in such a batch. They move the run's clock, and weight nothing.
        init_fn: A pure `(key, batch) -> state`, for `initialize_model` and for a `VmapStep`.
        base_prng: The key, or the dict of keys, that `init_fn` gets; by default `jax.random.key(0)`.
        deterministic: Compile so that a GPU gives the same bits in every run, which may cost speed.

    Example:
        >>> import jaxloop as jl
        >>> import numpy as np
        >>> def add(state, batch):
        ...     return {"step": state["step"] + 1, "total": state["total"] + batch.sum()}, {"mean": batch.mean()}
        >>> state, outputs = jl.FunctionStep(add)({"step": 0, "total": 0.0}, np.arange(4.0))
        >>> float(state["total"]), float(outputs["mean"])
        (6.0, 1.5)
    """

    def __init__(
        self,
        fn: Callable[[State, Batch], Any],
        partitioner: Partitioner | None = None,
        train: bool = True,
        *,
        begin_actions: Sequence[ActionLike] = (),
        end_actions: Sequence[ActionLike] = (),
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
        init_fn: Callable[[Keys, Batch], State] | None = None,
        base_prng: Keys = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            partitioner,
            train,
            begin_actions,
            end_actions,
            count_examples=count_examples,
            count_tokens=count_tokens,
            deterministic=deterministic,
        )
        if not callable(fn):
            raise TypeError(f"`fn` must be a function of a state and a batch; got {fn!r}.")
        if not (init_fn is None or callable(init_fn)):
            raise TypeError(f"`init_fn` must be a function of a key and a batch; got {init_fn!r:.80}.")
        if init_fn is None and base_prng is not None:
            raise ValueError("`base_prng` is only for `init_fn`. Pass that too, or keep a key in the state.")
        self._fn = fn
        self._init_fn = init_fn
        self._initializes = init_fn is not None
        self._given_prng = None if base_prng is None else _keys.checked(base_prng)

    def __repr__(self) -> str:
        return _repr.of(
            self, fn=self._fn, train=self.train, partitioner=self.partitioner if self.partitioner.mesh else None
        )

    def initialize_model(self, spec: PyTree) -> State:
        """Returns the state that `init_fn` makes.

        Args:
            spec: As for `Step.initialize_model`.
        """
        return self._run_initializer(*self.initializer(spec))

    def initializer(self, spec: PyTree) -> tuple[Callable[[Batch], State], Batch]:
        """Returns what `initialize_model` would run, as `Step.initializer` does.

        Args:
            spec: As for `Step.initialize_model`.
        """
        return lambda batch: self._first_state(batch, _adapter.current_env()), self._example_batch(spec)

    def run(self, state: State, batch: Batch) -> tuple[State, Output | None]:
        """Calls `fn`, and returns the state and the outputs.

        Args:
            state: The state before the step. `fn` gets its own containers, which it may change in place.
            batch: A preprocessed batch.
        """
        return _adapter.laid_out(self._call_fn, self.partitioner, state, batch)

    def _call_fn(self, state: State, batch: Batch) -> tuple[State, Output | None]:
        try:
            result = self._fn(jax.tree.map(lambda leaf: leaf, state), batch)
        except (ValueError, IndexError) as error:
            _pmap.note_if_pmapped(self._fn, error)
            raise
        if self.train:
            is_pair = type(result) is tuple and len(result) == 2
            return (result[0], _named(result[1])) if is_pair else result
        if type(result) is tuple:
            raise TypeError("With `train=False`, `fn` returns only its outputs, as a dict; it returned a tuple.")
        return state, _named(result)

    def _first_state(self, batch: Batch, env: Env) -> State:
        if self._init_fn is None:
            raise TypeError("This `FunctionStep` cannot make a state. Give it `init_fn=lambda key, batch: state`.")
        keys = jax.random.key(0) if self._given_prng is None else self._given_prng
        return self._init_fn(_keys.of_member(keys, env.member), batch)


def _named(outputs: Any) -> Any:
    return {"loss": outputs} if isinstance(outputs, jax.Array) and not outputs.ndim else outputs
