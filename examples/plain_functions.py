"""Bare train and eval functions over a state of your own, run by epochs.

python examples/plain_functions.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from sklearn import datasets

import jaxloop as jl


class State(NamedTuple):
    weights: jax.Array
    velocity: jax.Array


def score(weights, batch):
    logits = batch["x"] @ weights
    loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["y"][:, None], 1).mean()
    return loss, {"loss": loss, "accuracy": (logits.argmax(-1) == batch["y"]).mean()}


def train(state, batch):
    grads, outputs = jax.grad(score, has_aux=True)(state.weights, batch)
    velocity = 0.9 * state.velocity + grads
    return State(state.weights - 0.1 * velocity, velocity), outputs


def evaluate(state, batch):
    _, outputs = score(state.weights, batch)
    return outputs


def main():
    x, y = datasets.load_digits(return_X_y=True)
    train_data, test_data = jl.data.random_split(jax.random.key(0), {"x": x / 16, "y": y}, [0.8, 0.2])
    train_loader = jl.data.ArrayLoader(train_data, 64, shuffle=True)
    test_loader = jl.data.ArrayLoader(test_data, 100)
    train_loop = jl.TrainLoop(jl.FunctionStep(train))
    eval_loop = jl.EvalLoop(jl.FunctionStep(evaluate, train=False))

    state = State(jnp.zeros((64, 10)), jnp.zeros((64, 10)))
    for epoch in range(1, 11):
        state, trained = train_loop(state, train_loader)
        _, tested = eval_loop(state, test_loader)
        summary = {**trained.summary("train_"), **tested.summary("test_")}
        print(f"epoch {epoch}:", *(f"{name} {value:.4f}" for name, value in summary.items()))


if __name__ == "__main__":
    main()
