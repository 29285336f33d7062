"""The names that scripts for google/jaxloop need, and the hooks of theirs that would never be called here."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxloop._state import _batches

Array = jax.Array
Scalar = int | float | jax.Array
PRNGType = jax.Array | Mapping[str, jax.Array]
BatchSpec = Any

# What to do instead of overriding each.
_IGNORED_HOOKS = {
    "_get_next_batch": "Wrap the dataset, or override the step's `preprocess_batch`",
    "_run_one_step": "Override the step's `run`, or its `begin` and `end`",
    "return_state_from_step": "An `EvalLoop` returns the state that it was given, without a copy",
    "save": "Override the action's `__call__`, or give a `CheckpointSpec`",
    "shard_batch": "Override the partitioner's `batch_spec`, or the step's `preprocess_batch`",
    "should_shard_batch": "Batches are always put on the devices, and global arrays are used as they are",
    "stat_names": "Read `outputs.stats`",
    "update_outputs": "Return metrics from the step, or override the loop's `end`",
}


def get_zeroed_batch(spec: BatchSpec) -> Any:
    """Returns a batch of zeros.

    Args:
        spec: As for `Step.initialize_model`.
    """
    return _batches.from_spec(spec)


def refuse_hooks(cls: type, *names: str) -> None:
    """Refuses a subclass that defines one of these hooks."""
    for name in names:
        if hasattr(cls, name):
            raise TypeError(
                f"{cls.__name__} defines `{name}`, a hook of google/jaxloop that is never called here. "
                f"{_IGNORED_HOOKS[name]}. If it is a helper of your own, rename it. See docs/migrating.md."
            )
