"""What becomes of a model's variables, and of its layers' modes, in a step."""

import operator

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jaxloop as jl
from jaxloop.models import Frozen, LoRA, MixedPrecision
from tests import parts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
KEY = jax.random.key(0)
X = parts.arrays(8)["x"]
ADD = {"reduce_fn": operator.add, "init_fn": lambda: 0.0}
WRAPPERS = [lambda model: model, MixedPrecision, lambda model: LoRA(model, 1, "kernel")]


def squared(model, x, ctx):
    return model(x) ** 2


def train(model, loss_fn=squared, steps=4, **options):
    step = jl.Step(KEY, model, optax.sgd(0.01), train=True, loss_fn=loss_fn, **options)
    return jl.TrainLoop(step)(step.initialize_model(X), [X] * steps)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        self.sow("losses", "aux", 1.0, **ADD)
        self.sow("losses", "rows", x)
        return nn.Dense(4)(x), None


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("layers", [1, 3])
def test_linen_sows_afresh_in_each_step(said, layers, wrap, microbatches):
    def loss_fn(model, x, ctx):
        y, _ = model(x, None)
        sown = model.variables["losses"]
        return y**2, {"aux": jnp.sum(sown["aux"]), "calls": len(sown["rows"])}

    scan = nn.scan(
        Sowing, variable_axes={"losses": 0}, variable_broadcast="params", split_rngs={"params": False}, length=3
    )
    _, outputs = train(wrap(scan() if layers > 1 else Sowing()), loss_fn, microbatches=microbatches)
    assert outputs["aux"] == [layers] * 4 and outputs["calls"] == [1] * 4
    assert not said()


class Loss(nnx.Variable):
    pass


class NnxSowing(nnx.Module):
    def __init__(self, kind, options):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.sow_as = lambda module: module.sow(kind, "aux", 1.0, **options)

    def __call__(self, x):
        self.sow_as(self)
        return self.linear(x)


@pytest.mark.parametrize("was_called", [False, True])
@pytest.mark.parametrize("options", [ADD, {}])
@pytest.mark.parametrize("kind", [nnx.Intermediate, Loss])
def test_nnx_sows_afresh_in_each_step(said, kind, options, was_called):
    model = NnxSowing(kind, options)
    if was_called:
        model(X)

    def loss_fn(model, x, ctx):
        return model(x) ** 2, {"aux": jnp.sum(jnp.array(model.aux.get_value()))}

    assert train(model, loss_fn)[1]["aux"] == [1] * 4
    assert not said()


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        rows = self.variable("counters", "rows", lambda: 0)
        rows.value += len(x)
        return Centring()(nn.Dense(2)(x))


class Centring(nn.Module):
    @nn.compact
    def __call__(self, x):
        first_rows = self.variable("counters", "first_rows", lambda: 0)
        if self.is_initializing():
            first_rows.value = len(x)
        return x


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_initialising_counts_as_no_step_but_what_it_sets_on_purpose_stands(wrap):
    state, _ = train(wrap(Counting()), steps=2)
    assert jax.tree.map(int, state.model_state) == {"counters": {"rows": 16, "Centring_0": {"first_rows": 8}}}


def test_a_linen_collection_that_the_state_lacks_is_refused():
    step = jl.Step(KEY, Counting(), optax.sgd(0.1), train=True, loss_fn=squared)
    state = step.initialize_model(X, init_fn=lambda key, x: {"params": Counting().init(key, x)["params"]})
    with pytest.raises(ValueError, match="makes the collection 'counters'"):
        step(state, X)


def test_a_bare_array_beside_nnx_modules_is_refused():
    def loss_fn(model, x, ctx):
        return (model["net"](x) * model["t"][...]) ** 2

    net = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"holds t beside.*nnx\.Param"):
        train({"net": net, "t": jnp.ones(())}, loss_fn)
    assert train({"net": net, "t": nnx.Param(jnp.ones(()))}, loss_fn)[0].params["t"] < 1
    assert train({"net": net, "t": nnx.Variable(jnp.ones(()))}, loss_fn)[0].model_state["t"] == 1


