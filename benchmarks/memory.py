"""Peak memory above a hand loop's, in copies of the state, with evaluation on. Each run has a process of its own.

python benchmarks/memory.py [--width 2040]
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import processes
from absl import app, flags

import jaxloop as jl

WIDTH = flags.DEFINE_integer("width", 2040, "Of each layer. The default makes a state of 1 GB.", lower_bound=1)
LAYERS = 20
LOOPS = 3
LOOP_STEPS = 4
OPTIMIZER = optax.adam(1e-3)


def state_bytes(width):
    """The weights and their two moments."""
    return 3 * LAYERS * width**2 * 4


def weights_of(width):
    return lambda key: [jax.random.normal(own, (width, width)) / width**0.5 for own in jax.random.split(key, LAYERS)]


def loss_fn(weights, x, ctx=None):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return (x**2).mean()


def by_hand(width, directory):
    """A donating step, and Orbax's manager if there is a directory. Returns the peak."""

    def initialize(key):
        weights = weights_of(width)(key)
        return weights, OPTIMIZER.init(weights)

    def update(state, x):
        weights, opt_state = state
        updates, opt_state = OPTIMIZER.update(jax.grad(loss_fn)(weights, x), opt_state)
        return optax.apply_updates(weights, updates), opt_state

    step = jax.jit(update, donate_argnums=0)
    evaluate = jax.jit(loss_fn)
    manager = directory and ocp.CheckpointManager(directory)
    batch = np.ones((8, width), np.float32)
    state = jax.jit(initialize)(jax.random.key(0))
    for count in range(LOOPS):
        for _ in range(LOOP_STEPS):
            state = step(state, batch)
        float(evaluate(state[0], batch))
        if manager:
            manager.save(count, args=ocp.args.StandardSave(state))
    if manager:
        manager.close()
    return processes.peak_bytes()


def with_jaxloop(width, how, directory, interval=1, loops=LOOPS):
    """`how` is "default", "function" or "donate". With an `interval` of None, it resumes but does not save."""
    model = jl.models.Lazy(weights_of(width))
    step = jl.Step(jax.random.key(0), model, OPTIMIZER, train=True, loss_fn=loss_fn)
    train = jl.TrainLoop(step, donate=True if how == "donate" else "auto")
    evaluate = jl.EvalLoop(jl.Step(jax.random.key(0), model, loss_fn=loss_fn))
    spec = directory and jl.CheckpointSpec(directory, interval=interval, fast_forward=False)
    batch = np.ones((8, width), np.float32)

    def initialize():
        return step.initialize_model(batch)

    state = initialize if how == "function" else initialize()
    data = jl.data.ArrayLoader(batch, len(batch), repeat=True)
    jl.OuterLoop(train, [evaluate], spec)(state, data, loops * LOOP_STEPS, LOOP_STEPS, [jl.EvalSpec([batch])])
    return processes.peak_bytes()


def copies(width, settings=("default", "function", "donate")):
    """Returns a figure for each case, by its title."""
    with tempfile.TemporaryDirectory() as directory:
        calls = {"hand": ("memory.by_hand", width, None), "saving hand": ("memory.by_hand", width, f"{directory}/hand")}
        resumes = {}
        for how in settings:
            ours = ("memory.with_jaxloop", width, how)
            calls[how] = (*ours, None)
            calls[f"{how}, while saving"] = (*ours, f"{directory}/{how}")
            resumes[f"{how}, after a resume"] = (*ours, f"{directory}/{how}", None, 2 * LOOPS)
        peaks = {}
        for stage in (calls, resumes):
            peaks.update(zip(stage, processes.call_at_once(stage.values()), strict=True))
    hand = peaks.pop("hand")
    saving_hand = peaks.pop("saving hand")
    figures = {}
    for title, peak in peaks.items():
        baseline = saving_hand if title.endswith("saving") else hand
        figures[title] = (peak - baseline) / state_bytes(width)
    return figures


def main(_):
    print(f"jax {jax.__version__}; copies of {state_bytes(WIDTH.value) / 1e6:,.0f} MB above a hand loop's peak")
    for title, figure in copies(WIDTH.value).items():
        print(f"  {title:<28}{figure:5.2f}", flush=True)


if __name__ == "__main__":
    app.run(main)
