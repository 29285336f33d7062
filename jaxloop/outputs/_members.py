"""Names for the values of a population's members."""

from collections.abc import Mapping

import numpy as np

from jaxloop.outputs._values import Value


def by_member(values: Mapping[str, Value], num_members: int | None) -> dict[str, Value]:
    """Turns each vector of a `VmapStep` into scalars: `"loss"` for the median, and `"loss/member_0"` and so on.

    The median leaves out members that are NaN.

    Args:
        values: A summary.
        num_members: The `num_members` of its outputs. With None, nothing changes.
    """
    scalars = {}
    for name, value in values.items():
        if num_members is None or np.shape(value) != (num_members,):
            scalars[name] = value
            continue
        known = value[value == value]
        scalars[name] = float(np.median(known)) if known.size else np.nan
        scalars.update({f"{name}/member_{index}": each for index, each in enumerate(value.tolist())})
    return scalars
