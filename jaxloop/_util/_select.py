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
    matches = where.search if isinstance(where, re.Pattern) else where
    if not (matches is None or callable(matches)):
        raise TypeError(f"`where` must be a regular expression or a function of a path; got {where!r}.")
    chosen = [path for path in paths if matches is None or matches(path)]
    if not chosen:
        shown = getattr(where, "pattern", where)
        raise ValueError(f"`where={shown!r}` matches no parameter. There are: {_tree.some(paths, 40, ', ') or 'none'}.")
    return chosen
