"""A config's own kinds of list and dict will do wherever the built-in ones do."""

import collections
import dataclasses
import json

import hydra
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from omegaconf import OmegaConf

import jaxloop as jl
from jaxloop import checkpoint
from tests import parts


def config(value):
    return OmegaConf.create(value, flags={"allow_objects": True})


def square(weights, batch, ctx):
    return sum(jnp.sum(weight**2) for weight in jax.tree.leaves(weights)) + batch["x"].sum()


def trainer(model=None):
    optimizer = optax.inject_hyperparams(optax.sgd)(0.25)
    return jl.Step(jax.random.key(0), model or {"w": jnp.ones(())}, optimizer, train=True, loss_fn=square)


def test_hydra_builds_a_run(tmp_path):
    written = """
    _target_: jaxloop.OuterLoop
    train_loop:
      _target_: jaxloop.TrainLoop
      step: {_target_: tests.parts.adder, end_actions: [{_target_: tests.parts.Seen}]}
      end_actions:
        - _target_: jaxloop.SummaryAction
          summary_writer:
            _target_: jaxloop.writers.MultiWriter
            _args_: [[{_target_: jaxloop.writers.JsonlWriter, directory: DIRECTORY}]]
    eval_loops: [{_target_: jaxloop.EvalLoop, step: {_target_: tests.parts.reader}}]
    checkpoint_spec: {_target_: jaxloop.CheckpointSpec, checkpoint_dir: DIRECTORY/saved, allow_changes: [data]}
    """
    outer = hydra.utils.instantiate(OmegaConf.create(written.replace("DIRECTORY", str(tmp_path))))
    specs = collections.deque([jl.EvalSpec(parts.numbers(2))])
    state, outputs = outer(parts.counter(), parts.numbers(9), 4, 2, specs)
    assert (state["total"], outputs.evals["eval"].summary()) == (6, {"value": 0.5})
    assert [row["train/loss"] for row in parts.read_log(tmp_path)] == [0.5, 2.5]


@dataclasses.dataclass
class StopAt:
    step: int

    def __call__(self, state, outputs):
        if outputs.step >= self.step:
            raise jl.StopTraining


def test_an_action_that_is_a_dataclass():
    """OmegaConf makes a `DictConfig` of one that is in a list."""
    built = hydra.utils.instantiate({"actions": [{"_target_": f"{__name__}.StopAt", "step": 4}]})
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=built.actions))
    assert outer(parts.counter(), parts.numbers(9), 8, 2)[1].step == 4


def test_eval_specs_from_hydra():
    """OmegaConf cannot hold an `EvalSpec`, so Hydra has to make a plain list."""
    spec = {"_target_": "jaxloop.EvalSpec", "dataset": {"_target_": "tests.parts.numbers", "count": 9}, "num_steps": 2}
    specs = hydra.utils.instantiate(OmegaConf.create([spec]), _convert_="all")
    assert jl.OuterLoop(None, [jl.EvalLoop(parts.reader())])({}, eval_specs=specs)[1].summary() == {"value": 0.5}


def test_a_run_context():
    train = jl.TrainLoop(parts.adder())
    data = jl.data.Stream(parts.numbers(9))
    run = jl.RunContext(config([train]), data, limits=config({"steps": 3}), monitors=config([]))
    with run.running(parts.counter()):
        assert train(parts.counter(), data)[0]["step"] == 3


def test_data():
    sets = {"a": jl.data.ArrayLoader(np.zeros(9), 1), "b": jl.data.ArrayLoader(np.ones(9), 1)}
    weights = {"a": 1, "b": 3}
    mixes = jl.data.mix(config(sets), config(weights)), jl.data.mix(sets, weights)
    parts.assert_same(*([next(mix) for _ in range(8)] for mix in mixes))
    parts.assert_same(
        *(jl.data.random_split(jax.random.key(0), np.arange(10), sizes) for sizes in (config([0.8, 0.2]), [0.8, 0.2]))
    )


def test_several_models_and_a_sweep():
    multi = jl.MultiStep(config({"a": trainer(), "b": trainer()}), config(["a", "a", "b"]))
    sweep = jl.VmapStep(multi, 2, hyperparams=config({"learning_rate": [0.25, 0.5]}))
    state, _ = sweep(sweep.initialize_model(config({"x": [1, 4]})), {"x": np.zeros((1, 4))})
    members = [sweep.member(state, index) for index in range(2)]
    assert [[float(each[name].params["w"]) for name in "ab"] for each in members] == [[0.25, 0.5], [0, 0]]


@pytest.mark.parametrize("shapes", [[2, 4], {"x": [2, 4], "y": [[2], "int32"]}])
def test_shapes(shapes):
    step = jl.FunctionStep(parts.add, init_fn=lambda key, batch: batch)
    parts.assert_same(step.initialize_model(config(shapes)), step.initialize_model(shapes))


def test_patterns(tmp_path):
    model = {"embedding": jnp.ones(()), "body": jnp.ones(()), "head": jnp.ones(())}
    batch = {"x": np.zeros(1)}
    step = trainer(jl.models.Frozen(model, config(["^emb", "body"])))
    state, _ = step(step.initialize_model(batch), batch)
    assert state.params == {"embedding": 1, "body": 1, "head": 0.5}
    with pytest.raises(ValueError, match="'tail'` matches no parameter"):
        trainer(jl.models.Frozen(model, config(["body", "tail"]))).initialize_model(batch)
    checkpoint.save(tmp_path, state)
    like = {"top": jnp.zeros(()), "body": jnp.zeros(())}
    assert checkpoint.warm_start(tmp_path, like, config(["top"]), config({"head": "top"})) == {"top": 0.5, "body": 0}


def test_hyperparameters_are_resolved_and_keep_no_secrets(tmp_path):
    given = {"width": 8, "sizes": ["${width}", [1, 2]], "sources": [{"name": "web", "password": "made-up"}]}
    resolved = {**given, "sizes": [8, [1, 2]]}
    for name, hparams in {"config": config(given), "dict": resolved}.items():
        jl.writers.JsonlWriter(tmp_path / name).write_hparams(hparams)
    written = (tmp_path / "config/hparams.json").read_text()
    assert json.loads(written) == json.loads((tmp_path / "dict/hparams.json").read_text())
    assert "made-up" not in written


def test_what_a_store_keeps(tmp_path):
    with checkpoint.Store(tmp_path, best=config({"metric": "loss", "mode": "min"})) as store:
        store.save(0, {"w": np.ones(1)}, metrics=config({"loss": 0.5}))
    assert checkpoint.Checkpoint.find(tmp_path, "best").manifest.metrics == {"loss": 0.5}


def test_a_partitioner():
    mesh = jl.partition.make_mesh(replica=2, data=2, model=2)
    options = config({"data_axis": ["replica", "data"], "rules": [["kernel", [None, "model"]]]})
    _, _, state = parts.build(partitioner=jl.partition.SPMDPartitioner(mesh, **options))
    assert state.params["Dense_0"]["kernel"].sharding.spec == jax.P(None, "model")


@pytest.mark.parametrize(
    "use",
    [
        lambda: jl.TrainLoop(parts.adder(), end_actions=""),
        lambda: jl.OuterLoop(eval_loops="eval"),
        lambda: jl.MultiStep({"a": trainer(), "b": trainer()}, "ab"),
        lambda: jl.data.random_split(jax.random.key(0), np.arange(10), "55"),
        lambda: jl.serving.export("model.jax", trainer(), None, None, platforms="cpu"),
    ],
)
def test_a_string_is_no_list(use):
    with pytest.raises((TypeError, ValueError), match="must be a list"):
        use()
