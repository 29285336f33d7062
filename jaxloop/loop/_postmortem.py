"""Finds the step and the cause behind a NaN, by running the last calls again."""

import linecache
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from jaxloop._engine import Executor, StateHandle, Steps
from jaxloop._jaxpr import _nan_origin
from jaxloop._jaxpr._nan_origin import Origin
from jaxloop._state import _batches, _finite, _states, _static
from jaxloop._state._finite import Role
from jaxloop._util import _text, _tree
from jaxloop.distributed import Coordinator
from jaxloop.errors import NonFiniteError
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output, State

_MOST_RECOMPUTED_STATES = 3
_ADVICE = {
    "batch": "Mend or drop that example, or pass over such steps with `Step(skip_nonfinite=True)`.",
    "parameters": "Check how the state was made or loaded.",
    "forward": "Guard that operation; if its inputs have grown too large, lower the learning rate.",
    "gradient": "Keep its input away from where its derivative is infinite; a `where` after it is not enough.",
    "optimizer": "Check its hyperparameters and schedules; if a gradient was huge, clip the gradients.",
}
_STAGES = {"forward": "the forward pass", "gradient": "the gradient", "optimizer": "the optimizer's update"}


class CallInputs(NamedTuple):
    """What a call began with. `state` is None if it was not kept. It has `losses` if its result was checked too."""

    state: StateHandle | None
    steps: Steps
    steps_before: int
    losses: Mapping[str, Output] | None


class _StepInputs(NamedTuple):
    number: int
    state: State
    batch: Batch


def explained(
    error: NonFiniteError,
    executor: Executor,
    calls: Sequence[CallInputs],
    began: int,
    meant: Collection[str],
    directory: epath.Path | None,
) -> NonFiniteError:
    """Returns an error that says more. Whatever fails on the way, the first finding stands.

    Args:
        calls: The last calls of the loop.
        began: The step after which that loop began.
        meant: The paths of the state's arrays that are infinite on purpose.
        directory: Where to leave the bad step's inputs for `debug.replay`.
    """
    try:
        with jax.transfer_guard("allow"):
            repeatable = [] if Coordinator().active else _with_states(calls)
            if not repeatable:
                return _from_batches(error, calls)
            found, suspect = _traced_back(error, executor, repeatable, began, meant)
    except Exception as failure:
        error.add_note(f"The cause could not be found: {failure!r:.300}")
        return error
    if directory is None:
        return found
    try:
        executor.program.save_inputs(directory, *suspect)
    except Exception as failure:
        found.add_note(f"Nothing was saved for `debug.replay`: {failure}")
        return found
    message = f"{found} To run that step again eagerly: `debug.replay(step, {str(directory)!r})`."
    return NonFiniteError(message, found.step, cause=found.cause, line=found.line, reason=found.reason)


def _with_states(calls: Sequence[CallInputs]) -> list[CallInputs]:
    """Returns the last calls whose states are at hand, or can be computed again."""
    repeatable: list[CallInputs] = []
    for call in reversed(calls):
        if call.state is None:
            break
        if len(repeatable) >= _MOST_RECOMPUTED_STATES and call.state.is_overwritten():
            break
        if not call.state.recover():
            break
        repeatable.insert(0, call)
    return repeatable


def _bad_leaves_of_batch(calls: Sequence[CallInputs], number: int) -> dict[str, Any]:
    """Returns the leaves of that step's batch that are not finite; none if it is no longer at hand."""
    for call in calls:
        offset = number - 1 - call.steps_before
        if 0 <= offset < call.steps.length:
            leaves = _named_leaves("batch", call.steps.chunk.batch(call.steps.row + offset))
            local = [(path, leaf) for path, leaf in leaves if getattr(leaf, "is_fully_addressable", True)]
            return {path: leaf for path, leaf in local if _nan_origin.is_bad(leaf)}
    return {}


