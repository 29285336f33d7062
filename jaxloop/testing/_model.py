"""Puts a model through all that a step does with one."""

import tempfile

import jax
import numpy as np
import optax

from jaxloop import checkpoint
from jaxloop.eval_loop import EvalLoop
from jaxloop.step import Step
from jaxloop.testing._compare import assert_close, stage
from jaxloop.train_loop import TrainLoop
from jaxloop.types import Batch, Context, LossFn, State


def check_model(model: object, loss_fn: LossFn, batch: Batch, *, tolerance: float = 1e-4) -> None:
    """Initialises, trains, evaluates, binds and resumes a model, such as a `models.Model` or a wrapper of yours.

    Args:
        model: As for `Step`.
        loss_fn: As for `Step`. It must give a loss in evaluation too, and one that draws no random numbers there.
        batch: An example batch.
        tolerance: The largest difference allowed, relative to an array's largest value.

    Example:
        >>> import flax.linen as nn, numpy as np
        >>> import jaxloop as jl
        >>> jl.testing.check_model(nn.Dense(1), lambda model, x, ctx: (model(x)[:, 0] - 1) ** 2, np.ones((4, 2)))
    """
    key = jax.random.key(0)

    def new_step() -> Step:
        return Step(key, model, optax.adam(1e-2), train=True, loss_fn=loss_fn)

    def evaluated(state: State) -> float:
        return EvalLoop(Step(key, model, loss_fn=loss_fn))(state, [batch])[1].summary()["loss"]

    with jax.default_matmul_precision("highest"), tempfile.TemporaryDirectory() as directory:
        step = new_step()
        with stage("model", "initialising"):
            first = step.initialize_model(batch)
        with stage("model", "initialising again from the same key"):
            assert_close("state", new_step().initialize_model(batch), first, tolerance=0)

        with stage("model", "training"):
            halfway, _ = TrainLoop(step)(first, [batch] * 2)
            last, _ = TrainLoop(step)(halfway, [batch] * 2)
            if all(map(np.array_equal, jax.tree.leaves(last.params), jax.tree.leaves(first.params))):
                raise AssertionError("No parameter has changed. Does `apply` build the model from its `variables`?")

        with stage("model", "resuming, for which all that it keeps must be in its variables"):
            checkpoint.save(directory, halfway)
            resumed_step = new_step()
            restored = checkpoint.restore(directory, resumed_step.initialize_model(batch))
            assert_close("state", TrainLoop(resumed_step)(restored, [batch] * 2)[0], last, tolerance=0)

        with stage("model", "evaluating"):
            loss = evaluated(last)
            if loss == evaluated(first):
                raise AssertionError("The loss is the same before and after training.")

        with stage("model", "binding, which must give the model that an evaluation runs"):
            bound = step.bind(last)
            model_state = last.model_state
            if type(bound) is tuple and len(bound) == 2 and jax.tree.leaves(model_state):
                bound, model_state = bound  # A model that cannot hold its own state comes with it.
            ctx = Context(key=key, rngs={}, train=False, step=last.step, model_state=model_state)
            with_bound = Step(key, 0.0, loss_fn=lambda _, batch, __: loss_fn(bound, batch, ctx))
            _, outputs = EvalLoop(with_bound)(with_bound.initialize_model(batch), [batch])
            assert_close("loss", np.float32(outputs.summary()["loss"]), np.float32(loss), tolerance)
