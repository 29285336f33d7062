"""Says how to change a function that was written for `jax.pmap`."""

import inspect
import sysconfig
import traceback

_ADVICE = (
    "Here the function sees the whole batch, and a `DataParallelPartitioner()` given to the step splits that among the "
    "devices, so a mean over the batch, and its gradient, already cover all of them."
)
_NO_REPLICAS = "Pass the state without `replicate`, and batches without `shard`."


def explain_unbound_axis(error: NameError) -> None:
    """Raises an error that names the user's line, if this one is JAX's about an `axis_name`."""
    if "unbound axis name" not in str(error).lower():
        return
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(sysconfig.get_path("purelib"))] or frames
    raise NameError(
        f"The step uses an `axis_name`, as under `jax.pmap`, at {own[-1].filename}:{own[-1].lineno} "
        f"(`{own[-1].line}`). {_ADVICE} Remove that `pmean` or `psum`, or that layer's `axis_name`. {_NO_REPLICAS} "
        "To keep your own `pmap` or `shard_map`, call `step.run` inside it, and give the `Step` that `axis_name`."
    ) from error


def note_if_pmapped(fn: object, error: Exception) -> None:
    if inspect.isfunction(fn) and hasattr(fn, "lower"):
        error.add_note(f"`fn` seems to be under `jax.pmap`. Pass the function itself. {_ADVICE} {_NO_REPLICAS}")
