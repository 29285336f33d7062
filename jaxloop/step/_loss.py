"""Reads what a `loss_fn` returned."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop._util import _tree
from jaxloop.outputs import flatten_outputs, has_names
from jaxloop.step._weights import ArrayMean
from jaxloop.types import MetricWithMetadata, Output

# Not a name that `loss_fn` can give an output, which might be "penalty" too.
PENALTY = "\0penalty"


def outputs_of(result: Any, train: bool, has_loss_fn: bool) -> Output:
    """Returns the loss and the metrics by name. Arrays become means that remember their size."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    loss, extra = result if is_pair else (result, None)
    if not train and has_loss_fn and has_names(loss) and not is_pair:
        loss, extra = None, loss  # Predicting needs no loss.
    needs_loss = train or extra is None
    if not (_is_loss(loss, train) or (loss is None and not needs_loss)) or not (extra is None or has_names(extra)):
        found = f"({', '.join(map(_tree.describe, result))})" if type(result) is tuple else _tree.describe(result)
        rule = (
            "the loss (a float scalar or array, a `metrics.Mean` or a `metrics.Sum`) or `(loss, metrics)` with "
            "a dict of metrics"
        )
        if has_loss_fn:
            raise TypeError(f"`loss_fn` must return {rule}; it returned {found}.")
        raise TypeError(f"Without a `loss_fn`, `model(batch)` must be {rule}; it is {found}. Pass a `loss_fn`.")
    if not has_loss_fn and _tree.is_array(loss) and loss.ndim > 1 and loss.shape[-1] > 1:
        raise TypeError(
            f"Without a `loss_fn`, `model(batch)` is taken for the loss, but {_tree.describe(loss)} looks like "
            "predictions. Pass a `loss_fn`; if these are losses, `lambda model, batch, ctx: model(batch)`."
        )
    named = flatten_outputs(extra)
    if "loss" in named and loss is not None:
        raise ValueError('`loss_fn` returned a metric named "loss", which is the name of the loss. Rename it.')
    named = named if loss is None else {"loss": loss, **named}
    return {name: _averaged(name, value) for name, value in named.items()}


def objective(loss: Any) -> jax.Array:
    """Returns the scalar to differentiate. A batch that is wholly masked gives zero."""
    if isinstance(loss, metrics.Mean):
        return jnp.where(loss.weight != 0, loss.total / jnp.where(loss.weight != 0, loss.weight, 1), 0.0)
    return loss.total if isinstance(loss, metrics.Sum) else loss


def _is_loss(loss: Any, train: bool) -> bool:
    if isinstance(loss, metrics.Mean | metrics.Sum):
        return not train or _is_loss(loss.total, train)
    if _tree.is_array(loss) or isinstance(loss, int | float):
        return not train or bool(jnp.issubdtype(jnp.result_type(loss), jnp.floating))
    return not train and metrics.is_metric(loss)


def _averaged(name: str, value: Any) -> Any:
    if metrics.is_metric(value) or isinstance(value, MetricWithMetadata):
        return value
    if not (_tree.is_array(value) or isinstance(value, int | float)):
        raise TypeError(
            f"The metric {name!r} is {_tree.describe(value)}, but it must be a number, an array or a metric."
        )
    return ArrayMean(value) if jnp.ndim(value) else jnp.asarray(value)


def with_own(outputs: Output, own: Output) -> Output:
    """Adds the outputs that the step makes itself."""
    outputs = dict(outputs)
    own = {"penalty": outputs.pop(PENALTY), **own} if PENALTY in outputs else own
    if clashes := sorted(own.keys() & outputs.keys() - {"learning_rate"}):
        raise ValueError(
            f"`loss_fn` returned a metric named {clashes[0]!r}, which this step reports itself. Rename it."
        )
    return {**own, **outputs}
