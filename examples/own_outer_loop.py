"""Trains on the digits with an outer loop of its own, built from the parts that `OuterLoop` is built from.

python examples/own_outer_loop.py [--workdir DIR]

Kill it at any moment and run it again: the log and the result are those of a run that was never interrupted.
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
    train_set, test_set = jl.data.random_split(split_key, digits, [0.8, 0.2])
    data = jl.data.Stream(jl.data.ArrayLoader(train_set, 64, shuffle=True, repeat=True, drop_remainder=True))
    test_data = jl.data.ArrayLoader(test_set, 512)

    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS.value), weight_decay=0.05)
    train_step = jl.Step(key, MLP(), optimizer, train=True, loss_fn=loss_fn)
    test_step = jl.Step(key, MLP(), loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    train = jl.TrainLoop(train_step, end_actions=[log])
    evaluate = jl.EvalLoop(test_step, end_actions=[log], name="test")

    evaluation = jl.schedule.Trigger(jl.Every(steps=250))
    saver = jl.Checkpointer(jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(steps=450)))
    run = jl.RunContext(
        [train, evaluate],
        data,
        limits={"steps": STEPS.value},
        monitors=[saver, jl.SignalHandler()],
        components={"evaluation": evaluation},
    )

    state = train_step.initialize_model(test_set)
    if snapshot := saver.load(like=state):
        state = run.restore(snapshot)
    with run.running(state):
        while not run.stop_reason:
            state, _ = train(state, data, 100)
            if evaluation.is_due(run.clock):
                evaluate(state, test_data)
                evaluation.done(run.clock)
            run.commit(state)

    # A loop without actions, so that launching a finished run again logs nothing.
    _, outputs = jl.EvalLoop(test_step)(state, test_data)
    result = outputs.summary()
    print(f"step {run.clock.steps}: test loss {result['loss']:.6f}, test accuracy {result['accuracy']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
