"""Keeps the state and the batch of a step that went wrong, in `nonfinite/` of a checkpoint directory."""

import json
from collections.abc import Callable

import jax
import jax.numpy as jnp
from etils import epath

from jaxloop import checkpoint, distributed
from jaxloop._state import _batches, _finite, _states
from jaxloop._storage import _files
from jaxloop._util import _json, _tree
from jaxloop.types import Batch, State

_FOLDER = "nonfinite"
_BATCH_FILE = "batch.json"


def save(directory: epath.Path, step_number: int, state: State, batch: Batch) -> None:
    """Replaces what an earlier failure left."""
    state = _states.as_arrays(state)
    batch = _batches.as_arrays(batch)
    params = [each for each in _finite.watched(state) if each.role is _finite.Role.PARAMETER]
    if _finite.NAN in _finite.search(params, distributed.to_host)():
        raise ValueError("a state with NaN parameters never is.")
    folder = directory / _FOLDER
    _files.remove_tree(folder)
    checkpoint.save(folder, state, step_number - 1)
    content = {
        "step": step_number,
        "state": _if_plain_data(jax.tree.map(_encode_shape, state)),
        "batch": _if_plain_data(jax.tree.map(lambda _: 0, batch)),
        "leaves": jax.tree.leaves(batch),
    }
    text = json.dumps({"format": 1, **_json.encode(content, "the batch")})
    _files.write(folder / _BATCH_FILE, text.encode())


def load(
    directory: epath.Path, like: tuple[State, Batch] | None, state_for: Callable[[Batch | None], State | None]
) -> tuple[State, Batch]:
    """Reads what `save` wrote. Without `like`, `state_for(batch)` gives the state's structure, if it can."""
    folder = directory if directory.name == _FOLDER else directory / _FOLDER
    if not _files.exists(folder / _BATCH_FILE):
        raise FileNotFoundError(
            f"{directory} holds no step that went wrong. A `NonFiniteError` says so if it left one."
        )
    saved = _json.decode(json.loads(_files.read(folder / _BATCH_FILE)))
    state, batch = like or (None, None)
    if batch is None:
        batch = saved["batch"]
    if batch is not None:
        batch = jax.tree.unflatten(jax.tree.structure(batch), map(jnp.asarray, saved["leaves"]))
    if state is None:
        state = state_for(batch)
    if state is None:
        state = jax.tree.map(_decode_shape, saved["state"])
    if state is None or batch is None:
        raise ValueError("The state or the batch is of a class of your own. Pass examples, as `like=(state, batch)`.")
    return checkpoint.restore(folder, state), batch


def _if_plain_data(tree: State | Batch) -> State | Batch | None:
    """Returns the tree, if its containers survive JSON."""
    try:
        decoded = _json.decode(_json.encode(tree, ""))
    except TypeError:
        return None
    return tree if _tree.same_structure(tree, decoded) else None


def _encode_shape(leaf: jax.Array) -> str | jax.Array:
    return leaf if _tree.is_key(leaf) else f"{leaf.dtype} {list(leaf.shape)}"


def _decode_shape(leaf: str | jax.Array) -> jax.ShapeDtypeStruct | jax.Array:
    if not isinstance(leaf, str):
        return leaf
    dtype, _, shape = leaf.partition(" ")
    return jax.ShapeDtypeStruct(json.loads(shape), jnp.dtype(dtype))
