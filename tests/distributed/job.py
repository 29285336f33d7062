"""One of the processes of a job: `python job.py PORT INDEX DIRECTORY SCENARIO...`. Each scenario asserts for itself."""

import collections
import os
import pathlib
import signal
import sys
import time

import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._engine import Lockstep
from jaxloop.checkpoint import _orbax
from jaxloop.distributed import _collectives, _failure, _service
from jaxloop.run import _context
from tests import engine, parts


def fit(directory, total, *actions, partitioner=None, data=None, donate=False, library="nnx"):
    """Dropout, shuffling, BatchNorm, FSDP, and epochs that end in a batch of one row."""
    train, evaluate, state = parts.build(
        library, optimizer=optax.sgd(0.05, 0.5), partitioner=partitioner or jl.FSDPPartitioner(), end_actions=actions
    )
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    loops = jl.TrainLoop(train, end_actions=[log], donate=donate), [jl.EvalLoop(evaluate, end_actions=[log])]
    outer = jl.OuterLoop(*loops, jl.CheckpointSpec(directory / "ck"))
    data = data or parts.loader(25, shuffle=True, repeat=True)
    return outer(state, data, total, 3, [jl.EvalSpec(parts.loader(11))])[0]


def me():
    return jax.process_index()


def adder(**options):
    return parts.adder(partitioner=jl.DataParallelPartitioner(), **options)


def collector(partitioner=None):
    def collect(state, x):
        x = x["x"] if isinstance(x, dict) else x[0]
        return {"mean": x.mean(), "rows": jl.metrics.Collect(x)}

    return jl.FunctionStep(collect, partitioner or jl.DataParallelPartitioner(), train=False)


def ones(count):
    return [np.ones(2, np.float32)] * count


def uneven_shards(directory):
    state, outputs = jl.OuterLoop(jl.TrainLoop(adder()))(parts.counter(), ones(3 - me()), 10)
    assert (outputs.step, outputs.stop_reason, state["total"], outputs.num_examples) == (2, "data_exhausted", 8, 8)
    shards = [[[0, 1], [4, 5], [8, 9]], [[2, 3], [6]]], [[], [[1, 2, 3]]]
    for hooked in (False, True):
        step = collector()
        if hooked:
            step.end = lambda state, outputs: (state, outputs)
        for both, rows in zip(shards, ([0, 1, 2, 3, 4, 5, 6, 8, 9], [1, 2, 3]), strict=True):
            _, outputs = jl.EvalLoop(step)(state, [{"x": np.array(x, float)} for x in both[me()]])
            assert (outputs.concatenate("rows").tolist(), outputs.num_examples) == (rows, len(rows))
            assert outputs.summary()["mean"] == pytest.approx(np.mean(rows))


def random_shards(directory):
    """Windows of unlike lengths and shapes, on a mesh whose model axis crosses the processes too."""
    rng = np.random.default_rng(0)
    crossing = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2).T, ("data", "model"))
    for mesh, axis in (None, "data"), (crossing, "data"), (crossing, "model"), (crossing, ("model", "data")):
        loop = jl.EvalLoop(collector(jl.DataParallelPartitioner(mesh, axis)), steps_per_call=4)
        assert loop.step({}, [np.arange(2) + 2 * me()])[1]["rows"].compute().tolist() == [0, 1, 2, 3]
        for _ in range(3):
            sizes = [rng.choice([2, 2, 2, 2, 2, 4, 1], rng.integers(1, 14)) for _ in range(2)]
            both = [[rng.integers(100, size=size) for size in own] for own in sizes]
            rows = [x for i in range(14) for own in both for batch in own[i : i + 1] for x in batch]
            _, outputs = loop(parts.counter(), [(batch, 7) for batch in both[me()]])
            assert (outputs.concatenate("rows").tolist(), outputs.num_examples) == (rows, len(rows))


def slow_loader(directory):
    def batches():
        for i in range(40):
            time.sleep(0.03 * me())
            yield np.full(2, i, np.float32)

    outer = jl.OuterLoop(jl.TrainLoop(adder()))
    state, outputs = outer(parts.counter(), batches(), train_total_examples=4 * 30 - 1)
    assert (outputs["loss"], state["total"]) == (list(range(30)), 4 * sum(range(30)))


def tokens_of_all_processes(directory):
    lengths = np.random.default_rng(0).integers(0, 3, (2, 40))
    totals = lengths.sum(0).cumsum()
    for rows in (2, 2 + 2 * me()):
        batches = [(np.arange(rows) < length).astype(np.float32) for length in lengths[me()]]
        seen = parts.Seen(jl.Every(tokens=20))
        outer = jl.OuterLoop(jl.TrainLoop(adder(count_tokens=np.sum, end_actions=[seen])))
        state, outputs = outer(parts.counter(), batches, None, 7, train_total_tokens=60)
        assert seen.steps == (np.searchsorted(totals, [20, 40, 60]) + 1).tolist()
        assert outputs.clock.tokens == state["total"] == totals[seen.steps[-1] - 1]


