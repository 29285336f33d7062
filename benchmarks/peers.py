"""Keras 3 and REAX, on the same Linen model and first weights. They need the extra `peers`."""

import functools
import itertools
import os
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from contenders import OPTIMIZER, objective
from workloads import LOOP_STEPS


def with_keras(workload, batches):
    """Tries each input route with `steps_per_execution=100`, and one step a call, and returns the fastest.

    It is timed in two long epochs, which suit it best. `train(LOOP_STEPS, 1)` gives the loss of the first loop.
    """
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    pairs, size = [(batch["x"], batch["y"]) for batch in batches], workload.batch_size
    half, on_device = workload.steps // 2 // LOOP_STEPS * LOOP_STEPS, jax.device_put(pairs)
    x, y = (np.concatenate(column * (half // len(pairs))) for column in zip(*pairs, strict=True))
    routes = [
        lambda steps: {"x": x[: steps * size], "y": y[: steps * size], "batch_size": size},
        lambda steps: {"x": (pair for pair in itertools.cycle(pairs)), "steps_per_epoch": steps},
        lambda steps: {"x": (pair for pair in itertools.cycle(on_device)), "steps_per_epoch": steps},
    ]

    def trainer(steps_per_execution):
        layer = keras.layers.JaxLayer(
            lambda params, inputs: workload.model.apply({"params": params}, inputs), params=workload.params()
        )
        model = keras.Sequential([keras.Input(workload.shape), layer])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(
            keras.optimizers.Adam(1e-3, epsilon=1e-8),
            loss,
            metrics=["accuracy"],
            steps_per_execution=steps_per_execution,
        )
        model.optimizer.build(model.trainable_variables)
        first = [(variable, variable.numpy()) for variable in (*model.variables, *model.optimizer.variables)]

        def train(route, steps=half, epochs=2):
            for variable, value in first:
                variable.assign(value)
            return model.fit(**route(steps), epochs=epochs, shuffle=False, verbose=0).history["loss"]

        return train

    fused = trainer(100)
    candidates = [*(functools.partial(fused, route) for route in routes), functools.partial(trainer(1), routes[2])]
    return min(candidates, key=lambda train: min(timeit.repeat(train, number=1, repeat=2))), 2 * half


def with_reax(workload, batches):
    """Without a logger, checkpoints or a progress bar."""
    import reax

    gradient = jax.jit(jax.value_and_grad(functools.partial(objective, workload.model), has_aux=True))
    first, steps = workload.params(), min(workload.steps, 1000)
    arrays = tuple(np.concatenate([batch[name] for batch in batches] * (steps // len(batches))) for name in "xy")

    class Module(reax.Module):
        def configure_model(self, stage, batch):
            if self.parameters() is None:
                self.set_parameters(jax.tree.map(jnp.copy, first))

        def configure_optimizers(self):
            return OPTIMIZER, OPTIMIZER.init(self.parameters())

        def training_step(self, batch, index):
            (loss, _), grads = gradient(self.parameters(), dict(zip("xy", batch, strict=True)))
            self.losses.append(loss)
            return loss, grads

    def train():
        module = Module()
        module.losses = []
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        reax.Trainer(devices=1, **quiet).fit(module, reax.data.ArrayLoader(arrays, workload.batch_size), max_epochs=1)
        return np.reshape(jax.device_get(module.losses), (-1, LOOP_STEPS)).mean(1)

    return train, steps
