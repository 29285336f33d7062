"""A small run with bad batches, and its twin whose data never had them."""

import dataclasses

import jax
import numpy as np
import optax

import jaxloop as jl


@dataclasses.dataclass
class Batches:
    """`count` batches, of which those in `bad` are multiplied by a factor; or left out, for the twin."""

    bad: dict
    is_twin: bool = False
    count: int = 70

    def __iter__(self):
        for index in range(self.count):
            rng = np.random.default_rng([index, jax.process_index()])
            x = rng.normal(size=(16, 4)).astype("f4")
            y = x.sum(1) + rng.normal(size=16).astype("f4")
            if not (self.is_twin and index in self.bad):
                yield {"x": x, "y": y * np.float32(self.bad.get(index, 1))}

    @property
    def twin(self):
        return dataclasses.replace(self, is_twin=True)


def loss_fn(weights, batch, ctx):
    noise = 0.01 * ctx.train * jax.random.normal(ctx.key, (4,))
    return (batch["x"] @ (weights + noise) - batch["y"]) ** 2


def loops(directory, actions=None, partitioner=None, rate=0.01, per_step=False, **options):
    step = jl.Step(jax.random.key(0), np.full(4, 0.9, "f4"), optax.adam(rate), partitioner, True, loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory), per_step=per_step)
    actions = [jl.SpikeAction(window=16)] if actions is None else actions
    evaluate = jl.Step(jax.random.key(0), np.zeros(4, "f4"), None, partitioner, loss_fn=loss_fn)
    patient = jl.EarlyStoppingAction("loss", patience=100)
    return jl.TrainLoop(step, end_actions=[log, *actions], **options), jl.EvalLoop(evaluate, end_actions=[log, patient])


def fit(directory, data, *, spec=(), limits=None, **options):
    """`spec` holds the options of the `CheckpointSpec`; None means no checkpoints."""
    train, evaluate = loops(directory, **options)
    spec = None if spec is None else jl.CheckpointSpec(directory / "checkpoints", **dict(spec))
    limits = limits or {"train_total_steps": 60, "train_loop_steps": 10}
    outer = jl.OuterLoop(train, [evaluate], spec)
    test_data = list(Batches({}, count=2))
    return outer(lambda: train.step.initialize_model(test_data[0]), data, eval_specs=[jl.EvalSpec(test_data)], **limits)


def assert_like_twin(root, data, fit=fit, **options):
    state, outputs = fit(root / "run", data, **options)
    from tests import parts  # It starts a backend, which a job of two processes must not do yet.

    parts.assert_same(state, fit(root / "twin", data.twin, **options)[0])
    assert parts.read_log(root / "run") == parts.read_log(root / "twin")
    return outputs
