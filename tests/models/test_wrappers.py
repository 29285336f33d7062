import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.models import Frozen, L2Regularized, Lazy, LoRA, MixedPrecision, Regularized, Reparametrized
from tests import parts

KEY = jax.random.key(0)
PAIR = {"a": np.array([3.0, 4.0], np.float32), "b": np.array([1.0, -2.0], np.float32)}


def product(model, x, ctx):
    return (100 * model["a"] + model["b"]) @ x[0]


def train_once(model, optimizer, loss_fn=product, **options):
    step = jl.Step(KEY, model, optimizer, train=True, loss_fn=loss_fn, **options)
    return step(step.initialize_model((1, 2)), np.array([[3.0, 4.0]] * 2))


def test_frozen_weights_stay_and_add_nothing_to_the_clipped_norm():
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, weight_decay=0.5))
    state, outputs = train_once(Frozen(PAIR, "^a"), optimizer, log_norms=True)
    parts.assert_same(state.params["a"], PAIR["a"])
    parts.assert_close(state.params["b"], PAIR["b"] - 0.1 * (1 + 0.5 * PAIR["b"]))
    parts.assert_close(state.opt_state[1][0].mu, [0.1 * np.array([0.6, 0.8])])
    assert outputs["grad_norm"] == 5


def test_a_penalty_is_trained_and_reported_apart():
    model = Regularized(L2Regularized(PAIR, 0.1, "a"), lambda w: 2 * abs(w), lambda path: path == "b")
    state, outputs = train_once(model, optax.sgd(1), lambda model, x, ctx: 7 + 0 * model["a"].sum(), microbatches=2)
    assert (outputs["loss"], outputs["penalty"]) == (7, pytest.approx(0.1 * 0.5 * 25 + 6))
    parts.assert_close(state.params, {"a": 0.9 * PAIR["a"], "b": np.array([-1, 0])})


def test_weights_computed_from_other_values():
    def normalised(w):
        return jl.nn.parameter((), jax.nn.initializers.ones, "gain") * w / jnp.linalg.norm(w)

    model = Reparametrized(Reparametrized(PAIR, normalised, "a"), jnp.exp, "b")
    state, outputs = train_once(model, optax.sgd(0.001))
    assert outputs["loss"] == pytest.approx(500 + np.exp(PAIR["b"]) @ [3, 4])
    assert state.params["a"].gain == pytest.approx(0.5)
    parts.assert_close(model.merge(state)["a"], np.array([0.3, 0.4]))


@pytest.mark.parametrize("library", parts.LIBRARIES)
def test_the_wrappers_nest_around_every_library(library, tmp_path):
    make, loss_fn = parts.LIBRARIES[library]
    inner = make(KEY) if library != "nnx" else Lazy(make)
    extra = {"model_state": {"mean": np.zeros(4, np.float32)}} if library == "pytree" else {}
    model = MixedPrecision(L2Regularized(LoRA(inner, 2, "kernel|w"), 1e-3, "lora"), "bfloat16")
    step = jl.Step(KEY, model, optax.adam(0.03), train=True, loss_fn=loss_fn, microbatches=2, ema_decay=0.5)
    first = step.initialize_model(parts.arrays(1), **extra)
    state, outputs = jl.TrainLoop(step)(first, parts.loader(64, 32, repeat=True), 60)
    assert np.mean(outputs["loss"][-10:]) < 0.8 * np.mean(outputs["loss"][:4])
    for (path, old), new in zip(jax.tree.leaves_with_path(first.params), jax.tree.leaves(state.params), strict=True):
        assert (old == new).all() == ("lora" not in str(path))
    assert len(jax.tree.leaves(state.opt_state[0].mu)) == (2 if library == "pytree" else 4)

    plain = jl.Step(KEY, inner, loss_fn=loss_fn)
    wrapped = jl.Step(KEY, model, loss_fn=loss_fn)
    merged = state.replace(params=model.merge(state))
    assert jax.tree.structure(merged.params) == jax.tree.structure(
        plain.initialize_model(parts.arrays(1), **extra).params
    )
    parts.assert_close(plain(merged, parts.arrays())[1]["logits"], wrapped(state, parts.arrays())[1]["logits"], 0.1)
    assert type(step.bind(state)) is type(plain.bind(merged))
    jl.checkpoint.save(tmp_path, state)
    parts.assert_same(jl.checkpoint.restore(tmp_path, first), state)


