"""Compares a run that is cut with one that is not."""

import pathlib
import tempfile
from collections.abc import Callable, Sequence

from jaxloop import checkpoint
from jaxloop._util import _checks
from jaxloop.outputs import Outputs
from jaxloop.testing._compare import assert_close, stage
from jaxloop.types import State


def check_resume(
    fit: Callable[[pathlib.Path, int], State], *, total_steps: int = 20, cuts: Sequence[int] | None = None
) -> None:
    """Checks that a run which is ended early, and started again, ends bit-equal to one that was not.

    Args:
        fit: `fit(directory, total_steps)` makes all of its parts anew, trains with its checkpoints in `directory`, and
            returns the last state. Nothing but the limit may depend on `total_steps`, so give a schedule a constant.
        total_steps: The length of the whole run. Let it span an epoch's end.
        cuts: The steps at which to end it early; by default the first, and after a third and a half. The end of a run
            is also the end of a loop, and is evaluated: if training depends on that, cut only at the ends of loops.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> def fit(directory, total_steps):
        ...     loop = jl.TrainLoop(jl.FunctionStep(lambda total, x: (total / 2 + x.sum(), None)))
        ...     data = jl.data.ArrayLoader(np.arange(9.0), 2, shuffle=True, repeat=True)
        ...     return jl.OuterLoop(loop, [], jl.CheckpointSpec(directory))(0.0, data, total_steps)[0]
        >>> jl.testing.check_resume(fit)
    """
    total_steps = _checks.integer("total_steps", total_steps, minimum=2)
    if cuts is None:
        cuts = sorted({1, total_steps // 3 + 1, total_steps // 2} - {total_steps})
    if not cuts or not all(0 < cut < total_steps for cut in cuts):
        raise ValueError(f"`cuts` must be steps from 1 to {total_steps - 1}; got {cuts}.")
    with tempfile.TemporaryDirectory() as temporary:
        root = pathlib.Path(temporary)
        expected = fit(root / "straight", total_steps)
        if expected is None or (type(expected) is tuple and isinstance(expected[-1], Outputs)):
            raise TypeError("`fit` must return the last state, and nothing else.")
        with stage("run", "repeating itself, even without a restart"):
            assert_close("state", fit(root / "again", total_steps), expected, tolerance=0)
        for cut in cuts:
            directory = root / f"cut_at_{cut}"
            with stage("run", f"resuming from step {cut}"):
                fit(directory, cut)
                saved = [path for path in directory.rglob(str(cut)) if path.is_dir()]
                if not saved:
                    raise AssertionError("`fit` left no checkpoint of that step in the directory that it was given.")
                assert_close("state", fit(directory, total_steps), expected, tolerance=0)
                if not any(step > cut for path in saved for step in checkpoint.steps(path.parent)):
                    raise AssertionError("`fit` did not go on in the same checkpoint directory.")
