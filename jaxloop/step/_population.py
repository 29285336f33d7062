"""The kernel of a `VmapStep`: another kernel, mapped over members."""

import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed, metrics
from jaxloop._state import _batches, _finite, _states, _static
from jaxloop._util import _tree
from jaxloop.outputs import DIVERGED, MOST_SKIPS, PARTS, Parts, Skipped, flatten_outputs, losses_of_models
from jaxloop.step import _kernel, _members, _weights
from jaxloop.step._kernel import Env, Kernel
from jaxloop.step._swept import Hyperparams
from jaxloop.types import Batch, Output, State, TrainState

# The key of the members' states, if those have no place for the step count and for `DIVERGED`.
_MEMBERS = "members"


class Population(NamedTuple):
    """The state of a `VmapStep`, taken apart.

    Attributes:
        step: The step count, which all members share.
        diverged: For each member, the step at which it diverged. Until then it is 0, or below 0 while the member
            skips steps: see `_with_skips`.
        members: Their states, stacked. Where these have a place for the step count, it holds None.
    """

    step: int | jax.Array
    diverged: jax.Array
    members: State

    def joined(self) -> State:
        if isinstance(self.members, TrainState):
            return self.members.replace(step=self.step, extras={**self.members.extras, DIVERGED: self.diverged})
        entries = self.members if _shares_step(self.members) else {_MEMBERS: self.members}
        return {**entries, "step": self.step, DIVERGED: self.diverged}


def population_of(state: State, size: int) -> Population:
    """Undoes `Population.joined`."""
    holder = state.extras if isinstance(state, TrainState) else state
    if not isinstance(holder, dict) or np.shape(holder.get(DIVERGED, 0)) != (size,):
        raise TypeError(f"The state is not one of {size} members. Use the `VmapStep`'s `initialize_model`.")
    others = {name: value for name, value in holder.items() if name != DIVERGED}
    if isinstance(state, TrainState):
        members = state.replace(extras=others)
        return Population(state.step, holder[DIVERGED], _with_step(members, None))
    members = others[_MEMBERS] if _MEMBERS in others else _with_step(others, None)
    return Population(state["step"], holder[DIVERGED], members)


class PopulationKernel:
    """Runs a kernel for each member. One that diverges keeps its last good state.

    Args:
        part: The kernel of one member.
        size: The number of members.
        batch_axis: The axis along which a batch holds one for each member; None if all get the same.
        trains: Whether `part` updates its state.
        hyperparams: What sets the members' optimizers apart.
        row_axis: Says where a member's batch has its rows.
    """

    def __init__(
        self,
        part: Kernel,
        size: int,
        batch_axis: int | None,
        trains: bool,
        hyperparams: Hyperparams,
        row_axis: _batches.RowAxis,
    ) -> None:
        self._part = part
        self._row_axis = row_axis
        self._size = size
        self._batch_axis = batch_axis
        self._trains = trains
        self._hyperparams = hyperparams

    def init(self, batch: Batch, env: Env) -> State:
        return self.init_with(self._part.init, batch, env)

    def init_with(self, init: Callable[[Batch, Env], State], batch: Batch, env: Env) -> State:
        """Like `init`, with another function in place of the part's."""
        example = first_batch(batch, self._batch_axis, self._size)

        def init_member(index: jax.Array) -> State:
            return _static.hidden(init(example, env._replace(member=index)))

        members = self._hyperparams.put_into(jax.vmap(init_member)(jnp.arange(self._size)))
        step = _states.field(members, "step")[0] if _shares_step(members) else jnp.zeros((), jnp.int32)
        diverged = jnp.zeros(self._size, jnp.int32)
        return _static.shown(Population(step, diverged, _with_step(members, None)).joined())

    def apply(self, state: State, batch: Batch, env: Env) -> tuple[State, Output]:
        step, diverged, members = population_of(_static.hidden(state), self._size)
        sizes = _batches.row_counts(first_batch(batch, self._batch_axis, self._size), self._row_axis)
        rows = max(1, *sizes) if len(sizes) == 1 else 1

        skips: list[str] = []

        def run_member(index: jax.Array, old: State, diverged: jax.Array, batch: Batch) -> tuple[State, Output]:
            given = _with_step(old, step)
            new, outputs = self._apply_part(given, batch, env._replace(member=index))
            had_diverged = diverged > 0
            if not self._trains:
                outputs = _members.as_metrics(outputs, rows, had_diverged, jnp.array(False))
                return (diverged, _with_step(new, None)), outputs
            skips[:] = [name for name, value in outputs.items() if isinstance(value, Skipped)]
            is_bad = _has_diverged(given, new, outputs)
            has_stopped = had_diverged | is_bad
            streak, is_stuck = _with_skips(diverged, [outputs[name].total != 0 for name in skips])
            diverged = jnp.where(had_diverged, diverged, jnp.where(is_bad | is_stuck, step + 1, streak))
            kept = jax.tree.map(lambda old, new: _unless(has_stopped, old, new), old, _with_step(new, None))
            outputs = _members.as_metrics(outputs, rows, diverged > 0, has_stopped)
            return (diverged, kept), {**outputs, DIVERGED: metrics.Max(jnp.maximum(diverged, 0))}

        run_all = jax.vmap(run_member, (0, 0, 0, self._batch_axis))
        result, outputs = run_all(jnp.arange(self._size), members, diverged, batch)
        state = _static.shown(Population(step + 1 if self._trains else step, *result).joined())
        return state, {**_members.for_host(outputs), PARTS: Parts(num_members=self._size, skips=tuple(skips))}

    def check_members_differ(self, state: State, batch: Batch) -> None:
        """Refuses to begin a run in which nothing sets the members apart: no array, no batch and no random draw."""
        if self._size == 1 or self._batch_axis is not None or not self._trains:
            return
        step, _, members = population_of(_states.as_arrays(_static.hidden(state)), self._size)
        arrays = sorted([leaf for leaf in jax.tree.leaves(members) if not _tree.is_key(leaf)], key=np.size)
        if distributed.to_host(step) or not all(map(_has_equal_rows, arrays)) or self._draws(members, step, batch):
            return
        raise ValueError(
            f"The {self._size} members of the `VmapStep` begin with the same state, get the same batches and draw "
            "no random numbers, so all would end the same. For weights of their own, give the step "
            "`models.Lazy(lambda key: ...)` in place of a finished model; or pass `hyperparams` or a `batch_axis`."
        )

    def _draws(self, members: State, step: int | jax.Array, batch: Batch) -> bool:
        """Whether a step's results depend on the member's keys. `vmap` knows, and refuses to leave such unmapped."""
        leaves, structure = jax.tree.flatten(members)

        def run_member(index: jax.Array, leaves: list[jax.Array], step: jax.Array, batch: Batch) -> list[jax.Array]:
            own = [leaf[index if _tree.is_key(leaf) else 0] for leaf in leaves]
            results = self._apply_part(_with_step(jax.tree.unflatten(structure, own), step), batch, Env(member=index))
            return [leaf for leaf in jax.tree.leaves(results) if not _tree.is_key(leaf)]

        run_all = jax.vmap(run_member, (0, None, None, None), None)
        try:
            jax.eval_shape(run_all, np.arange(self._size), leaves, step, _batches.as_arrays(batch))
        except ValueError:  # The step itself raises any other reason again.
            return True
        return False

    def frozen_paths(self, state: State) -> Collection[str]:
        state = _static.hidden(state)
        paths = self._part.frozen_paths(jax.eval_shape(lambda state: _static.hidden(self.member(state, 0)), state))
        is_wrapped = isinstance(state, dict) and _MEMBERS in state
        return [f"{_MEMBERS}/{path}" for path in paths] if is_wrapped else paths

    def member(self, state: State, index: int) -> State:
        step, _, members = population_of(_static.hidden(state), self._size)
        return _static.shown(_with_step(jax.tree.map(operator.itemgetter(index), members), step))

    def _apply_part(self, old: State, batch: Batch, env: Env) -> tuple[State, Output]:
        given = jax.tree.map(lambda leaf: leaf, old)  # The part may change a dict in place.
        new, outputs = self._part.apply(_static.shown(given), batch, env)
        new = _static.hidden(new)
        _kernel.check_state(old, new)
        _kernel.check_outputs(outputs)
        return new, flatten_outputs(_weights.for_loops(outputs))


