"""Which batches a run leaves out, after all its rollbacks."""

import collections
from collections.abc import Sequence

from jaxloop.types import Repair


def gaps_of(repairs: Sequence[Repair]) -> dict[int, int]:
    """Returns how many batches are left out after each step. A repair moves the later gaps to earlier steps.

    After one batch at step 10, that is `{9: 1}`. After two more at step 5, it is `{4: 2, 7: 1}`.
    """
    gaps: dict[int, int] = {}
    for repair in repairs:
        last_good = repair.step - 1
        moved = collections.Counter({last_good: repair.skip_batches})
        for step, count in gaps.items():
            moved[step if step <= last_good else max(last_good, step - repair.skip_batches)] += count
        gaps = {step: count for step, count in moved.items() if count}
    return gaps
