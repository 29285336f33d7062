"""Reads what a `loss_fn` returned."""

import collections
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop import metrics
from jaxloop._util import _tree
from jaxloop.outputs import flatten_outputs, has_names
from jaxloop.step._weights import ArrayMean
from jaxloop.types import MetricWithMetadata, Output

# The output "loss" of a train step.
Loss: TypeAlias = jax.Array | metrics.Mean | metrics.Sum

# The key of the model's penalties. No `loss_fn` can use it, whereas one may well have an output "penalty".
PENALTY = "\0penalty"
# Likewise, what goes before the name of a loss from `ctx.add_loss`.
_ADDED = "\0added/"


def outputs_of(result: object, train: bool, has_loss_fn: bool) -> Output:
    """Returns the loss and the metrics by name. Arrays become means that remember their size."""
    loss, others = _loss_and_metrics(result, may_lack_loss=has_loss_fn and not train)
    is_only_metrics = loss is None and others is not None and not train
    if not (is_only_metrics or _is_loss(loss, train)) or not (others is None or has_names(others)):
        raise _wrong_result(result, has_loss_fn)
    if not has_loss_fn and _tree.is_array(loss) and loss.ndim > 1:
        raise TypeError(
            f"Without a `loss_fn`, `model(batch)` is taken for the loss, but {_tree.describe(loss)} looks like "
            "predictions. Pass a `loss_fn`; if these are losses, `lambda model, batch, ctx: model(batch)`."
        )
    named = flatten_outputs(others)
    if loss is not None:
        if "loss" in named:
            raise ValueError('`loss_fn` returned a metric named "loss", which is the name of the loss. Rename it.')
        named = {"loss": loss, **named}
    return {name: _as_output(name, value) for name, value in named.items()}


def added_outputs(added: list[tuple[str, Any]]) -> Output:
    """Returns the losses from `ctx.add_loss`. Several of one name are numbered, until `with_step_outputs`."""
    outputs = {}
    for index, (name, value) in enumerate(added):
        if not (isinstance(name, str) and name and name != "loss"):
            raise ValueError(f'`ctx.add_loss` needs a name other than "loss", such as "z_loss"; got {name!r:.60}.')
        if not _is_loss(value, train=True):
            raise TypeError(
                f"The loss {name!r} is {_tree.describe(value)}, but it must be a float scalar or array, a "
                "`metrics.Mean` or a `metrics.Sum`."
            )
        outputs[f"{_ADDED}{index}/{name}"] = _as_output(name, value)
    return outputs


def _added_keys(outputs: Output) -> list[str]:
    return [key for key in outputs if key.startswith(_ADDED)]


def is_in_objective(key: str) -> bool:
    return key in ("loss", PENALTY) or key.startswith(_ADDED)


def objective(outputs: Output) -> jax.Array:
    """Returns the scalar to differentiate: all losses and the penalties."""
    total = _value_of(outputs["loss"])
    for key in _added_keys(outputs):
        total += _value_of(outputs[key])
    return total + outputs[PENALTY] if PENALTY in outputs else total


def _value_of(loss: Loss) -> jax.Array:
    """A loss that is wholly masked is zero."""
    if isinstance(loss, metrics.Mean):
        return jnp.where(loss.weight != 0, loss.total / _nonzero(loss.weight), 0.0)
    return loss.total if isinstance(loss, metrics.Sum) else loss


def _sum_of(losses: list[Loss]) -> Loss:
    """Returns several losses of one name, such as those of all layers, as one. It has the weight of the first."""
    first = losses[0]
    if len(losses) == 1:
        return first
    total = functools.reduce(jnp.add, map(_value_of, losses))
    if isinstance(first, metrics.Mean):
        return metrics.Mean.from_fields(total=total * first.weight, weight=first.weight)
    return metrics.Sum(total) if isinstance(first, metrics.Sum) else total


def _nonzero(weight: jax.Array) -> jax.Array:
    """Returns the weight as a divisor: one in place of zero."""
    return jnp.where(weight != 0, weight, 1)


def with_step_outputs(outputs: Output, of_step: Output) -> Output:
    """Adds the outputs that the step makes itself to those of `loss_fn`."""
    outputs = dict(outputs)
    if PENALTY in outputs:
        of_step = {"penalty": outputs.pop(PENALTY), **of_step}
    added = collections.defaultdict(list)
    for key in _added_keys(outputs):
        added[key.split("/", 2)[2]].append(outputs.pop(key))
    of_step = {**of_step, **{name: _sum_of(losses) for name, losses in added.items()}}
    # A user who reports the learning rate knows best which one is meant.
    clashes = sorted((of_step.keys() & outputs.keys()) - {"learning_rate"})
    if clashes:
        raise ValueError(
            f"`loss_fn` returned a metric named {clashes[0]!r}, which this step reports itself. Rename it."
        )
    return {**of_step, **outputs}


def _loss_and_metrics(result: object, may_lack_loss: bool) -> tuple[Any, Any]:
    if isinstance(result, tuple) and len(result) == 2:
        return result
    if may_lack_loss and has_names(result):
        return None, result
    return result, None


def _is_loss(loss: Any, train: bool) -> bool:
    is_number = _tree.is_array(loss) or isinstance(loss, int | float)
    if not train:
        return is_number or metrics.is_metric(loss)
    if isinstance(loss, metrics.Mean | metrics.Sum):
        return _is_loss(loss.total, train)
    return is_number and bool(jnp.issubdtype(jnp.result_type(loss), jnp.floating))


def _wrong_result(result: object, has_loss_fn: bool) -> TypeError:
    found = f"({', '.join(map(_tree.describe, result))})" if type(result) is tuple else _tree.describe(result)
    rule = (
        "the loss (a float scalar or array, a `metrics.Mean` or a `metrics.Sum`) or `(loss, metrics)` with "
        "a dict of metrics"
    )
    if has_loss_fn:
        return TypeError(f"`loss_fn` must return {rule}; it returned {found}.")
    return TypeError(f"Without a `loss_fn`, `model(batch)` must be {rule}; it is {found}. Pass a `loss_fn`.")


def _as_output(name: str, value: Any) -> object:
    if metrics.is_metric(value) or isinstance(value, MetricWithMetadata):
        return value
    if not (_tree.is_array(value) or isinstance(value, int | float)):
        raise TypeError(
            f"The metric {name!r} is {_tree.describe(value)}, but it must be a number, an array or a metric."
        )
    return ArrayMean(value) if jnp.ndim(value) else jnp.asarray(value)
