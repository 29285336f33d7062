"""Carries a state over from one step to another."""

from collections.abc import Callable

import jax
import optax

from jaxloop import distributed, models
from jaxloop._state import _eval_weights, _hyperparams, _states
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf
from jaxloop.partition import Partitioner
from jaxloop.step import _master_weights, _tracing
from jaxloop.step._model import variables_of
from jaxloop.types import PyTree, TrainState


def adopted(
    state: TrainState, fresh_state_for: Callable[[TrainState], TrainState], partitioner: Partitioner
) -> TrainState:
    """Returns `state` as another step needs it. `fresh_state_for` gives that step's first state for some weights."""

    def adopt(old: TrainState) -> TrainState:
        fresh = fresh_state_for(old)
        if _eval_weights.nodes_in(old.opt_state) and not _eval_weights.nodes_in(fresh.opt_state):
            old = old.replace(params=_eval_weights.of(old.params, old.opt_state, old.step))
            fresh = fresh_state_for(old)
        return _with_progress_of(old, _master_weights.carried_over(old, fresh))

    if "diverged" in getattr(state, "extras", ()):
        raise ValueError("That is the state of a `VmapStep`. Adopt one of its members: `sweep.member(state, 0)`.")
    state = _states.as_arrays(state)
    shardings = None
    if partitioner.mesh is not None:
        shapes = partitioner.abstract_state(lambda _: adopt(state), None)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, shapes)
        state = jax.tree.map(lambda leaf: leaf if _is_on(leaf, partitioner) else distributed.uncommitted(leaf), state)
    with _tracing.context_of(partitioner):
        return jax.jit(lambda old: adopt(_arrays.in_device_memory(old)), out_shardings=shardings)(state)


def variables_for(model: models.Model, old: TrainState, fresh: TrainState | None) -> models.Variables:
    """Returns the variables of `old` for this model. Those that it lacks come from `fresh`."""
    variables = _as_the_model_has_them(old)
    if fresh is not None:
        collections = _as_the_model_has_them(fresh)._asdict()
        variables = models.Variables(**{name: _with_weights_of(old, tree, name) for name, tree in collections.items()})
    try:
        merged = jax.eval_shape(model.merge_params, variables.params)
    except ValueError as error:
        raise ValueError("This step's model has weights that the state lacks. Pass `spec` too.") from error
    if _tree.has_unnamed_keys(merged):
        raise ValueError(
            "The state has adapters, such as LoRA's, which this step's model lacks. Adopt "
            "`state.replace(params=model.merge(state))`."
        )
    return variables


def _as_the_model_has_them(state: TrainState) -> models.Variables:
    return variables_of(state)._replace(params=_master_weights.narrowed(state, state.params))


def _is_on(array: jax.Array, partitioner: Partitioner) -> bool:
    return getattr(array.sharding, "mesh", None) == partitioner.mesh


def _with_weights_of(old: TrainState, fresh: PyTree, field: str) -> PyTree:
    """Returns one of a model's collections, with the old value wherever the path and the shape are the same."""
    values = dict(_tree.named_leaves(getattr(old, field)))
    paths = {path for path, _ in _tree.named_leaves(fresh)}
    lost = [path for path in values if path not in paths]
    if lost and field == "params":
        raise ValueError(
            f"The step's model has no place for {_tree.some(lost, separator=', ')}. To leave a LoRA stage, adopt "
            "`state.replace(params=model.merge(state))`; to load a part, use `checkpoint.warm_start`."
        )

    def kept(path: str, leaf: Leaf) -> Leaf:
        if path not in values:
            return leaf
        if values[path].shape != leaf.shape:
            raise ValueError(
                f"{field}/{path} is {_tree.describe(values[path])}, but the step's is {_tree.describe(leaf)}."
            )
        return values[path].astype(leaf.dtype)

    return _tree.map_named(kept, fresh)


def _with_progress_of(old: TrainState, fresh: TrainState) -> TrainState:
    """Keeps the step count, and the leaves of the optimizer and of `extras` that mean the same in both states."""
    scripts_own = {*_hyperparams.constants(fresh.opt_state), *_counts_of_schedules(fresh.opt_state)}
    exempt = scripts_own | _with_new_moments(old.opt_state, fresh.opt_state)
    return fresh.replace(
        step=old.step,
        opt_state=_with_matches(old.opt_state, fresh.opt_state, exempt),
        extras={**_users_extras(old), **_with_matches(old.extras, fresh.extras, exempt=set())},
    )


def _counts_of_schedules(opt_state: PyTree) -> list[str]:
    counts = []
    for path, _ in _tree.named_leaves(opt_state):
        holder = _identity(opt_state, path)[-1]
        is_injected = "hyperparams" in getattr(holder, "_fields", ()) or "hyperparams_states" in path.split("/")
        if path.rpartition("/")[2] == "count" and (holder is optax.ScaleByScheduleState or is_injected):
            counts.append(path)
    return counts


def _with_new_moments(old: PyTree, fresh: PyTree) -> set[str]:
    """Returns the paths in each state like Adam's that has moments for further weights, and must begin again.

    Adam has one count for all weights, by which it corrects moments that began at zero. With the old count, the new
    weights' first steps would be several times too large.
    """
    known = {_identity(old, path) for path, _ in _tree.named_leaves(old)}
    restarted: set[str] = set()
    for root, node in _tree.named_leaves(fresh, lambda node: {"count", "mu"} <= set(getattr(node, "_fields", ()))):
        paths = {f"{root}/{path}".strip("/") for path, _ in _tree.named_leaves(node)}
        if any(_identity(fresh, path) not in known for path in paths):
            restarted |= paths
    return restarted


def _users_extras(state: TrainState) -> dict[str, PyTree]:
    of_step = ("ema", "loss_scale", _master_weights.EXTRA)
    return {name: value for name, value in state.extras.items() if name not in of_step}


def _with_matches(old: PyTree, fresh: PyTree, exempt: set[str]) -> PyTree:
    values = {_identity(old, path): leaf for path, leaf in _tree.named_leaves(old)}

    def kept(path: str, leaf: Leaf) -> Leaf:
        value = None if path in exempt else values.get(_identity(fresh, path))
        return value if value is not None and _tree.describe(value) == _tree.describe(leaf) else leaf

    return _tree.map_named(kept, fresh)


def _identity(tree: PyTree, path: str) -> tuple[object, ...]:
    """Returns the path with the classes of the states along it: Adam's `count` is not that of L-BFGS."""
    classes = []
    node = tree
    for name in path.split("/"):
        if hasattr(node, "_fields") and name in node._fields:
            classes.append(type(node))
            node = getattr(node, name)
        elif isinstance(node, tuple | list) and name.isdigit():
            node = node[int(name)]
        elif isinstance(node, dict) and name in node:
            node = node[name]
        else:
            break
    return (path, *classes)