def _from_batches(error: NonFiniteError, calls: Sequence[CallInputs]) -> NonFiniteError:
    """Without the states, only the batch of the bad step and the one before it can be looked at."""
    always_bad = _bad_leaves_of_batch(calls, error.step - 2)
    for number in (error.step - 1, error.step):
        for path, leaf in _bad_leaves_of_batch(calls, number).items():
            if path not in always_bad:
                return _error(error, number, "batch", f"its batch has {_describe(path, leaf)}")
    losses = calls[-1].losses
    if error.cause == "optimizer" and losses:
        return _of_greatest_loss(error, calls[-1], losses)
    if Coordinator().active:
        note = (
            "In a job of several processes, the step cannot be run again for the cause. "
            "This process's batch shows none."
        )
    else:
        note = (
            "The batch shows no cause, and the step cannot be run again, because it overwrote the state: a large one, "
            "or any with `donate=True`. For the cause, resume from the last checkpoint with `TrainLoop(donate=False)`."
        )
    error.add_note(note)
    return error


def _of_greatest_loss(error: NonFiniteError, call: CallInputs, losses: Mapping[str, Output]) -> NonFiniteError:
    """An optimizer has overflowed in this call. The huge gradient most likely came with a huge loss."""
    sizes = np.zeros(call.steps.length)
    for leaf in jax.tree.leaves([outputs.get("loss") for outputs in losses.values()]):
        sizes += np.nan_to_num(abs(leaf).astype(float), posinf=0).reshape(len(sizes), -1).sum(1)
    number = call.steps_before + 1 + int(sizes.argmax()) if sizes.any() else error.step
    return _error(error, number, "optimizer", error.reason)


def _replayed(executor: Executor, calls: Sequence[CallInputs], last: int) -> Iterator[_StepInputs]:
    """Yields the inputs of each step up to `last`."""
    for call in calls:
        state = call.state
        assert state is not None
        chunk, row, length, _ = call.steps
        for i in range(min(length, last - call.steps_before)):
            if i:
                state = executor.call(state, Steps(chunk, row + i - 1, 1)).state
            yield _StepInputs(call.steps_before + i + 1, state.peek(), chunk.batch(row + i))


def _arrays_of(step: _StepInputs) -> list[Any]:
    return jax.tree.leaves(_static.hidden(step.state))


def _last(steps: Iterator[_StepInputs]) -> _StepInputs | None:
    last = None
    for last in steps:  # noqa: B007
        pass
    return last


def _traced_back(
    error: NonFiniteError, executor: Executor, calls: Sequence[CallInputs], began: int, meant: Collection[str]
) -> tuple[NonFiniteError, _StepInputs]:
    """Follows the bad value from the step that showed it, through the state, to the step that made it."""
    suspect = _last(_replayed(executor, calls, error.step))
    assert suspect is not None
    bad_leaf = None
    while True:
        state = _states.as_arrays(_static.hidden(suspect.state))
        batch = _batches.as_arrays(suspect.batch)
        state_leaves = _named_leaves("state", state)
        inputs = state_leaves + _named_leaves("batch", batch)
        # What was not finite in the batch before, too, is meant to be so: a mask, say.
        always_bad = _bad_leaves_of_batch(calls, suspect.number - 1)
        intended = [i for i, (path, _) in enumerate(inputs) if path in always_bad]
        origin, cause = _origin(executor.program, state, batch, intended, meant, bad_leaf)
        if origin.input is None:
            return _of_operation(error, suspect.number, cause, origin), suspect
        bad_leaf = origin.input
        place = _describe(*inputs[bad_leaf])
        if bad_leaf >= len(state_leaves):
            return _error(error, suspect.number, "batch", f"its batch has {place}"), suspect
        earlier = _replayed(executor, calls, suspect.number - 1)
        last_good = _last(step for step in earlier if not _nan_origin.is_bad(_arrays_of(step)[bad_leaf]))
        if last_good is None:
            break
        suspect = last_good

    oldest = calls[0].steps_before
    if oldest == began:
        first = next(_replayed(executor, calls, began + 1))
        return _error(error, began + 1, "parameters", f"the parameters were bad before it, with {place}"), first
    since = f"{place} since step {oldest} or an earlier one, which can no longer be run again"
    message = f"There is {since}. {error.finding} With shorter loops, this shows sooner."
    return NonFiniteError(message, oldest, reason=f"there is {since}"), suspect


