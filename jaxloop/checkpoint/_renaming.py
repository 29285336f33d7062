"""The `rename` of warm starts, imports and exports."""

import re
from collections.abc import Callable, Collection, Mapping

from jaxloop._util import _tree

Rename = Mapping[str, str | None] | Callable[[str], str | None]
"""A function from a name to the new one, or a dict from regular expressions to their replacements. None drops it."""


def renamer(rename: Rename | None, names: Collection[str], holder: str) -> Callable[[str], str | None]:
    """Returns a function that applies the first rule that matches. A rule that matches none of `names` is an error."""
    if callable(rename):
        return rename
    rules = dict(rename or {})
    for pattern in rules:
        if not any(re.search(pattern, name) for name in names):
            listed = _tree.some(names, 40, ", ")
            raise ValueError(f"`rename` has {pattern!r}, which matches nothing in {holder}. It has: {listed}.")

    def new_name(name: str) -> str | None:
        for pattern, replacement in rules.items():
            if re.search(pattern, name):
                return None if replacement is None else re.sub(pattern, replacement, name)
        return name

    return new_name


def new_names(rename: Rename | None, names: Collection[str], holder: str) -> dict[str, str]:
    """Returns the new name of each that is not dropped. Two that get the same one are an error."""
    new_name = renamer(rename, names, holder)
    old_by_new: dict[str, str] = {}
    for name in names:
        new = new_name(name)
        if new is not None and old_by_new.setdefault(new, name) != name:
            raise ValueError(f"`rename` sends both {old_by_new[new]} and {name} to {new}.")
    return {name: new for new, name in old_by_new.items()}