def clocks_disagree(directory):
    now, real, evaluated = [0.0], _context.time, parts.Seen()

    def pass_time(state, outputs):
        now[0] += 1 + me()

    _context.time = collections.namedtuple("Time", "monotonic perf_counter")(lambda: now[0], time.perf_counter)
    spec = jl.CheckpointSpec(directory, interval=jl.Every(seconds=4), keep=None)
    evals = [jl.EvalLoop(collector(), end_actions=[evaluated])]
    outer = jl.OuterLoop(jl.TrainLoop(adder(), end_actions=[pass_time]), evals, spec)
    eval_spec = jl.EvalSpec([ones(1)], should_eval_fn=lambda context: (context.step_num % 5 == 0) != me())
    _, outputs = outer(parts.counter(), ones(50), None, 1, [eval_spec], train_total_seconds=10)
    _context.time = real
    assert (outputs.stop_reason, jl.checkpoint.steps(directory), evaluated.steps) == ("time_limit", [4, 8, 10], [5, 10])


def one_process_has_actions(directory):
    def stop(state, outputs):
        if int(state["step"]) == 7:
            raise jl.StopTraining("enough")

    for where in ("begin_actions", "end_actions"):
        _, outputs = jl.OuterLoop(jl.TrainLoop(adder(**{where: [stop] * me()})))(parts.counter(), ones(20), 20)
        assert (outputs.step, outputs.stop_reason) == (7, "stopped")
    loop = jl.TrainLoop(adder(), end_actions=[parts.Seen(jl.Every(steps=7)), stop] * me())
    assert jl.OuterLoop(loop)(parts.counter(), ones(20), 20)[1].step == 7


def epochs_and_own_loops(directory):
    class Manual(jl.TrainLoop):
        def run(self, state, dataset, num_steps=None):
            for batch in dataset:
                state, _ = self.step(state, batch)
            return state, {}

    for kind in (jl.TrainLoop, Manual):
        seen = parts.Seen()
        data = jl.data.ArrayLoader(np.ones(9), 4, shuffle=True)
        state, outputs = jl.OuterLoop(kind(adder(), end_actions=[seen]))(parts.counter(), data, train_epochs=2)
        assert (seen.steps, state["total"], outputs.stop_reason, outputs.num_examples) == ([3, 6], 18, "completed", 9)
    whole = adder().partitioner.shard_batch(np.ones(2))
    assert jl.TrainLoop(adder())(parts.counter(), [whole] * 3)[1].num_examples == 12


def one_is_signalled(directory):
    def batches(count, at):
        for i in range(count):
            if i == at and me() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
            yield [np.ones(2)]

    # A chunk holds a tenth of a second of batches, so a call has been made before batch 15 is read.
    for name, train_at, eval_at in ("training", 15, None), ("evaluation", None, 2):
        step = jl.FunctionStep(lambda state, batch: parts.add(state, batch[0]), jl.DataParallelPartitioner())
        seen = parts.Seen()
        evals = [jl.EvalLoop(collector(), end_actions=[seen])]
        outer = jl.OuterLoop(jl.TrainLoop(step), evals, jl.CheckpointSpec(directory / name, interval=100))
        with pytest.raises(jl.Preempted) as caught:
            outer(parts.counter(), batches(500, train_at), 500, 50, [jl.EvalSpec(batches(500, eval_at))])
        saved = jl.checkpoint.restore(directory / name, caught.value.state)
        assert jl.checkpoint.steps(directory / name) == [saved["step"]] == [caught.value.state["step"]]
        assert (saved["total"], seen.steps) == (4 * saved["step"], [])
        assert saved["step"] == 50 if name == "evaluation" else saved["step"] < 50


def errors_reach_all(directory):
    def batches():
        yield from ones(4)
        if me() == 1:
            raise OSError("the disk is gone")
        yield from ones(9)

    outer = jl.OuterLoop(jl.TrainLoop(adder()), None, jl.CheckpointSpec(directory))
    with pytest.raises(OSError if me() else jl.errors.PeerError, match="the disk is gone"):
        outer(parts.counter(), batches(), 10)
    assert jl.checkpoint.steps(directory) == [4]
    with pytest.raises(jl.NonFiniteError, match="step 2"):
        jl.TrainLoop(adder())(parts.counter(), [np.ones(2), np.full(2, np.nan if me() else 1.0)])
    for library in ("linen", "equinox"):
        with pytest.raises(ValueError, match="same key"):
            parts.build(library, seed=me(), partitioner=jl.FSDPPartitioner())
    with pytest.raises(ValueError, match="batch/1 is not split by rows"):
        jl.EvalLoop(collector())({}, [(np.ones(2), me())])
    with pytest.raises(ValueError, match=r"float32\[2, 1\] in process 0, but float32\[2, 2\] in process 1"):
        jl.EvalLoop(collector())({}, [[np.ones((2, 1 + me()))]])