def first_batch(batch: Batch, axis: int | None, size: int) -> Batch:
    """Returns the first member's batch."""
    if axis is None:
        return batch
    for path, leaf in _tree.named_leaves(batch):
        if np.shape(leaf)[axis : axis + 1] != (size,):
            raise ValueError(
                f"{_tree.under('batch', path)} is {_tree.describe(leaf)}, but with `batch_axis={axis}` that axis "
                f"needs an entry for each of the {size} members."
            )
    return jax.tree.map(lambda leaf: leaf[(slice(None),) * axis + (0,)], batch)


def _shares_step(members: State) -> bool:
    """Whether these states have a step count, and room beside it for `DIVERGED`."""
    if isinstance(members, TrainState):
        return True
    return type(members) is dict and "step" in members and not members.keys() & {_MEMBERS, DIVERGED}


def _with_step(members: State, step: int | jax.Array | None) -> State:
    if isinstance(members, TrainState):
        return members.replace(step=step)
    return {**members, "step": step} if _shares_step(members) else members


def _has_equal_rows(array: jax.Array) -> bool:
    rows = distributed.to_host(array)
    return bool((rows == rows[0]).all())


def _with_skips(streak: jax.Array, skips: list[jax.Array]) -> tuple[jax.Array | int, jax.Array | bool]:
    """Counts the steps in a row that one of a member's models has skipped. Also returns whether they are too many.

    Args:
        streak: Minus that count times the number of models that may skip, minus the index of the one that is counted.
        skips: Whether each of those has skipped this step.
    """
    if not skips:
        return 0, False
    flags = jnp.array(skips)
    count, model = jnp.divmod(-streak, len(skips))
    count = jnp.where(flags[model], count + 1, flags.any())
    model = jnp.where(flags[model], model, flags.argmax())
    return -(count * len(skips) + model).astype(streak.dtype), count >= MOST_SKIPS


def _has_diverged(old: State, new: State, outputs: Output) -> jax.Array:
    is_bad = jnp.array(False)
    for before, after in zip(_finite.watched(old), _finite.watched(new), strict=True):
        if after.role is not _finite.Role.MODEL_STATE and after.leaf is not before.leaf:
            # What was not finite before, such as a mask, may stay as it was.
            has_changed = (after.leaf != before.leaf) & ~_finite.is_nan(before.leaf)
            is_bad |= (after.test(after.leaf) & has_changed).any()
    for of_model in losses_of_models(outputs).values():
        is_skipped = _members.is_skipped(of_model, "loss")
        for leaf in jax.tree.leaves(of_model.get("loss")):
            is_bad |= ~jnp.isfinite(leaf).all() & ~is_skipped
    return is_bad


def _unless(condition: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return new if new is old else jnp.where(condition, old, new)
