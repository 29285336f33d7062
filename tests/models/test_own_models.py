"""A user's own `Model` or `Wrapper` gets all that a built-in one gets, or an error that names the fix."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.models import Frozen, L2Regularized, Lazy, LoRA, MixedPrecision, Model, Variables, Wrapper
from tests import parts

KEY = jax.random.key(0)
X = parts.arrays(8)["x"]
NET = nn.Dense(4)
WRAPPED = {
    "Frozen": Frozen(NET, "kernel"),
    "LoRA": LoRA(NET, 2, "kernel"),
    "MixedPrecision": MixedPrecision(NET, jnp.float16),
}
each_wrapper = pytest.mark.parametrize("name", WRAPPED)


class Forwarding(Model):
    """Passes on only what is abstract. It has the other model in a closure, where no attribute shows it."""

    def __init__(self, get_model):
        self.get_model = get_model

    def init(self, ctx, use):
        return self.get_model().init(ctx, use)

    def apply(self, variables, ctx, use):
        return self.get_model().apply(variables, dataclasses.replace(ctx), use)

    def bind(self, variables):
        return self.get_model().bind(variables)


class ForwardingToAttribute(Forwarding):
    def __init__(self, model):
        self.inner = model

    def get_model(self):
        return self.inner


class ForwardingToList(Forwarding):
    def __init__(self, model):
        self.models = [model]

    def get_model(self):
        return self.models[0]


class ForwardingEverything(ForwardingToList):
    @property
    def scales_loss(self):
        return self.get_model().scales_loss

    def trainable_mask(self, params):
        return self.get_model().trainable_mask(params)


class PassThrough(Wrapper):
    def apply(self, variables, ctx, use):
        return super().apply(variables, ctx, use)


class Nesting(Wrapper):
    """Keeps the inner parameters under a key of its own."""

    def init_params(self, params, key):
        return {"body": params}

    def inner_params(self, params):
        return params["body"]

    def trainable_mask(self, params):
        return {"body": super().trainable_mask(params["body"])}


class Renaming(Wrapper):
    """Keeps the inner parameters in a list, so their names are gone."""

    def init_params(self, params, key):
        return [params["bias"], params["kernel"]]

    def inner_params(self, params):
        return dict(zip(["bias", "kernel"], params, strict=True))

    def trainable_mask(self, params):
        return jax.tree.leaves(super().trainable_mask(self.inner_params(params)))


def hidden(model):
    return Forwarding(lambda: model)


def loss_fn(model, x, ctx):
    return (model(x) - x) ** 2 / 10


def train_step(model, **options):
    # With weight decay, even a zero gradient would move a weight that should be frozen.
    return jl.Step(KEY, model, optax.adamw(0.1, weight_decay=0.5), train=True, loss_fn=loss_fn, **options)


def train(model):
    step = train_step(model, ema_decay=0.5)
    state = step.initialize_model(X)
    for _ in range(3):
        state, outputs = step(state, X)
    return state, dict(outputs), step.bind(state)(X)


def names_the_fix(name):
    return pytest.raises(TypeError, match=rf"^{name} .*Derive the model that holds it from `models\.Wrapper`")


@each_wrapper
def test_a_model_that_passes_everything_on_trains_bit_equal(name):
    model = WRAPPED[name]
    expected = train(model)
    state, _, _ = expected
    assert all(moment.any() for moment in jax.tree.leaves(state.opt_state[0].mu))
    parts.assert_same(train(PassThrough(model)), expected)
    parts.assert_same(train(ForwardingEverything(model)), expected)
    parts.assert_same(PassThrough(model).merge(state, use_ema=True), model.merge(state, use_ema=True))


@each_wrapper
@pytest.mark.parametrize(
    "hide",
    [
        hidden,
        ForwardingToAttribute,
        ForwardingToList,
        lambda model: MixedPrecision(hidden(PassThrough(model)), jnp.bfloat16),
        lambda model: Lazy(lambda key: hidden(model)),
    ],
    ids=["closure", "attribute", "list", "between wrappers", "lazy"],
)
def test_a_hidden_wrapper_is_an_error(name, hide):
    with names_the_fix(name):
        train_step(hide(WRAPPED[name])).initialize_model(X)


@each_wrapper
def test_a_hidden_wrapper_is_an_error_with_a_state_from_a_checkpoint(name, tmp_path):
    first = train_step(WRAPPED[name]).initialize_model(X)
    jl.checkpoint.save(tmp_path, first)
    step = train_step(hidden(WRAPPED[name]))
    state = step.restore_model(first, tmp_path)
    with names_the_fix(name):
        step(state, X)
    with names_the_fix(name):
        jl.TrainLoop(train_step(hidden(WRAPPED[name]), microbatches=2))(state, [X] * 2)


def test_a_hidden_wrapper_is_an_error_with_the_state_of_the_plain_model():
    state = train_step(NET).initialize_model(X)
    with names_the_fix("Frozen freezes kernel,"):
        train_step(hidden(WRAPPED["Frozen"]))(state, X)


def test_freezing_other_weights_does_not_cover_for_a_hidden_wrapper():
    net = nn.Sequential([nn.Dense(4), nn.Dense(4)])
    model = Frozen(hidden(Frozen(net, "layers_0")), "layers_1")
    with names_the_fix("Frozen freezes layers_0/bias, layers_0/kernel,"):
        train_step(model).initialize_model(X)


@each_wrapper
def test_a_hidden_wrapper_still_evaluates(name):
    model = WRAPPED[name]
    state = train_step(model).initialize_model(X)
    _, expected = jl.Step(KEY, model, loss_fn=loss_fn)(state, X)
    _, outputs = jl.Step(KEY, hidden(model), loss_fn=loss_fn)(state, X)
    assert outputs["loss"] == expected["loss"]


def test_wrappers_that_need_nothing_of_the_step_may_be_hidden():
    model = MixedPrecision(L2Regularized(NET, 0.1), jnp.bfloat16)
    parts.assert_same(train(hidden(model)), train(model))


@pytest.mark.parametrize("rearrange", [Nesting, Renaming])
def test_a_wrapper_may_rearrange_the_parameters(rearrange):
    model = WRAPPED["Frozen"]
    parts.assert_same(train(rearrange(model)), train(model))
    with names_the_fix("Frozen"):
        train_step(hidden(rearrange(model))).initialize_model(X)


def test_the_needs_of_a_users_wrapper_are_checked_too():
    class Scaled(Wrapper):
        scales_loss = True

    class FrozenVectors(Wrapper):
        def trainable_mask(self, params):
            return jax.tree.map(lambda weight: weight.ndim > 1, params)

    assert "loss_scale" in train_step(Scaled(NET)).initialize_model(X).extras
    for wrapper in (Scaled, FrozenVectors):
        with names_the_fix(wrapper.__name__):
            train_step(hidden(wrapper(NET))).initialize_model(X)


def test_a_wrapper_takes_the_init_fn_of_linen():
    variables = NET.init(jax.random.key(7), X)
    state = train_step(PassThrough(NET)).initialize_model(X, init_fn=lambda key, batch: variables)
    parts.assert_same(state.params, variables["params"])


def test_a_dataclass_may_have_a_required_field_named_inner():
    @dataclasses.dataclass
    class Named(ForwardingToAttribute):
        inner: Model
        name: str

    frozen = WRAPPED["Frozen"]
    assert Named(frozen, "a").inner is PassThrough(frozen).inner is frozen
    assert frozen.inner.inner is None


class Affine(Model):
    """A model of no library, whose offset is not trained."""

    def init(self, ctx, use):
        return Variables({"gain": jnp.float32(2), "offset": jnp.float32(1)}, {}, {})

    def apply(self, variables, ctx, use):
        return use(self.bind(variables), ctx), variables

    def bind(self, variables):
        return lambda x: variables.params["gain"] * x + variables.params["offset"]

    def trainable_mask(self, params):
        return {"gain": True, "offset": False}


@pytest.mark.parametrize("model", [Affine(), Lazy(lambda key: Affine())], ids=["plain", "lazy"])
def test_a_users_model_says_what_is_trained(model):
    step = jl.Step(KEY, model, optax.sgd(1), train=True)
    state, _ = step(step.initialize_model((1,)), np.array([3.0]))
    assert state.params == {"gain": -1, "offset": 1}


def test_lazy_refuses_what_the_step_must_know_before_the_model_is_built():
    for model in (WRAPPED["Frozen"], ForwardingEverything(WRAPPED["MixedPrecision"])):
        with pytest.raises(TypeError, match="Put `Lazy` inside the wrapper"):
            train_step(Lazy(lambda key, model=model: model)).initialize_model(X)
