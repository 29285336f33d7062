"""Under `MixedPrecision` and `also_train`, trained weights are float32 in the state, whatever the model has."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.models import Frozen, LoRA, MixedPrecision
from tests import parts
from tests.fixtures import half_weights
from tests.fixtures.half_weights import BATCH, CUT, WRAPPERS, make_step

KEY = jax.random.key(0)
STORED = parts.ROOT / "tests/fixtures/commit_c678631/half_weights"


def trained(step, steps=200):
    return jl.TrainLoop(step)(step.initialize_model(BATCH), [BATCH] * steps)[0]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_small_updates_add_up(kind):
    step = make_step(kind)
    state = trained(step)
    assert state.params["gain"] == pytest.approx(0.8, abs=1e-4)
    assert step.bind(state)["gain"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: Frozen(MixedPrecision(model), "kernel"),
        lambda model: MixedPrecision(Frozen(model, "kernel")),
        lambda model: LoRA(MixedPrecision(model), 1, "kernel", also_train="bias"),
    ],
)
def test_frozen_weights_and_the_models_view_stay_narrow(wrap):
    def loss_fn(model, x, ctx):
        y = model(x.astype(jnp.bfloat16))
        assert y.dtype == jnp.bfloat16
        return y

    def step_of(*arguments, **options):
        return jl.Step(KEY, wrap(nn.Dense(2, param_dtype=jnp.bfloat16)), *arguments, loss_fn=loss_fn, **options)

    state = trained(step_of(optax.sgd(0.1), train=True, ema_decay=0.5, microbatches=2), 2)
    assert (jax.tree.leaves(state.params["kernel"])[0].dtype, state.params["bias"].dtype) == ("bfloat16", "float32")
    assert step_of(use_ema=True)(state, BATCH)[1]["loss"] > step_of()(state, BATCH)[1]["loss"]


@pytest.mark.parametrize("spec", [None, BATCH])
def test_a_second_stage_keeps_every_bit(spec):
    step = make_step("mixed_precision")
    state = trained(step, 3)
    parts.assert_same(step.adopt(state, spec), state)
    assert step.bind(step.adopt(state, spec))["gain"].dtype == jnp.bfloat16


def test_narrow_weights_that_were_put_into_the_state_are_refused():
    step = make_step("mixed_precision")
    state = step.initialize_model(BATCH)
    state = state.replace(params=optax.tree.cast(state.params, jnp.bfloat16))
    with pytest.raises(ValueError, match="params/gain is bfloat16"):
        step(state, BATCH)
    assert step(step.adopt(state), BATCH)[0].params["gain"] == pytest.approx(0.999)


def test_a_sweep_has_them_too():
    assert trained(jl.VmapStep(make_step("also_train"), 2)).params["gain"] == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize("partitioner", [None, jl.FSDPPartitioner])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_run_that_stored_them_in_bfloat16_resumes(kind, partitioner, tmp_path):
    directory = shutil.copytree(STORED / kind, tmp_path / kind)
    stored = jl.checkpoint.Checkpoint.find(directory).leaves
    assert stored["params/gain"].dtype == stored["opt_state/0/mu/gain"].dtype == "bfloat16"
    step = make_step(kind, partitioner and partitioner())
    restored = step.restore_model(step.initialize_model(BATCH), directory)
    assert restored.opt_state[0].mu["gain"].dtype == jnp.float32
    assert np.asarray(restored.opt_state[0].mu["gain"]) == pytest.approx(1 - 0.9**CUT, rel=0.02)
    half_weights.run(step, directory, CUT + 100)
    state = half_weights.run(step, directory, CUT + 200)
    # The stored steps were rounded away.
    assert np.asarray(state.params["gain"]) == pytest.approx(0.8, abs=1e-3)
    assert not (directory / "damaged").exists()
