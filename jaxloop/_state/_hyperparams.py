"""The constants of `optax.inject_hyperparams`. They live in the state, so a checkpoint would override the script."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop._state import _states
from jaxloop._util import _json, _tree
from jaxloop._util._tree import Leaf, PyTree

Record = Mapping[str, Any]
"""The "step" at which a run began, and the "values" that its script gave, by path. Checkpoints hold these keys."""


def constants(state: PyTree) -> dict[str, Leaf]:
    """Returns the injected hyperparameters that follow no schedule, by their paths in the state."""
    found = {}
    for path, node in _tree.named_leaves(state, _is_injected):
        if _is_injected(node):
            for name, value in node.hyperparams.items():
                if name not in getattr(node, "hyperparams_states", ()):
                    found[f"{path}/hyperparams/{name}".lstrip("/")] = value
            found.update({f"{path}/inner_state/{below}": leaf for below, leaf in constants(node.inner_state).items()})
    return found


def record_of(state: PyTree) -> Record:
    """Reads the values that a state begins with. Leaves that are only shapes are left out."""
    arrays = {path: leaf for path, leaf in constants(state).items() if _tree.is_array(leaf)}
    values = {path: _value_of(leaf) for path, leaf in arrays.items()}
    return {"step": (_states.step_of(state) or 0) if values else 0, "values": values}


def recorded_in(manifest: Any) -> Record | None:
    """Returns the record in a checkpoint's manifest, if there is a manifest and it has one."""
    return _json.decode(manifest.run.get("hyperparams")) if manifest and isinstance(manifest.run, dict) else None


def reconciled(state: PyTree, given: Record, recorded: Record | None) -> tuple[PyTree, Record | None]:
    """Gives a restored state the values that were changed in the script, unless the run had changed them too.

    Args:
        state: The restored state.
        given: The record of the state that the script has made.
        recorded: The checkpoint's record, if it has one.

    Returns:
        The state, and the record for later checkpoints.
    """
    is_comparable = recorded is not None and recorded["step"] == given["step"]
    if not given["values"] or (given["step"] and not is_comparable):
        return state, recorded
    first_values = recorded["values"] if recorded and is_comparable else {}
    replaced = {}
    for path, leaf in constants(state).items():
        saved = _value_of(leaf)
        wanted = given["values"].get(path, saved)
        if wanted in (saved, first_values.get(path)):
            continue
        if saved == first_values.get(path):
            replaced[path] = _tree.placed_like(np.array(wanted, leaf.dtype), leaf)
            outcome = "Training goes on with the script's value."
        else:
            outcome = "The run may have set that itself, so it stands. To override it, edit the restored state."
        message = "The script sets %s to %s, but the checkpoint has %s. %s"
        logging.warning(message, path, np.array(wanted, leaf.dtype), np.array(saved, leaf.dtype), outcome)
    return _tree.map_named(lambda path, leaf: replaced.get(path, leaf), state), given


def _is_injected(node: PyTree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "hyperparams") and hasattr(node, "inner_state")


def _value_of(leaf: Leaf) -> Any:
    local = leaf.addressable_data(0) if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable else leaf
    return np.asarray(jax.device_get(local)).tolist()
