"""Loads some of a checkpoint's parameters into another model."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from absl import logging

from jaxloop._util import _paths, _select, _states, _tree
from jaxloop.checkpoint import _reading
from jaxloop.checkpoint._manifest import is_static, unique_paths
from jaxloop.errors import CheckpointError
from jaxloop.types import State

_COLLECTIONS = ("params", "batch_stats", "model_state")


def warm_start(
    directory: _paths.PathLike,
    like: State,
    where: _select.Where = None,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    *,
    step: int | str | None = None,
) -> State:
    """Returns `like` with weights from a checkpoint, and logs what was and was not loaded.

    Parameters and the model's other variables are loaded; the step, the optimizer state and an EMA are not. Paths
    leave out the collection: `"Dense_0/kernel"`.

    Args:
        directory: A directory of steps, or one checkpoint.
        like: A state, or a tree of parameters.
        where: Which of the paths of `like` to load; each must then be in the checkpoint. By default, all that are.
        rename: From the checkpoint's paths to those of `like`: a function, or a dict from regular expressions
            to their replacements.
        step: A step, "best", or None for the latest.
    """
    checkpoint = _reading.locate(directory, step)
    stored_is_state = any(path.split("/")[0] == "params" for path in checkpoint.leaves)
    stored = {key: path for path in checkpoint.leaves if (key := _key(path, stored_is_state))}
    stored = _renamed(stored, rename)
    is_state = _states.field(like, "params") is not None
    named = unique_paths(like)
    own = {key: (path, leaf) for path, leaf in named if not is_static(leaf) and (key := _key(path, is_state))}
    chosen = set(_select.select(where, dict.fromkeys(name for _, name in own)))
    sources = {key: stored.get(key) or stored.get((key[0], f"{key[1]}/value")) for key in own if key[1] in chosen}
    missing = [name for (_, name), source in sources.items() if source is None]
    if len(missing) == len(sources) or (missing and where is not None):
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} has no {_tree.some(missing, separator=', ')}. Choose with `where`, "
            f"or `rename` what it has: {_tree.some((name for _, name in stored), 40, ', ')}."
        )
    pairs = {source: own[key] for key, source in sources.items() if source}
    if unfit := [
        (source, leaf) for source, (_, leaf) in pairs.items() if not _reading.fits(checkpoint.leaves[source], leaf)
    ]:
        found = (f"{path} is {checkpoint.leaves[path]} there, but {_tree.describe(x)} here" for path, x in unfit)
        raise CheckpointError(f"{checkpoint.path} does not fit: {_tree.some(found)}. Leave those out with `where`.")
    values = checkpoint.read({source: leaf for source, (_, leaf) in pairs.items()})
    loaded = {path: values[source] for source, (path, _) in pairs.items()}
    has_ema = any(path.startswith("extras/ema") for path in checkpoint.leaves)
    logging.warning(
        "Warm start from %s. Loaded: %s. Left as initialised: %s. Not used from the checkpoint: %s.",
        checkpoint.path,
        _listed([name for (_, name), (path, _) in own.items() if path in loaded]),
        _listed([name for (_, name), (path, _) in own.items() if path not in loaded]),
        _listed(
            [name for (_, name), source in stored.items() if source not in pairs] + ["the averaged weights"] * has_ema
        ),
    )
    return jax.tree.unflatten(jax.tree.structure(like), [loaded.get(path, leaf) for path, leaf in named])


def _key(path: str, is_state: bool) -> tuple[str, str] | None:
    """Returns a model variable's collection and name, and None for the rest of a state."""
    collection, _, name = path.partition("/") if is_state else ("params", "", path)
    return (collection, name) if collection in _COLLECTIONS else None


def _renamed(stored: dict[tuple[str, str], str], rename: Any) -> dict[tuple[str, str], str]:
    if rename is None:
        return stored
    rules = {} if callable(rename) else dict(rename)
    for pattern in rules:
        if not any(re.search(pattern, name) for _, name in stored):
            names = _tree.some((name for _, name in stored), 40, ", ")
            raise ValueError(f"`rename` has {pattern!r}, which matches nothing in the checkpoint. It has: {names}.")

    def new_name(name: str) -> str:
        if callable(rename):
            return rename(name)
        return next((re.sub(old, new, name) for old, new in rules.items() if re.search(old, name)), name)

    moved: dict[tuple[str, str], str] = {}
    for (collection, name), path in stored.items():
        if (new := new_name(name)) != name and moved.setdefault((collection, new), path) != path:
            raise ValueError(f"`rename` sends both {moved[collection, new]} and {path} to {new}.")
    # A leaf that was renamed takes the place of one that had the name already.
    return {**{key: path for key, path in stored.items() if path not in moved.values()}, **moved}


def _listed(names: list[str]) -> str:
    return f"{len(names)} ({_tree.some(names, 12, ', ')})" if names else "nothing"
