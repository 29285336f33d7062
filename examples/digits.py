"""Trains an MLP on the handwritten digits that ship with scikit-learn. Run again, it resumes.

    python examples/digits.py [--workdir DIR]

It shows a progress bar, and then prints:

    test accuracy 0.9833
"""

import flax.linen as nn
import jax
import optax
from absl import app, flags, logging
from sklearn import datasets

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/digits", "Where the metrics log and the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 6000, "How many updates to make.", lower_bound=1)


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
    split_key, key = jax.random.split(jax.random.key(0))
    images, labels = datasets.load_digits(return_X_y=True)
    digits = {"x": images.astype("float32") / 16, "y": labels}
    train_set, test_set = jl.data.random_split(split_key, digits, sizes=[0.8, 0.2])
    train_loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True, repeat=True, drop_remainder=True)
    test_loader = jl.data.ArrayLoader(test_set, batch_size=512)

    model = MLP()
    learning_rate = optax.cosine_decay_schedule(init_value=3e-3, decay_steps=STEPS.value)
    optimizer = optax.adamw(learning_rate, weight_decay=0.05)
    train_step = jl.Step(key, model, optimizer, train=True, loss_fn=loss_fn)
    test_step = jl.Step(key, model, loss_fn=loss_fn)
    state = train_step.initialize_model(test_set)  # Any batch gives the model its shapes.

    record = jl.RunInfoAction(WORKDIR.value, config=flags.FLAGS)
    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    progress = jl.ProgressAction()
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, begin_actions=[record], end_actions=[log, progress]),
        eval_loops=[jl.EvalLoop(test_step, end_actions=[log, progress], name="test")],
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=2)),
    )
    state, outputs = outer_loop(
        state,
        train_dataset=train_loader,
        train_total_steps=STEPS.value,
        train_loop_steps=100,
        eval_specs=[jl.EvalSpec(test_loader)],
    )
    test_metrics = outputs.evals["test"].summary()
    print(f"test accuracy {test_metrics['accuracy']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
