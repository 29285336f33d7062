"""Bare train and eval functions over a state of your own, run by epochs. No model library or optimizer is needed.

    python examples/plain_functions.py

It prints a line for each epoch, and ends with:

    epoch 10: train loss 0.1847, test accuracy 0.9526
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from sklearn import datasets

import jaxloop as jl

LEARNING_RATE = 0.1
MOMENTUM = 0.9


class State(NamedTuple):
    weights: jax.Array
    velocity: jax.Array


def score(weights, batch):
    logits = batch["x"] @ weights
    log_probs = jax.nn.log_softmax(logits)
    loss = -jnp.take_along_axis(log_probs, batch["y"][:, None], axis=1).mean()
    accuracy = (logits.argmax(-1) == batch["y"]).mean()
    return loss, {"loss": loss, "accuracy": accuracy}


def train(state, batch):
    grads, outputs = jax.grad(score, has_aux=True)(state.weights, batch)
    velocity = MOMENTUM * state.velocity + grads
    weights = state.weights - LEARNING_RATE * velocity
    return State(weights, velocity), outputs


def evaluate(state, batch):
    _, outputs = score(state.weights, batch)
    return outputs


def main():
    images, labels = datasets.load_digits(return_X_y=True)
    digits = {"x": images / 16, "y": labels}
    train_set, test_set = jl.data.random_split(jax.random.key(0), digits, sizes=[0.8, 0.2])
    train_loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True)
    test_loader = jl.data.ArrayLoader(test_set, batch_size=100)
    train_loop = jl.TrainLoop(jl.FunctionStep(train))
    test_loop = jl.EvalLoop(jl.FunctionStep(evaluate, train=False))

    state = State(weights=jnp.zeros((64, 10)), velocity=jnp.zeros((64, 10)))
    for epoch in range(1, 11):
        state, train_outputs = train_loop(state, train_loader)
        _, test_outputs = test_loop(state, test_loader)
        train_loss = train_outputs.summary()["loss"]
        test_accuracy = test_outputs.summary()["accuracy"]
        print(f"epoch {epoch}: train loss {train_loss:.4f}, test accuracy {test_accuracy:.4f}")


if __name__ == "__main__":
    main()
