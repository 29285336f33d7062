import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloop as jl
from jaxloop.models import LoRA, MixedPrecision
from tests import parts

KEY = jax.random.key(0)
X = np.asarray(jax.random.normal(KEY, (6, 4)))


def with_factors(state, fill):
    def replace(path, leaf):
        return fill(leaf) if "lora_" in jax.tree_util.keystr(path) else leaf

    return state.replace(params=jax.tree.map_with_path(replace, state.params))


@pytest.mark.parametrize(("batch_axes", "low", "high"), [(1, 0, 1e-3), (0, 0.5, 3)])
def test_stacked_layers_get_factors_of_their_own(batch_axes, low, high):
    target = np.stack([np.outer(np.eye(4)[i], np.eye(4)[i]) for i in range(3)])
    model = LoRA({"kernel": jnp.zeros((3, 4, 4)), "shift": jnp.zeros((3, 4))}, 1, ".", batch_axes=batch_axes)
    step = jl.Step(
        KEY, model, optax.adam(0.03), train=True, loss_fn=lambda m, x, _: ((m["kernel"] - target) ** 2).sum()
    )
    state, outputs = jl.TrainLoop(step)(step.initialize_model(X), [X] * 500)
    assert low <= outputs["loss"][-1] < high
    assert state.params["kernel"].lora_b.shape == ((3, 1, 4) if batch_axes else (1, 4))
    assert isinstance(state.params["shift"], jax.Array) == bool(batch_axes)


def train_once(model, forward, shape):
    step = jl.Step(KEY, model, optax.sgd(1), train=True, loss_fn=lambda model, x, ctx: forward(model, x) ** 2)
    return step(step.initialize_model(shape), np.ones(shape))[0]


def call(model, x):
    return model(x)


SINGLE_LAYERS = {
    "convolution": (lambda: nn.Conv(4, (3, 3), use_bias=False), call),
    "transposed": (lambda: nn.ConvTranspose(4, (3,), use_bias=False, transpose_kernel=True), call),
    "attention": (lambda: nn.remat(nn.MultiHeadAttention)(2, use_bias=False), call),
    "nnx attention": (lambda: nnx.MultiHeadAttention(2, 4, use_bias=False, decode=False, rngs=nnx.Rngs(0)), call),
    "nnx convolution": (lambda: nnx.Conv(4, 4, 3, use_bias=False, rngs=nnx.Rngs(0)), call),
    "equinox": (lambda: eqx.nn.Conv2d(4, 4, 3, use_bias=False, key=KEY), lambda model, x: jax.vmap(model)(x)),
    "einsum": (lambda: {"kernel": jnp.ones((4, 2, 2))}, lambda w, x: jnp.einsum("...d,dhk->...hk", x, w["kernel"])),
}


@pytest.mark.parametrize("wrap", [lambda model: model, MixedPrecision])
@pytest.mark.parametrize("layer", SINGLE_LAYERS)
def test_kernels_of_convolutions_and_attention_are_not_taken_for_stacks(layer, wrap):
    make, forward = SINGLE_LAYERS[layer]
    state = train_once(LoRA(wrap(make()), 1, "kernel|weight"), forward, (2, 4, 4, 4))
    assert any(leaf.any() for path, leaf in jax.tree.leaves_with_path(state.params) if "lora_b" in str(path))


STACKS = {
    "scan": ((4, 16, 16), lambda w, x: scanned(w, x)),
    "vmap": ((4, 16, 16), lambda w, x: jax.vmap(lambda layer: x @ layer)(w)),
    "indexed": ((6, 6, 8, 48), lambda w, x: x[:, :8] @ w[0, 1]),
    "unknown": ((6, 6, 8, 48), lambda w, x: w.sum()),
    "convolutions": ((2, 3, 4, 1), lambda w, x: jax.vmap(lambda k: jax.lax.conv(x[..., None], k, (1,), "SAME"))(w)),
}


@pytest.mark.parametrize("use", STACKS)
def test_a_weight_that_may_be_a_stack_is_refused(use):
    shape, forward = STACKS[use]

    def train(**options):
        model = LoRA({"kernel": jnp.ones(shape)}, 1, "kernel", **options)
        return train_once(model, lambda w, x: forward(w["kernel"], x), (2, 4 if use == "convolutions" else 16))

    with pytest.raises(ValueError, match=rf"first axis of kernel \({shape[0]}, .*`batch_axes=1`"):
        train()
    assert train(batch_axes=1).params["kernel"].lora_b.shape[0] == shape[0]


