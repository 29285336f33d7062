"""Several models that are trained together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxloop import partition
from jaxloop.step import _adapter, _composite
from jaxloop.step._base import BaseStep, Count
from jaxloop.step._sequence import SequenceKernel
from jaxloop.step._step import Step
from jaxloop.types import ActionLike, Batch, Output, PyTree, State, TrainState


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
        deterministic: As for `Step`. It also holds if one of the steps has it.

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

    _initializes = True

    def __init__(
        self,
        steps: Mapping[str, Step],
        order: Sequence[str] | None = None,
        *,
        begin_actions: Sequence[ActionLike] = (),
        end_actions: Sequence[ActionLike] = (),
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
        deterministic: bool = False,
    ) -> None:
        self._steps = _checked_steps(steps)
        self._order = _checked_order(self._steps, order)
        programs = {name: step.program() for name, step in self._steps.items()}
        first = programs[self._order[0]]
        super().__init__(
            partition.combine({name: step.partitioner for name, step in self._steps.items()}),
            any(step.train for step in self._steps.values()),
            begin_actions,
            end_actions,
            count_examples=count_examples or (None if first.counts_by_shape else first.count_examples),
            count_tokens=count_tokens or first.count_tokens,
            deterministic=deterministic or any(program.compiler_options for program in programs.values()),
        )
        self._optimizers = {name: each.optimizers[""] for name, each in programs.items() if each.optimizers}
        self._sequence = SequenceKernel(self._steps, self._order)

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
        return self._run_initializer(*self.initializer(spec, states))

    def initializer(
        self, spec: PyTree, states: Mapping[str, TrainState] | None = None
    ) -> tuple[Callable[[Batch], State], Batch]:
        """Returns what `initialize_model` would run, as `Step.initializer` does.

        Args:
            spec: As for `initialize_model`.
            states: As for `initialize_model`.
        """
        given = dict(states or {})
        if unknown := given.keys() - self._steps.keys():
            raise ValueError(f"`states` has {sorted(unknown)}, but the steps are {list(self._steps)}.")
        return lambda batch: self._sequence.init_beside(given, batch, _adapter.current_env()), self._example_batch(spec)

    def bind(self, state: State) -> dict[str, Any]:
        """Returns each model with its weights, as `Step.bind` does.

        Args:
            state: A state of this step.
        """
        return {name: step.bind(state[name]) for name, step in self._steps.items()}

    def eval_weights(self, state: State) -> dict[str, PyTree]:
        """Returns each model's arrays, as `Step.eval_weights` does.

        Args:
            state: A state of this step.
        """
        return {name: step.eval_weights(state[name]) for name, step in self._steps.items()}

    def run(self, state: State, batch: Batch) -> tuple[State, Output]:
        """Runs the steps in their order. Pure. The outputs of a step that runs several times are merged.

        Args:
            state: The state before them.
            batch: A preprocessed batch.
        """
        return _adapter.run(self._sequence, self.partitioner, state, batch)

    _built_in_run = run

    @property
    def _own_kernel(self) -> SequenceKernel:
        return self._sequence

    @property
    def _eval_weights_fn(self) -> Callable[[State], PyTree]:
        return self.eval_weights

    def _settings(self) -> dict[str, list[str]]:
        by_step = {name: step.program().settings() for name, step in self._steps.items()}
        return {f"in {name!r}, {subject}": parts for name, own in by_step.items() for subject, parts in own.items()}


def _checked_steps(steps: Mapping[str, Step]) -> dict[str, Step]:
    if not (isinstance(steps, Mapping) and steps):
        raise TypeError(f'`steps` must be a dict such as `{{"critic": critic_step, ...}}`; got {steps!r:.80}.')
    for name, step in steps.items():
        if not isinstance(name, str) or name in ("", "step", "params", "opt_state") or "/" in name:
            raise ValueError(f'A step cannot be named {name!r}. Choose a word such as "critic".')
        if not isinstance(step, Step):
            raise TypeError(
                f"The step {name!r} is a {type(step).__name__}, but a `MultiStep` takes `Step`s. For an update of "
                "your own, subclass `Step` and override `run`."
            )
        _composite.check_part("MultiStep", f"The step {name!r}", step.program())
    return dict(steps)


def _checked_order(steps: dict[str, Step], order: Sequence[str] | None) -> list[str]:
    training = [name for name, step in steps.items() if step.train]
    if order is None:
        order = training or [name for name, step in steps.items() if step.program().has_loss] or list(steps)
    if isinstance(order, str) or not order or not set(order) <= steps.keys():
        raise ValueError(f"`order` must be a list of the steps' names, {list(steps)}; got {order!r}.")
    if idle := [name for name in training if name not in order]:
        raise ValueError(f"`order` leaves out {idle}, which would never train. Add it, or make it with `train=False`.")
    return list(order)