def test_lora_starts_as_the_model_that_it_was_warm_started_from(tmp_path):
    train, evaluate, state = parts.build()
    state, _ = train(state, parts.arrays())
    jl.checkpoint.save(tmp_path, state)
    step = jl.Step(jax.random.key(1), LoRA(parts.LinenNet(), 2, "Dense"), loss_fn=parts.linen_loss)
    loaded = jl.checkpoint.warm_start(tmp_path, step.initialize_model(parts.arrays(1)))
    parts.assert_close(step(loaded, parts.arrays())[1], evaluate(state, parts.arrays())[1])


def test_products_are_narrow_and_the_rest_is_not():
    model = MixedPrecision(nn.Sequential([nn.Conv(4, (3,)), nn.LayerNorm(), nn.remat(nn.Dense)(3)]), jnp.bfloat16)
    step = jl.Step(KEY, model, optax.adam(0.1), train=True, loss_fn=lambda model, x, ctx: model(x) ** 2)
    state = step.initialize_model((1, 5, 2))
    x = np.ones((8, 5, 2), np.float32)
    lowered = jax.jit(step.run).lower(state, x)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*: (\(.*) ->", lowered.as_text())
    assert len(products) >= 5
    assert {dtype for types in products for dtype in re.findall(r"x(b?f\d+)>", types)} == {"bf16"}
    assert "bf16" in lowered.compile().as_text()
    state, outputs = step(state, x)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves([state.params, outputs])} == {"float32"}


def test_float16_scales_its_loss():
    model = MixedPrecision({"w": np.ones((1, 1), np.float32)}, jnp.float16)
    step = jl.Step(KEY, model, optax.sgd(1e6), train=True, loss_fn=lambda m, b, ctx: b["c"] * (b["x"] @ m["w"]))
    tiny = {"x": np.ones((1, 1)), "c": np.array([1e-8])}
    large = {"x": np.ones((1, 1)), "c": np.array([4.0])}
    state, outputs = jl.TrainLoop(step)(step.initialize_model(tiny), [tiny, large, large])
    assert state.params["w"].item() == pytest.approx(0.99, abs=1e-4)  # Unscaled, that gradient rounds to zero.
    assert (outputs["skipped"], outputs["loss_scale"]) == ([0, 1, 1], [2**15, 2**15, 2**14])
    assert jl.TrainLoop(step)(state, [tiny] * 2000)[0].extras["loss_scale"]["scale"] == 2**14


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda: Frozen(PAIR, "c"), "matches no parameter. There are: a, b"),
        (lambda: L2Regularized(PAIR, 1, "c"), "There are: a, b"),
        (lambda: Frozen(PAIR, "."), "nothing to train"),
        (lambda: Reparametrized(PAIR, jnp.sum), "must keep the shape"),
        (lambda: L2Regularized(PAIR, -1), "0 or more"),
        (lambda: MixedPrecision(PAIR, jnp.float32), "bfloat16 or float16"),
    ],
)
def test_mistakes(wrap, message):
    with pytest.raises(ValueError, match=message):
        train_once(wrap(), optax.sgd(1))


def test_float16_microbatches_scale_the_mean():
    model = MixedPrecision(nn.Dense(4), jnp.float16)
    step = jl.Step(KEY, model, optax.sgd(0.1), train=True, loss_fn=lambda m, x, ctx: m(x) ** 2, microbatches=2)
    assert not step(step.initialize_model((1, 4)), np.full((4096, 4), 0.1))[1]["skipped"]


def test_lora_under_rules_and_with_an_average():
    rules = [("kernel", jax.P(None, "model"))]
    partitioner = jl.SPMDPartitioner(jl.partition.make_mesh(data=2, model=4), "data", rules)
    model = LoRA(nn.Dense(8), 2, "kernel")
    x = np.ones((2, 3), np.float32)
    options = {"loss_fn": lambda m, x, ctx: m(x) ** 2, "ema_decay": 0.5, "use_ema": True}
    step = jl.Step(KEY, model, optax.sgd(0.1), partitioner, True, **options)
    state, _ = step(step.initialize_model(x), x)
    parts.assert_close(nn.Dense(8).apply({"params": model.merge(state, use_ema=True)}, x), step.bind(state)(x))
    with pytest.raises(ValueError, match="use_ema=True"):
        model.merge(state.extras["ema"])
