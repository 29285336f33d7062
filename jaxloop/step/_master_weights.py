"""Keeps trained weights in float32 where the model has them in half precision, which rounds small updates away.

The state notes the model's own dtypes in its structure, so any step that is given the state runs the model in those.
"""

import flax.struct
import jax.numpy as jnp

from jaxloop._util import _tree
from jaxloop._util._tree import Leaf
from jaxloop.types import PyTree, TrainState

EXTRA = "model_dtypes"


@flax.struct.dataclass
class _ModelDtypes:
    """It has no leaves, so a checkpoint holds nothing of it."""

    by_path: tuple[tuple[str, str], ...] = flax.struct.field(pytree_node=False)


def widened(trained: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """Returns the trained weights in float32 at least, and the entries that this adds to `TrainState.extras`."""
    dtypes = _half_dtypes(trained)
    wide = _tree.map_named(lambda path, leaf: leaf.astype("float32") if path in dtypes else leaf, trained)
    return wide, {EXTRA: _ModelDtypes(tuple(dtypes.items()))} if dtypes else {}


def narrowed(state: TrainState, params: PyTree) -> PyTree:
    """Returns `params`, which are like those of `state`, as the model takes them."""
    dtypes = _model_dtypes(state)
    if not dtypes:
        return params
    return _tree.map_named(lambda path, leaf: leaf.astype(dtypes[path]) if path in dtypes else leaf, params)


def carried_over(old: TrainState, new: TrainState) -> TrainState:
    """Gives `new`, which was made from the narrowed weights of `old`, the exact ones where it has room for them."""
    paths = _model_dtypes(old).keys() & _model_dtypes(new).keys()
    exact = {path: leaf.astype("float32") for path, leaf in _tree.named_leaves(old.params) if path in paths}
    return new.replace(params=_tree.map_named(exact.get, new.params))


def check_wide(trained: PyTree) -> None:
    dtypes = _half_dtypes(trained)
    if dtypes:
        found = _tree.some(f"{_tree.under('params', path)} is {dtype}" for path, dtype in dtypes.items())
        raise ValueError(
            f"Under `MixedPrecision` and `LoRA`, trained weights are kept in float32, but {found}. Cast what you put "
            "into the state, as with `optax.tree.cast_like(weights, state.params)`, or use `step.adopt(state)`."
        )


def _half_dtypes(trained: PyTree) -> dict[str, str]:
    def is_half(leaf: Leaf) -> bool:
        return jnp.result_type(leaf) in (jnp.bfloat16, jnp.float16)

    return {path: leaf.dtype.name for path, leaf in _tree.named_leaves(trained) if is_half(leaf)}


def _model_dtypes(state: TrainState) -> dict[str, str]:
    return dict(state.extras[EXTRA].by_path) if EXTRA in state.extras else {}
