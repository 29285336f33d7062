"""How the checks compare, and how they say what went wrong."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxloop import distributed
from jaxloop._util import _arrays, _tree
from jaxloop.types import PyTree

# Values near zero are compared as if they had this size, or rounding errors would count as faults.
_MIN_SCALE = 0.01


@contextlib.contextmanager
def stage(subject: str, name: str) -> Iterator[None]:
    """Turns any error into an `AssertionError` that names the stage."""
    try:
        yield
    except Exception as error:
        kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
        raise AssertionError(f"The {subject} fails at {name}. {kind}{error}") from error


def assert_close(root: str, actual: PyTree, expected: PyTree, tolerance: float) -> None:
    expected_leaves = jax.tree.leaves(expected)
    # The containers may differ, since each state holds its own optimizer. So leaves decide, and paths explain.
    changes = _tree.differences(root, expected_leaves, jax.tree.leaves(actual))
    if changes:
        changes_by_path = _tree.differences(root, expected, actual)
        raise AssertionError(f"Compared with the reference, {_tree.some(changes_by_path or changes)}.")
    for (path, leaf), expected_leaf in zip(_tree.named_leaves(actual), expected_leaves, strict=True):
        values = _on_host(leaf)
        expected_values = _on_host(expected_leaf)
        if np.array_equal(values, expected_values) or (not tolerance and values.tobytes() == expected_values.tobytes()):
            continue
        gap = np.abs(values - expected_values).max(initial=0)
        scale = max(np.abs(expected_values).max(initial=0), _MIN_SCALE)
        if not gap <= tolerance * scale:  # A NaN fails too.
            raise AssertionError(f"{_tree.under(root, path)} is off by up to {gap:.3g}, in values up to {scale:.3g}.")


def _on_host(leaf: jax.typing.ArrayLike) -> np.ndarray:
    return _arrays.widen(distributed.to_host(_tree.bits(leaf)))