def test_batch_axes_without_a_stack_is_refused():
    with pytest.raises(ValueError, match="needs weights of 3 axes"):
        jl.Step(KEY, LoRA({"w": jnp.ones((4, 4))}, 1, "w", batch_axes=1)).initialize_model(X)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: LoRA(model, 1, "w"),
        lambda model: MixedPrecision(LoRA(model, 1, "w")),
        lambda model: LoRA(MixedPrecision(model), 1, "w"),
    ],
)
def test_a_small_update_survives_a_base_in_half_precision(wrap, dtype, said):
    model = wrap({"w": jnp.tile(jnp.array([[1], [-1]], jnp.bfloat16), (128, 1))})
    step = jl.Step(KEY, model, loss_fn=lambda m, x, ctx: (x.astype(dtype) @ m["w"]).sum())
    state = with_factors(step.initialize_model((1, 256)), lambda leaf: jnp.full_like(leaf, 0.001**0.5))
    assert float(step(state, np.ones((1, 256)))[1]["loss"]) == pytest.approx(0.256, rel=0.02)
    assert step.bind(state)["w"].dtype == jnp.bfloat16  # As in the release: a scan or a convolution depends on it.
    assert len(said("loses over half of a LoRA update")) == 1
    assert float(model.merge(state)["w"].sum()) == pytest.approx(0.256, rel=0.02)


def scanned(w, x):
    return jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


USES = {
    "scan": scanned,
    "remat": jax.checkpoint(scanned),
    "shared in a scan": lambda w, x: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w[1].T), None), x, length=2)[0],
    "vmap": lambda w, x: jax.vmap(lambda layer: layer @ x.T)(w),
    "batched": lambda w, x: jnp.einsum("lij,bli->jbl", w, jnp.stack([x] * 3, 1)),
    "both sides": lambda w, x: x @ (w[0] @ w[2]),
    "lookup": lambda w, x: w[:, jnp.array([0, 3])] * x[0],
    "cond": lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "conv": lambda w, x: jax.lax.conv(x.T[None], w, (1,), "SAME"),
    "cast": lambda w, x: x @ w.astype(int).astype(float)[0] + x @ w[0, ::-1][::1, :],
}


@pytest.mark.parametrize("batch_axes", [0, 1])
@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_weight_has_the_value_and_the_gradient_of_the_sum(use, batch_axes):
    model = LoRA({"w": jax.random.normal(KEY, (3, 4, 4))}, 2, "w", alpha=1, batch_axes=batch_axes)

    def loss_fn(params, x, ctx=None):
        return jnp.sin(USES[use](params["w"], x)).mean()

    step = jl.Step(KEY, model, optax.sgd(1), train=True, loss_fn=loss_fn)
    state = with_factors(step.initialize_model(X), lambda leaf: jax.random.normal(KEY, leaf.shape))
    base, a, b = state.params["w"].base, state.params["w"].lora_a, state.params["w"].lora_b
    loss, grads = jax.value_and_grad(lambda a, b: loss_fn({"w": base + (a @ b).reshape(3, 4, 4) / 2}, X), (0, 1))(a, b)
    new, outputs = step(state, X)
    parts.assert_close([outputs["loss"], a - new.params["w"].lora_a, b - new.params["w"].lora_b], [loss, *grads], 1e-4)


def dense_stack(library):
    if library == "linen":
        return nn.Sequential([nn.Dense(128) for _ in range(6)]), lambda model, x: model(x)
    if library == "nnx":
        return nnx.Sequential(*[nnx.Linear(128, 128, rngs=nnx.Rngs(i)) for i in range(6)]), lambda model, x: model(x)
    return eqx.nn.MLP(128, 128, 128, 5, key=KEY), lambda model, x: jax.vmap(model)(x)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_no_gradient_of_a_weights_size_is_formed(library):
    model, forward = dense_stack(library)
    x = np.ones((256, 128), np.float32)
    flops = []
    for each in (model, LoRA(model, 2, "kernel|weight")):
        step = jl.Step(KEY, each, optax.sgd(1), train=True, loss_fn=lambda model, x, ctx: forward(model, x) ** 2)
        step(step.initialize_model(x), x)
        flops.append(step.num_flops)
    assert flops[1] < 0.75 * flops[0]
