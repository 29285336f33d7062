"""Several models that are trained together."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop import metrics, partition
from jaxloop._adapt import _overrides
from jaxloop._state import _batches
from jaxloop._util import _settings, _tree
from jaxloop.actions import ActionLike
from jaxloop.outputs import flatten_outputs
from jaxloop.step import _composite, _weights
from jaxloop.step._base import BaseStep, Count
from jaxloop.step._others import Others
from jaxloop.step._program import StepProgram
from jaxloop.step._step import Step
from jaxloop.types import Batch, Output, PyTree, State, TrainState


class MultiStep(BaseStep):
    """Runs several steps on one batch, one after the other: actor and critic, or student and teacher.

    Its state is `{"step": n, name: TrainState, ...}`, and its outputs are named `"critic/loss"`. Each `loss_fn` finds
    all the models in `ctx.models`, as `Step.bind` gives them, with their latest weights and no gradient. Each step
    keeps its own optimizer, options and sharding. To evaluate, make another `MultiStep` of eval steps.

    Args:
        steps: The steps by name. Beside one that trains, a step with `train=False` is a frozen teacher.
        order: The names of the steps to run; one may come several times. By default, those that train. If none does,
            those that have a loss.
        begin_actions: Called before all the steps.
        end_actions: Called after them, with their outputs.
        count_examples: As for `Step`. By default, that of the first step to run, whose `preprocess_batch` is used too.
        count_tokens: Likewise.

    Example:
        >>> import jax, numpy as np, optax
        >>> import jaxloop as jl
        >>> def imitate(weight, x, ctx):
        ...     return (weight * x - ctx.models["teacher"] * x) ** 2
        >>> key = jax.random.key(0)
        >>> student = jl.Step(key, 0.0, optax.sgd(0.5), train=True, loss_fn=imitate)
        >>> step = jl.MultiStep({"student": student, "teacher": jl.Step(key, 3.0)})
        >>> state, outputs = step(step.initialize_model((1,)), np.ones(4))
        >>> float(outputs["student/loss"]), float(state["student"].params)
        (9.0, 3.0)
    """

    def __init__(
        self,
        steps: Mapping[str, Step],
        order: Sequence[str] | None = None,
        *,
        begin_actions: Sequence[ActionLike] = (),
        end_actions: Sequence[ActionLike] = (),
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
    ) -> None:
        self._steps = _checked_steps(steps)
        self._order = _checked_order(self._steps, order)
        first = self._steps[self._order[0]].program()
        super().__init__(
            partition.combine({name: step.partitioner for name, step in self._steps.items()}),
            any(step.train for step in self._steps.values()),
            begin_actions,
            end_actions,
            count_examples=count_examples or (None if first.counts_by_shape else first.count_examples),
            count_tokens=count_tokens or first.count_tokens,
        )

    @property
    def steps(self) -> Mapping[str, Step]:
        """The steps by name."""
        return dict(self._steps)

    def preprocess_batch(self, batch: Batch) -> Batch:
        return self._steps[self._order[0]].preprocess_batch(batch)

    def initialize_model(self, spec: PyTree, states: Mapping[str, TrainState] | None = None) -> State:
        """Returns the state at step 0.

        Args:
            spec: As for `Step.initialize_model`.
            states: Those that you have made yourself, such as a teacher's, by name.
        """
        given = dict(states or {})
        if unknown := given.keys() - self._steps.keys():
            raise ValueError(f"`states` has {sorted(unknown)}, but the steps are {list(self._steps)}.")
        batch = _batches.as_arrays(self.preprocess_batch(_batches.from_spec(spec)))
        with _settings.as_asked():
            return self.partitioner.shard_init_fn(functools.partial(self._first_state, given))(batch)

    def bind(self, state: State) -> dict[str, Any]:
        """Returns each model with its weights, as `Step.bind` does.

        Args:
            state: A state of this step.
        """
        return {name: step.bind(state[name]) for name, step in self._steps.items()}

    def program(self) -> StepProgram:
        return dataclasses.replace(super().program(), losses_of=self._losses_of)

    def run(self, state: State, batch: Batch) -> tuple[State, Output]:
        """Runs the steps in their order. Pure. The outputs of a step that runs several times are merged.

        Args:
            state: The state before them.
            batch: A preprocessed batch.
        """
        state, outputs = self._compute(state, batch)
        return state, _weights.shown_as_scalars(outputs)

    def _run_with_types(self, state: State, batch: Batch) -> tuple[State, Output]:
        is_overridden = _overrides.overrides(self, MultiStep, "run")
        return super()._run_with_types(state, batch) if is_overridden else self._compute(state, batch)

    def _compute(self, state: State, batch: Batch) -> tuple[State, Output]:
        missing = [name for name in ("step", *self._steps) if not isinstance(state, Mapping) or name not in state]
        if missing:
            raise TypeError(f"The state has no {missing[0]!r}. Make it with the `MultiStep`'s `initialize_model`.")
        state = dict(state)
        by_name = collections.defaultdict(list)
        for name in self._order:
            step = self._steps[name]
            with self._others(state).shown(), step.program().context():
                state[name], outputs = step._run_with_types(state[name], batch)
            for key, value in flatten_outputs(_weights.for_loops(outputs)).items():
                by_name[f"{name}/{key}"].append(value)
        if self.train:
            state["step"] = state["step"] + 1
        return state, {key: _merged(values) for key, values in by_name.items()}

    def _others(self, states: Mapping[str, TrainState]) -> Others:
        return Others(
            {
                name: functools.partial(step.bind, states[name]) if name in states else None
                for name, step in self._steps.items()
            }
        )

    def _first_state(self, given: dict[str, TrainState], batch: Batch) -> State:
        states = dict(given)
        errors: dict[str, Exception | None] = {name: None for name in self._steps if name not in given}
        for _ in range(len(errors) + 1):
            errors = {name: error for name in errors if (error := self._initialize(name, states, batch))}
        for error in filter(None, errors.values()):
            error.add_note(
                f"The losses of {list(errors)} did not run to their end. If each needs another model before it calls "
                "its own, initialise one yourself, and pass it as `states={name: step.initialize_model(...)}`."
            )
            raise error
        return {"step": jnp.zeros((), jnp.int32), **states}

    def _initialize(self, name: str, states: dict[str, TrainState], batch: Batch) -> Exception | None:
        """Puts a step's state into `states`, whole or not. Returns the error at which its loss stopped, if any."""
        others = self._others(states)
        try:
            with others.shown():
                states[name] = self._steps[name]._first_state(batch, None, None, {})
        except ValueError:
            if others.error is None:  # Otherwise, a wrapper has missed parameters that do not exist yet.
                raise
        return others.error

    def _losses_of(self, stacked: Output, steps_before: int) -> dict[str, Output]:
        names = dict.fromkeys(name for name in self._order if self._steps[name].train)
        return {name: {key: stacked.get(f"{name}/{key}") for key in ("loss", "skipped")} for name in names}

    def _frozen_paths(self, state: State) -> Collection[str]:
        paths = []
        for name, step in self._steps.items():
            all_params = [_tree.under("params", path) for path, _ in _tree.named_leaves(state[name].params)]
            paths += [f"{name}/{path}" for path in (step._frozen_paths(state[name]) if step.train else all_params)]
        return paths


