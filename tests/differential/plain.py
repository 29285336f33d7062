"""The loop that a user would write without jaxloop. It shares no code with it."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.differential import task, zoo
from tests.differential.zoo import OVERWRITTEN


@dataclasses.dataclass
class Result:
    """`history` has `(loss, its weight in a mean, rows)` for each step, or None for one that was skipped."""

    weights: list
    opt_state: object
    variables: object
    ema: list
    history: list


def batches_of(loader):
    for epoch in itertools.count():
        for part in (loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield from map(task.rows_of, loader() if callable(loader) else loader)


def weights_of(first, trained):
    """`trained` has, by the index of a weight, its new value or LoRA's `(a, b)`."""

    def now(weight, new):
        return weight + new[0] @ new[1] if isinstance(new, tuple) else new.astype(weight.dtype)

    return [now(weight, trained.get(i, weight)) for i, weight in enumerate(first)]


@functools.cache
def start_of(model, member):
    return zoo.MODELS[model].plain(zoo.KEY if member is None else jax.random.fold_in(zoo.KEY, member))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def gradient(apply, structure, l2, is_sharpness_aware, first, trained, scale, variables, x, row_weights):
    """Returns the gradient, the objective, the loss without and with its auxiliary part, and the new variables."""
    scales = {OVERWRITTEN: variables[OVERWRITTEN]} if type(variables) is dict and OVERWRITTEN in variables else {}

    def objective(inputs, x):
        weights = weights_of(first, inputs[0])
        given = {**variables, **inputs[1]} if scales else variables
        y, aux, updated = apply(structure.unflatten(weights), given, x)
        error = (task.errors(y, x) * row_weights).sum()
        loss = error + task.AUX_SCALE * aux
        penalty = sum(task.L2_SCALE / 2 * (abs(weight).astype(float) ** 2).sum() for weight in weights) if l2 else 0
        return (loss + penalty) * scale, (loss + penalty, (error, loss), updated)

    if is_sharpness_aware:
        scale = 1  # A `gradient_fn` sees the true loss.
        (grads, scales), (value, losses, updated) = task.sharpness_aware(objective, (trained, scales), x)
    else:
        (grads, scales), (value, losses, updated) = jax.grad(objective, has_aux=True)((trained, scales), x)
    grads = jax.tree.map(lambda grad: (grad.conj() / scale).astype(grad.dtype), grads)
    return grads, value, losses, {**updated, **scales} if scales else updated


def gradient_of_batch(draw, first, trained, scale, variables, x, mask):
    """Cuts the batch only where the manual says that microbatches show: in a model's state, and in a `gradient_fn`."""
    params, _, apply = start_of(draw.model, None)
    of_rows = functools.partial(
        gradient, apply, jax.tree.structure(params), draw.l2, draw.gradient_fn, first, trained, scale
    )
    count = draw.microbatches if zoo.MODELS[draw.model].has_state or draw.gradient_fn else 1
    updated, results, shares = variables, [], []
    for rows in np.array_split(np.arange(len(x)), min(count, len(x))):
        shares.append(len(rows) / len(x))
        *result, updated = of_rows(updated, x[rows], mask[rows] / mask.sum() / shares[-1])
        results.append(result)

    def average(*leaves):
        return np.average(widened(leaves), 0, shares).astype(leaves[0].dtype)

    grads, value, (error, loss) = jax.tree.map(average, *results)
    if draw.private:
        each = [of_rows(variables, x[i : i + 1], mask[i : i + 1])[0] for i in range(len(x))]
        if draw.mask == "ratio":  # A masked row has no loss of its own: that is 0 / 0.
            each = [row if counts else jax.tree.map(np.zeros_like, row) for row, counts in zip(each, mask, strict=True)]
        grads = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    return grads, value, error if draw.mask == "Mean" else loss, updated


def widened(tree):
    arrays = map(np.asarray, jax.tree.leaves(tree))
    return [array.astype(np.complex128 if np.iscomplexobj(array) else np.float64) for array in arrays]


@functools.cache
def updater(optimizer, sweep):
    """The step size of a sweep's member is in the optimizer's state."""
    inner = optax.with_extra_args_support(task.optimizer(optimizer, sweep))

    @jax.jit
    def update(grads, opt_state, trained, value):
        updates, opt_state = inner.update(grads, opt_state, trained, value=value)
        return optax.apply_updates(trained, updates), opt_state

    return update


def first_trained(draw, params, factors):
    named = jax.tree.leaves_with_path(params)
    trained = dict(factors or enumerate(leaf for _, leaf in named))
    if draw.frozen:
        is_frozen = [re.search(zoo.MODELS[draw.model].first_layer, jax.tree_util.keystr(path)) for path, _ in named]
        trained = {i: value for i, value in trained.items() if not is_frozen[i]}
    if draw.precision:
        return jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, "float32")), trained)
    return trained


def train(draw, loader, member, factors):
    """`member` is None outside a sweep. `factors` has LoRA's first `(a, b)` by the index of their weight."""
    params, variables, _ = start_of(draw.model, member)
    first = jax.tree.leaves(params)
    trained = first_trained(draw, params, factors)
    opt_state = task.optimizer(draw.optimizer, draw.sweep, task.STEP_SIZES[member or 0]).init(trained)
    ema, decay = widened(trained), task.EMA_DECAYS[draw.ema or "constant"]
    steps_per_update = zoo.ACCUMULATED if draw.optimizer == "multi_steps" else 1
    batches, history, good_steps = batches_of(loader), [], 0

    for step in range(draw.steps):
        if draw.mix == "adaptive" and step and step % draw.loop_steps == 0:
            loader.set_weights(task.mix_weights(step))
        if not draw.rollouts:
            rows = next(batches)
        elif step % draw.loop_steps == 0:
            rows = task.rollout(weights_of(first, trained), next(batches))
        batch = task.prepared(rows, draw.skip)
        mask = batch["mask"].astype(np.float32) if draw.mask else np.ones(len(rows), np.float32)

        scale = task.LOSS_SCALE / 2 ** history.count(None) if draw.precision == "float16" else 1.0
        grads, value, loss, updated = gradient_of_batch(draw, first, trained, scale, variables, batch["x"], mask)
        if draw.skip and not all(np.isfinite(leaf).all() for leaf in widened((value, grads))):
            history.append(None)
            continue
        variables = updated
        trained, opt_state = updater(draw.optimizer, draw.sweep)(grads, opt_state, trained, value)
        history.append((float(loss), mask.sum() if draw.mask == "Mean" else len(rows), len(rows)))

        good_steps += 1
        if good_steps % steps_per_update == 0:
            rate = decay(good_steps // steps_per_update - 1) if callable(decay) else decay
            ema = [rate * mean + (1 - rate) * now for mean, now in zip(ema, widened(trained), strict=True)]
    return Result(weights_of(first, trained), opt_state, variables, ema, history)
