"""The names of google/jaxloop, and the released rules that depend on what a subclass overrides.

Everywhere else, abilities are declared.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, ParamSpec, TypeVar

import jax

from jaxloop._util import _batches

_P = ParamSpec("_P")
_T = TypeVar("_T")

Array = jax.Array
Scalar = int | float | jax.Array
PRNGType = jax.Array | Mapping[str, jax.Array]
BatchSpec = Any

# What is left out on purpose, and what to do instead. docs/migrating.md lists these too.
LEFT_OUT = {
    "trainers": "Wire the parts by hand, as in examples/digits.py",
    "action_loop": "`Loop`, `TrainLoop` and `EvalLoop` each take actions",
    "stat_loop": "Every loop keeps statistics, in `outputs.stats`",
    "pipeline_loop": "Every loop runs ahead of the device. For a slow loader, use `data.prefetch`",
    "PipelineLoop": "Every loop runs ahead of the device. For a slow loader, use `data.prefetch`",
    "StepNumberAction": "Read `outputs.step` in an action, or use `ProgressAction`",
    "AsyncActionContext": "Saves run in the background already. Wrap a slow writer in `writers.BackgroundWriter`",
    "stop_handler": "Raise `StopTraining` in an action. SIGTERM saves and exits",
    "stat_names": "Read `outputs.stats`",
    "nnx_model_args": "Pass the NNX module itself, or `models.Lazy`",
    "should_shard_batch": "Batches are always put on the devices, and global arrays are used as they are",
    "return_state_from_step": "An `EvalLoop` returns the state that it was given, without a copy",
    "dataset_iterator": "A `CheckpointSpec` saves the data's position",
    "dataset_state": "A `CheckpointSpec` saves the data's position",
    "transforms": "Use `checkpoint.warm_start(where=, rename=)`",
    "chkpt_item_name": "Drop it: a checkpoint holds one state. To load a part of one, use `checkpoint.warm_start`",
    "global_batch_size": "Drop it: examples are counted from the batches, or by `count_examples=`",
    "log_train_total_steps": "Use `ProgressAction`, which shows the total",
    "update_outputs": "Return metrics from the step, or override the loop's `end`",
    "shard_batch": "Override the partitioner's `batch_spec`, or the step's `preprocess_batch`",
    "save": "Override the action's `__call__`, or give a `CheckpointSpec`",
    "_get_next_batch": "Wrap the dataset, or override the step's `preprocess_batch`",
}


def get_zeroed_batch(spec: BatchSpec) -> Any:
    """Returns a batch of zeros.

    Args:
        spec: As for `Step.initialize_model`.
    """
    return _batches.from_spec(spec)


def no_attribute(module: str, name: str) -> NoReturn:
    """For a module's `__getattr__`. `from ... import` would drop the message of an `AttributeError`."""
    if name in LEFT_OUT and (name[0].isupper() or name.endswith(("_loop", "trainers", "stop_handler"))):
        raise ImportError(f"`{name}` of google/jaxloop does not exist here. {LEFT_OUT[name]}.")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def explaining_keywords(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Has a function answer a keyword that is left out with what to do instead."""

    @functools.wraps(function)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        for name in keywords:
            if name in LEFT_OUT:
                raise TypeError(f"`{name}` of google/jaxloop does not exist here. {LEFT_OUT[name]}.")
        return function(*arguments, **keywords)

    return checked


def refuse_hooks(cls: type, *names: str) -> None:
    """Refuses a hook of google/jaxloop's that would never be called here, unless the class calls it itself."""
    members = [
        member for base in cls.__mro__ if not base.__module__.startswith("jaxloop.") for member in vars(base).items()
    ]
    for name in names:
        others = [getattr(member, "__code__", None) for own_name, member in members if own_name != name]
        if hasattr(cls, name) and not any(code and name in code.co_names for code in others):
            raise TypeError(
                f"{cls.__name__} defines `{name}`, which jaxloop would ignore. {LEFT_OUT[name]}. See docs/migrating.md."
            )


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass, or the instance itself, replaces any of these methods of `base`."""
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in names)


def declared(instance: object, name: str, methods: tuple[str, ...]) -> object:
    """Returns an attribute that describes these methods; None if there is none, or one of them was overridden since.

    A subclass that was written before the attribute existed must not inherit a promise that it does not keep.
    """
    for holder in (instance, *type(instance).__mro__):
        members = getattr(holder, "__dict__", {})
        if name in members:
            return getattr(instance, name)
        if any(method in members for method in methods):
            return None
    return None


def iter_only_returns_self(iterator: object) -> bool:
    """Whether `iter(iterator)` continues where it is. Some loaders are their own iterator, but restart in `__iter__`.

    Both kinds return `self`, and a trial call would restart the loader, so only the method's code tells them apart:
    a plain `return self` uses no attribute and no global.
    """
    method = getattr(type(iterator), "__iter__", None)
    code = getattr(method, "__code__", None)
    return code is None or not code.co_names


def has_global_position(dataset: object, state: object) -> bool:
    """Whether it is Grain's `ElasticIterator`, which cannot declare that it counts the rows of all processes.

    It does so over a `MapDataset`. Over an `IterDataset`, its state is that of this process's shards.
    """
    return type(dataset).__name__ == "ElasticIterator" and isinstance(state, dict) and "global_next_index" in state


def unsaved_generator(dataset: object) -> object:
    """Returns the `generator` of torchdata's loader. Its state misses a draw from that, which alters later epochs."""
    return getattr(dataset, "generator", None) if type(dataset).__module__.startswith("torchdata.") else None