def clip(model):
    model.kernel[...] = model.kernel[...].clip(0)


def count(model):
    model.calls = nnx.Variable(getattr(model, "calls", jnp.zeros(()))[...] + 1)


def replace(model):
    model.kernel = nnx.Param(model.kernel[...].clip(0))


def update(model):
    nnx.update(model, jax.tree.map(lambda weight: weight.clip(0), nnx.state(model, nnx.Param)))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (clip, "writes to kernel"),
        (replace, "writes to kernel"),
        (count, "made the variable calls"),
        (update, "with `nnx.update`"),
        (lambda model: nnx.jit(lambda copy: update(copy))(model), "with `nnx.update`"),
        (lambda model: nnx.update(model, {"bias": jnp.ones(2)}), "with `nnx.update`"),
    ],
)
def test_an_nnx_write_that_would_be_dropped_is_refused(write, message, wrap):
    def loss_fn(model, x, ctx):
        write(model)
        return model(x) ** 2

    with pytest.raises(ValueError, match=message):
        train(wrap(nnx.Linear(4, 2, rngs=nnx.Rngs(0))), loss_fn)


def functional(transform):
    """Runs a function of a module under one of JAX's own transforms, and hands all variables back."""

    def wrap(fn):
        def call(model, x):
            graph, state = nnx.split(model)

            def pure(state, x):
                copy = nnx.merge(graph, state)
                return fn(copy, x), nnx.state(copy)

            y, state = transform(pure)(state, x)
            nnx.update(model, state)
            return y

        return call

    return wrap


@pytest.mark.parametrize(
    "transform", [nnx.jit, nnx.remat, nnx.vmap(in_axes=(None, 0)), functional(jax.jit), functional(jax.checkpoint)]
)
def test_nnx_transforms_are_no_writes(transform):
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    state, _ = train(model, lambda model, x, ctx: transform(lambda model, x: model(x))(model, x) ** 2)
    parts.assert_close(state.params, train(model)[0].params)


@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_fp8_scales_follow_flaxs_train_state(wrap):
    model = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    step = jl.Step(KEY, wrap(model), optax.sgd(0.01), train=True, loss_fn=squared)
    state = step.initialize_model(X)
    expected = train_state.TrainState.create(
        apply_fn=None, params={"params": state.params, **state.model_state}, tx=optax.sgd(0.01)
    )
    gradient = jax.jit(jax.grad(lambda variables: (model.apply(variables, X) ** 2).mean()))
    for _ in range(3):
        expected = expected.apply_gradients(grads=gradient(expected.params))
    state, _ = jl.TrainLoop(step)(state, [X] * 3)
    parts.assert_close({"params": state.params, **state.model_state}, expected.params)
    assert all(scale != 1 for scale in jax.tree.leaves(state.model_state) if scale.size == 1)


def nnx_pair():
    teacher = parts.NnxNet(KEY)
    teacher.eval()
    return {"student": parts.NnxNet(KEY), "teacher": teacher}, lambda net, x, ctx: net(x)


def equinox_pair():
    net = eqx.nn.Sequential([eqx.nn.Linear(4, 8, key=KEY), eqx.nn.Dropout(0.5)])
    pair = {"student": net, "teacher": eqx.nn.inference_mode(net)}
    return pair, lambda net, x, ctx: jax.vmap(lambda row: net(row, key=ctx.key))(x)


@pytest.mark.parametrize("make", [nnx_pair, equinox_pair])
def test_a_teacher_stays_in_inference_mode_or_is_refused(said, make):
    pair, forward = make()

    def loss_fn(model, x, ctx):
        outputs = {name: forward(net, x, ctx).sum() for name, net in model.items()}
        return 0 * outputs["student"], outputs

    _, outputs = train(Frozen(pair, "teacher"), loss_fn)
    assert len(set(outputs["student"])) > 1
    assert len(set(outputs["teacher"])) == 1
    assert not said()
    with pytest.raises(ValueError, match=r"has teacher/.* in inference mode and other layers in train mode"):
        train(pair, loss_fn)
    _, outputs = train({"student": pair["teacher"]}, loss_fn)
    assert len(set(outputs["student"])) > 1
    assert len(said("switches student/")) == 1


