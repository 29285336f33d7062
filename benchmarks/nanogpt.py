"""Times the model of examples/nanogpt.py under `OuterLoop`, in turns with a hand-written loop.

python benchmarks/nanogpt.py
"""

import statistics
import time

import jax
import numpy as np
import optax
from gpt2 import example

import jaxloop as jl

STEPS = 100
ROUNDS = 7


def main():
    size = example.SIZES["cpu"]
    model, optimizer, loss_fn = example.GPT(65, size), example.make_optimizer(size, 2000), example.loss_fn
    batches = list(np.random.default_rng(0).integers(65, size=(STEPS, 12, 65), dtype=np.int32))
    step = jl.Step(
        jax.random.key(0), model, optimizer, train=True, loss_fn=loss_fn, count_tokens=lambda x: x[:, 1:].size
    )
    loop = jl.TrainLoop(step)

    @jax.jit(donate_argnums=(0, 1))
    def update(params, opt_state, tokens):
        loss, grads = jax.value_and_grad(lambda params: loss_fn(model.bind({"params": params}), tokens, None).mean())(
            params
        )
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    def by_hand(state):
        params, opt_state = state.params, state.opt_state
        for tokens in batches:
            params, opt_state, _ = update(params, opt_state, tokens)
        return params

    def with_jaxloop(state):
        return jl.OuterLoop(loop)(state, iter(batches), STEPS)[0]

    def seconds(train):
        state = jax.block_until_ready(step.initialize_model(batches[0]))
        started = time.perf_counter()
        jax.block_until_ready(train(state))
        return time.perf_counter() - started

    _, *ratios = (seconds(by_hand) / seconds(with_jaxloop) for _ in range(1 + ROUNDS))  # The first round compiles.
    print(f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
