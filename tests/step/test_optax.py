"""Every optimizer that optax exports, against the loop in optax's own documentation."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=shape).astype("f4") for name, shape in {"a": (4, 3), "b": (3,), "c": (3, 2)}.items()}
BATCHES = list(parts.loader(48))
ARGUMENTS = {
    "learning_rate": 0.05,
    "key": KEY,
    "seed": 0,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 1.0,
    "opt": optax.sgd(0.1),
    "inner": optax.sgd(0.1),
    "optimizer": optax.sgd(0.1),
    "fast_optimizer": optax.sgd(0.1),
    "base_optimizer": optax.sgd(0.1),
    "sync_period": 4,
    "slow_step_size": 0.5,
    "max_backtracking_steps": 10,
    "max_linesearch_steps": 10,
    "max_consecutive_errors": 3,
    "every_k_schedule": 2,
}


def loss(params, batch, ctx=None):
    logits = jnp.tanh(batch["x"] @ params["a"] + params["b"]) @ params["c"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def exported():
    """The functions that take a learning rate, or that make an optimizer of another one."""
    for module in (optax, contrib):
        for name, make in sorted(vars(module).items()):
            parameters = inspect.signature(make).parameters if inspect.isfunction(make) and name[0] != "_" else {}
            if "GradientTransformation" not in str(parameters and inspect.signature(make).return_annotation):
                continue
            needed = {each for each, parameter in parameters.items() if parameter.default is parameter.empty}
            if needed <= ARGUMENTS.keys() and (needed or "learning_rate" in parameters or "polyak" in name):
                given = needed | ({"key"} & parameters.keys())
                yield name, lambda make=make, given=given: make(**{each: ARGUMENTS[each] for each in given})


def sam():
    adversary = optax.chain(contrib.normalize(), optax.sgd(0.05))
    return contrib.sam(optax.sgd(0.1), adversary, sync_period=2, opaque_mode=True)


OPTIMIZERS = {
    **dict(exported()),
    "lbfgs": optax.lbfgs,
    "scale_by_zoom_linesearch": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(10)),
    "scale_by_backtracking_linesearch": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    "clipped_lbfgs": lambda: optax.chain(optax.clip(1.0), optax.lbfgs()),
    "sam": sam,
    "sam_transparent": lambda: contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05))),
    "reduce_on_plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(patience=1)),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
}
# `test_gradient_fn.py` has these.
PER_EXAMPLE = {"dpsgd", "differentially_private_aggregate"}
SPECIAL = ["lbfgs", "scale_by_backtracking_linesearch", "sam", "sophia", "lookahead", "schedule_free_adamw", "momo"]


def optax_loop(name, frozen):
    """Returns the weights that were trained, and those to evaluate."""
    optimizer = optax.with_extra_args_support(OPTIMIZERS[name]())
    params = {key: jnp.asarray(value) for key, value in PARAMS.items() if key not in frozen}
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params

    @jax.jit
    def update(params, state, batch):
        def value_fn(params):
            return loss({**PARAMS, **params}, batch).mean()

        value, grad = jax.value_and_grad(value_fn)(params.fast if name == "lookahead" else params)
        extra = {"value": value}
        if "lbfgs" in name or "linesearch" in name:
            extra.update(grad=grad, value_fn=value_fn)
        elif name == "sam":
            extra = {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
        elif name == "sam_transparent":
            extra = {}
        elif name == "sophia":
            extra = {"obj_fn": value_fn}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in BATCHES:
        params, state = update(params, state, batch)
    evaluated = contrib.schedule_free_eval_params(state, params) if "schedule_free" in name else params
    return [{**PARAMS, **each} for each in (params if name == "lookahead" else (params, evaluated))]


def check(name, frozen=(), **options):
    model = jl.models.Frozen(PARAMS, "|".join(frozen)) if frozen else PARAMS
    step = jl.Step(KEY, model, OPTIMIZERS[name](), train=True, loss_fn=loss, **options)
    state, _ = jl.TrainLoop(step)(step.initialize_model(BATCHES[0]), BATCHES)
    trained, evaluated = optax_loop(name, frozen)
    parts.assert_close((state.params, step.bind(state)), (trained, evaluated), 2e-3 if "lbfgs" in name else 1e-4)
    _, outputs = jl.EvalLoop(jl.Step(KEY, model, loss_fn=loss))(state, BATCHES[:1])
    assert outputs.summary()["loss"] == pytest.approx(float(loss(evaluated, BATCHES[0]).mean()), rel=2e-3)
    return step, state


def test_the_list_has_what_it_should():
    assert {"adam", "lion", "muon", "prodigy", "polyak_sgd", "mechanize", "dpsgd", *SPECIAL} <= OPTIMIZERS.keys()


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - PER_EXAMPLE))
def test_an_optimizer_equals_its_own_loop(name):
    check(name)


@pytest.mark.parametrize("name", SPECIAL)
def test_also_when_frozen_and_in_microbatches(name):
    check(name, frozen=["a"], microbatches=2)


@pytest.mark.parametrize("name", ["lookahead", "schedule_free_adamw"])
def test_an_evaluation_of_a_checkpoint_has_the_right_weights(name, tmp_path, said):
    step, state = check(name)
    jl.checkpoint.save(tmp_path, state)
    evaluate = jl.Step(KEY, PARAMS, loss_fn=loss)
    restored = evaluate.restore_model(step.initialize_model(BATCHES[0]), tmp_path)
    parts.assert_same(evaluate.bind(restored), step.bind(state))
    assert not said()
    first = evaluate.initialize_model(BATCHES[0])
    parts.assert_same(evaluate.bind(evaluate.restore_model(first, tmp_path)), step.bind(state))
    follower = jl.OuterLoop(None, [jl.EvalLoop(evaluate)], jl.CheckpointSpec(tmp_path, iterate_stop_fn=lambda: True))
    _, outputs = follower(first, eval_specs=[jl.EvalSpec(BATCHES)])
    assert outputs.summary() == pytest.approx(jl.EvalLoop(evaluate)(state, BATCHES)[1].summary(), rel=1e-6)


def test_a_plateau_is_driven_by_the_evaluation_and_resumes(tmp_path):
    def on_plateau():
        return contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.2)

    def fit(name, total):
        plateau = jl.optim.PlateauAction("eval/loss", on_plateau())
        step = jl.Step(KEY, PARAMS, optax.chain(optax.sgd(0.3), plateau.scale), train=True, loss_fn=loss)
        evaluate = jl.EvalLoop(jl.Step(KEY, PARAMS, loss_fn=loss), end_actions=[plateau])
        outer = jl.OuterLoop(jl.TrainLoop(step), [evaluate], jl.CheckpointSpec(tmp_path / name))
        data = parts.loader(48, repeat=True)
        return outer(step.initialize_model(BATCHES[0]), data, total, 6, [jl.EvalSpec(BATCHES[:1])])[0]

    params = PARAMS
    record = on_plateau().init(params)
    for _ in range(12):
        for batch in BATCHES:
            grads = jax.grad(lambda params, batch: loss(params, batch).mean())(params, batch)
            params = jax.tree.map(lambda weight, grad, rate=0.3 * record.scale: weight - rate * grad, params, grads)
        _, record = on_plateau().update(params, record, value=loss(params, BATCHES[0]).mean())
    state = fit("straight", 72)
    assert optax.tree.get(state.opt_state, "scale") == record.scale < 0.5
    parts.assert_close(state.params, params, 1e-4)
    fit("cut", 48)
    parts.assert_same(fit("cut", 72), state)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("level", [3.0, -3.0])
def test_a_plateau_is_found_at_either_sign_and_in_either_direction(level, mode):
    def rates(values):
        plateau = jl.optim.PlateauAction("score", contrib.reduce_on_plateau(factor=0.5, patience=1), mode=mode)
        state = jl.TrainState.create(params=1.0, tx=plateau.scale)
        found = []
        for value in values:
            found.append(float(optax.tree.get(state.opt_state, "scale")))
            plateau(state, jl.Outputs({"score": [value]}))
        return found

    gains = np.array([0, 2, 4, 3, 6, 6]) * (1 if mode == "max" else -1)
    assert sum(rates([level] * 5)) == 2.875
    assert rates(level + gains) == [1, 1, 1, 1, 0.5, 0.5]
    with pytest.raises(ValueError, match='mode="max"'):
        jl.optim.PlateauAction("accuracy", contrib.reduce_on_plateau())
