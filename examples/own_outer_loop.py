"""Trains on the digits with an outer loop of its own, built from the parts that `OuterLoop` is built from.

    python examples/own_outer_loop.py [--workdir DIR]

Kill it at any moment and run it again: the log and the result are those of a run that was never interrupted.
It prints:

    step 4000: test loss 0.060176, test accuracy 0.9805
"""

import flax.linen as nn
import jax
import optax
from absl import app, flags, logging
from sklearn import datasets

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/own_outer_loop", "Where the metrics log and the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 4000, "How many updates to make.", lower_bound=1)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
            x = nn.Dropout(0.2, deterministic=not train)(x)
        return nn.Dense(10)(x)


def loss_fn(model, batch, ctx):
    logits = model(batch["x"], train=ctx.train)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def main(_):
    images, labels = datasets.load_digits(return_X_y=True)
    split_key, key = jax.random.split(jax.random.key(0))
    digits = {"x": images.astype("float32") / 16, "y": labels}
    train_set, test_set = jl.data.random_split(split_key, digits, sizes=[0.8, 0.2])
    train_loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True, repeat=True, drop_remainder=True)
    train_stream = jl.data.Stream(train_loader)  # It knows its position, which is saved with the state.
    test_loader = jl.data.ArrayLoader(test_set, batch_size=512)

    model = MLP()
    learning_rate = optax.cosine_decay_schedule(init_value=3e-3, decay_steps=STEPS.value)
    optimizer = optax.adamw(learning_rate, weight_decay=0.05)
    train_step = jl.Step(key, model, optimizer, train=True, loss_fn=loss_fn)
    test_step = jl.Step(key, model, loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    train_loop = jl.TrainLoop(train_step, end_actions=[log])
    test_loop = jl.EvalLoop(test_step, end_actions=[log], name="test")

    evaluation = jl.schedule.Trigger(interval=jl.Every(steps=250))
    checkpointer = jl.Checkpointer(jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(steps=450)))
    run = jl.RunContext(
        loops=[train_loop, test_loop],
        data=train_stream,
        limits={"steps": STEPS.value},
        monitors=[checkpointer, jl.SignalHandler()],
        components={"evaluation": evaluation},
    )

    state = train_step.initialize_model(test_set)
    if snapshot := checkpointer.load(like=state):
        state = run.restore(snapshot)
    with run.running(state):
        while not run.stop_reason:
            state, _ = train_loop(state, train_stream, num_steps=100)
            if evaluation.is_due(run.clock):
                test_loop(state, test_loader)
                evaluation.done(run.clock)
            run.commit(state)

    # A loop without actions, so that launching a finished run again logs nothing.
    final_loop = jl.EvalLoop(test_step)
    _, outputs = final_loop(state, test_loader)
    result = outputs.summary()
    print(f"step {run.clock.steps}: test loss {result['loss']:.6f}, test accuracy {result['accuracy']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
