"""Steps compose, and an override that adds nothing changes nothing."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.outputs import Accumulator, losses_in, stack_outputs
from tests import parts

KEY = jax.random.key(5)
BATCHES = list(parts.loader(32))
RATES = [0.1, 0.01]


def critic_loss(critic, batch, ctx):
    fake = ctx.models["actor"](batch["x"]) + jax.random.normal(ctx.key, batch["x"].shape)
    return (critic(fake)[:, 0] - batch["y"]) ** 2


def actor_loss(actor, batch, ctx):
    return ctx.models["critic"](actor(batch["x"]))[:, 0] ** 2


def pair(key=KEY, rate=0.1, train=True, partitioner=None, cls=jl.MultiStep, **options):
    def step(width, loss_fn, rate, **options):
        optimizer = optax.inject_hyperparams(optax.sgd)(rate) if train else None
        return jl.Step(key, nn.Dense(width), optimizer, partitioner, train, loss_fn=loss_fn, **options)

    return cls({"critic": step(1, critic_loss, rate, **options), "actor": step(4, actor_loss, 0.05)})


def trained(step, batches=BATCHES):
    return jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)


@pytest.mark.parametrize("devices", [None, 2])
def test_a_sweep_of_several_models_equals_its_members_alone(devices):
    partitioner = devices and jl.DataParallelPartitioner(jax.sharding.Mesh(jax.devices()[:devices], ("data",)))
    sweep = jl.VmapStep(pair(partitioner=partitioner), 2, hyperparams={"critic/learning_rate": RATES})
    state, outputs = trained(sweep)
    _, evaluation = jl.EvalLoop(jl.VmapStep(pair(train=False, partitioner=partitioner), 2))(state, BATCHES)
    assert len(state["actor"].params["kernel"].addressable_shards[0].data) == 2 // (devices or 1)
    key = jax.random.fold_in(KEY, 1)
    alone, expected = trained(pair(key, RATES[1]))
    parts.assert_close(jax.tree.leaves(sweep.member(state, 1)), jax.tree.leaves(alone), 1e-4)
    assert outputs.member(1).summary() == pytest.approx({**expected.summary(), "diverged": 0}, rel=1e-4)
    _, expected = jl.EvalLoop(pair(key, train=False))(alone, BATCHES)
    assert evaluation.member(1).summary() == pytest.approx(expected.summary(), rel=1e-4)


def test_such_a_sweep_resumes_and_leaves_behind_a_member_that_diverges(tmp_path, said):
    sweep = jl.VmapStep(pair(), 2, hyperparams={"learning_rate": [1e30, 0.01]})

    def fit(name, total):
        outer = jl.OuterLoop(jl.TrainLoop(sweep), checkpoint_spec=jl.CheckpointSpec(tmp_path / name))
        return outer(lambda: sweep.initialize_model(BATCHES[0]), parts.loader(32, repeat=True), total, 2)

    straight, outputs = fit("a", 4)
    assert len(said("Member 0 diverged at step")) == 1
    assert np.isnan(outputs.summary()["actor/loss"]).tolist() == [True, False]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(straight))
    fit("b", 2)
    parts.assert_same(fit("b", 4)[0], straight)


def test_a_skip_covers_only_the_outputs_of_its_model():
    def step(loss_fn, **options):
        return jl.Step(KEY, 1.0, optax.sgd(0.0), train=True, loss_fn=loss_fn, **options)

    both = {"a": step(lambda w, x, ctx: w / x, skip_nonfinite=True), "b": step(lambda w, x, ctx: w * x)}
    _, outputs = trained(jl.VmapStep(jl.MultiStep(both), 2, batch_axis=0), [np.ones((2, 2)), np.zeros((2, 2))])
    assert outputs.member(0).summary() == {"a/loss": 1, "a/skipped": 1, "b/loss": 0.5, "diverged": 0}


def descend(weight, batch):
    loss, grad = jax.value_and_grad(lambda weight: ((batch["x"] @ weight - batch["y"]) ** 2).mean())(weight)
    return weight - 0.1 * grad, {"loss": loss}


def descend_in_a_dict(state, batch):
    state["w"], outputs = descend(state["act"](state["w"]), batch)
    state["step"] += 1
    return state, outputs


@pytest.mark.parametrize(
    ("fn", "wrap"), [(descend, lambda w: w), (descend_in_a_dict, lambda w: {"step": 0, "w": w, "act": jnp.tanh})]
)
def test_a_sweep_of_a_function_equals_its_members_alone(fn, wrap):
    def step(key):
        return jl.FunctionStep(
            fn, init_fn=lambda key, batch: wrap(jax.random.normal(key, batch["x"].shape[1:])), base_prng=key
        )

    def weight(state):
        return state["w"] if isinstance(state, dict) else state

    sweep = jl.VmapStep(step(KEY), 3)
    state = sweep.initialize_model(BATCHES[0])
    state, outputs = jl.TrainLoop(sweep)(sweep(state, BATCHES[0])[0], BATCHES[1:])
    assert (state["step"], outputs.num_members) == (4, 3)
    for index in (0, 2):
        alone, expected = trained(step(jax.random.fold_in(KEY, index)))
        parts.assert_close(weight(sweep.member(state, index)), weight(alone))
        assert outputs.member(index)["loss"] == pytest.approx(expected["loss"][1:], rel=1e-5)


def test_a_function_needs_a_way_to_initialise():
    with pytest.raises(TypeError, match="init_fn=lambda key, batch"):
        jl.VmapStep(jl.FunctionStep(descend), 2)
    with pytest.raises(TypeError, match="init_fn=lambda key, batch"):
        jl.FunctionStep(descend).initialize_model((1,))
    with pytest.raises(ValueError, match="only for `init_fn`"):
        jl.FunctionStep(descend, base_prng=KEY)


class PassesOn(jl.Step):
    def run(self, state, batch):
        return super().run(state, batch)


def squared(params, batch, ctx=None):
    return (batch["x"] @ params["w"] - batch["y"]) ** 2


class WithACount(nn.Module):
    @nn.compact
    def __call__(self, batch):
        count = self.param("count", lambda key: jnp.int32(2))
        return (nn.Dense(1)(batch["x"])[:, 0] * count) ** 2


@pytest.mark.parametrize(
    ("model", "optimizer", "loss_fn"),
    [
        ({"w": np.ones(4, "f4")}, optax.lookahead(optax.sgd(0.1), 2, 0.5), squared),
        ({"w": jnp.ones(4, jnp.bfloat16)}, optax.contrib.momo(0.1), squared),
        (WithACount(), optax.adam(0.1), None),
    ],
    ids=["lookahead", "half precision", "an integer parameter"],
)
def test_an_override_that_only_passes_on_changes_nothing(model, optimizer, loss_fn, said):
    plain, own = (cls(KEY, model, optimizer, train=True, loss_fn=loss_fn) for cls in (jl.Step, PassesOn))
    expected, expected_outputs = trained(plain)
    state, outputs = trained(own)
    parts.assert_same(
        jax.tree.leaves((state, own.eval_params(state))), jax.tree.leaves((expected, plain.eval_params(expected)))
    )
    assert outputs == expected_outputs
    assert not said()


def test_dpsgd_gets_a_gradient_for_each_example_with_any_override():
    class PerExample(jl.Step):
        def run(self, state, batch):
            grads = jax.vmap(jax.grad(squared), (None, 0))(state.params, batch)
            return state.apply_gradients(grads=grads), None

    arguments = KEY, {"w": np.ones(4, "f4")}, optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), None, True
    parts.assert_close(
        trained(PassesOn(*arguments, loss_fn=squared))[0].params, trained(PerExample(*arguments))[0].params
    )


def test_an_update_of_ones_own_gets_lookahead_as_it_was_given():
    class Own(jl.Step):
        def run(self, state, batch):
            grads = jax.grad(lambda fast: squared(fast, batch).mean())(state.params.fast)
            return state.apply_gradients(grads=grads), None

    params = optax.LookaheadParams.init_synced({"w": jnp.ones(4)})
    state, _ = trained(Own(KEY, params, optax.lookahead(optax.sgd(0.1), 2, 0.5), train=True))
    assert isinstance(state.opt_state, optax.LookaheadState)
    parts.assert_close(state.params.fast, state.params.slow)


def test_an_override_in_a_sweep_gets_its_members_keys():
    class Draws(jl.Step):
        def run(self, state, batch):
            return state, {"noise": jax.random.normal(self.prng_key(state.step))}

    def noise(step):
        return jl.EvalLoop(step)(step.initialize_model((1,)), [np.ones(1)] * 2)[1]

    alone = noise(Draws(jax.random.fold_in(KEY, 1), 1.0))
    assert noise(jl.VmapStep(Draws(KEY, 1.0), 2)).member(1)["noise"] == pytest.approx(alone["noise"])


class Hooked(jl.MultiStep):
    def run(self, state, batch):
        state, outputs = super().run(state, batch)
        return state, {name: value * 1 for name, value in outputs.items()}

    def end(self, state, outputs):
        return state, {name: value.item() for name, value in outputs.items()}


def test_what_must_be_finite_passes_through_overrides():
    with pytest.raises(jl.NonFiniteError, match="loss of critic is NaN at step 2"):
        trained(pair(cls=Hooked), [BATCHES[0], {**BATCHES[0], "x": BATCHES[0]["x"] * np.nan}])


@pytest.mark.parametrize("partitioner", [None, jl.DataParallelPartitioner()], ids=["one device", "a mesh"])
def test_several_models_get_the_index_of_the_batch_also_when_not_fused(partitioner):
    step = jl.Step(KEY, 1.0, None, partitioner, loss_fn=lambda w, x, ctx: x * ctx.batch_index)
    both = Hooked({"a": step})
    assert jl.EvalLoop(both)(both.initialize_model((8,)), [np.ones(8)] * 3)[1]["a/loss"] == [0, 1, 2]


def test_the_outputs_alone_tell_of_the_members(said):
    sgd = optax.inject_hyperparams(optax.sgd)(0.0)
    step = jl.Step(KEY, 0.0, sgd, train=True, loss_fn=lambda w, x, ctx: (w - x) ** 2)
    sweep = jl.VmapStep(step, 2, hyperparams={"learning_rate": [0.1, np.nan]})
    state = sweep.initialize_model((1,))
    assert sorted(sweep(state, np.ones(2))[1]) == ["diverged", "learning_rate", "loss"]
    stacked = stack_outputs(sweep.program().call(state, np.ones(2))[1])
    assert losses_in(stacked, 0)["every member"]["loss"].tolist() == [0]
    assert len(said("Member 1 diverged at step 1")) == 1

    accumulator = Accumulator()
    accumulator.add(stacked, [2])
    saved = json.loads(json.dumps(accumulator.get_state()))
    accumulator = Accumulator()
    accumulator.set_state(saved)
    outputs = accumulator.outputs("train", 1)
    assert list(outputs) == ["loss", "diverged", "learning_rate"]
    for each in (outputs, accumulator.last_step("train", 1), jl.Outputs.from_state(outputs.get_state())):
        assert each.num_members == 2

    del saved["num_members"]  # As in a checkpoint that does not record it.
    accumulator.set_state(saved)
    accumulator.add(stacked, [2])
    assert accumulator.outputs("train", 2).member(0)["loss"] == [1, 1]
