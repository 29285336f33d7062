"""The loop that a user would write without jaxloop. It shares no code with it."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.differential.zoo import OVERWRITTEN

L2_SCALE = 0.05
EMA_DECAY = 0.7


@dataclasses.dataclass
class Result:
    weights: list
    opt_state: object
    variables: object
    ema: list
    losses: list
    rows: list


def row_losses(y, aux, x):
    return ((y - jnp.roll(x, 1, -1)) ** 2).mean(-1) + 0.1 * aux


def batches_of(loader):
    for epoch in itertools.count():
        for part in (loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        for batch in loader() if callable(loader) else loader:
            yield np.array(batch["x"] if isinstance(batch, dict) else batch, np.float32)


def train(model, optimizer, loader, steps, *, frozen, factors, l2, precision):
    """`frozen` is a regular expression or None. `factors` has LoRA's first `(a, b)` by the index of their weight."""
    params, variables, apply = model.plain()
    named, structure = jax.tree.flatten_with_path(params)
    first = [leaf for _, leaf in named]
    if factors:
        trained = dict(factors)
    else:
        is_frozen = [frozen and re.search(frozen, jax.tree_util.keystr(path)) for path, _ in named]
        trained = {i: leaf for i, leaf in enumerate(first) if not is_frozen[i]}
    if precision:
        trained = jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, "float32")), trained)

    def weights_of(trained):
        if factors:
            return [w + trained[i][0] @ trained[i][1] if i in trained else w for i, w in enumerate(first)]
        return [trained.get(i, weight).astype(weight.dtype) for i, weight in enumerate(first)]

    def objective(trained, scales, variables, x):
        weights = weights_of(trained)
        y, aux, variables = apply(structure.unflatten(weights), {**variables, **scales} if scales else variables, x)
        loss = row_losses(y, aux, x).mean()
        penalty = sum(L2_SCALE / 2 * (abs(weight).astype(float) ** 2).sum() for weight in weights) if l2 else 0
        return loss + penalty, (loss, variables)

    @jax.jit
    def update(trained, opt_state, variables, x):
        scales = {OVERWRITTEN: variables[OVERWRITTEN]} if type(variables) is dict and OVERWRITTEN in variables else {}
        differentiate = jax.value_and_grad(objective, (0, 1), has_aux=True)
        (value, (loss, variables)), (grads, scales) = differentiate(trained, scales, variables, x)
        grads = jax.tree.map(jnp.conj, grads)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(grads, opt_state, trained, value=value)
        return optax.apply_updates(trained, updates), opt_state, {**variables, **scales} if scales else variables, loss

    opt_state = optimizer.init(trained)
    ema = [np.asarray(leaf).astype(np.complex128) for leaf in jax.tree.leaves(trained)]
    losses, rows = [], []
    for x in itertools.islice(batches_of(loader), steps):
        trained, opt_state, variables, loss = update(trained, opt_state, variables, x)
        if not isinstance(optimizer, optax.MultiSteps) or opt_state.mini_step == 0:
            pairs = zip(ema, jax.tree.leaves(trained), strict=True)
            ema = [EMA_DECAY * mean + (1 - EMA_DECAY) * np.asarray(now).astype(np.complex128) for mean, now in pairs]
        losses.append(float(loss))
        rows.append(len(x))
    return Result(weights_of(trained), opt_state, variables, ema, losses, rows)
