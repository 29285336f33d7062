"""The loop that evaluates or predicts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from jaxloop._adapt import _datasets
from jaxloop._state import _batches, _states
from jaxloop.loop import Loop
from jaxloop.outputs import Accumulator, Outputs, stack_outputs
from jaxloop.step import BaseStep, StepProgram
from jaxloop.types import ActionLike, Batch, Dataset, Output, State

__all__ = ["EvalLoop"]


class EvalLoop(Loop):
    """A `Loop` named "eval" that returns the state it was given, and does not move the run's clock.

    Each round counts its batches from 0, so two rounds on one state get the same random keys, even on different data.
    To draw other samples, give a second step another base key, or fold a number from the batch into `ctx.key`.

    Args:
        step: A step that does not train; or any callable `(state, batch) -> (state, outputs)`, uncompiled.
        begin_actions: Called before each round.
        end_actions: Called after each round, with its `Outputs`.
        name: The prefix of its metrics. In an `OuterLoop`, further loops without one become "eval_2" and so on.
        steps_per_call: The most steps in one compiled call, or "auto".
        donate: Must not be True, since the state is returned as it was given.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda limit, x: {"above": (x > limit).mean()}, train=False)
        >>> state, outputs = jl.EvalLoop(step)(2.5, jl.data.ArrayLoader(np.arange(6.0), 4))
        >>> outputs.summary()
        {'above': 0.5}
    """

    def __init__(
        self,
        step: Callable[[State, Batch], tuple[State, Output | None]],
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        *,
        name: str | None = None,
        steps_per_call: int | Literal["auto"] = "auto",
        donate: bool | Literal["auto"] = "auto",
    ) -> None:
        if isinstance(step, BaseStep) and step.train:
            raise ValueError("`EvalLoop` got a step that trains. Make a second step, with `train=False`.")
        super().__init__(
            step,
            begin_actions,
            end_actions,
            name="eval" if name is None else name,
            steps_per_call=steps_per_call,
            donate=donate,
            evaluates=True,
        )
        self._has_default_name = name is None

    @property
    def has_default_name(self) -> bool:
        """Internal. Whether an `OuterLoop` may number it."""
        return self._has_default_name and self.name == "eval"

    def stream(self, state: State, dataset: Dataset) -> Iterator[tuple[Batch, Outputs]]:
        """Yields each batch with its own outputs, and keeps nothing, so that the data may be of any length.

        Strings in a batch, such as names and identifiers, stay on the host: the step gets None in their place. No
        action is called, and no hook of the loop. With several processes, each needs equally many batches.

        Args:
            state: The state to evaluate.
            dataset: An iterable of batches, or a function that returns one.

        Yields:
            The batch as the dataset gave it, and values in place of lists. Return predictions as a `metrics.Collect`.

        Example:
            >>> import numpy as np
            >>> import jaxloop as jl
            >>> double = jl.FunctionStep(lambda _, batch: {"y": jl.metrics.Collect(2 * batch["x"])}, train=False)
            >>> for batch, outputs in jl.EvalLoop(double).stream({}, [{"id": ["a", "b"], "x": np.arange(2)}]):
            ...     print(dict(zip(batch["id"], outputs["y"].tolist())))
            {'a': 0, 'b': 2}
        """
        _datasets.check("dataset", dataset)
        return self._streamed(StepProgram.of(self.step), state, dataset)

    def _streamed(self, program: StepProgram, state: State, dataset: Dataset) -> Iterator[tuple[Batch, Outputs]]:
        step = _states.step_of(state) or 0

        def start(index: int, batch: Batch) -> tuple[Batch, Output, int]:
            nonlocal state
            batch = _batches.detached(batch)
            numbers = _batches.without_text(program.preprocess(batch) if program.preprocess else batch)
            state, outputs = program.call(_states.frozen(state)(), numbers, index=index)
            return batch, outputs, program.count_examples(numbers)

        def finish(batch: Batch, outputs: Output, examples: int) -> tuple[Batch, Outputs]:
            accumulator = Accumulator()
            accumulator.add(stack_outputs(outputs), [examples])
            result = accumulator.last_step(self.name, step)
            return batch, result

        pending = []
        try:
            for index, batch in enumerate(_datasets.opened(dataset)):
                # The device works on this batch while the caller deals with the one before.
                pending.append(start(index, batch))
                if len(pending) > 1:
                    yield finish(*pending.pop(0))
        except Exception:
            yield from itertools.starmap(finish, pending)
            raise
        yield from itertools.starmap(finish, pending)
