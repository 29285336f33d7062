"""Lists the steps in a checkpoint directory, and ranks them."""

import math
from collections.abc import Mapping

from etils import epath

from jaxloop._util import _paths
from jaxloop.checkpoint import _orbax
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError


def list_steps(directory: epath.Path) -> list[int]:
    """Returns the steps whose save has finished, sorted."""
    if not directory.exists():
        return []
    if not _paths.is_local(directory):
        return sorted(_orbax.finished_steps(directory))
    return sorted(int(path.name) for path in directory.iterdir() if _is_step_name(path.name) and path.is_dir())


def _is_step_name(name: str) -> bool:
    """Whether a save could have written it; "007" is someone else's."""
    return name.isascii() and name.isdigit() and name == str(int(name))


def agreed_steps(directory: epath.Path) -> list[int]:
    """Lists the steps in every process, and raises unless all see the same."""
    first, *others = Coordinator().gather("listing checkpoints", list_steps(directory))
    for index, steps in enumerate(others, 1):
        if steps != first:
            raise CheckpointError(
                f"In {directory}, process 0 sees the steps {first}, but process {index} sees {steps}. "
                "Use a directory that all processes share."
            )
    return first


def best_of(metrics_by_step: Mapping[int, Mapping[str, float]], metric: str, mode: str) -> int | None:
    """Returns the earliest step with the best value. NaN is never the best."""
    sign = 1 if mode == "min" else -1
    candidates = []
    for step, metrics in metrics_by_step.items():
        value = metrics.get(metric, math.nan)
        if not math.isnan(value):
            candidates.append((sign * value, step))
    if not candidates:
        return None
    _, best_step = min(candidates)
    return best_step
