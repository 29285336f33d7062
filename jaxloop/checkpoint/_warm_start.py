"""Loads some of a checkpoint's parameters into another model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from absl import logging
from flax.training import train_state

from jaxloop._jaxpr import _optimizer_state
from jaxloop._state import _select, _states
from jaxloop._storage import _paths
from jaxloop._util import _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint import _format, _leaves, _renaming
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.errors import CheckpointError
from jaxloop.types import State

_COLLECTIONS = ("params", "batch_stats", "model_state")


class _Variable(NamedTuple):
    """Names one of a model's variables, whether it is in a state or in a bare tree of parameters."""

    collection: str
    name: str


def warm_start(
    directory: _paths.PathLike,
    like: State,
    where: _select.Where = None,
    rename: _renaming.Rename | None = None,
    *,
    step: int | str | None = None,
    item: str | None = None,
    cast: bool = False,
) -> State:
    """Returns `like` with weights from a checkpoint, and logs what was and was not loaded.

    Parameters and the model's other variables are loaded; the step, the optimizer state and an EMA are not. An
    unused optimizer that keeps a copy of the weights, as a schedule-free one does, gets the new ones. Paths leave out
    the collection: `"Dense_0/kernel"`.

    Args:
        directory: A directory of steps, or one checkpoint.
        like: A state, or a tree of parameters.
        where: Which of the paths of `like` to load; each must then be in the checkpoint. By default, all that are.
        rename: From the checkpoint's paths to those of `like`: a function, or a dict from regular expressions
            to their replacements. The first that matches applies, and None drops a path.
        step: A step, "best", or None for the latest.
        item: Of another trainer's Orbax checkpoint, the item to read, such as "state".
        cast: Convert floating-point weights to the dtypes of `like`, even if that rounds them. Without it, only half
            precision is converted, to float32, which holds it exactly.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.save("pretrained", {"params": {"body": np.ones(2), "head": np.ones(5)}}, step=100)
        >>> checkpoint.warm_start("pretrained", {"body": np.zeros(2), "head": np.zeros(3)}, where="body")
        {'body': array([1., 1.]), 'head': array([0., 0., 0.])}
    """
    checkpoint = Checkpoint.find(directory, step, item=item)
    stored_is_state = any(_format.top_field(path) == "params" for path in checkpoint.leaves)
    stored_paths = _variables(checkpoint.leaves, stored_is_state)
    if rename is not None:
        stored_paths = _renamed(stored_paths, rename)

    leaves = dict(_format.unique_paths(like))
    like_is_state = _states.field(like, "params") is not None
    own_paths = _variables((path for path, leaf in leaves.items() if not _format.is_static(leaf)), like_is_state)

    # From paths in the checkpoint to paths in `like`.
    matches = _match(checkpoint, stored_paths, own_paths, where, stored_is_state)
    targets = {stored_path: leaves[path] for stored_path, path in matches.items()}
    to_cast = [path for path, leaf in targets.items() if cast and _needs_cast(checkpoint.leaves[path], leaf)]
    targets.update({path: _with_dtype(targets[path], checkpoint.leaves[path].dtype) for path in to_cast})
    _check_fit(checkpoint, targets)
    notes = _tree.notes_of(like)
    checkpoint.check_notes({stored_path: notes[path] for stored_path, path in matches.items() if path in notes})
    given = checkpoint._taken_from(targets)
    to_read = {path: leaf for path, leaf in targets.items() if path not in given}
    for stored_path, value in checkpoint._read(to_read).items():
        path = matches[stored_path]
        leaves[path] = value.astype(leaves[path].dtype) if stored_path in to_cast else value

    _log_result(checkpoint, stored_paths, own_paths, matches)
    return _with_restarted_optimizer(jax.tree.unflatten(jax.tree.structure(like), leaves.values()))


def _with_restarted_optimizer(state: State) -> State:
    """Some optimizers keep a copy of the first weights. Where not all are trained, the first step sees to that."""
    if not isinstance(state, train_state.TrainState) or state.tx is None:
        return state
    try:
        opt_state = _optimizer_state.restarted(state.tx.init, state.params, state.opt_state, state.step)
    except (AttributeError, TypeError, ValueError):  # Its masks were written for another form of the parameters.
        return state
    return state.replace(opt_state=opt_state)


def _variables(paths: Iterable[str], is_state: bool) -> dict[_Variable, str]:
    """Returns the path of each of the model's variables, and leaves out the rest of a state."""
    if not is_state:
        return {_Variable("params", path): path for path in paths}
    variables = {}
    for path in paths:
        collection, _, name = path.partition("/")
        if collection in _COLLECTIONS:
            variables[_Variable(collection, name)] = path
    return variables


