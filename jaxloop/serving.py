"""Writes a trained model to a file that runs with JAX alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxloop import distributed, models
from jaxloop._jaxpr import _rewrite
from jaxloop._state import _batches
from jaxloop._storage import _files, _paths
from jaxloop._util import _arrays, _checks, _extras, _tree
from jaxloop.step import Step
from jaxloop.types import Batch, Context, TrainState

__all__ = ["export"]

# The file format has 32-bit offsets.
_MOST_BYTES = 2**31 - 2**26
_FORWARD = "Say how to call it, as with `forward=lambda model, x, ctx: model(x, train=False)`."


def export(
    path: _paths.PathLike,
    step: Step,
    state: TrainState,
    example: Batch,
    forward: Callable[[Any, Batch, Context], Any] | None = None,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> None:
    """Writes the model's forward function with `jax.export`: with its weights and its state, for any number of rows.

    Load it with `jax.export.deserialize(bytearray(content)).call`. Writing and loading need the package flatbuffers,
    which the extra `export` installs. With several processes, all must call this.

    JAX promises that the file opens in its releases of the next six months.

    Args:
        path: The file to write.
        step: A step with that model. One with `use_ema=True` exports the averaged weights.
        state: The trained state. Its weights may take up to 2 GB.
        example: An input: an array, or dicts, lists and tuples of arrays. Their first axis becomes symbolic.
        forward: `(model, inputs, ctx) -> predictions`, as a `loss_fn` is called in evaluation. By default,
            `model(inputs)`, which is refused if it draws random numbers, as active dropout does.
        platforms: Where the file can run.

    Example:
        >>> import pathlib, flax.linen as nn, jax, numpy as np
        >>> import jaxloop as jl
        >>> step = jl.Step(jax.random.key(0), nn.Dense(2), loss_fn=lambda model, x, ctx: model(x) ** 2)
        >>> jl.serving.export("model.jax", step, step.initialize_model((1, 3)), np.ones((1, 3)))
        >>> predict = jax.export.deserialize(bytearray(pathlib.Path("model.jax").read_bytes())).call
        >>> predict(np.ones((5, 3), np.float32)).shape
        (5, 2)
    """
    _extras.require("flatbuffers", "export", "`serving.export`")
    if not isinstance(step, Step):
        raise TypeError(
            f"`step` must be a `Step`; got a {type(step).__name__}. Of a `MultiStep` or a `VmapStep`, pass one of the "
            "steps in it, with that one's state."
        )
    platforms = _checks.listed("platforms", platforms)
    target = _paths.resolve("path", path)
    size = _arrays.bytes_of((state.params, state.batch_stats, state.model_state))
    if size > _MOST_BYTES:
        raise ValueError(f"The model has {size / 1e9:.1f} GB, and the limit is 2. Use `checkpoint.export_weights`.")
    variables = models.Variables(step.eval_params(state), state.batch_stats, state.model_state)
    variables, count = jax.tree.map(_on_one_device, (variables, state.step))
    adapter = models.as_model(step.model)

    def predict(inputs: Batch) -> Any:
        def use(model: Any, ctx: Context) -> Any:
            return model(inputs) if forward is None else forward(model, inputs, ctx)

        key = jax.random.key(0)
        ctx = Context(key=key, rngs={"params": key, "dropout": key}, train=False, step=count)
        return adapter.apply(variables, ctx, use)[0]

    (rows,) = jax.export.symbolic_shape("rows")

    def with_any_rows(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]) if leaf.ndim else (), leaf.dtype)

    with jax.set_mesh(None):
        inputs = jax.tree.map(with_any_rows, _batches.as_arrays(example))
        if forward is None:
            _check_plain_call(predict, _batches.as_arrays(example))
        try:
            exported = jax.export.export(jax.jit(predict), platforms=platforms)(inputs)
        except TypeError as error:
            if "_DimExpr" in str(error):
                error.add_note("The number of rows is symbolic here. Write `x.shape[0]` in place of `len(x)`.")
            raise
    if distributed.is_main():
        _files.make_directory(target.parent)
        _files.write(target, bytes(exported.serialize()))


def _check_plain_call(predict: Callable[[Batch], Any], example: Batch) -> None:
    try:
        traced = jax.make_jaxpr(predict)(example)
    except Exception as error:
        error.add_note(f"The export called the model with the example alone. {_FORWARD}")
        raise
    if _rewrite.contains(traced, ["random_bits"]):
        raise ValueError(f"`model(inputs)` draws random numbers, as dropout does in train mode. {_FORWARD}")


def _on_one_device(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    bits = jax.device_put(distributed.to_host(_tree.bits(leaf)))
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf)) if _tree.is_key(leaf) else bits
