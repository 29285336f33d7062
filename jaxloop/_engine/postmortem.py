"""Finds the step and the cause behind a NaN, by running the last calls again."""

import copy
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from jaxloop import _batches, _origins, _states, _team, _text, _tree, _wire
from jaxloop._engine import evidence
from jaxloop._engine.executors import Executor, Fused
from jaxloop._engine.window import Window
from jaxloop._recompile import shape_of
from jaxloop.errors import NonFiniteError
from jaxloop.step import BaseStep
from jaxloop.types import Batch, State

_ADVICE = {
    "batch": "Mend or drop that example, or pass over such steps with `Step(skip_nonfinite=True)`.",
    "parameters": "Check how the state was made or loaded.",
    "forward": "Guard that operation; if its inputs have grown too large, lower the learning rate.",
    "gradient": "Keep its input away from where its derivative is infinite; a `where` after it is not enough.",
    "optimizer": "Check its hyperparameters and schedules.",
}


class Start(NamedTuple):
    """What a call began with. `carry` is None if it was donated."""

    carry: Any
    window: Window
    row: int
    steps: int
    steps_before: int


class _Suspect(NamedTuple):
    number: int
    state: State
    batch: Batch


def explained(
    error: NonFiniteError, step: BaseStep, executor: Executor, starts: Sequence[Start], directory: epath.Path | None
) -> NonFiniteError:
    """Returns an error that says more. Whatever fails on the way, the first finding stands."""
    try:
        with jax.transfer_guard("allow"):
            if starts[-1].carry is None or _team.exists():
                return _from_batches(error, starts)
            suspect = _suspect(executor, starts, error.step)
            found = _diagnosed(error, step, suspect)
    except Exception as failure:
        error.add_note(f"The cause could not be found: {failure!r:.300}")
        return error
    try:
        if directory is not None and not _bad_leaves(_states.params_of(suspect.state), nans_only=True):
            evidence.save(directory, *suspect)
            found.args = (
                f"{found} To run that step again eagerly: `debug.replay(step, {str(directory)!r})`.",
                found.step,
            )
    except Exception as failure:
        found.add_note(f"That step's state and batch could not be saved: {failure!r:.300}")
    return found


def _from_batches(error: NonFiniteError, starts: Sequence[Start]) -> NonFiniteError:
    """Without the states, only the batch of the bad step and the one before it can be looked at."""
    batches = {x.steps_before + i + 1: (x.window, x.row + i) for x in starts for i in range(x.steps)}
    for number in (error.step, error.step - 1):
        if number in batches and (place := _place_in(batches[number][0].batch(batches[number][1]))):
            return _error(error, number, "batch", f"its batch has {place}")
    why = "In a job of several processes" if _team.exists() else "With `donate=True`"
    error.add_note(f"{why}, the step cannot be run again for the cause. This process's batch is finite.")
    return error


def _replayed(executor: Executor, starts: Sequence[Start], last: int) -> Iterator[_Suspect]:
    for start in starts:
        carry, window = start.carry, copy.copy(start.window)
        for i in range(min(start.steps, last - start.steps_before)):
            if i:
                assert isinstance(executor, Fused)
                window.cursor = start.row + i - 1
                carry = executor.call(carry, window, 1, 0)[0]
            yield _Suspect(start.steps_before + i + 1, executor.state(carry), window.batch(start.row + i))


def _suspect(executor: Executor, starts: Sequence[Start], last: int) -> _Suspect:
    """Returns the step that spoilt a parameter; if none did, `last`."""
    steps = _replayed(executor, starts, last)
    found = next(steps)
    known = set(_bad_leaves(_states.params_of(found.state)))
    for later in steps:
        if set(_bad_leaves(_states.params_of(later.state))) - known:
            break
        found = later
    return found


def _diagnosed(error: NonFiniteError, step: BaseStep, suspect: _Suspect) -> NonFiniteError:
    number, state, batch = suspect.number, _states.as_arrays(suspect.state), _batches.as_arrays(suspect.batch)
    named = [
        (_tree.under(root, path), x)
        for root, tree in (("state", state), ("batch", batch))
        for path, x in _tree.named_leaves(tree)
    ]
    traced, shapes = step._retrace(jax.tree.map(shape_of, (state, batch)))
    with step._context(), jax.disable_jit(False):
        found = _origins.origins(traced, [leaf for _, leaf in named])
    after, outputs = jax.tree.unflatten(jax.tree.structure(shapes), range(len(found)))
    in_loss = [found[i] for i in jax.tree.leaves(outputs.get("loss")) if found[i]]
    in_params = [found[i] for i in jax.tree.leaves(_states.params_of(after)) if found[i]]
    origin = min(in_loss or in_params, key=lambda x: x is None or x.input is not None, default=None)
    if origin is None:
        raise RuntimeError(f"step {number} stays finite when it is run by itself")
    if origin.input is not None:
        path, leaf = named[origin.input]
        if path.startswith("batch"):
            return _error(error, number, "batch", f"its batch has {_place(path, leaf)}")
        return _error(error, number, "parameters", f"the parameters were bad before it, with {_place(path, leaf)}")
    differentiates = any("transpose(" in str(equation.source_info.name_stack) for equation in traced.eqns)
    cause = "forward" if in_loss else "optimizer" if differentiates and "jvp(" not in origin.scope else "gradient"
    what = {"forward": "the forward pass", "gradient": "the gradient", "optimizer": "the optimizer's update"}[cause]
    where = ""
    if origin.line:
        file, _, line = origin.line.rpartition(":")
        code = _text.printable(linecache.getline(file, int(line)).strip()[:200])
        where = f", at {origin.line}" + (f" (`{code}`)" if code else "")
    return _error(error, number, cause, f"{what} went bad first, in `{origin.operation}`{where}", origin.line)


def _error(first: NonFiniteError, number: int, cause: str, what: str, line: str | None = None) -> NonFiniteError:
    error = NonFiniteError(f"Step {number} is the first bad one: {what}. {first._finding} {_ADVICE[cause]}", number)
    error.cause, error.line = cause, line
    return error


def _bad_leaves(tree: Any, nans_only: bool = False) -> list[str]:
    named = [(path, leaf) for path, leaf in _tree.named_leaves(tree) if _tree.is_inexact(leaf)]
    flags = (_states.has_nans if nans_only else _are_bad)([leaf for _, leaf in named])
    return [path for (path, _), bad in zip(named, np.asarray(flags), strict=True) if bad]


@_wire.jit
def _are_bad(leaves: list[jax.Array]) -> jax.Array:
    return jax.numpy.array([~jax.numpy.isfinite(leaf).all() for leaf in leaves], bool)


def _place_in(batch: Batch) -> str | None:
    own = [(path, x) for path, x in _tree.named_leaves(batch) if getattr(x, "is_fully_addressable", True)]
    bad = ((path, x) for path, x in own if _tree.is_inexact(x) and not np.isfinite(np.asarray(x)).all())
    return next((_place(_tree.under("batch", path), leaf) for path, leaf in bad), None)


def _place(path: str, leaf: Any) -> str:
    array = np.asarray(leaf)
    index = tuple(np.argwhere(~np.isfinite(array))[0])
    return f"{'NaN' if np.isnan(array[index]) else 'infinity'} in {path}" + (f", row {index[0]}" if index else "")