def test_integer_parameters_are_carried():
    class Permuted(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x[:, self.param("order", jax.random.permutation, 4)])

    state, outputs = train(Permuted())
    assert sorted(state.params["order"].tolist()) == [0, 1, 2, 3] and outputs["loss"][-1] < outputs["loss"][0]


def in_full_precision(f):
    with jl.models.full_precision():
        return jax.jit(jnp.dot)(np.stack([POSITIONS] * 2, 1), f)


POSITIONS = np.arange(2048, dtype=np.float32)
ANGLES = {
    "einsum": lambda f: jnp.einsum("p,f->pf", POSITIONS, f[:1]),
    "column times row": lambda f: POSITIONS[:, None] @ f[None, :1],
    "precision": lambda f: jnp.dot(jnp.stack([POSITIONS] * 2, 1), f, precision="highest"),
    "context": in_full_precision,
}


def collected(fn, weight, dtype):
    model = MixedPrecision({"w": weight}, dtype)
    step = jl.Step(KEY, model, loss_fn=lambda model, x, ctx: {"y": jl.metrics.Collect(fn(model["w"]))})
    return np.asarray(step(step.initialize_model(X), X)[1]["y"].values)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("angles", ANGLES)
def test_rotary_angles_are_not_narrowed(angles, dtype):
    frequencies = jnp.array([0.37, 0.01])
    np.testing.assert_allclose(collected(ANGLES[angles], frequencies, dtype), ANGLES[angles](frequencies), rtol=1e-6)


@pytest.mark.parametrize("operands", ["float32", "float16"])
def test_a_sum_in_float32_does_not_overflow(operands):
    def product(w):
        return jnp.dot(w.astype(operands), w.astype(operands), preferred_element_type=jnp.float32)[None]

    assert collected(product, jnp.full(64, 40.0), "float16") == 102_400


def test_a_default_precision_for_the_whole_program_does_not_turn_narrowing_off():
    with jax.default_matmul_precision("highest"):
        assert collected(lambda w: (w @ jnp.ones(2))[None], jnp.array([257.0, 0]), "bfloat16") == 256


def test_a_linen_variable_may_be_calibrated_on_the_example_batch():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x, calibrate=False):
            scale = self.variable("constants", "scale", lambda: jnp.ones(()))
            if calibrate:
                scale.value = x.max()
            return (nn.Dense(1)(x / scale.value) ** 2).mean()

    step = jl.Step(KEY, Scaled(), optax.sgd(0.1), train=True)
    assert step.initialize_model(np.full((2, 4), 7.0), calibrate=True).model_state == {"constants": {"scale": 7}}


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
        lambda rngs: nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
        lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, deterministic=True, rngs=rngs),
    ],
)
def test_flaxs_own_layers_train_without_a_word(make, said):
    assert train(make(nnx.Rngs(0)), steps=2)[0].step == 2
    assert not said()


def test_a_clone_may_be_written_to_but_a_transform_hides_no_write():
    def with_clone(model, x, ctx):
        model = nnx.clone(model)
        clip(model)
        update(model)
        return model(x) ** 2

    def under_jit(model, x, ctx):
        nnx.jit(clip)(model)
        return model(x) ** 2

    assert train(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), with_clone, steps=2)[0].step == 2
    with pytest.raises(ValueError, match="The model writes to"):
        train(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), under_jit)


def test_a_running_minimum_may_start_at_infinity(tmp_path, said):
    class Observer(nn.Module):
        @nn.compact
        def __call__(self, x):
            least = self.variable("batch_stats", "least", lambda: jnp.full(3, jnp.inf))
            least.value = least.value.at[0].min(x.min())
            return nn.Dense(1)(x)

    jl.checkpoint.save(tmp_path, train(Observer(), steps=2)[0])
    assert jl.checkpoint.steps(tmp_path) == [2] and not said()
