import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

FORWARD = {
    "linen": lambda model, batch, ctx: model(batch["x"], ctx.train),
    "nnx": lambda model, batch, ctx: model(batch["x"]),
    "equinox": lambda model, batch, ctx: parts.equinox_forward(model, ctx.model_state, batch["x"], ctx.key)[0],
}
SERVE = """
import sys
sys.modules.update(dict.fromkeys(["jaxloop", "flax", "optax", "equinox", "orbax"]))
import pathlib, jax, numpy as np
for path in pathlib.Path(sys.argv[1]).glob("*.jax"):
    predict = jax.export.deserialize(bytearray(path.read_bytes())).call
    x = np.load(path.with_name("x.npy"))
    np.save(path.with_suffix(".npy"), np.concatenate([predict({"x": x[:1]}), predict({"x": x[1:]})]))
"""


def test_a_fresh_process_gives_the_same_predictions(tmp_path):
    batch = parts.arrays(8)
    np.save(tmp_path / "x.npy", batch["x"].astype(np.float32))
    cases = {name: (name, *parts.build(name)) for name in FORWARD}
    model = jl.models.LoRA(parts.LinenNet(), 2, "kernel")
    options = {"partitioner": jl.FSDPPartitioner(), "loss_fn": parts.linen_loss}
    tune = jl.Step(jax.random.key(0), model, optax.adam(0.1), train=True, ema_decay=0.5, **options)
    averaged = jl.Step(jax.random.key(0), model, use_ema=True, **options)
    cases["tuned"] = ("linen", tune, averaged, tune.initialize_model(batch))
    expected = {}
    for name, (library, train, evaluate, state) in cases.items():
        state, _ = jl.TrainLoop(train)(state, [batch] * 3)
        expected[name] = jl.EvalLoop(evaluate)(state, [batch])[1].concatenate("logits")
        jl.serving.export(tmp_path / f"{name}.jax", evaluate, state, {"x": batch["x"][:2]}, FORWARD[library])
    parts.python("-c", SERVE, tmp_path, cwd=tmp_path, defaults=True)
    parts.assert_close({name: np.load(tmp_path / f"{name}.npy") for name in cases}, expected)


def test_it_takes_a_step(tmp_path):
    with pytest.raises(TypeError, match="must be a `Step`"):
        jl.serving.export(tmp_path / "model.jax", parts.adder(), {}, np.ones(2))


def test_len_of_the_rows_is_explained(tmp_path):
    step = jl.Step(jax.random.key(0), 1.0, loss_fn=lambda weight, x, ctx: weight * x / len(x))
    with pytest.raises(TypeError, match="in place of `len"):
        jl.serving.export(
            tmp_path / "model.jax", step, step.initialize_model((1,)), np.ones(2), lambda w, x, ctx: len(x)
        )


class Trains(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return nn.Dropout(0.5, deterministic=not train)(x)


class MustBeTold(nn.Module):
    def __call__(self, x, train):
        return x


@pytest.mark.parametrize(("model", "message"), [(Trains(), "draws random numbers"), (MustBeTold(), "'train'")])
def test_a_model_that_a_plain_call_does_not_evaluate_is_refused(tmp_path, model, message):
    def forward(model, x, ctx):
        return model(x, train=ctx.train)

    x = np.ones((2, 3), np.float32)
    step = jl.Step(jax.random.key(0), model, loss_fn=forward)
    state = step.initialize_model(x)
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}.*forward=lambda"):
        jl.serving.export(tmp_path / "model.jax", step, state, x)
    jl.serving.export(tmp_path / "model.jax", step, state, x, forward)
    assert (jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())).call(x) == 1).all()
