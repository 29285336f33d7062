"""Finds the step and the cause behind a NaN, by running the last calls again."""

import collections
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from jaxloop._engine.executors import Executor
from jaxloop._engine.window import Window
from jaxloop._jaxpr import _nan_origin
from jaxloop._jaxpr._nan_origin import Origin
from jaxloop._util import _batches, _states, _text, _tree
from jaxloop.distributed import Coordinator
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
    error: NonFiniteError,
    step: BaseStep,
    executor: Executor,
    starts: Sequence[Start],
    began: int,
    directory: epath.Path | None,
) -> NonFiniteError:
    """Returns an error that says more. Whatever fails on the way, the first finding stands.

    `starts` are the last calls of a loop that began after the step `began`.
    """
    try:
        with jax.transfer_guard("allow"):
            if starts[-1].carry is None or Coordinator().active:
                return _from_batches(error, starts)
            found, suspect = _traced_back(error, step, executor, starts, began)
    except Exception as failure:
        error.add_note(f"The cause could not be found: {failure!r:.300}")
        return error
    try:
        if directory is not None:
            step.program().save_inputs(directory, *suspect)
            found.args = (
                f"{found} To run that step again eagerly: `debug.replay(step, {str(directory)!r})`.",
                found.step,
            )
    except Exception as failure:
        found.add_note(f"Nothing was saved for `debug.replay`: {failure}")
    return found


def _bad_in_batch(starts: Sequence[Start], number: int) -> dict[str, Any]:
    """Returns the leaves of that step's batch that are not finite; none if it is no longer at hand."""
    for start in starts:
        if 0 <= (i := number - 1 - start.steps_before) < start.steps:
            named = _tree.named_leaves(start.window.batch(start.row + i))
            own = ((path, x) for path, x in named if getattr(x, "is_fully_addressable", True))
            return {_tree.under("batch", path): x for path, x in own if _nan_origin.is_bad(x)}
    return {}


def _from_batches(error: NonFiniteError, starts: Sequence[Start]) -> NonFiniteError:
    """Without the states, only the batch of the bad step and the one before it can be looked at."""
    usual = _bad_in_batch(starts, error.step - 2)
    for number in (error.step - 1, error.step):
        for path, leaf in _bad_in_batch(starts, number).items():
            if path not in usual:
                return _error(error, number, "batch", f"its batch has {_place(path, leaf)}")
    why = "In a job of several processes" if Coordinator().active else "With `donate=True`"
    error.add_note(f"{why}, the step cannot be run again for the cause. This process's batch shows none.")
    return error


def _replayed(executor: Executor, starts: Sequence[Start], last: int) -> Iterator[_Suspect]:
    for start in starts:
        carry, window = start.carry, start.window
        for i in range(min(start.steps, last - start.steps_before)):
            if i:
                carry = executor.call(carry, window, start.row + i - 1, 1, 0).carry
            yield _Suspect(start.steps_before + i + 1, executor.state(carry), window.batch(start.row + i))


def _traced_back(
    error: NonFiniteError, step: BaseStep, executor: Executor, starts: Sequence[Start], began: int
) -> tuple[NonFiniteError, _Suspect]:
    """Follows the bad value from the step that showed it, through the state, to the step that made it."""
    (suspect,), leaf = collections.deque(_replayed(executor, starts, error.step), 1), None
    while True:
        state, batch = _states.as_arrays(suspect.state), _batches.as_arrays(suspect.batch)
        named = _tree.named_leaves(state), _tree.named_leaves(batch)
        inputs = [
            (_tree.under(root, path), x) for root, own in zip(("state", "batch"), named, strict=True) for path, x in own
        ]
        usual = _bad_in_batch(starts, suspect.number - 1)
        origin, cause = _origin(step, state, batch, [i for i, (path, _) in enumerate(inputs) if path in usual], leaf)
        if (leaf := origin.input) is None:
            return _of_operation(error, suspect.number, cause, origin), suspect
        place = _place(*inputs[leaf])
        if leaf >= len(named[0]):
            return _error(error, suspect.number, "batch", f"its batch has {place}"), suspect
        steps = _replayed(executor, starts, suspect.number - 1)
        if not (
            whole := collections.deque((x for x in steps if not _nan_origin.is_bad(jax.tree.leaves(x.state)[leaf])), 1)
        ):
            break
        (suspect,) = whole
    if (oldest := starts[0].steps_before) == began:
        first = next(_replayed(executor, starts, began + 1))
        return _error(error, began + 1, "parameters", f"the parameters were bad before it, with {place}"), first
    found = NonFiniteError(
        f"There is {place} since step {oldest} or an earlier one, which can no longer be run again. {error._finding} "
        "With shorter loops, this shows sooner.",
        oldest,
    )
    return found, suspect


def _origin(step: BaseStep, state: State, batch: Batch, meant: list[int], leaf: int | None) -> tuple[Origin, str]:
    """Returns where that leaf of the next state went bad; by default the loss, or else a parameter that is NaN."""
    traced, shapes = step.program().trace(state, batch)
    with step.program().context(), jax.disable_jit(False):
        values = _nan_origin.origins(traced, jax.tree.leaves((state, batch)), meant)
    after, outputs = jax.tree.unflatten(jax.tree.structure(shapes), range(len(values)))
    params = [i for i in jax.tree.leaves(_states.params_of(after)) if values[i].origin]
    wanted = [
        *jax.tree.leaves(outputs.get("loss")),
        *(i for i in params if np.isnan(np.asarray(values[i].array)).any()),
    ]
    origin = next((values[i].origin for i in (wanted if leaf is None else [leaf]) if values[i].origin), None)
    if origin is None:
        raise RuntimeError("the step stays finite when it is run by itself")
    shown = [values[i].origin for i in jax.tree.leaves(outputs.get("loss", outputs))]
    if origin in shown and "transpose(" not in origin.scope:
        return origin, "forward"
    differentiates = any("transpose(" in str(equation.source_info.name_stack) for equation in traced.eqns)
    return origin, "optimizer" if differentiates and "jvp(" not in origin.scope else "gradient"


def _of_operation(error: NonFiniteError, number: int, cause: str, origin: Origin) -> NonFiniteError:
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


def _place(path: str, leaf: Any) -> str:
    array = np.asarray(leaf)
    kinds = [name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(array).any()]
    rows = list(map(str, np.unique(np.nonzero(~np.isfinite(array))[0]))) if array.ndim else []
    where = f", row{'s' * (len(rows) > 1)} {_tree.some(rows, separator=', ')}" if rows else ""
    return f"{' and '.join(kinds)} in {path}{where}"
