"""Checkpoints without a loop."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training import train_state

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._cli import main
from jaxloop.checkpoint import _checksum, _format
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from tests import parts


def odd(n):
    return {
        "keys": (jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"), 3), jax.random.PRNGKey(n)),
        "narrow": [jnp.full(3, n, dtype) for dtype in (jnp.bfloat16, jnp.int8, bool, jnp.complex64, jnp.float8_e5m2)],
        "numbered": {0: jnp.full(2, n), 7: None, 10: ()},
        "empty": (jnp.zeros((0, 3)), np.zeros((2, 0), np.int8), {}),
        "host": (np.float32(n), np.full(2, n + 2**40), np.full(2, n / 7), n, n / 3, n > 0, str(n)),
    }


def placed(n):
    def on(devices, spec, memory_kind="device"):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("x",)), spec, memory_kind=memory_kind)
        return jax.device_put(np.arange(8, dtype=np.float32) + n, sharding)

    devices = jax.devices()[:4]
    single = jax.sharding.SingleDeviceSharding(devices[1], memory_kind="pinned_host")
    in_host_memory = [on(devices, spec, "pinned_host") for spec in (jax.P(), jax.P("x"))]
    return [
        on(devices, jax.P("x")),
        on(devices[::-1], jax.P("x")),
        *in_host_memory,
        jax.device_put(np.ones(2) * n, single),
    ]


STATES = {
    "odd": odd,
    "dots": lambda n: {"a.b": jnp.full(2, n), "a": {"b": jnp.full(2, -n)}, "a/b": jnp.full(2, 2 * n), "": n, **odd(n)},
    "tiny": lambda n: [
        xp.asarray(np.arange(n, n + 5) % 4 - 2).astype(dtype)
        for xp in (np, jnp)
        for dtype in (jnp.int2, jnp.uint2, jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e4m3)
    ],
    "placed": placed,
    "bare": lambda n: jnp.full(2, n),
    "nothing": lambda n: {},
    **{name: lambda n, name=name: parts.build(name, seed=n)[2] for name in parts.LIBRARIES},
    "nnx module": lambda n: parts.NnxNet(n),
}


@pytest.mark.parametrize("make", STATES.values(), ids=STATES)
def test_any_state_round_trips(make, tmp_path):
    checkpoint.save(tmp_path, make(3), step=0)
    restored = checkpoint.restore(tmp_path, make(0))
    parts.assert_same(restored, make(3))
    assert list(map(type, jax.tree.leaves(restored))) == list(map(type, jax.tree.leaves(make(3))))
    if make is placed:
        assert [leaf.sharding for leaf in restored] == [leaf.sharding for leaf in make(0)]
    assert main(["inspect", str(tmp_path), "--verify"]) == 0


def test_an_equinox_model_with_functions_in_it_and_an_abstract_target(tmp_path):
    model, like = (parts.LIBRARIES["equinox"][0](jax.random.key(n))[0] for n in (1, 2))
    checkpoint.save(tmp_path, model, step=0)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x, like)
    restored = checkpoint.restore(tmp_path, like)
    assert restored.layers[1] is model.layers[1]
    parts.assert_same(restored.layers[::2], model.layers[::2])


@pytest.mark.parametrize("name", ["relative/dir", "~/home", "with space/é 日本", "a#b%20c?[d]\\e"])
def test_any_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint.save(name, {"step": 4, "w": np.ones(2)})
    assert (tmp_path / name.removeprefix("~/") / "4").is_dir()
    assert checkpoint.restore(name, {"step": 0, "w": np.zeros(2)})["w"].tolist() == [1, 1]


def test_wrong_paths_and_step_zero(tmp_path, said):
    train, _, state = parts.build()
    for read in (checkpoint.restore, checkpoint.warm_start):
        with pytest.raises(FileNotFoundError, match="missing"):
            read(tmp_path / "missing", state)
    assert train.restore_model(state, tmp_path / "missing") is state
    assert said("stays as it is")
    assert not (tmp_path / "missing").exists()
    checkpoint.save(tmp_path, state)
    checkpoint.save(tmp_path, parts.build(seed=1)[2], step=10)
    assert checkpoint.steps(tmp_path) == [0, 10]
    parts.assert_same(checkpoint.restore(tmp_path, parts.build(seed=2)[2], step=0), state)
    for read in (checkpoint.restore, checkpoint.warm_start, lambda d, s, step: train.restore_model(s, d, step)):
        with pytest.raises(FileNotFoundError, match=r"step 5 .*\[0, 10\]"):
            read(tmp_path, state, step=5)
    with pytest.raises(FileNotFoundError, match="best="):
        checkpoint.restore(tmp_path, state, "best")


def layers(*widths, dtype=jnp.float32, seed=0):
    model = nn.Sequential([nn.Dense(width, param_dtype=dtype) for width in widths])
    step = jl.Step(jax.random.key(seed), model, optax.adam(1), train=True, loss_fn=lambda m, x, ctx: m(x).mean())
    return step, step.initialize_model((1, 2))


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: layers(3), "params/layers_1/bias is in the checkpoint, but not in the state"),
        (lambda: layers(3, 4, 5), "params/layers_2/bias is in the state, but not in the checkpoint"),
        (lambda: layers(3, 5), r"params/layers_1/bias is float32\[4\] in the checkpoint, but float32\[5\]"),
        (lambda: layers(3, 4, dtype=jnp.bfloat16), r"params/layers_0/bias is float32\[3\] .* but bfloat16\[3\]"),
    ],
)
def test_another_model(other, message, tmp_path):
    checkpoint.save(tmp_path, layers(3, 4)[1], 1)
    before = files(tmp_path)
    step, state = other()
    with pytest.raises(CheckpointError, match=message):
        checkpoint.restore(tmp_path, state)
    with pytest.raises(CheckpointError, match=message):
        jl.OuterLoop(jl.TrainLoop(step), None, jl.CheckpointSpec(tmp_path))(state, [np.ones((1, 2))], 5)
    assert files(tmp_path) == before


def test_an_eval_step_reads_no_optimizer_state(tmp_path):
    saved = parts.build(seed=1)[2]
    checkpoint.save(tmp_path, saved)
    _, evaluate, other = parts.build(optimizer=optax.sgd(1))
    for like in (other, evaluate.initialize_model(parts.arrays(1))):
        restored = evaluate.restore_model(like, tmp_path)
        parts.assert_same(restored.params, saved.params)
        assert restored.opt_state == like.opt_state


def test_save_refuses_what_would_lose_work(tmp_path):
    checkpoint.save(tmp_path, {"w": np.ones(1)}, 5)
    checkpoint.save(tmp_path, {"w": np.ones(1)}, 5)
    for state, step, message in [
        ({"w": np.ones(1)}, 3, "holds step 5"),
        ({"w": np.zeros(1)}, 5, "another state"),
        ({"w": jnp.full(1, np.nan)}, 6, "NaN in w"),
        ({"w": object()}, 6, "state/w is a object"),
        ({"w": 1}, None, "step="),
    ]:
        with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
            checkpoint.save(tmp_path, state, step)
    assert checkpoint.steps(tmp_path) == [5]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.complex64])
def test_the_checksum_sees_any_flipped_bit_and_any_swap(dtype):
    rng = np.random.default_rng(0)
    array = (rng.permutation(60).reshape(3, 4, 5) + 1).astype(dtype)
    variants = [array, array[::-1].copy(), -array]
    for byte in rng.choice(array.nbytes, 30, replace=False):
        variants.append(array.copy())
        variants[-1].reshape(-1).view(np.uint8)[byte] ^= 1 << rng.integers(8)
    sums = [checksum for checksum, _ in _checksum.start(variants)()]
    assert sums[0] not in sums[1:]
    assert _checksum.start([jnp.asarray(array)])() == [(sums[0], False)]


def test_damage_to_any_file_is_caught_or_harmless(tmp_path):
    state = {"step": jnp.int32(1), "w": jax.random.normal(jax.random.key(0), (5000,))}
    checkpoint.save(tmp_path, state)
    caught = []
    for path, content in files(tmp_path / "1").items():
        flipped = bytearray(content or b" ")
        flipped[len(flipped) // 2] ^= 4
        for damaged in (flipped, content[: len(content) // 2]):
            path.write_bytes(damaged)
            try:
                parts.assert_same(checkpoint.restore(tmp_path, state), state)
            except DamagedCheckpointError as error:
                caught.append(str(error))
        path.write_bytes(content)
    assert any("checksum does not match for w" in message for message in caught)


def test_plain_orbax_opens_ours_and_the_other_way_round(tmp_path, said):
    state = parts.build(seed=1)[2]
    checkpoint.save(tmp_path / "ours", state)
    with ocp.CheckpointManager(tmp_path / "ours") as manager:
        parts.assert_same(manager.restore(0, args=ocp.args.PyTreeRestore(parts.build()[2])), state)

    step, first = layers(3)
    theirs = train_state.TrainState.create(apply_fn=None, params=layers(3, seed=1)[1].params, tx=optax.adam(1))
    with ocp.CheckpointManager(tmp_path / "theirs") as manager:
        manager.save(2, args=ocp.args.PyTreeSave(theirs.replace(step=2)))
    ocp.PyTreeCheckpointer().save(tmp_path / "single", theirs)
    for name in ("theirs", "single"):
        parts.assert_same(checkpoint.restore(tmp_path / name, first).params, theirs.params)
    outer = jl.OuterLoop(jl.TrainLoop(step), None, jl.CheckpointSpec(tmp_path / "theirs"))
    assert outer(first, [np.ones((1, 2))] * 9, 5)[1].num_steps == 3
    assert said("holds no data position")


def test_format_1_keeps_opening(tmp_path):
    """The fixture was interrupted at step 7 of this very run, within a loop."""
    shutil.copytree(parts.ROOT / "tests/fixtures/format_1", tmp_path / "run")

    def train(directory):
        stop = jl.EarlyStoppingAction("value", "min", patience=2)
        loops = jl.TrainLoop(parts.adder()), [jl.EvalLoop(parts.reader(), end_actions=[stop])]
        data = jl.data.ArrayLoader(np.arange(10.0), 3, shuffle=True, repeat=True)
        return jl.OuterLoop(*loops, jl.CheckpointSpec(directory))(parts.counter(), data, 99, 3, [jl.EvalSpec([1])])

    assert checkpoint.steps(tmp_path / "run") == [7]
    state, outputs = train(tmp_path / "run")
    expected_state, expected = train(tmp_path / "fresh")
    assert (state, outputs, outputs.step) == (expected_state, expected, 9)


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    checkpoint.save(tmp_path, {"step": 1})
    file = tmp_path / "1/jaxloop/metadata"
    body = {key: value for key, value in json.loads(file.read_text()).items() if key != "crc32"} | {"format": 4}
    file.write_text(json.dumps({**body, "crc32": _format._crc(body)}))
    with pytest.raises(CheckpointError, match="Upgrade") as caught:
        checkpoint.restore(tmp_path, {"step": 0})
    assert not isinstance(caught.value, DamagedCheckpointError)


def weights(step):
    return {"w": np.full(2, float(step))}


def save_steps(directory, *steps):
    for step in steps:
        checkpoint.save(directory, weights(step), step)


def damage(step_path):
    (step_path / "jaxloop/metadata").write_text("{")


def test_a_store_keeps_the_latest_and_the_best(tmp_path):
    best = {"metric": "accuracy", "mode": "max"}
    with checkpoint.Store(str(tmp_path), keep=1, best=best) as store:
        for step, accuracy in enumerate([0.1, 0.8, np.nan, 0.8]):
            assert store.is_better({"accuracy": accuracy}, step) == (step < 2)
            store.save(step, weights(step), metrics={"accuracy": accuracy}, run={"note": step})
        with pytest.raises(CheckpointError, match="Another run"):
            checkpoint.Store(tmp_path)
    assert checkpoint.steps(tmp_path) == [1, 3]
    found = checkpoint.Checkpoint.find(tmp_path, "best")
    manifest = found.manifest
    assert (manifest.step, manifest.metrics, manifest.best, manifest.run["note"]) == (1, {"accuracy": 0.8}, best, 1)
    assert found.leaves["w"].nbytes == 16
    parts.assert_same(found.restore(weights(0)), weights(1))
    with pytest.raises(ValueError, match="is closed"):
        store.save(4, weights(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "`keep` must be 1 or more"),
        ({"best": "loss"}, "`best` must be a dict"),
        ({"best": {"metric": "loss", "mode": "low"}}, "'min', 'max'"),
    ],
)
def test_a_store_refuses_bad_options(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoint.Store(tmp_path, **options)


@pytest.fixture(params=["Store", "ManagerStore"])
def any_store(request, tmp_path):
    if request.param == "Store":
        with checkpoint.Store(tmp_path) as store:
            yield store
    else:
        with ocp.CheckpointManager(tmp_path) as manager:
            yield checkpoint.ManagerStore(manager)


def test_a_store_goes_back_only_by_moving_the_later_steps_away(any_store, tmp_path, said):
    for step in (1, 2, 3):
        any_store.save(step, weights(step))
    any_store.wait()
    any_store.check_not_behind(3)
    with pytest.raises(CheckpointError, match="holds step 3"):
        any_store.save(2, weights(9))
    any_store.supersede(1)
    assert len(said("The run is back at step 1")) == 2
    any_store.save(2, weights(9))
    any_store.close()
    assert checkpoint.steps(tmp_path) == [1, 2]
    parts.assert_same(checkpoint.restore(tmp_path, weights(0)), weights(9))
    parts.assert_same(checkpoint.restore(tmp_path / "superseded", weights(0), 2), weights(2))


def test_a_store_skips_nan_parameters(any_store, tmp_path, said):
    any_store.save(1, {"params": np.ones(1), "loss": np.nan})
    any_store.save(2, {"params": np.full(1, np.nan), "loss": 0.0})
    any_store.close()
    assert checkpoint.steps(tmp_path) == [1]
    assert said("Step 2 is not saved, because there is NaN in params.")


def test_a_store_marks_the_end_of_a_run(any_store, tmp_path):
    any_store.clear_stopped()
    any_store.mark_stopped("completed at step 3")
    assert (tmp_path / "STOPPED").read_text() == "completed at step 3\n"
    assert checkpoint.Store.read_stopped(tmp_path) == "completed at step 3"
    any_store.clear_stopped()
    assert checkpoint.Store.read_stopped(tmp_path) is None


def test_a_manager_store_takes_only_a_manager(tmp_path):
    assert not checkpoint.ManagerStore.accepts(tmp_path)
    with pytest.raises(TypeError, match="For a directory, use `Store`"):
        checkpoint.ManagerStore(tmp_path)


def test_latest_valid_passes_over_damage_and_changes_nothing(tmp_path):
    assert checkpoint.latest_valid(tmp_path / "missing", weights(0)) is None
    save_steps(tmp_path, 1, 2, 3)
    damage(tmp_path / "2")
    damage(tmp_path / "3")
    before = files(tmp_path)
    restored = checkpoint.latest_valid(tmp_path, weights(0), min_step=3)
    assert (restored.step, restored.manifest.step, list(restored.damaged)) == (1, 1, [3, 2])
    assert all(isinstance(error, DamagedCheckpointError) for error in restored.damaged.values())
    parts.assert_same(restored.state, weights(1))
    assert checkpoint.latest_valid(tmp_path, {"another": 0}, min_step=4) is None
    assert files(tmp_path) == before
    damage(tmp_path / "1")
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        checkpoint.latest_valid(tmp_path, weights(0))


def test_latest_valid_gives_the_states_own_step(tmp_path):
    checkpoint.save(tmp_path, {"step": 40}, step=4)
    assert checkpoint.latest_valid(tmp_path, {"step": 0}).step == 40


def test_quarantine_never_overwrites(tmp_path):
    with checkpoint.Store(tmp_path) as store:
        for name in ("1", "1.1", "1.2"):
            (tmp_path / "1").mkdir()
            assert store.quarantine(1) == str(tmp_path / "damaged" / name)
    assert checkpoint.steps(tmp_path) == []


def test_follow_yields_each_new_step_until_the_run_ends(tmp_path, said):
    save_steps(tmp_path, 1, 2)
    damage(tmp_path / "2")

    def finish_the_run():
        save_steps(tmp_path, 3)
        with checkpoint.Store(tmp_path) as store:
            store.mark_stopped("completed")
        return False

    spec = jl.CheckpointSpec(tmp_path, iterate_interval_secs=0.001, iterate_stop_fn=finish_the_run)
    assert [(found.step, found.state["w"][0]) for found in checkpoint.follow(spec, weights(0))] == [(1, 1), (3, 3)]
    assert len(said("It is skipped")) == 1


def test_warm_start(tmp_path, said):
    _, source = layers(2, 4, seed=1)
    _, target = layers(2, 2, 4)
    checkpoint.save(tmp_path, source, 9)
    with pytest.raises(CheckpointError, match=r"layers_1/bias is float32\[4\] there"):
        checkpoint.warm_start(tmp_path, target)
    state = checkpoint.warm_start(tmp_path, target, rename={"layers_1": "layers_2"})
    expected = [source.params["layers_0"], target.params["layers_1"], source.params["layers_1"]]
    parts.assert_same(state, target.replace(params=expected))
    assert said("Left as initialised: 2 (layers_1/bias, layers_1/kernel)")
    params = checkpoint.warm_start(tmp_path, target.params, where="0/kernel")
    parts.assert_same(params["layers_0"]["kernel"], source.params["layers_0"]["kernel"])
    for options, message in [
        ({"where": "head"}, "matches no parameter.*layers_0/bias"),
        ({"where": "layers_2"}, "has no layers_2/bias"),
        ({"rename": {"head": "x"}}, "matches nothing"),
        ({"rename": lambda path: "x"}, "sends both"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.warm_start(tmp_path, target, **options)


def test_export_and_import(tmp_path):
    params = {"a": {"w": np.arange(6.0, dtype=np.float32).reshape(2, 3).T, "b": jnp.ones((), jnp.bfloat16)}}
    file = tmp_path / "out/w.safetensors"
    checkpoint.export_weights(file, params)
    parts.assert_same(checkpoint.import_weights(file, jax.tree.map(jnp.zeros_like, params)), params)
    with pytest.raises(CheckpointError, match=r"a/b is in the file.*a/w is float32\[3, 2\] in the file"):
        checkpoint.import_weights(file, {"a": {"w": np.ones(2)}})
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(DamagedCheckpointError):
        checkpoint.import_weights(file, params)

    step, state = layers(3)
    loop = jl.TrainLoop(step, end_actions=[jl.ExportAction(tmp_path / "run", interval=2)])
    state, _ = jl.OuterLoop(loop)(state, [np.ones((1, 2))] * 3, 3, 1)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["2.safetensors", "3.safetensors"]
    exported = safetensors.numpy.load_file(tmp_path / "run/3.safetensors")
    parts.assert_same(exported["layers_0/kernel"], state.params["layers_0"]["kernel"])


def test_inspect(tmp_path, capsys):
    loop = jl.TrainLoop(parts.adder())
    spec = jl.CheckpointSpec(tmp_path, keep=1, best="train/loss")
    jl.OuterLoop(loop, None, spec)({**parts.counter(), "total": jnp.zeros(500)}, parts.numbers(3), 3, 1)
    text = parts.python("-m", "jaxloop", "inspect", tmp_path, "--verify").stdout
    assert all(x in text for x in ("2.0 kB  verified  train/loss 0  (best train/loss)", "float32[500]", "completed"))
    shutil.rmtree(tmp_path / "3/default")
    assert main(["inspect", str(tmp_path), "--verify"]) == main(["inspect", str(tmp_path / "nowhere")]) == 1
    printed = capsys.readouterr()
    assert "DAMAGED" in printed.out
    assert "no checkpoint directory" in printed.err


def test_a_model_in_place_of_the_state_is_told_how_to_load_it(tmp_path):
    weights = {"w": np.ones(2, np.float32)}
    checkpoint.save(tmp_path, jl.Step(jax.random.key(0), weights, loss_fn=lambda m, x, ctx: x).initialize_model((1,)))
    with pytest.raises(CheckpointError, match=r"holds a whole state.*restore_model"):
        checkpoint.restore(tmp_path, like=weights)
    with pytest.raises(TypeError, match=r"shapes in place of weights.*Lazy"):
        jl.Step(jax.random.key(0), jax.eval_shape(lambda: weights))
