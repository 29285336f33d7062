"""Picks parameters by their paths."""

import re
from collections.abc import Callable, Iterable

from jaxloop._util import _tree

Where = str | re.Pattern[str] | Callable[[str], bool] | None
"""A regular expression that is searched in a path such as `"Dense_1/kernel"`, a predicate on it, or None for all."""


def select(where: Where, paths: Iterable[str]) -> list[str]:
    """Returns the paths that match. Matching none is an error."""
    paths = list(paths)
    if isinstance(where, str):
        try:
            where = re.compile(where)
        except re.error as error:
            raise ValueError(f"`where` must be a regular expression; {where!r} is not: {error}.") from None
    if where is None:
        chosen = paths
    elif isinstance(where, re.Pattern):
        chosen = [path for path in paths if where.search(path)]
    elif callable(where):
        chosen = [path for path in paths if where(path)]
    else:
        raise TypeError(f"`where` must be a regular expression or a function of a path; got {where!r}.")
    if not chosen:
        shown = getattr(where, "pattern", where)
        available = _tree.some(paths, 40, ", ") or "none"
        raise ValueError(f"`where={shown!r}` matches no parameter. There are: {available}.")
    return chosen
