import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import initializers, relu

import jaxloop as jl
from jaxloop.nn import Dense, L2Regularized, Reparametrized, Sequential, lift, parameter, parametrized, random_key
from tests import parts

KEY = jax.random.key(0)
X = parts.arrays(6)["x"]


def network():
    net = Sequential(Dense(8), relu, Dense(8), relu, Dense(4))

    @parametrized
    def loss(x, y):
        return ((net(x) - y) ** 2).mean()

    return net, loss


def test_weights_are_named_after_the_functions():
    _, loss = network()
    params = loss.init_parameters(X, X, key=KEY)
    layers = params.sequential
    x = relu(X @ layers.dense0.kernel + layers.dense0.bias)
    x = relu(x @ layers.dense1.kernel + layers.dense1.bias)
    x = x @ layers.dense2.kernel + layers.dense2.bias
    for jit in (False, True):
        assert loss.apply(params, X, X, jit=jit) == pytest.approx(((x - X) ** 2).mean())
    parts.assert_same(params, loss.init_parameters(X, X, key=KEY))
    with pytest.raises(AttributeError, match="immutable"):
        params.sequential = None


def test_values_are_concrete_without_jit():
    module = parametrized(lambda x: float(parameter((), initializers.ones, "w")) + x)
    assert module.apply(module.init_parameters(1.0, key=KEY), 2.0) == 3


def test_one_object_shares_its_weights():
    layer = Dense(4)
    net = Sequential(layer, Sequential(layer), Dense(4))
    params = net.init_parameters(X, key=KEY)
    assert len(jax.tree.leaves(params)) == 4
    parts.assert_close(net.apply(params, X), X @ params.dense0.kernel @ params.dense0.kernel @ params.dense1.kernel)


def test_weights_carry_over_to_other_modules():
    net, loss = network()
    own = net.init_parameters(X, key=jax.random.key(5))
    params = loss.init_parameters(X, X, key=KEY, reuse={net: own})
    parts.assert_same(params.sequential, own)
    parts.assert_same(net.apply_from({loss: params}, X), net.apply(own, X))
    parts.assert_same(Sequential(net, relu).apply_from({loss: params}, X), relu(net.apply(own, X)))
    with pytest.raises(ValueError, match="shares nothing"):
        Dense(1).init_parameters(X, key=KEY, reuse={net: own})


@pytest.mark.parametrize("how", ["jit", "vmap", "scan", "remat"])
def test_modules_under_transformations(how):
    layer = Dense(3)
    inner = {
        "jit": jax.jit(lambda x: layer(x)),
        "vmap": jax.vmap(lambda x: layer(x)),
        "scan": lambda xs: jax.lax.scan(lambda carry, x: (carry, layer(x)), 0, xs)[1],
        "remat": jax.checkpoint(lambda x: layer(x)),
    }[how]
    module = Sequential(inner)
    for seed in (0, 1):  # A cached trace would hold the first weights.
        params = module.init_parameters(X, key=jax.random.key(seed))
        for jit in (False, True):
            parts.assert_close(module.apply(params, X, jit=jit), X @ params.dense.kernel)
    assert (jax.grad(lambda p: module.apply(p, X).sum())(params).dense.bias == len(X)).all()


def test_an_ensemble():
    layer = Dense(2)
    params = jax.vmap(lambda key: layer.init_parameters(X, key=key))(jax.random.split(KEY, 3))
    parts.assert_close(jax.vmap(layer.apply, (0, None))(params, X), X @ params.kernel)


def test_wrappers_give_modules():
    def scaled(w):
        return w * parameter((), initializers.constant(2.0), "scale")

    net = Sequential(L2Regularized(Dense(3), 0.5, "kernel"), Reparametrized(Dense(1), scaled, "kernel"))
    total = Sequential(net, jnp.sum)
    params = total.init_parameters(X, key=KEY)
    first = params.sequential.dense0
    second = params.sequential.dense1
    plain = X @ first.kernel @ (2 * second.kernel.base)
    parts.assert_close(net.apply_from({total: params}, X), plain)
    parts.assert_close(total.apply(params, X), plain.sum() + 0.25 * (first.kernel**2).sum())
    step = jl.Step(KEY, total, optax.sgd(0), train=True)
    _, outputs = step(step.initialize_model(X).replace(params=params), X)
    parts.assert_close([outputs["loss"], outputs["penalty"]], [plain.sum(), 0.25 * (first.kernel**2).sum()])


