"""The kernel of a `MultiStep`: the kernels of several steps, one after the other."""

import collections
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop._util import _tree
from jaxloop.outputs import PARTS, Parts, flatten_outputs
from jaxloop.step import _weights
from jaxloop.step._kernel import Env
from jaxloop.step._others import Others
from jaxloop.step._step import Step
from jaxloop.types import Batch, Output, State, TrainState


class SequenceKernel:
    """Runs steps on one batch. Each sees the latest weights of all.

    Args:
        steps: The steps by name.
        order: The names of those to run.
    """

    def __init__(self, steps: Mapping[str, Step], order: Sequence[str]) -> None:
        self._steps = steps
        self._order = order
        self._trained = tuple(dict.fromkeys(name for name in order if steps[name].train))

    def init(self, batch: Batch, env: Env) -> State:
        return self.init_beside({}, batch, env)

    def init_beside(self, given: Mapping[str, TrainState], batch: Batch, env: Env) -> State:
        """Like `init`, with the states of some steps given."""
        states = dict(given)
        errors: dict[str, Exception | None] = {name: None for name in self._steps if name not in given}
        for _ in range(len(errors) + 1):
            errors = {name: error for name in errors if (error := self._init_part(name, states, batch, env))}
        for error in filter(None, errors.values()):
            error.add_note(
                f"The losses of {list(errors)} did not run to their end. If each needs another model before it calls "
                "its own, initialise one yourself, and pass it as `states={name: step.initialize_model(...)}`."
            )
            raise error
        return {"step": jnp.zeros((), jnp.int32), **states}

    def apply(self, state: State, batch: Batch, env: Env) -> tuple[State, Output]:
        missing = [name for name in ("step", *self._steps) if not isinstance(state, Mapping) or name not in state]
        if missing:
            raise TypeError(f"The state has no {missing[0]!r}. Make it with the `MultiStep`'s `initialize_model`.")
        state = dict(state)
        by_name = collections.defaultdict(list)
        for name in self._order:
            program = self._steps[name].program()
            assert program.kernel is not None
            with program.context():
                state[name], outputs = program.kernel.apply(state[name], batch, env._replace(models=self._bound(state)))
            for key, value in flatten_outputs(_weights.for_loops(outputs)).items():
                if key != PARTS:
                    by_name[f"{name}/{key}"].append(value)
        outputs = {key: _merged(values) for key, values in by_name.items()}
        if self._trained:
            state["step"] = state["step"] + 1
            outputs[PARTS] = Parts(models=self._trained)
        return state, outputs

    def frozen_paths(self, state: State) -> Collection[str]:
        paths = []
        for name, step in self._steps.items():
            if step.train:
                own = step.program().frozen_paths(state[name])
            else:
                own = [_tree.under("params", path) for path, _ in _tree.named_leaves(state[name].params)]
            paths += [f"{name}/{path}" for path in own]
        return paths

    def _bound(self, states: Mapping[str, TrainState]) -> Others:
        return Others(
            {
                name: functools.partial(step.bind, states[name]) if name in states else None
                for name, step in self._steps.items()
            }
        )

    def _init_part(self, name: str, states: dict[str, TrainState], batch: Batch, env: Env) -> Exception | None:
        """Puts a step's state into `states`, whole or not. Returns the error at which its loss stopped, if any."""
        others = self._bound(states)
        kernel = self._steps[name].program().kernel
        assert kernel is not None
        try:
            states[name] = kernel.init(batch, env._replace(models=others))
        except ValueError:
            if others.error is None:  # Otherwise, a wrapper has missed parameters that do not exist yet.
                raise
        return others.error


def _merged(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if metrics.is_metric(values[0]):
        return metrics.merge_all(values)
    return jnp.mean(jnp.stack(values), 0) if isinstance(values[0], jax.Array) else values[-1]
