"""What both loops are given: the batches, the loss and the schedules. Nothing here imports jaxloop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.differential import zoo

L2_SCALE = 0.05
AUX_SCALE = 0.1
EMA_DECAYS = {None: None, "constant": 0.7, "schedule": lambda updates: (1 + updates) / (4 + updates)}
STEP_SIZES = [1.0, 0.5]
LOSS_SCALE = 256.0
POISONED = zoo.ROWS[17, 1]


def rows_of(batch):
    return np.array(batch["x"] if isinstance(batch, dict) else batch, np.float32)


def prepared(x, is_poisoned):
    """Masks about a third of the rows, but never all. The poison spoils each batch that holds a certain row."""
    mask = x[..., 0] > -0.5
    mask[..., -1] = True
    return {"x": np.where(is_poisoned & (x == POISONED), np.nan, x), "mask": mask}


def rollout(weights, x):
    """Moves the rows by the weights, except for the two columns that decide the mask and the poison."""
    shift = sum(np.asarray(leaf).real.astype(np.float32).reshape(-1, zoo.WIDTH).mean(0) for leaf in weights)
    shift[:2] = 0
    return x + np.tanh(shift) / 2


def errors(y, x):
    return ((y - jnp.roll(x, 1, -1)) ** 2).mean(-1)


def sharpness_aware(objective, params, batch):
    grads, aux = jax.grad(objective, has_aux=True)(params, batch)
    worse = jax.tree.map(lambda weight, grad: weight + 0.1 * grad.conj(), params, grads)
    return jax.grad(objective, has_aux=True)(worse, batch)[0], aux


def optimizer(name, is_swept, step_size=1.0):
    inner = zoo.PRIVATE if name == "dpsgd" else zoo.OPTIMIZERS[name]
    return optax.chain(inner, optax.inject_hyperparams(optax.scale)(step_size)) if is_swept else inner


def ramp(index):
    return 8 if index < 3 else 12


def mix_weights(count):
    return {"near": count % 3, "far": 1 + count % 2}
