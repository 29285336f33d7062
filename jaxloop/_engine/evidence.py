"""Keeps the state and the batch of a step that went wrong, in `nonfinite/` of a checkpoint directory."""

import json
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from jaxloop import checkpoint
from jaxloop._engine.guard import flagged_params
from jaxloop._util import _batches, _json, _paths, _states, _tree
from jaxloop.step import BaseStep, Step
from jaxloop.types import Batch, State


def save(directory: epath.Path, number: int, state: State, batch: Batch) -> None:
    """Replaces what an earlier failure left."""
    place, state, batch = directory / "nonfinite", _states.as_arrays(state), _batches.as_arrays(batch)
    if flagged_params(state, _states.has_nans(_states.inexact_params(state))):
        raise ValueError("a state with NaN parameters never is.")
    place.rmtree(missing_ok=True)
    checkpoint.save(place, state, number - 1)
    content = {
        "step": number,
        "state": _skeleton(jax.tree.map(lambda x: x if _tree.is_key(x) else f"{x.dtype} {list(x.shape)}", state)),
        "batch": _skeleton(jax.tree.map(lambda _: 0, batch)),
        "leaves": jax.tree.leaves(batch),
    }
    _paths.write_atomic(place / "batch.json", json.dumps({"format": 1, **_json.encode(content, "the batch")}).encode())


def load(directory: epath.Path, step: BaseStep, like: tuple[State, Batch] | None) -> tuple[State, Batch]:
    place = directory if directory.name == "nonfinite" else directory / "nonfinite"
    if not (place / "batch.json").exists():
        raise FileNotFoundError(
            f"{directory} holds no step that went wrong. A `NonFiniteError` says so if it left one."
        )
    saved = _json.decode(json.loads((place / "batch.json").read_bytes()))
    state, batch = like or step._notice.first or (step._state_shapes, None)
    batch = saved["batch"] if batch is None else batch
    if batch is not None:
        batch = jax.tree.unflatten(jax.tree.structure(batch), map(jnp.asarray, saved["leaves"]))
        if state is None and isinstance(step, Step):
            state = jax.eval_shape(step._initializer(None, {}, None), batch)
    if state is None:
        state = jax.tree.map(_shape, saved["state"])
    if state is None or batch is None:
        raise ValueError("The state or the batch is of a class of your own. Pass examples, as `like=(state, batch)`.")
    return checkpoint.restore(place, state), batch


def _skeleton(tree: Any) -> Any:
    """Returns the tree, if its containers survive JSON."""
    try:
        return tree if _tree.same_structure(tree, _json.decode(_json.encode(tree, ""))) else None
    except TypeError:
        return None


def _shape(leaf: Any) -> Any:
    if not isinstance(leaf, str):
        return leaf
    dtype, _, shape = leaf.partition(" ")
    return jax.ShapeDtypeStruct(json.loads(shape), jnp.dtype(dtype))
