"""Checks of what a user's step or hook returned."""

from typing import Any

from jaxloop._util import _tree


def pair(result: object, who: str, what: str) -> tuple[Any, Any]:
    """Returns `result` if it is a tuple of two. `who` names the function, and `what` the pair that it owes."""
    if not isinstance(result, tuple) or len(result) != 2:
        found = f"{len(result)} values" if type(result) is tuple else _tree.describe(result)
        raise TypeError(f"{who} must return `{what}`; it returned {found}.")
    return result
