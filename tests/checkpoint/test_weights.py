"""Weights from and for other tools, and checkpoints without the frozen ones."""

import json
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._cli import main
from jaxloop.errors import CheckpointError
from tests import parts

PARAMS = {f"layer_{i}": {"kernel": np.arange(24, dtype=np.float32).reshape(8, 3) + i} for i in range(5)}
OUT = {"rename": {r"layer_(\d)/kernel": r"layers.\1.weight"}, "transform": lambda name, w: w.T.astype(jnp.bfloat16)}
IN = {"rename": {r"layers\.(\d)\.weight": r"layer_\1/kernel"}, "transform": lambda path, w: w.T, "cast": True}


@pytest.mark.parametrize("on_s3", [False, True])
def test_shards_go_out_and_come_back_into_their_sharding(tmp_path, request, on_s3):
    directory = request.getfixturevalue("bucket") if on_s3 else tmp_path
    for size in (48, 100):
        checkpoint.export_weights(directory, PARAMS, max_shard_bytes=size, **OUT)
    rows = jax.NamedSharding(jl.partition.make_mesh(), jax.P("data"))
    like = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=rows), PARAMS)
    for path in (directory, f"{directory}/model.safetensors.index.json"):
        loaded = checkpoint.import_weights(path, like, **IN)
        parts.assert_same(loaded, PARAMS)
        assert {leaf.sharding for leaf in jax.tree.leaves(loaded)} == {rows}
    assert checkpoint.weight_shapes(directory)["layers.4.weight"] == jax.ShapeDtypeStruct((3, 8), jnp.bfloat16)
    if not on_s3:
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert sorted(set(index["weight_map"].values())) == sorted(file.name for file in tmp_path.glob("*.safetensors"))
        assert index["metadata"] == {"total_size": 240}
        assert list(safetensors.numpy.load_file(tmp_path / "model-00003-of-00003.safetensors")) == ["layers.4.weight"]


def test_the_host_holds_one_tensor_at_a_time(tmp_path):
    weights = {str(i): np.ones(2**20, np.float16) for i in range(16)}
    checkpoint.export_weights(tmp_path, weights, max_shard_bytes=2**23)
    sharding = jax.NamedSharding(jl.partition.make_mesh(), jax.P("data"))
    like = {name: jax.ShapeDtypeStruct((8,), "float32", sharding=sharding) for name in weights}
    tracemalloc.start()
    checkpoint.import_weights(tmp_path, like, transform=lambda path, w: w[:8], cast=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**21 <= peak < 2**23


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cast": False}, r"layer_0/kernel is bfloat16\[8, 3\] in the file.*`cast=True`"),
        ({"transform": None}, r"bfloat16\[3, 8\] in the file, but float32\[8, 3\].*transpose"),
        ({"rename": None}, r"layers.0.weight, .* are in the file, .*layer_0/kernel, .* are in the model"),
        ({"rename": {"4": None, **IN["rename"]}}, "layer_4/kernel is in the model, but not in the file"),
        ({"rename": {"mlp": "x"}}, "matches nothing"),
        ({"rename": lambda name: "x"}, "sends both"),
        ({"transform": lambda path, w: None}, "must return an array"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, change, message):
    checkpoint.export_weights(tmp_path, PARAMS, max_shard_bytes=100, **OUT)
    with pytest.raises((ValueError, TypeError), match=message):
        checkpoint.import_weights(tmp_path, PARAMS, **{**IN, **change})


def test_a_part_of_a_model_and_a_missing_shard(tmp_path):
    checkpoint.export_weights(tmp_path, PARAMS, max_shard_bytes=100)
    like = {"layer_1": {"kernel": np.zeros((8, 3), np.float32)}, "head": np.zeros(2)}
    loaded = checkpoint.import_weights(tmp_path, like, where="layer")
    parts.assert_same(loaded, {**like, "layer_1": PARAMS["layer_1"]})
    (tmp_path / "model-00002-of-00005.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="not there: model-00002"):
        checkpoint.import_weights(tmp_path, PARAMS)


def test_float8_and_keys(tmp_path):
    tree = {"w": jnp.ones(3, jnp.float8_e4m3fn), "key": jax.random.key(3)}
    checkpoint.export_weights(tmp_path / "model.safetensors", tree)
    parts.assert_same(checkpoint.import_weights(tmp_path, {"w": tree["w"] * 0, "key": jax.random.key(0)}), tree)


def tuning(scale=1.0):
    noise = np.random.RandomState(0).randint(-999, 999, (128, 128)).astype(np.float32)  # It does not compress.
    base = {"w": scale * noise / 999, "b": np.ones(128, np.float32)}
    model = jl.models.LoRA(base, 1, "w")
    return jl.Step(jax.random.key(0), model, optax.sgd(1e-3), train=True, loss_fn=lambda m, x, ctx: x @ m["w"] * m["b"])


def tune(directory, total, scale=1.0, lazy=False, loop=jl.TrainLoop, save_frozen=False):
    step, x = tuning(scale), np.ones((2, 128))
    outer = jl.OuterLoop(loop(step), [], jl.CheckpointSpec(directory, save_frozen=save_frozen))
    state = (lambda: step.initialize_model(x)) if lazy else step.initialize_model(x)
    return outer(state, jl.data.ArrayLoader(x, 2, repeat=True), total, 2)[0]


def size_of(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


@pytest.mark.parametrize("lazy", [False, True])
def test_checkpoints_without_the_frozen_weights(tmp_path, capsys, lazy):
    expected = tune(tmp_path / "whole", 6, save_frozen=True)
    for total in (2, 4, 6):
        state = tune(tmp_path / "small", total, lazy=lazy)
    parts.assert_same(state, expected)
    assert size_of(tmp_path / "small/6") < size_of(tmp_path / "whole/6") / 3
    formats = [
        json.loads((tmp_path / f"{name}/6/jaxloop/metadata").read_text())["format"] for name in ("whole", "small")
    ]
    assert formats == [3, 3]  # Both note LoRA's `alpha`.
    assert main(["inspect", str(tmp_path / "small"), "--verify"]) == 0
    assert capsys.readouterr().out.count("left out") == 2
    fresh = tuning().initialize_model((1, 128))
    parts.assert_same(checkpoint.warm_start(tmp_path / "small", fresh).params, expected.params)
    with pytest.raises(CheckpointError, match="other values for params/w"):
        tune(tmp_path / "small", 8, scale=2.0, lazy=lazy)
    with pytest.raises(CheckpointError, match="only their shapes"):
        checkpoint.restore(tmp_path / "small", jax.eval_shape(lambda: fresh))
    assert checkpoint.steps(tmp_path / "small") == [2, 4, 6]


def test_a_frozen_weight_that_a_hook_has_changed_is_stored(tmp_path):
    class Editing(jl.TrainLoop):
        def end(self, state, outputs):
            return state.replace(params={**state.params, "b": state.params["b"] + 1}), outputs

    for total in (2, 4, 6):
        state = tune(tmp_path, total, loop=Editing)
    assert (state.params["b"] == 4).all()


def test_format_2_keeps_opening(tmp_path):
    """The fixture is step 2 of this very run."""
    shutil.copytree(parts.ROOT / "tests/fixtures/format_2", tmp_path / "run")
    assert checkpoint.Checkpoint.find(tmp_path / "run").leaves["params/w"].is_left_out
    parts.assert_close(tune(tmp_path / "run", 4), tune(tmp_path / "fresh", 4))
    assert checkpoint.steps(tmp_path / "run") == [2, 4]