def _origin(
    program: StepProgram, state: State, batch: Batch, intended: list[int], meant: Collection[str], leaf: int | None
) -> tuple[Origin, str]:
    """Returns where that leaf of the next state went bad; by default the loss, or else what spoils the state."""
    traced, shapes = program.trace(state, batch)
    with program.context(), jax.disable_jit(False):
        values = _nan_origin.origins(traced, jax.tree.leaves((state, batch)), intended)
    # The same trees, with each leaf's index among `values` in its place.
    next_state, outputs = jax.tree.unflatten(jax.tree.structure(shapes), range(len(values)))
    statistics: list[int] = []
    if leaf is None:
        arrays = jax.tree.unflatten(
            jax.tree.structure(next_state), [values[i].array for i in jax.tree.leaves(next_state)]
        )
        index_of = {id(value.array): i for i, value in enumerate(values)}
        others: list[int] = []
        for each in _finite.excusing(meant, _finite.watched(arrays, program.params_of)):
            if each.role is not Role.MODEL_STATE and _finite.is_bad_on_host(each):
                (statistics if each.role is Role.STATISTIC else others).append(index_of[id(each.leaf)])
        candidates = jax.tree.leaves(outputs.get("loss")) + statistics + others
    else:
        candidates = [leaf]
    origin = next((values[i].origin for i in candidates if values[i].origin), None)
    if origin is None:
        raise RuntimeError("the step stays finite when it is run by itself")

    forward_origins = [values[i].origin for i in jax.tree.leaves(outputs.get("loss", outputs)) + statistics]
    if origin in forward_origins and "transpose(" not in origin.scope:
        return origin, "forward"
    differentiates = any("transpose(" in str(equation.source_info.name_stack) for equation in traced.eqns)
    if differentiates and "jvp(" not in origin.scope:
        return origin, "optimizer"
    return origin, "gradient"


def _of_operation(error: NonFiniteError, number: int, cause: str, origin: Origin) -> NonFiniteError:
    what = f"{_STAGES[cause]} went bad first, in `{origin.operation}`"
    if origin.line:
        what += f", at {origin.line}"
        file, _, line = origin.line.rpartition(":")
        code = _text.printable(linecache.getline(file, int(line)).strip()[:200])
        if code:
            what += f" (`{code}`)"
    return _error(error, number, cause, what, origin.line)


def _error(first: NonFiniteError, number: int, cause: str, what: str, line: str | None = None) -> NonFiniteError:
    message = f"Step {number} is the first bad one: {what}. {first.finding} {_ADVICE[cause]}"
    return NonFiniteError(message, number, cause=cause, line=line, reason=what)


def _named_leaves(root: str, tree: object) -> list[tuple[str, Any]]:
    return [(_tree.under(root, path), leaf) for path, leaf in _tree.named_leaves(tree)]


def _describe(path: str, leaf: np.ndarray | jax.Array) -> str:
    """Returns, say, "NaN in batch/x, rows 3, 7"."""
    array = np.asarray(leaf)
    kinds = [name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(array).any()]
    text = f"{' and '.join(kinds)} in {path}"
    if array.ndim:
        rows = [str(row) for row in np.unique(np.nonzero(~np.isfinite(array))[0])]
        noun = "rows" if len(rows) > 1 else "row"
        text += f", {noun} {_tree.some(rows, separator=', ')}"
    return text
