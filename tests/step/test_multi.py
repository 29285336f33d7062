"""A `MultiStep` against the loop that one would write by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
GENERATOR = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(4)])
CRITIC = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(1)])
ORDER = ["critic", "critic", "generator"]


def critic_loss(critic, batch, ctx):
    fake = ctx.models["generator"](jnp.sin(batch["x"]))
    return (nn.softplus(-critic(batch["x"])) + nn.softplus(critic(fake)))[:, 0]


def generator_loss(generator, batch, ctx):
    return nn.softplus(-ctx.models["critic"](generator(jnp.sin(batch["x"]))))[:, 0]


def gan(partitioners=(None, None), train=True, generator=GENERATOR, **options):
    optimizers = (optax.adam(0.01), optax.sgd(0.1, 0.5)) if train else (None, None)
    steps = {
        "critic": jl.Step(KEY, CRITIC, optimizers[0], partitioners[0], train, loss_fn=critic_loss),
        "generator": jl.Step(KEY, generator, optimizers[1], partitioners[1], train, loss_fn=generator_loss, **options),
    }
    return jl.MultiStep(steps, ORDER if train else None)


def fit(step, evaluate=None, total=6, spec=None, actions=()):
    outer = jl.OuterLoop(jl.TrainLoop(step, end_actions=actions), evaluate and [jl.EvalLoop(evaluate)], spec)
    specs = evaluate and [jl.EvalSpec(parts.loader(24))]
    return outer(lambda: step.initialize_model(parts.arrays(8)), parts.loader(48, repeat=True), total, 2, specs)


def by_hand(first):
    params = {name: first[name].params for name in ORDER}
    optimizers = {"critic": optax.adam(0.01), "generator": optax.sgd(0.1, 0.5)}
    opt_states = {name: optimizers[name].init(params[name]) for name in params}

    def loss(own, name, params, batch):
        params = {**params, name: own}
        models = {"critic": CRITIC, "generator": GENERATOR}
        models = {each: model.bind({"params": params[each]}) for each, model in models.items()}
        loss_fn = critic_loss if name == "critic" else generator_loss
        return loss_fn(models[name], batch, type("Context", (), {"models": models})).mean()

    for batch in parts.loader(48):
        losses = []
        for name in ORDER:
            value, grads = jax.value_and_grad(loss)(params[name], name, params, batch)
            updates, opt_states[name] = optimizers[name].update(grads, opt_states[name])
            params[name] = optax.apply_updates(params[name], updates)
            losses.append(value)
    return params, losses


@pytest.mark.parametrize("options", [{}, {"microbatches": 2, "ema_decay": 0.9}])
def test_it_equals_the_hand_loop(options):
    step = gan(**options)
    params, losses = by_hand(step.initialize_model(parts.arrays(8)))
    state, outputs = fit(step)
    parts.assert_close({name: state[name].params for name in params}, params)
    parts.assert_close([outputs["critic/loss"][-1], outputs["generator/loss"][-1]], [np.mean(losses[:2]), losses[2]])
    assert [int(count) for count in (state["step"], state["critic"].step, state["generator"].step)] == [6, 12, 6]
    assert ("ema" in state["generator"].extras, "ema" in state["critic"].extras) == (bool(options), False)


def test_each_keeps_its_sharding_and_its_precision():
    mesh = jl.partition.make_mesh(data=8)
    partitioners = jl.DataParallelPartitioner(mesh), jl.FSDPPartitioner(mesh)
    state, outputs = fit(gan(partitioners), gan(partitioners, train=False))
    expected, expected_outputs = fit(gan(), gan(train=False))
    parts.assert_close((state, outputs.evals["eval"].summary()), (expected, expected_outputs.evals["eval"].summary()))
    assert state["critic"].params["layers_0"]["kernel"].is_fully_replicated
    assert not state["generator"].params["layers_0"]["kernel"].is_fully_replicated

    narrow = gan(generator=jl.models.MixedPrecision(GENERATOR, jnp.float16))
    state, _ = fit(narrow)
    assert ("loss_scale" in state["generator"].extras, "loss_scale" in state["critic"].extras) == (True, False)
    parts.assert_close(state["generator"].params, expected["generator"].params, 1e-2)


def test_resume_best_export_and_a_follower(tmp_path):
    def spec(name):
        return jl.CheckpointSpec(tmp_path / name, best="eval/critic/loss")

    export = jl.ExportAction(tmp_path / "export", select=lambda state: state["generator"].params)
    straight, outputs = fit(gan(), gan(train=False), spec=spec("a"), actions=[export])
    fit(gan(), gan(train=False), 4, spec("b"))
    parts.assert_same(fit(gan(), gan(train=False), spec=spec("b"))[0], straight)
    assert jl.checkpoint.Checkpoint.find(tmp_path / "a", "best").manifest.best["metric"] == "eval/critic/loss"
    params = straight["generator"].params
    parts.assert_same(jl.checkpoint.import_weights(max((tmp_path / "export").iterdir()), params), params)

    evaluate = gan(train=False)
    follower = jl.OuterLoop(None, [jl.EvalLoop(evaluate)], spec("a"))
    _, followed = follower(evaluate.initialize_model(parts.arrays(8)), eval_specs=[jl.EvalSpec(parts.loader(24))])
    assert followed.evals["eval"].summary() == outputs.evals["eval"].summary()


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_teacher_is_frozen_and_in_inference_mode(library):
    _, teacher, teacher_state = parts.build(library)

    def distil(student, batch, ctx):
        return ((student(batch["x"]) - ctx.models["teacher"](batch["x"])) ** 2).sum(-1)

    student = jl.Step(KEY, nn.Dense(2), optax.sgd(0.1), train=True, loss_fn=distil)
    step = jl.MultiStep({"student": student, "teacher": teacher})
    first = step.initialize_model(parts.arrays(8), states={"teacher": teacher_state})
    state, outputs = jl.TrainLoop(step)(first, [parts.arrays(8)] * 5)
    x = parts.arrays(8)["x"]
    expected = ((student.bind(first["student"])(x) - teacher.bind(teacher_state)(x)) ** 2).sum(-1).mean()
    assert list(outputs) == ["student/loss"]
    assert outputs["student/loss"][-1] < outputs["student/loss"][0] == pytest.approx(float(expected), rel=1e-5)
    parts.assert_same(state["teacher"], teacher_state)


def test_a_nan_names_its_model():
    step = gan()
    batch = parts.arrays(8)
    with pytest.raises(jl.NonFiniteError, match="loss of critic is NaN at step 2"):
        jl.TrainLoop(step)(step.initialize_model(batch), [batch, {**batch, "x": batch["x"] * np.nan}])


def test_what_cannot_work_is_refused_when_the_step_is_made():
    steps = gan().steps
    cases = {
        "must be a dict": lambda: jl.MultiStep(list(steps.values())),
        "cannot be named 'step'": lambda: jl.MultiStep({"step": steps["critic"]}),
        "takes `Step`s": lambda: jl.MultiStep({"adder": parts.adder()}),
        "never train": lambda: jl.MultiStep(steps, ["critic"]),
        "the steps' names": lambda: jl.MultiStep(steps, ["critic", "actor"]),
        "same partitioner": lambda: gan((jl.DataParallelPartitioner(), None)),
    }
    for message, make in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    with pytest.raises(KeyError, match="outside a `MultiStep`"):
        steps["critic"].initialize_model(parts.arrays(8))


def test_a_model_may_be_a_number_that_is_listed_later():
    def tempered(model, batch, ctx):
        return model(batch["x"]).sum(1) ** 2 * jnp.exp(ctx.models["alpha"])

    actor = jl.Step(KEY, nn.Dense(2), optax.sgd(0.1), train=True, loss_fn=tempered)
    state = jl.MultiStep({"actor": actor, "alpha": jl.Step(KEY, 0.0)}).initialize_model(parts.arrays(8))
    assert state["actor"].params["kernel"].shape == (4, 2)
    with pytest.raises(KeyError, match="'x'"):
        jl.MultiStep({"actor": actor, "alpha": jl.Step(KEY, 0.0)}).initialize_model({"y": np.ones(2)})


def test_each_plateau_has_its_own_record():
    actions = {
        name: jl.optim.PlateauAction(name, optax.contrib.reduce_on_plateau(patience=1), mode="min") for name in "ab"
    }
    state = {name: action.scale.init(0.0) for name, action in actions.items()}
    for improving in (3.0, 2.0):
        for action in actions.values():
            action(state, jl.Outputs({"a": [improving], "b": [1.0]}))
    assert [float(optax.tree.get(state[name], "scale")) for name in "ab"] == pytest.approx([1, 0.1])
