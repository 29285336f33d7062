"""Deep copies and pickles of steps and loops train as the original does, and leave it alone."""

import copy
import enum
import gc
import io
import pickle
import sys
import types
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.writers._tracker import Tracker
from tests import parts

BATCHES = [parts.arrays(8, seed) for seed in range(3)]


def pickled(value):
    return pickle.loads(cloudpickle.dumps(value))


each_way = pytest.mark.parametrize("copied", [copy.deepcopy, pickled])


def count_tokens(batch):
    return batch["x"].size


def trainer(model, loss_fn=parts.linen_loss, partitioner=None, **options):
    optimizer = optax.inject_hyperparams(optax.adam)(0.03)
    return jl.Step(jax.random.key(0), model, optimizer, partitioner, True, loss_fn=loss_fn, **options)


def of_library(name, wrap=lambda model: model, **options):
    make, loss_fn = parts.LIBRARIES[name]
    return trainer(wrap(make(jax.random.key(0))), loss_fn, **options)


def module_net():
    @jl.nn.Module
    def dense(x):
        return x @ jl.nn.parameter((4, 2), jax.nn.initializers.normal(), "w")

    @jl.nn.Module
    def net(x):
        return jnp.tanh(dense(x))

    return jl.models.L2Regularized(net, 0.1)


def descend(w, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(w)
    return w - 0.1 * gradient, {"loss": loss}


STEPS = {
    "lora": lambda: of_library("linen", lambda model: jl.models.LoRA(model, 2, "kernel"), count_tokens=count_tokens),
    "linen": lambda: of_library("linen", deterministic=True, ema_decay=0.9, microbatches=2),
    "nnx": lambda: of_library("nnx"),
    "equinox": lambda: of_library("equinox"),
    "lazy": lambda: trainer(jl.models.Lazy(parts.NnxNet), parts.nnx_loss),
    "mixed": lambda: of_library("linen", lambda model: jl.models.MixedPrecision(model, jnp.float16)),
    "module": lambda: trainer(module_net(), parts.nnx_loss),
    "function": lambda: jl.FunctionStep(descend, init_fn=lambda key, batch: jax.random.normal(key, (4,))),
    "multi": lambda: jl.MultiStep({"a": of_library("linen", count_tokens=count_tokens), "b": of_library("nnx")}),
    "sweep": lambda: jl.VmapStep(
        of_library("linen", count_tokens=count_tokens, count_examples=lambda batch: len(batch["y"])),
        2,
        hyperparams={"learning_rate": [0.1, 0.01]},
    ),
    "fsdp": lambda: of_library("linen", partitioner=jl.partition.FSDPPartitioner()),
    "spread": lambda: jl.VmapStep(of_library("linen", partitioner=jl.partition.DataParallelPartitioner()), 8),
}


def own_objects(root):
    """Returns jaxloop's objects that `root` holds, also in closures and bound methods, by their id."""
    seen = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | enum.Enum):
            continue
        seen[id(value)] = value
        waiting += (value.__closure__ or ()) if isinstance(value, types.FunctionType) else gc.get_referents(value)
    return {key: value for key, value in seen.items() if type(value).__module__.startswith("jaxloop.")}


def assert_apart(one, other):
    # A module that a function of the user's closes over holds no weights.
    theirs = own_objects(other)
    shared = [value for key, value in own_objects(one).items() if key in theirs]
    assert not [value for value in shared if not isinstance(value, jl.nn.Module | weakref.WeakKeyDictionary)]


def trained(loop):
    """Uses the step alone, and then in the loop."""
    state, _ = loop.step(loop.step.initialize_model(BATCHES[0]), BATCHES[0])
    state, outputs = loop(state, BATCHES)
    return parts.host(state), outputs.num_tokens


@pytest.mark.parametrize("kind", STEPS)
def test_a_copy_of_a_loop_that_has_run_trains_alike(kind, said):
    loop = jl.TrainLoop(STEPS[kind]())
    expected = trained(loop)
    traces = loop.step.program().counters.traces
    for twin in (copy.deepcopy(loop), pickled(loop)):
        assert_apart(twin, loop)
        parts.assert_same(trained(twin), expected)
        assert twin.step.num_flops == loop.step.num_flops
        assert (twin.loop_count, loop.loop_count) == (2, 1)
    assert loop.step.program().counters.traces == traces
    assert not said("compiled again")


CHILD = """
import pathlib, pickle, sys
import jax
jax.config.update("jax_num_cpu_devices", 8)
from tests import parts

file = pathlib.Path(sys.argv[1])
calls = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps([parts.host(part(*arguments)[0]) for part, *arguments in calls]))
"""


def test_another_process_goes_on_bit_for_bit(tmp_path):
    calls = []
    for kind in ("lora", "nnx", "equinox", "multi", "sweep", "fsdp"):
        loop = jl.TrainLoop(STEPS[kind]())
        calls.append((loop, loop(loop.step.initialize_model(BATCHES[0]), BATCHES)[0], BATCHES))
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=all_actions(tmp_path)))
    data = jl.data.ArrayLoader(np.arange(20.0), 1, shuffle=True)
    calls.append((outer, outer(parts.counter(), data, 4, 2)[0], data, 8, 2))
    (tmp_path / "calls").write_bytes(cloudpickle.dumps(calls))
    parts.python("-c", CHILD, tmp_path / "calls")
    assert [row["step"] for row in parts.read_log(tmp_path) if "train/loss" in row] == [2, 4, 6, 8]
    expected = [part(*arguments)[0] for part, *arguments in calls]
    parts.assert_same(pickle.loads((tmp_path / "calls").read_bytes()), expected)