def test_flax_layers_train_in_a_step(tmp_path):
    layers = (
        flax.linen.Conv(4, (2,)),
        flax.linen.RNN(flax.linen.GRUCell(4)),
        flax.linen.BatchNorm(),
        flax.linen.Dropout(0.1),
    )
    net = Sequential(lambda x: x[..., None], *map(lift, layers), lambda x: x[:, -1], Dense(2))
    loss = parametrized(lambda x, y: optax.softmax_cross_entropy_with_integer_labels(net(x), y))
    data = tuple(parts.arrays(64).values())
    step = jl.Step(KEY, loss, optax.adam(0.03), jl.DataParallelPartitioner(), train=True, microbatches=2)
    state, outputs = jl.TrainLoop(step)(step.initialize_model(data), [data] * 80)
    assert outputs["loss"][-1] < outputs["loss"][0] / 2
    assert all(leaf.any() for leaf in jax.tree.leaves(state.batch_stats))
    parts.assert_close(step.bind(state)(*data).mean(), jl.Step(KEY, loss)(state, data)[1]["loss"])
    assert (net.apply_from({loss: state}, data[0]).argmax(-1) == data[1]).mean() > 0.8
    jl.checkpoint.save(tmp_path, state)
    parts.assert_same(jl.checkpoint.restore(tmp_path, step.initialize_model(data)), state)


def test_randomness_comes_from_the_key():
    noise = parametrized(lambda: jnp.stack([jax.random.normal(random_key()) for _ in range(2)]))
    params = noise.init_parameters(key=KEY)
    draws = jnp.concatenate([noise.apply(params, key=key) for key in (KEY, jax.random.key(1))])
    assert len(set(draws.tolist())) == 4
    parts.assert_same(noise.apply(params, key=KEY), noise.apply(params, key=KEY))
    with pytest.raises(ValueError, match="Pass `key=`"):
        noise.apply(params)
    with pytest.raises(ValueError, match="every trip would get the same key"):
        parametrized(lambda: jax.lax.map(lambda _: noise(), np.ones(2))).init_parameters(key=KEY)


def test_mistakes():
    layer = Dense(2)
    params = layer.init_parameters(X, key=KEY)
    with pytest.raises(RuntimeError, match="init_parameters"):
        layer(X)
    with pytest.raises(ValueError, match=r"kernel is float32\[4, 2\], but the module needs the shape \(3, 2\)"):
        layer.apply(params, X[:, :3])
    with pytest.raises(ValueError, match="have no dense/kernel"):
        Sequential(layer).apply(params, X)
    with pytest.raises(TypeError, match="weights first"):
        layer.apply(X, params)
    with pytest.raises(TypeError, match="`lift`"):
        Sequential(flax.linen.Dense(2))


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_a_transformation_does_not_tie_layers(transform):
    helper = transform(lambda x: Dense(4)(x))
    module = parametrized(lambda x: helper(helper(x)))
    params = module.init_parameters(X, key=KEY)
    parts.assert_close(module.apply(params, X), X @ params.dense0.kernel @ params.dense1.kernel)


@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_layer_is_penalised_and_carried_over_whoever_calls_it_first(order):
    shared = Dense(4)
    net = Sequential(shared, relu, Dense(4))
    block = parametrized(lambda x: L2Regularized(Dense(4), 2)(x))
    modules = [L2Regularized(net, 2), shared, block, block][::order]
    loss = parametrized(lambda x: sum(0 * module(x).sum() for module in modules))
    own = net.init_parameters(X, key=jax.random.key(5))
    params = loss.init_parameters(X, key=KEY, reuse={net: own})
    assert len(jax.tree.leaves(params)) == 6
    assert loss.apply(params, X) == pytest.approx(sum((leaf**2).sum() for leaf in jax.tree.leaves(params)))
    for jit in (False, True):
        parts.assert_close(net.apply_from({loss: params}, X, jit=jit), net.apply(own, X))