def _merged(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if metrics.is_metric(values[0]):
        return metrics.merge_all(values)
    return jnp.mean(jnp.stack(values), 0) if isinstance(values[0], jax.Array) else values[-1]


def _checked_steps(steps: Mapping[str, Step]) -> dict[str, Step]:
    if not (isinstance(steps, Mapping) and steps):
        raise TypeError(f'`steps` must be a dict such as `{{"critic": critic_step, ...}}`; got {steps!r:.80}.')
    for name, step in steps.items():
        if not isinstance(name, str) or name in ("", "step", "params", "opt_state") or "/" in name:
            raise ValueError(f'A step cannot be named {name!r}. Choose a word such as "critic".')
        _composite.check_part("MultiStep", f"The step {name!r}", step)
    return dict(steps)


def _checked_order(steps: dict[str, Step], order: Sequence[str] | None) -> list[str]:
    training = [name for name, step in steps.items() if step.train]
    if order is None:
        order = training or [name for name, step in steps.items() if step._has_own_loss()] or list(steps)
    if isinstance(order, str) or not order or not set(order) <= steps.keys():
        raise ValueError(f"`order` must be a list of the steps' names, {list(steps)}; got {order!r}.")
    if idle := [name for name in training if name not in order]:
        raise ValueError(f"`order` leaves out {idle}, which would never train. Add it, or make it with `train=False`.")
    return list(order)
