"""The pure core of a step. A step that is made of others combines their kernels into one."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax

from jaxloop._util import _tree
from jaxloop.step._others import Others
from jaxloop.types import Batch, Output, State

NO_MODELS = Others({})


class Env(NamedTuple):
    """What a kernel is told besides its state and its batch.

    Attributes:
        batch_index: The batch's place in an evaluation.
        member: Within a `VmapStep`, the member's number. A kernel folds it into its keys.
        models: Within a `MultiStep`, all its models by name.
        same_keys: Whether this evaluation is compared with others, so that its keys must not depend on the step.
    """

    batch_index: int | jax.Array = 0
    member: jax.Array | None = None
    models: Mapping[str, Any] = NO_MODELS
    same_keys: bool = False


class Kernel(Protocol):
    """A step without its compilation, its hooks and its actions. Get one as `step.program().kernel`."""

    def init(self, batch: Batch, env: Env) -> State:
        """Returns the state at step 0. Pure.

        Args:
            batch: A preprocessed example batch.
            env: The member and the other models, if there are any.
        """

    def apply(self, state: State, batch: Batch, env: Env) -> tuple[State, Output]:
        """Returns the next state and the outputs, in which averages and skips have their types. Pure.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.
            env: The batch's index, and the member and the other models, if there are any.
        """

    def frozen_paths(self, state: State) -> Collection[str]:
        """Returns the paths of the leaves that the step is known never to train.

        Args:
            state: A state, or its shapes.
        """


def check_state(before: State, after: State) -> None:
    changes = _tree.differences("state", before, after)
    if changes:
        raise TypeError(
            f"The step changed the state's form: {_tree.some(changes)}. It must return the structure, "
            "shapes and dtypes that it got; cast the result, or give the first state that form."
        )


def check_outputs(outputs: Output | None) -> None:
    for path, leaf in _tree.named_leaves(outputs):
        if not (_tree.is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(f"The output {path!r} is {_tree.describe(leaf)}; a step can return only arrays.")