def _match(
    checkpoint: Checkpoint,
    stored_paths: dict[_Variable, str],
    own_paths: dict[_Variable, str],
    where: _select.Where,
    stored_is_state: bool,
) -> dict[str, str]:
    """Pairs the chosen variables with the checkpoint's. Raises if one that `where` asks for is missing, or all are."""
    chosen = set(_select.select(where, dict.fromkeys(variable.name for variable in own_paths)))
    matches = {}
    missing = []
    # A parameter has the first claim to a name.
    for variable, path in sorted(own_paths.items(), key=lambda each: each[0].collection != "params"):
        if variable.name not in chosen:
            continue
        found = [stored_paths[alias] for alias in _aliases(variable, stored_is_state) if alias in stored_paths]
        if found and found[0] not in matches:
            matches[found[0]] = path
        else:
            missing.append(variable.name)
    if not matches or (missing and where is not None):
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} has no {_tree.some(missing, separator=', ')}. Choose with `where`, "
            f"or `rename` what it has: {_names(stored_paths)}."
        )
    return matches


def _aliases(variable: _Variable, stored_is_state: bool) -> Iterator[_Variable]:
    """Yields the names under which a checkpoint may hold a variable, its own first."""
    collection, name = variable
    # Some trainers keep all of Linen's collections in the state's `params`.
    places = [variable, _Variable("params", f"{collection}/{name}")]
    if not stored_is_state:  # A bare tree, such as an `nnx.State`, has the statistics among the parameters.
        places = [_Variable("params", name)]
    for place in places:
        yield place
        # Plain Orbax names a leaf with the box that holds it.
        yield place._replace(name=f"{place.name}/value")


def _needs_cast(stored: _format.StoredLeaf, target: Leaf) -> bool:
    """Whether the two differ only in their floating-point dtypes, so that a cast may round."""
    if "float" not in stored.dtype or "float" not in str(getattr(target, "dtype", "")):
        return False
    return stored.shape == list(target.shape) and not _leaves.fits(stored, target)


def _with_dtype(target: Leaf, dtype: str) -> Leaf:
    """Returns a target for reading that leaf as it is stored."""
    if isinstance(target, np.ndarray | np.generic):
        return target.astype(dtype)
    sharding = target.sharding if getattr(target, "committed", True) else None
    return jax.ShapeDtypeStruct(target.shape, dtype, sharding=sharding)


def _check_fit(checkpoint: Checkpoint, targets: dict[str, Leaf]) -> None:
    problems = [
        f"{path} is {checkpoint.leaves[path]} there, but {_tree.describe(target)} here"
        for path, target in targets.items()
        if not _leaves.fits(checkpoint.leaves[path], target)
    ]
    if problems:
        advice = "Leave those out with `where`"
        if any(_needs_cast(checkpoint.leaves[path], target) for path, target in targets.items()):
            advice += ", or pass `cast=True` to convert floats, which may round them"
        raise CheckpointError(f"{checkpoint.path} does not fit: {_tree.some(problems)}. {advice}.")


def _renamed(stored_paths: dict[_Variable, str], rename: _renaming.Rename) -> dict[_Variable, str]:
    new_name = _renaming.renamer(rename, [variable.name for variable in stored_paths], "the checkpoint")
    unchanged = {}
    moved: dict[_Variable, str] = {}
    for variable, path in stored_paths.items():
        name = new_name(variable.name)
        if name is None:
            continue
        new = _Variable(variable.collection, name)
        if new == variable:
            unchanged[variable] = path
        elif new in moved:
            raise ValueError(f"`rename` sends both {moved[new]} and {path} to {new.name}.")
        else:
            moved[new] = path
    # A leaf that was renamed takes the place of one that had the name already.
    return {**unchanged, **moved}


def _log_result(
    checkpoint: Checkpoint, stored_paths: dict[_Variable, str], own_paths: dict[_Variable, str], matches: dict[str, str]
) -> None:
    loaded_paths = set(matches.values())
    loaded = [variable.name for variable, path in own_paths.items() if path in loaded_paths]
    left = [variable.name for variable, path in own_paths.items() if path not in loaded_paths]
    unused = [variable.name for variable, path in stored_paths.items() if path not in matches]
    if any(path.startswith("extras/ema") for path in checkpoint.leaves):
        unused.append("the averaged weights")
    logging.warning(
        "Warm start from %s. Loaded: %s. Left as initialised: %s. Not used from the checkpoint: %s.",
        checkpoint.path,
        _counted(loaded),
        _counted(left),
        _counted(unused),
    )


def _names(variables: Iterable[_Variable]) -> str:
    return _tree.some((variable.name for variable in variables), 40, ", ")


def _counted(names: list[str]) -> str:
    return f"{len(names)} ({_tree.some(names, 12, ', ')})" if names else "nothing"
