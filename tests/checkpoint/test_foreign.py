"""Checkpoints that other trainers have written with plain Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop.errors import CheckpointError
from tests import parts


def state_at(step):
    return {"step": jnp.int32(step), "total": jnp.float32(10 * step)}


def save_steps(directory, **items):
    """Saves the steps 3 and 5. Each item is a function of the step."""
    with ocp.CheckpointManager(directory) as manager:
        for step in (3, 5):
            manager.save(step, args=ocp.args.Composite(**{name: item(step) for name, item in items.items()}))
    return directory


def arrays(step):
    return ocp.args.StandardSave(state_at(step))


def notes(step):
    return ocp.args.JsonSave({"epoch": step})


def fit(directory, total, **options):
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder()), checkpoint_spec=jl.CheckpointSpec(directory, **options))
    return outer(state_at(0), [np.ones(1, np.float32)] * 9, total)[0]


def test_a_manager_with_one_item_needs_no_name(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=arrays(5))
    for item in (None, "default"):
        parts.assert_same(checkpoint.restore(tmp_path, state_at(0), item=item), state_at(5))
    with pytest.raises(CheckpointError, match=r"no item 'state'.*\['default'\]"):
        checkpoint.restore(tmp_path, state_at(0), item="state")


def test_an_item_of_any_step_is_restored(tmp_path):
    save_steps(tmp_path, state=arrays, ema=lambda step: arrays(step + 100), metadata=notes)
    like = state_at(0)
    parts.assert_same(checkpoint.restore(tmp_path, like, item="state"), state_at(5))
    parts.assert_same(checkpoint.restore(tmp_path, like, 3, item="ema"), state_at(103))
    parts.assert_same(checkpoint.restore(tmp_path / "3", like, item="state"), state_at(3))
    parts.assert_same(checkpoint.restore(tmp_path / "3/state", like), state_at(3))


@pytest.mark.parametrize("item", [None, "model", "metadata"])
def test_without_the_right_item_the_error_lists_them(tmp_path, item):
    theirs = save_steps(tmp_path / "theirs", state=arrays, metadata=notes)
    for source in (theirs, theirs / "5"):
        for read in (checkpoint.restore, checkpoint.warm_start):
            with pytest.raises(CheckpointError, match=r"\['metadata', 'state'\].*item="):
                read(source, state_at(0), item=item)
        with pytest.raises(CheckpointError, match=r"\['metadata', 'state'\].*item="):
            fit(tmp_path / "ours", 7, start_from=source, item=item)


@pytest.mark.parametrize(("below", "step"), [("", 5), ("3", 3)])
def test_a_run_starts_from_an_item_and_resumes_its_own(tmp_path, said, below, step):
    theirs = save_steps(tmp_path / "theirs", state=arrays, metadata=notes)
    before = sorted(theirs.rglob("*"))
    for total in (6, 8):
        state = fit(tmp_path / "ours", total, start_from=theirs / below, item="state")
        assert (state["step"], state["total"]) == (total, 10 * step + total - step)
    assert sorted(theirs.rglob("*")) == before
    assert not said("ignored")


def test_an_item_needs_a_start_from():
    with pytest.raises(ValueError, match="start_from"):
        jl.CheckpointSpec("theirs", item="state")


def test_our_own_item_keeps_its_manifest(tmp_path):
    checkpoint.save(tmp_path, state_at(5))
    assert checkpoint.Checkpoint.find(tmp_path, item="default").manifest.step == 5


def test_an_nnx_state_gives_weights_and_statistics(tmp_path):
    model = parts.NnxNet(jax.random.key(1))
    model(parts.arrays()["x"])
    theirs = nnx.state(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", theirs)
    blank = nnx.state(parts.NnxNet(jax.random.key(2)))
    parts.assert_same(checkpoint.restore(tmp_path / "state", blank), theirs)
    parts.assert_same(checkpoint.warm_start(tmp_path / "state", blank), theirs)
    train, _, state = parts.build("nnx")
    bound = train.bind(checkpoint.warm_start(tmp_path / "state", state))
    parts.assert_same(*(nnx.state(each, (nnx.Param, nnx.BatchStat)) for each in (bound, model)))
    with pytest.raises(CheckpointError, match=r"single tree.*Drop `item=`"):
        checkpoint.restore(tmp_path / "state", blank, item="state")


def test_the_layout_of_maxtext(tmp_path):
    """Its `params` are all of Linen's variables."""

    def their_state(seed):
        variables = parts.LinenNet().init(jax.random.key(seed), parts.arrays(1)["x"])
        variables = jax.tree.map(lambda leaf: leaf + seed, variables)
        return train_state.TrainState.create(apply_fn=None, params=variables, tx=optimizer).replace(
            step=jnp.int32(seed)
        )

    optimizer = optax.adamw(0.1)
    save_steps(tmp_path / "theirs", items=lambda step: ocp.args.PyTreeSave(their_state(step)), iter=notes)
    theirs = their_state(5)
    parts.assert_same(checkpoint.restore(tmp_path / "theirs", their_state(0), item="items"), theirs)
    state = checkpoint.warm_start(tmp_path / "theirs", parts.build()[2], item="items")
    parts.assert_same({"params": state.params, "batch_stats": state.batch_stats}, theirs.params)

    step = jl.FunctionStep(lambda state, batch: (state.replace(step=state.step + 1), None))
    spec = jl.CheckpointSpec(tmp_path / "ours", start_from=tmp_path / "theirs", item="items")
    state, _ = jl.OuterLoop(jl.TrainLoop(step), checkpoint_spec=spec)(their_state(0), parts.numbers(9), 7)
    parts.assert_same(state, theirs.replace(step=jnp.int32(7)))


def sharded(array):
    return jax.device_put(array, jax.NamedSharding(jl.partition.make_mesh(), jax.P("data")))


@pytest.mark.parametrize("place", [jnp.asarray, np.asarray, sharded])
@pytest.mark.parametrize(
    ("stored", "wanted", "is_exact"),
    [(jnp.bfloat16, jnp.float32, True), (jnp.float32, jnp.bfloat16, False), (jnp.float16, jnp.bfloat16, False)],
)
def test_a_warm_start_rounds_only_if_asked(tmp_path, place, stored, wanted, is_exact):
    weights = (jnp.arange(8) / 7).astype(stored)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", {"w": weights})
    like = {"w": place(np.zeros(8, wanted))}
    if not is_exact:
        with pytest.raises(CheckpointError, match="cast=True"):
            checkpoint.warm_start(tmp_path / "weights", like)
    loaded = checkpoint.warm_start(tmp_path / "weights", like, cast=not is_exact)["w"]
    parts.assert_same(loaded, weights.astype(wanted))
    assert type(loaded) is type(like["w"])
    for name in ("sharding", "committed"):
        assert getattr(loaded, name, None) == getattr(like["w"], name, None)


@pytest.mark.parametrize("like", [np.zeros(2, np.int32), np.zeros(3, np.float16)])
def test_a_cast_changes_neither_shapes_nor_floats_to_integers(tmp_path, like):
    checkpoint.save(tmp_path, {"w": np.ones(2, np.float32)}, step=0)
    with pytest.raises(CheckpointError, match=r"with `where`\.$"):
        checkpoint.warm_start(tmp_path, {"w": like}, cast=True)
