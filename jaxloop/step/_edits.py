"""Writes what actions did to a step's flat outputs back into the outputs as the step returned them."""

import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from jaxloop import metrics
from jaxloop.outputs import flatten_outputs, has_names
from jaxloop.step._weights import Nested
from jaxloop.types import Output


def apply(outputs: Nested, changes: Output, removed: Sequence[str]) -> Nested:
    """Returns `outputs` with these changes, which are by flat name. Only the dicts on their way are copied."""
    for name in removed:
        outputs = _with_entry(outputs, name, None)
    for name, value in changes.items():
        # Like the step's other scalars, it has `dtype` and `item`.
        entry = np.asarray(value)[()] if isinstance(value, numbers.Number) else value
        outputs = _with_entry(outputs, name, entry)
    return outputs


def _with_entry(group: Nested, name: str, value: object) -> Output:
    """Sets an entry, or removes it if `value` is None."""
    group = dict(group) if isinstance(group, Mapping) else flatten_outputs(group)
    keys = {str(key): key for key in group}
    if name not in keys:
        for text, key in keys.items():
            members = _members(group[key]) if name.startswith(f"{text}/") else None
            if members is not None:
                group[key] = _with_entry(members, name.removeprefix(f"{text}/"), value)
                return group
    key = keys.get(name, name)
    if value is None:
        group.pop(key, None)
    else:
        group[key] = value
    return group


def _members(value: Nested) -> Nested | None:
    """Returns the named values in an output, such as those that a `Confusion` computes; None if it has none."""
    if metrics.is_metric(value) and not has_names(value):
        value = value.compute()
    return value if has_names(value) else None