def partitioners(directory):
    class ThreeMethods(jl.Partitioner):
        mesh = jl.partition.make_mesh()
        whole, rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))

        def shard_init_fn(self, init_fn):
            return jax.jit(init_fn, out_shardings=self.whole)

        def shard_batch(self, batch):
            return jax.make_array_from_process_local_data(self.rows, batch)

        def partition(self, fn, **options):
            return jax.jit(fn, **options)

    for partitioner in (jl.FSDPPartitioner(), ThreeMethods()):
        jl.testing.check_partitioner(partitioner, directory=directory / type(partitioner).__name__)


def only_process_0_speaks(directory):
    writers = jl.writers.JsonlWriter(directory), jl.writers.ConsoleWriter()
    actions = [*map(jl.SummaryAction, writers), jl.ProgressAction(sys.stdout), jl.ExportAction(directory)]
    step = parts.adder(partitioner=jl.FSDPPartitioner())
    outer = jl.OuterLoop(jl.TrainLoop(step, end_actions=actions), None, jl.CheckpointSpec(directory / "ck"))
    outer(parts.counter(), ones(2), 2, 1)
    assert [row["step"] for row in parts.read_log(directory)] == [1, 2]


def single_devices(directory):
    def run(total):
        def add(state, batch):
            return {**state, **parts.add(state, batch)[0]}, None

        outer = jl.OuterLoop(jl.TrainLoop(jl.FunctionStep(add)), None, jl.CheckpointSpec(directory))
        return outer({**parts.counter(), "key": jax.random.key(total)}, ones(9), total)[0]

    run(2)
    assert (run(4)["total"], run(4)["key"]) == (8, jax.random.key(2))


def straight(directory):
    fit(directory, 12)


def cut(directory):
    fit(directory, 5, donate=True)


def killed(directory):
    def kill(state, outputs):
        if outputs.step == 8 and me() == 1 and not (directory / "dead").exists():
            while 6 not in jl.checkpoint.steps(directory / "ck"):
                time.sleep(0.01)
            (directory / "dead").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    fit(directory, 12, kill)


def from_one_process(directory):
    fit(directory, 12)


def damaged(directory):
    """Only the process that reads a shard can see that it is damaged."""
    fit(directory, 6)
    read = _orbax.read

    def truncated(path, wanted):
        if path.parent.name == "6":
            raise ValueError("DATA_LOSS: truncated")
        return read(path, wanted)

    _orbax.read = truncated if me() else read
    fit(directory, 12)
    _orbax.read = read
    assert (directory / "ck/damaged/6").is_dir()


def slow_save(directory):
    """The save takes longer than a job with an error is otherwise given."""
    wait = _orbax.Saver.wait

    def batches():
        yield from ones(4)
        if me() == 1:
            raise OSError("the disk is gone")
        yield from ones(9)

    with pytest.MonkeyPatch.context() as patch, pytest.raises((OSError, jl.errors.PeerError)):
        patch.setattr(_failure, "_SECONDS_TO_FAIL", 5)
        patch.setattr(_orbax.Saver, "wait", lambda self: time.sleep(7) or wait(self))
        jl.OuterLoop(jl.TrainLoop(adder()), None, jl.CheckpointSpec(directory))(parts.counter(), batches(), 10)
    assert jl.checkpoint.steps(directory) == [4]


def slow_compiler(directory):
    """Gloo gives the first collective of a group of devices 30 seconds, so this must be a job's first scenario."""

    def on_event(event, seconds, **details):
        is_the_step = not any(name in details.get("fun_name", "") for name in ("touch_all", "lambda"))
        if event.endswith("backend_compile_duration") and is_the_step and delays:
            time.sleep(delays.pop())

    def step(state, batch):
        delays[:] = [32] * me()
        return {**state, "step": state["step"] + 1, "w": state["w"] + batch.T @ (batch @ state["w"])}, None

    delays = []
    jax.monitoring.register_event_duration_secs_listener(on_event)
    loop = jl.TrainLoop(jl.FunctionStep(step, jl.DataParallelPartitioner()))
    jl.OuterLoop(loop, None, jl.CheckpointSpec(directory))({"step": 0, "w": np.ones((4, 4))}, [np.ones((2, 4))] * 4, 4)
    assert jl.checkpoint.steps(directory) == [4]


