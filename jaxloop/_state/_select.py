"""Picks parameters by their paths."""

import re
from collections.abc import Callable, Iterable, Sequence

from jaxloop._util import _checks, _tree

Where = str | re.Pattern[str] | Sequence[str] | Callable[[str], bool] | None
"""A regular expression that is searched in a path such as `"Dense_1/kernel"`, a list of such, a predicate on the
path, or None for all."""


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
    elif _checks.is_sequence(where):
        by_any = {path for pattern in where for path in select(pattern, paths)}
        chosen = [path for path in paths if path in by_any]
    elif callable(where):
        chosen = [path for path in paths if where(path)]
    else:
        raise TypeError(f"`where` must be a regular expression, a list of them or a function of a path; got {where!r}.")
    if not chosen:
        shown = getattr(where, "pattern", where)
        available = _tree.some(paths, 40, ", ") or "none"
        raise ValueError(f"`where={shown!r}` matches no parameter. There are: {available}.")
    return chosen
