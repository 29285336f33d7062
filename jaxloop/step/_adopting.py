"""Carries a state over from one step to another."""

import optax
from absl import logging

from jaxloop._state import _hyperparams
from jaxloop._util import _tree
from jaxloop._util._tree import Leaf
from jaxloop.types import PyTree, TrainState


def with_weights_of(old: TrainState, fresh: PyTree, field: str) -> PyTree:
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


def with_progress_of(old: TrainState, fresh: TrainState) -> TrainState:
    """Keeps the step count, and the leaves of the optimizer and of `extras` that mean the same in both states."""
    scripts_own = {*_hyperparams.constants(fresh.opt_state), *_counts_of_schedules(fresh.opt_state)}
    _warn_of_new_moments(old.opt_state, fresh.opt_state)
    return fresh.replace(
        step=old.step,
        opt_state=_with_matches(old.opt_state, fresh.opt_state, exempt=scripts_own),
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


def _warn_of_new_moments(old: PyTree, fresh: PyTree) -> None:
    """Adam has one count for all weights, by which it corrects moments that began at zero."""
    known = {_identity(old, path) for path, _ in _tree.named_leaves(old)}
    paths = [path for path, _ in _tree.named_leaves(fresh) if "nu" in path.split("/")]
    is_known = [_identity(fresh, path) in known for path in paths]
    if any(is_known) and not all(is_known):
        logging.warning(
            "The optimizer keeps its count, but has no moments yet for the weights that are newly trained. Their "
            "first steps may be several times too large, so give this stage a warm-up."
        )


def _users_extras(state: TrainState) -> dict[str, PyTree]:
    return {name: value for name, value in state.extras.items() if name not in ("ema", "loss_scale")}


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