def initializing_sends_one_batch(directory):
    sizes, gather = [], _collectives.gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_collectives, "gather", lambda message: sizes.append(len(message)) or gather(message))
        batch = np.random.default_rng(me()).normal(size=(64, 100)).astype(np.float32)
        state = jl.DataParallelPartitioner().shard_init_fn(lambda batch: {"seen": batch})(batch)
    assert max(sizes) < 512
    assert (state["seen"] == np.random.default_rng(0).normal(size=(64, 100)).astype(np.float32)).all()


def agreeing_while_a_step_is_held(directory):
    """Each step but the first two, which are timed, ends only once the call after it has been agreed on.

    With jax 0.12, launching a program with a callback waits for it. So the step watches memory that the host writes.
    """
    memory = np.zeros(32, np.int32)
    agreements = memory[-memory.ctypes.data % 64 // 4 :][:16]  # A CPU device shares an array that is aligned.
    agree, partitioner, most_looks = Lockstep.agree, jl.DataParallelPartitioner(), 2**31 - 1

    def counting(self, *arguments):
        agreement = agree(self, *arguments)
        agreements[:] += 1
        return agreement

    def step(state, batch):
        def is_held(looks):
            return (state["step"] >= 2) & (state["agreements"][looks % 16] < state["step"] + 2) & (looks < most_looks)

        looks = jax.lax.while_loop(is_held, lambda looks: looks + 1, 0)
        return {**state, **parts.add(state, batch)[0]}, {"was_released": looks < most_looks}

    shared = jax.make_array_from_callback((16,), jax.NamedSharding(partitioner.mesh, jax.P()), lambda _: agreements)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lockstep, "agree", counting)
        patch.setattr(_service, "_SECONDS_TO_WAIT", 600)
        engine.tune(patch, call_seconds=0)
        loop = jl.TrainLoop(jl.FunctionStep(step, partitioner), steps_per_call=1)
        state, outputs = loop({**parts.counter(), "agreements": shared}, ones(6))
    assert (state["total"], outputs["was_released"]) == (24, [True] * 6)


def exchanges(directory):
    coordinator = jl.distributed.Coordinator()
    for length in [1, 2**20, 0, 600] * 5:
        assert coordinator.gather("text", "ab"[me()] * length * me()) == ["", "b" * length]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_service, "_SECONDS_TO_WAIT", 0)  # Whoever comes first gives up, perhaps as the answer comes.
        for i in range(50):
            assert coordinator.gather("numbers", i + me()) == [i, i + 1]
    with pytest.raises(jl.errors.PeerError, match="out of step"):
        coordinator.gather(f"topic {me()}")
    assert len({key.split("/")[1] for key, _ in _service._client().key_value_dir_get_bytes("jaxloop/")}) in (1, 2)


def a_late_nan_reaches_all(directory):
    """Only one process has a reason to wait for the call with the NaN."""
    for where in ("begin_actions", "end_actions"):
        step = adder(**{where: [parts.Seen(jl.Every(steps=5))] * me()})
        for bad in (4, 5, 6):
            with pytest.raises(jl.NonFiniteError, match=f"step {bad}"):
                jl.TrainLoop(step)(parts.counter(), [*ones(bad - 1), np.full(2, np.nan, np.float32), *ones(9)])


def rows_on_the_second_axis(directory):
    class TimeMajor(jl.DataParallelPartitioner):
        def batch_spec(self, path, leaf):
            return jax.P(None, "data")

    for rows in (4, 8 * me()):
        batches = [np.zeros((5, 12)), np.ones((5, rows))]
        _, outputs = jl.TrainLoop(parts.adder(partitioner=TimeMajor()))(parts.counter(), batches)
        assert (outputs.summary()["loss"], outputs.num_examples) == (0.25, 32)


def one_dies_between_exchanges(directory):
    for _ in range(3):
        jl.distributed.Coordinator().gather("living")
    if me() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    jl.distributed.Coordinator().gather("living")


def one_is_stuck(directory):
    def fail(state, outputs):
        time.sleep(600 * (1 - me()))
        raise ValueError("a bad action")

    jl.TrainLoop(adder(), end_actions=[fail])(parts.counter(), ones(2))


def one_fails_outside_a_loop(directory):
    state, _ = jl.TrainLoop(adder())(parts.counter(), ones(2))
    if me() == 1:
        raise ValueError("a bad script")
    jl.TrainLoop(adder())(state, ones(2))


if __name__ == "__main__":
    port, index, root, *scenarios = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    initialize = jax.distributed.initialize if os.environ.get("PLAIN_JAX") else jl.distributed.initialize
    address = f"127.0.0.1:{port}"
    initialize(address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate")
    for name in scenarios:
        globals()[name](pathlib.Path(root, name))