class Scaled(jl.Step):
    scale = 1

    def prng_key(self, step):
        return super().prng_key(step * self.scale)

    def preprocess_batch(self, batch):
        return self.scale * batch

    def count_examples(self, batch):
        return self.scale


def noisy_loss(w, batch, ctx):
    return w * (batch + jax.random.normal(ctx.key))


@each_way
def test_a_copy_calls_its_own_methods(copied):
    def make():
        return jl.TrainLoop(Scaled(jax.random.key(0), jnp.ones(()), optax.sgd(1.0), train=True, loss_fn=noisy_loss))

    def fit(loop, scale):
        loop.step.scale = scale
        state, outputs = loop(loop.step.initialize_model((1,)), parts.numbers(3))
        return float(state.params), outputs.num_examples

    loop = make()
    before = fit(loop, 1)
    assert fit(copied(loop), 2) == fit(make(), 2) != before
    assert fit(loop, 1) == before


def all_actions(directory):
    w = jl.writers
    writer = w.MultiWriter(
        w.JsonlWriter(directory), w.CsvWriter(directory), w.TensorBoardWriter(directory), w.ConsoleWriter(sys.stdout)
    )
    return [
        jl.SummaryAction(writer, stats=True),
        jl.ProgressAction(sys.stdout),
        jl.actions.SystemStatsAction(w.BackgroundWriter(w.JsonlWriter(directory / "system"))),
        jl.actions.RunInfoAction(directory, {"rate": 0.1}),
        jl.actions.WatchdogAction(900),
        jl.actions.SpikeAction("loss", sigmas=1e6),
        jl.actions.ExportAction(directory / "weights"),
        jl.actions.CheckpointAction(directory / "saved", interval=100),
        jl.actions.ProfileAction(directory / "profile", 1000, 1),
    ]


@each_way
@pytest.mark.parametrize("saves", [False, True])
def test_an_outer_loop_goes_on_in_the_middle_of_its_data(tmp_path, copied, saves):
    def begun(directory):
        train = jl.TrainLoop(parts.adder(), end_actions=all_actions(directory))
        evaluate = jl.EvalLoop(parts.reader(), end_actions=[jl.EarlyStoppingAction("value", "min", 100)])
        outer = jl.OuterLoop(train, [evaluate], jl.CheckpointSpec(directory / "checkpoints") if saves else None)
        return outer, outer(parts.counter(), data, 4, 2, specs)[0]

    data = jl.data.ArrayLoader(2.0 ** np.arange(20), 1, shuffle=True)
    specs = [jl.EvalSpec(parts.numbers(2))]
    outer, state = begun(tmp_path / "a")
    expected, _ = outer(state, data, 8, 2, specs)
    outer, state = begun(tmp_path / "b")
    twin = copied(copied(outer))
    assert_apart(twin, outer)
    parts.assert_same(twin(state, data, 8, 2, specs)[0], expected)
    assert [row["step"] for row in parts.read_log(tmp_path / "b") if "train/loss" in row] == [2, 4, 6, 8]


@each_way
def test_other_data_is_read_from_its_start(copied):
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder()))
    state, _ = outer(parts.counter(), jl.data.ArrayLoader(np.arange(9.0), 1), 2)
    state, _ = copied(outer)(state, jl.data.ArrayLoader(np.arange(10.0, 19.0), 1), 4)
    assert state["total"] == 0 + 1 + 10 + 11


@each_way
def test_a_copy_made_during_a_run_is_no_part_of_it(tmp_path, copied):
    train = jl.TrainLoop(parts.adder(), end_actions=[jl.actions.WatchdogAction(900), jl.ProgressAction(io.StringIO())])
    data = jl.data.Stream(parts.numbers(6))
    run = jl.RunContext([train], data)
    with run.running(parts.counter()):
        state, _ = train(parts.counter(), data, 2)
        assert copied(train)(state, parts.numbers(1, 100))[0]["total"] == 101
        assert run.clock.steps == 2
        assert train(state, data, 2)[0]["total"] == 6


@each_way
def test_a_copy_gives_a_checkpoint_the_same_identities(copied):
    loop = jl.TrainLoop(parts.adder(), end_actions=[jl.EarlyStoppingAction("loss", "min", 100)])
    loop(parts.counter(), parts.numbers(2))
    assert copied(loop).loop_state.get_state() == loop.loop_state.get_state()


class Remembering(Tracker):
    def __init__(self, key=None):
        super().__init__("json", "dev", key)

    def write_scalars(self, step, scalars):
        self._ensure_run().append(step)

    def _open_run(self):
        return []

    def _send_hparams(self, hparams):
        pass

    def _finish_run(self, run, outcome):
        pass


@each_way
def test_copies_of_a_tracker_log_to_new_runs_unless_one_was_named(copied):
    tracker = Remembering()
    tracker.write_scalars(1, {})
    twin = copied(tracker)
    twin.write_scalars(2, {})
    assert (tracker._run, twin._run) == ([1], [2])
    assert twin.get_state() != tracker.get_state()
    assert copied(Remembering("mine")).get_state() == {"key": "mine"}
