"""Trains an MLP on the handwritten digits that ship with scikit-learn. Run again, it resumes.

python examples/digits.py [--workdir DIR]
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
    images, labels = datasets.load_digits(return_X_y=True)
    split_key, key = jax.random.split(jax.random.key(0))
    digits = {"x": images.astype("float32") / 16, "y": labels}
    train, test = jl.data.random_split(split_key, digits, [0.8, 0.2])

    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS.value), weight_decay=0.05)
    train_step = jl.Step(key, MLP(), optimizer, train=True, loss_fn=loss_fn)
    test_step = jl.Step(key, MLP(), loss_fn=loss_fn)
    state = train_step.initialize_model({"x": (1, 64), "y": ((1,), "int32")})

    actions = [jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value)), jl.ProgressAction()]
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, [jl.RunInfoAction(WORKDIR.value, flags.FLAGS)], actions),
        eval_loops=[jl.EvalLoop(test_step, end_actions=actions, name="test")],
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=2)),
    )
    state, outputs = outer_loop(
        state,
        train_dataset=jl.data.ArrayLoader(train, 64, shuffle=True, repeat=True, drop_remainder=True),
        train_total_steps=STEPS.value,
        train_loop_steps=100,
        eval_specs=[jl.EvalSpec(jl.data.ArrayLoader(test, 512))],
    )
    print(f"test accuracy {outputs.evals['test'].summary()['accuracy']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
