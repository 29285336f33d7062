"""An export is the model that an evaluation would use, whole."""

import itertools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import checkpoint, models
from tests import parts
from tests.checkpoint import exported

KEY = jax.random.key(0)
MATRICES = "kernel$|layers/./weight$|^w$"
WRAPPERS = {
    "none": lambda model: model,
    "lora": lambda model: models.LoRA(model, 2, MATRICES, alpha=8),
    "frozen": lambda model: models.Frozen(model, "bias$|^b$"),
    "reparametrized": lambda model: models.Reparametrized(
        model, lambda w: w * jl.nn.parameter((), jax.nn.initializers.ones) * 2, MATRICES
    ),
    "nested": lambda model: models.L2Regularized(
        models.LoRA(models.Reparametrized(model, jnp.tanh, MATRICES), 1, MATRICES), 0.1
    ),
}
RECIPES = {
    "adam": (optax.adam(0.05), {}, {}),
    "schedule_free": (optax.contrib.schedule_free_adamw(0.05), {}, {}),
    "lookahead": (optax.lookahead(optax.adam(0.05), 3, 0.5), {}, {}),
    "average": (optax.adam(0.05), {"ema_decay": 0.7}, {"use_ema": True}),
}


def train_and_export(directory, library, wrapper, recipe):
    """Returns the logits of the run's last evaluation."""
    make, loss_fn = parts.LIBRARIES[library]
    optimizer, options, eval_options = RECIPES[recipe]
    model = WRAPPERS[wrapper](make(KEY))
    step = jl.Step(KEY, model, optimizer, train=True, loss_fn=loss_fn, **options)
    extra = {"model_state": {"mean": np.zeros(4, np.float32)}} if library == "pytree" else {}
    evaluate = jl.EvalLoop(jl.Step(KEY, model, loss_fn=loss_fn, **eval_options))
    outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=[jl.ExportAction(directory)]), [evaluate])
    state = step.initialize_model(parts.arrays(1), **extra)
    _, outputs = outer_loop(state, parts.loader(40), 5, eval_specs=[jl.EvalSpec([parts.arrays(6, seed=3)])])
    return outputs.evals["eval"]["logits"]


@pytest.mark.parametrize("seed", range(5))
def test_a_new_process_gets_the_outputs_of_the_evaluation(tmp_path, seed):
    """Over all seeds, each library meets each wrapper and each recipe."""
    wrappers = itertools.islice(itertools.cycle(WRAPPERS), seed, None)
    recipes = itertools.islice(itertools.cycle(random.Random(0).sample(list(RECIPES), 4) * 2), seed * 3, None)
    cases = list(zip(parts.LIBRARIES, wrappers, recipes, strict=False))
    expected = [train_and_export(tmp_path / case[0], *case) for case in cases]
    files = [f"{library}={tmp_path / library / '5.safetensors'}" for library, *_ in cases]
    found = json.loads(parts.python(exported.__file__, *files).stdout)
    for case, ours, theirs in zip(cases, expected, found, strict=True):
        np.testing.assert_allclose(theirs, np.reshape(ours, (6, 2)), atol=2e-5, rtol=1e-4, err_msg=str(case))


def test_under_lora_with_statistics_and_an_average(tmp_path):
    logits = train_and_export(tmp_path, "linen", "lora", "average")
    np.testing.assert_allclose(exported.linen(tmp_path / "5.safetensors"), np.reshape(logits, (6, 2)), atol=2e-5)


def linear(model, **options):
    return jl.Step(KEY, model, optax.sgd(0.1), train=True, loss_fn=lambda m, x, ctx: x @ m["w"], **options)


def test_integer_arrays_are_part_of_the_model(tmp_path):
    tree = {"w": np.ones((2, 2), np.float32), "norm": {"scale": np.ones(2, np.float32), "count": np.array(7, np.int32)}}
    model = models.Frozen(tree, "norm")
    step = linear(model)
    state, _ = jl.TrainLoop(step, end_actions=[jl.ExportAction(tmp_path)])(
        step.initialize_model((1, 2)), [np.ones((1, 2))]
    )
    parts.assert_same(checkpoint.import_weights(tmp_path / "1.safetensors", tree), model.merge(state))
    assert model.merge(state)["norm"]["count"] == 7
    unwrapped = linear(tree)
    assert unwrapped(unwrapped.adopt(state.replace(params=model.merge(state))), np.ones((1, 2)))[0].step == 2


def test_several_models_and_a_sweep(tmp_path):
    tuned = linear(models.LoRA({"w": np.ones((2, 2), np.float32)}, 1, "w"))
    step = jl.VmapStep(jl.MultiStep({"tuned": tuned, "plain": linear({"w": np.ones((2, 2), np.float32)})}), 2)
    state, _ = jl.TrainLoop(step, end_actions=[jl.ExportAction(tmp_path)])(
        step.initialize_model((1, 2)), [np.ones((1, 2))] * 2
    )
    found = checkpoint.import_weights(tmp_path / "2.safetensors", checkpoint.weight_shapes(tmp_path / "2.safetensors"))
    assert set(found) == {"tuned/w", "plain/w"}
    parts.assert_close(found["tuned/w"][1], tuned.bind(step.member(state, 1)["tuned"])["w"])


def test_adapters_that_no_step_can_merge_are_refused_before_training(tmp_path):
    inner = linear(models.LoRA({"w": np.ones((2, 2), np.float32)}, 1, "w"))
    batches = iter([np.ones((1, 2))])
    with pytest.raises(ValueError, match=r"select=step\.eval_weights"):
        jl.TrainLoop(jl.FunctionStep(inner.run), end_actions=[jl.ExportAction(tmp_path)])(
            inner.initialize_model((1, 2)), batches
        )
    assert list(batches)


def test_the_newer_of_two_exports_to_a_directory_is_read(tmp_path):
    checkpoint.export_weights(tmp_path, {"a": np.ones(4), "b": np.ones(4)}, max_shard_bytes=32)
    checkpoint.export_weights(tmp_path / "model.safetensors", {"a": np.full(4, 2.0), "b": np.full(4, 2.0)})
    assert checkpoint.import_weights(tmp_path, {"a": np.zeros(4), "b": np.zeros(4)})["b"].tolist() == [2] * 4


@pytest.mark.parametrize("dtype", ["e8m0fnu", "e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2"])
def test_every_narrow_float_is_read_as_it_was_exported(tmp_path, dtype):
    tree = {"w": np.array([0.5, 1, 4]).astype(f"float8_{dtype}")}
    checkpoint.export_weights(tmp_path / "w.safetensors", tree)
    parts.assert_same(checkpoint.import_weights(tmp_path / "w.safetensors", tree), tree)
