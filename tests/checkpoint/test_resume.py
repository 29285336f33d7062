"""Runs that save and resume, within one process."""

import concurrent.futures
import itertools
import os
import shutil
import signal
import threading
import time

import clu.metrics
import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop.checkpoint import _orbax
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from tests import engine, parts


def at(step, do):
    def action(state, outputs):
        if outputs.step == step:
            do()

    return action


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    raise OSError("boom")


def outer(directory, *, step=None, actions=(), evals=None, loop=jl.TrainLoop, donate=False, **options):
    train = loop(step or parts.adder(), end_actions=list(actions), donate=donate)
    eval_loops = None if evals is None else [jl.EvalLoop(parts.reader(), end_actions=evals)]
    return jl.OuterLoop(train, eval_loops, jl.CheckpointSpec(directory, **options))


def saved(directory, step=None):
    return checkpoint.restore(directory, parts.counter(), step)


class Counting:
    """A loader with `state_dict`, whose own random state shuffles each epoch."""

    def __init__(self):
        self.rng, self.left = np.random.default_rng(0), None

    def __iter__(self):
        self.left = self.rng.permutation(5).tolist() if self.left is None else self.left
        while self.left:
            yield np.array([self.left.pop()], np.float32)
        self.left = None

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "left": self.left}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.left = state["rng"], state["left"]


def grain_data():
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.range(5).shuffle(seed=1).batch(1).to_iter_dataset(options)


DATA = {
    "loader": (lambda: jl.data.ArrayLoader(np.arange(5.0), 1, shuffle=True), 3),
    "endless": (lambda: jl.data.ArrayLoader(np.arange(5.0), 1, shuffle=True, repeat=True), None),
    "iterator": (lambda: iter(jl.data.ArrayLoader(np.arange(5.0), 1, shuffle=True, repeat=True)), None),
    "grain": (grain_data, 3),
    "state_dict": (Counting, 3),
    "list": (lambda: parts.numbers(5), 3),
    "generator": (lambda: (batch for batch in parts.numbers(15)), None),
}


@pytest.mark.parametrize("prefetches", [[False], [True], [True, False, False]], ids=["plain", "prefetched", "both"])
@pytest.mark.parametrize("name", DATA)
def test_the_data_goes_on_where_it_was(name, prefetches, tmp_path, said):
    make, epochs = DATA[name]

    def losses(directory, totals, prefetches=(False,)):
        seen = parts.Seen()
        for total, prefetch in zip(totals, itertools.cycle(prefetches)):
            data = jl.data.prefetch(make()) if prefetch else make()
            outer(directory, actions=[seen])(parts.counter(), data, total, 3, train_epochs=epochs)
        return [loss for outputs in seen.outputs for loss in outputs["loss"]]

    expected = losses(tmp_path / "a", [15])
    assert losses(tmp_path / "b", [4, 4, 5, 5, 6, 10, 12, 15], prefetches) == expected
    assert len(expected) == 15
    assert bool(said("fast-forwarded")) == (name in ("list", "generator"))


def test_a_resumable_iterator_is_not_replayed(tmp_path):
    reads = []

    def data():
        dataset = grain.MapDataset.range(10**6).map(lambda i: reads.append(i) or np.array([i]))
        return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

    for total in (500, 502):
        reads.clear()
        outer(tmp_path)(parts.counter(), data(), total)
    assert reads == [500, 501]


def test_without_fast_forward_and_with_too_little_data(tmp_path):
    outer(tmp_path)(parts.counter(), iter(parts.numbers(9)), 4)
    with pytest.raises(ValueError, match=r"had taken 4 batches.*only 2"):
        outer(tmp_path)(parts.counter(), iter(parts.numbers(2)), 6)
    assert outer(tmp_path, fast_forward=False)(parts.counter(), iter(parts.numbers(9, 4)), 6)[1]["loss"] == [4, 5]


class History(jl.Action):
    def __init__(self, interval=1):
        super().__init__(interval)
        self.seen = []

    def __call__(self, state, outputs):
        self.seen.append((int(state.step), outputs and outputs.summary()))

    def get_state(self):
        return self.seen

    def set_state(self, saved):
        self.seen = saved


class Decaying(jl.TrainLoop):
    def begin(self, state, dataset):
        return state.replace(params=jax.tree.map(lambda w: w * 0.99, state.params)), dataset

    def end(self, state, outputs):
        return state.replace(params=jax.tree.map(lambda w: w + 0.01, state.params)), outputs


@pytest.mark.parametrize(("library", "loop"), [("linen", Decaying), ("nnx", jl.TrainLoop), ("equinox", jl.TrainLoop)])
def test_interruptions_anywhere_change_nothing(library, loop, tmp_path):
    plan = []

    def interrupt(place):
        def action(state, outputs):
            if plan and plan[0][:2] == (place, int(state.step)):
                plan.pop(0)[2]()

        return action

    train, evaluate, first = parts.build(library, end_actions=[interrupt("step")])

    def launch(directory, state):
        log = jl.SummaryAction(jl.writers.JsonlWriter(directory), interval=2)
        kept = [History(), History(3), History(jl.Every(examples=70)), History(jl.Every(epochs=1)), History()]
        loops = (
            loop(train, [kept[0]], [log, *kept[1:4], interrupt("loop")]),
            [
                jl.EvalLoop(evaluate, [interrupt("a")], [log, kept[4]], name="a"),
                jl.EvalLoop(evaluate, [], [log, interrupt("b")], name="b"),
            ],
        )
        specs = [jl.EvalSpec(parts.loader(16)), jl.EvalSpec(parts.loader(16), eval_loop_interval=jl.Every(steps=7))]
        spec = jl.CheckpointSpec(directory / "ck", interval=2, best="a/loss", keep=1)
        state, outputs = jl.OuterLoop(*loops, spec)(
            state, parts.loader(40, shuffle=True), None, 4, specs, train_epochs=5
        )
        summaries = [o.summary() for o in (outputs, *outputs.evals.values())]
        found = [summaries, [k.seen for k in kept], parts.read_log(directory), checkpoint.steps(directory / "ck")]
        return state, found

    expected_state, expected = launch(tmp_path / "straight", first)
    plan += [("step", 1, terminate), ("step", 4, terminate), ("a", 4, fail), ("step", 5, fail), ("b", 8, fail)]
    plan += [("step", 10, terminate), ("loop", 12, fail), ("a", 16, terminate), ("loop", 25, fail), ("b", 25, fail)]
    other = jax.tree.map(jnp.zeros_like, first)
    while plan:
        with pytest.raises((jl.Preempted, OSError)):
            launch(tmp_path / "cut", other if (tmp_path / "cut").exists() else first)
    for _ in range(2):
        state, found = launch(tmp_path / "cut", other)
        parts.assert_same(state, expected_state)
        assert found == expected


def test_an_interrupted_loop_keeps_its_metrics(tmp_path):
    def fn(state, x):
        own = {"std": jl.metrics.Std(x), "all": jl.metrics.Collect(x), "array": x}
        return parts.add(state, x)[0], {**own, "clu": clu.metrics.Average.from_model_output(x)}

    data = jl.data.ArrayLoader(np.arange(10.0), 4)
    with pytest.raises(jl.Preempted):
        outer(tmp_path, step=jl.FunctionStep(fn, end_actions=[at(2, terminate)]))(parts.counter(), data, 3)
    _, outputs = outer(tmp_path, step=jl.FunctionStep(fn))(parts.counter(), data, 3)
    assert outputs.summary() == pytest.approx({"std": np.arange(10).std(), "array": 4.5, "clu": 4.5})
    assert (outputs.concatenate("all").tolist(), outputs.num_examples) == (list(range(10)), 10)


@pytest.mark.parametrize(("total", "expected"), [(10, [4, 8, 10]), (8, [4, 8])])
@pytest.mark.parametrize(
    ("loop_steps", "interval"), [(4, 1), (2, 2), (3, jl.Every(steps=4)), (None, jl.Every(examples=4))]
)
def test_the_last_step_is_saved_once(total, expected, loop_steps, interval, tmp_path, monkeypatch):
    written, start = [], _orbax.Saver.start
    monkeypatch.setattr(
        _orbax.Saver, "start", lambda self, path, *a: written.append(int(path.name)) or start(self, path, *a)
    )
    outer(tmp_path, interval=interval)(parts.counter(), parts.numbers(20), total, loop_steps)
    assert written == checkpoint.steps(tmp_path) == expected


def test_examples_and_seconds_are_totals(tmp_path, monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(state, batch):
        now[0] += 1.001
        return parts.add(state, batch)

    steps = []
    for limit in ({"train_total_seconds": 3}, {"train_total_seconds": 5}, {"train_total_examples": 14}):
        now[0] += 1000
        run = outer(tmp_path, step=slow, interval=jl.Every(seconds=2), keep=None)
        steps.append(run(parts.counter(), itertools.repeat(np.ones(2)), **limit)[1].step)
    assert (steps, checkpoint.steps(tmp_path)) == ([3, 5, 7], [2, 3, 4, 5, 6, 7])


@pytest.mark.parametrize(
    ("losses", "mode", "best"),
    [([1, 2, 3, 4], "min", 1), ([np.nan, 3, 2, np.nan], "min", 3), ([np.nan, 3, 2, np.nan], "max", 2)],
)
def test_the_best_and_the_latest_are_both_kept(losses, mode, best, tmp_path):
    step = jl.FunctionStep(lambda state, x: ({**state, "step": state["step"] + 1}, {"score": x}))
    for total in (3, 4):
        run = outer(tmp_path, step=step, keep=1, interval=2, best="train/score", best_mode=mode)
        run(parts.counter(), np.array(losses, np.float32), total, 1)
    assert checkpoint.steps(tmp_path) == [best, 4]
    assert (saved(tmp_path, "best")["step"], saved(tmp_path)["step"]) == (best, 4)


def test_rolling_back_is_refused(tmp_path):
    outer(tmp_path)(parts.counter(), parts.numbers(20), 10, 5)
    with pytest.raises(CheckpointError, match="holds step 10"):
        outer(tmp_path)(saved(tmp_path, 5), parts.numbers(20), 7)
    with pytest.raises(CheckpointError, match="holds step 10"):
        jl.TrainLoop(parts.adder(), end_actions=[jl.CheckpointAction(tmp_path)])(saved(tmp_path, 5), parts.numbers(2))
    with pytest.raises(CheckpointError, match="back to step 10"):
        outer(tmp_path)({"step": 15, "total": 0.0}, parts.numbers(20), 20)


@pytest.mark.parametrize("donate", [False, True])
def test_a_slow_save_does_not_race_training(donate, tmp_path, monkeypatch):
    trained, start = threading.Event(), _orbax.Saver.start
    monkeypatch.setattr(_orbax.Saver, "start", lambda *arguments: trained.wait(60) and start(*arguments))

    class Live:
        def __init__(self):
            self.live = {"step": np.zeros(1)}

        def __call__(self, state, outputs):
            self.live["step"][:] = state["step"] + 1
            if state["step"] == 4:
                trained.set()

        def get_state(self):
            return self.live

        def set_state(self, saved):
            self.live = saved

    def train(total):
        live = Live()
        step = jl.FunctionStep(lambda state, batch: (jax.tree.map(lambda x: x + 1, state), None), begin_actions=[live])
        run = outer(tmp_path, step=step, interval=3, donate=donate)
        return run({"step": 0, "w": jnp.zeros(10**5)}, parts.numbers(9), total, 1)[0], live.live

    train(5)
    shutil.rmtree(tmp_path / "5")
    assert all((leaf == 3).all() for leaf in parts.host(train(3)))


def test_patience_and_a_stop_survive(tmp_path, said):
    def train(total, extra=(), **options):
        step = jl.FunctionStep(lambda state, x: ({**state, "step": state["step"] + 1}, {"loss": x}))
        run = outer(tmp_path, step=step, actions=[*extra, jl.EarlyStoppingAction("loss", patience=3)], **options)
        outputs = run(parts.counter(), [1.0] + [2.0] * 20, total, 1)[1]
        return outputs.step, outputs.stop_reason

    assert [train(3), train(20, [parts.Seen()])] == [(3, "completed"), (4, "stopped")]
    assert not said("ignore_stop")
    assert train(20) == (4, "stopped")
    assert said("ignore_stop=True")
    assert train(20, ignore_stop=True) == (7, "stopped")


class Interrupting:
    def __init__(self):
        self.batches, self.count = iter(parts.loader(48, shuffle=True, repeat=True)), 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        if self.count == 4:
            raise KeyboardInterrupt
        return next(self.batches)


@pytest.mark.parametrize("donate", [False, True])
def test_an_interrupt_keeps_the_state_and_the_live_iterator_goes_on(donate, tmp_path):
    train, _, state = parts.build()
    expected, _ = jl.TrainLoop(train)(state, parts.loader(48, shuffle=True, repeat=True), 9)
    run, data = outer(tmp_path, step=train, donate=donate), Interrupting()
    with pytest.raises(KeyboardInterrupt):
        run(state, data, 9, 5)
    assert checkpoint.steps(tmp_path) == [3]
    state, _ = run(parts.build(seed=1)[2], data, 7, 5)
    parts.assert_same(run(state, data, 9, 5)[0], expected)


def test_a_signal_during_reading_saves_the_latest_state(tmp_path):
    def data():
        for i, batch in enumerate(parts.numbers(500)):
            if i == 37:
                terminate()
            yield batch

    earlier = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with pytest.raises(jl.Preempted) as caught:
        outer(tmp_path)(parts.counter(), data(), 500)
    assert caught.value.state == saved(tmp_path) == {"step": 37, "total": sum(range(37))}
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == earlier


def test_a_signal_breaks_into_a_loader_that_hangs(tmp_path):
    def data():
        yield from parts.numbers(3)
        threading.Timer(0.2, terminate).start()
        time.sleep(120)
        raise AssertionError("The wait was not broken.")

    with pytest.raises(jl.Preempted):
        outer(tmp_path, step=parts.add)(parts.counter(), data(), 9)
    assert checkpoint.steps(tmp_path) == [3]


def test_slow_steps_are_not_queued_up_behind_a_signal(tmp_path, monkeypatch):
    now = [0.0]
    engine.tune(monkeypatch, now=lambda: now[0])

    def slow(step):
        now[0] += 0.3
        if step == 4:
            terminate()
        return step

    def fn(state, batch):
        step = jax.experimental.io_callback(slow, jax.ShapeDtypeStruct((), jnp.int32), state["step"] + 1)
        return {**state, "step": step}, None

    with pytest.raises(jl.Preempted):
        outer(tmp_path, step=jl.FunctionStep(fn))(parts.counter(), parts.numbers(200), 200)
    [saved] = checkpoint.steps(tmp_path)
    assert 0 <= (saved - 4) * 0.3 <= 1.3  # The longest call.


def test_sigusr1_saves_and_goes_on(tmp_path):
    step = parts.adder(end_actions=[at(3, lambda: os.kill(os.getpid(), signal.SIGUSR1))])
    assert outer(tmp_path, step=step)(parts.counter(), parts.numbers(9), 9)[1].num_steps == 9
    assert checkpoint.steps(tmp_path) == [3, 9]


@pytest.mark.parametrize("mode", ["raise", "warn"])
def test_nan_is_never_saved_over_good_checkpoints(mode, tmp_path, said):
    data = parts.numbers(12)
    data[5] = np.full(1, np.nan, np.float32)
    run = outer(tmp_path, keep=1, loop=lambda step, **options: jl.TrainLoop(step, on_nonfinite=mode, **options))
    try:
        run(parts.counter(), data, 12, 2)
    except jl.NonFiniteError:
        assert mode == "raise"
    assert saved(tmp_path) == {"step": 4, "total": 6}
    assert bool(said("is not saved")) == (mode == "warn")


def test_damaged_checkpoints_are_set_aside_unless_all_are(tmp_path, said):
    expected, _ = outer(tmp_path)(parts.counter(), parts.numbers(9), 6, 2)
    (tmp_path / "6/default/manifest.ocdbt").write_bytes(b"junk")
    (tmp_path / "7/jaxloop").mkdir(parents=True)
    assert outer(tmp_path)(parts.counter(), parts.numbers(9), 6, 2)[0] == expected
    assert len(said("Step 4 is used instead")) == 2
    assert (tmp_path / "damaged/6/default/manifest.ocdbt").read_bytes() == b"junk"
    for step in checkpoint.steps(tmp_path):
        shutil.rmtree(tmp_path / f"{step}/jaxloop")
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
            outer(tmp_path)(parts.counter(), parts.numbers(9), 6, 2)


def test_a_replacement_that_was_cut_short_is_undone(tmp_path):
    outer(tmp_path, keep=1)(parts.counter(), parts.numbers(9), 4)
    (tmp_path / "4").rename(tmp_path / "4.replaced")
    (tmp_path / "2.deleting").mkdir()
    assert outer(tmp_path, keep=1)(parts.counter(), parts.numbers(9), 6)[1]["loss"] == [4, 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "6", "STOPPED", "history.json", "trace.jsonl"]


@pytest.mark.parametrize("lost", [[30], [10, 20, 30]])
def test_curves_do_not_fold_back(lost, tmp_path):
    def train():
        log = jl.SummaryAction(jl.writers.JsonlWriter(tmp_path))
        outer(tmp_path / "ck", actions=[log], interval=2)(parts.counter(), parts.numbers(30), 30, 5)
        return parts.read_log(tmp_path)

    expected = train()
    for step in lost:
        shutil.rmtree(tmp_path / f"ck/{step}")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    assert train() == expected
    assert '"step": 30' in (tmp_path / "metrics.discarded.jsonl").read_text()


def test_restoring_only_writes_nothing(tmp_path):
    outer(tmp_path)(parts.counter(), parts.numbers(9), 4)
    run, data = outer(tmp_path, interval=None), parts.numbers(9)
    state, _ = run(parts.counter(), data, 6)
    assert run(state, data, 8)[1]["loss"] == [6, 7]
    assert checkpoint.steps(tmp_path) == [4]


def test_checkpoint_action(tmp_path):
    loop, state = (
        jl.TrainLoop(parts.adder(), end_actions=[jl.CheckpointAction(tmp_path / "a", 2, keep=2)]),
        parts.counter(),
    )
    for _ in range(6):
        state, _ = loop(state, parts.numbers(2))
    assert (checkpoint.steps(tmp_path / "a"), saved(tmp_path / "a")) == ([8, 12], state)

    for total in (5, 9):
        run = outer(tmp_path / "b", actions=[jl.CheckpointAction(tmp_path / "b", interval=4)], keep=None)
        state, _ = run(parts.counter(), parts.numbers(9), total, 1)
    assert (checkpoint.steps(tmp_path / "b"), state["total"]) == ([4, 5, 8, 9], 36)

    with ocp.CheckpointManager(tmp_path / "c") as manager:
        for total in (3, 4):
            run = outer(tmp_path / "c", actions=[jl.CheckpointAction(ckpt_manager=manager, interval=2)])
            state, _ = run(parts.counter(), parts.numbers(9), total, 1)
        assert (manager.all_steps(), saved(tmp_path / "c")) == ([2, 3, 4], state)


def test_following_a_run_from_another_thread_while_it_deletes(tmp_path, monkeypatch, said):
    seen, contexts, evaluated, read = parts.Seen(), [], threading.Event(), _orbax.read

    def deleted_while_read(path, wanted):
        if path.parent.name == "4":
            shutil.rmtree(path.parent)
        return read(path, wanted)

    monkeypatch.setattr(_orbax, "read", deleted_while_read)
    spec = jl.CheckpointSpec(tmp_path, iterate_interval_secs=0.01)
    follower = jl.OuterLoop(None, [jl.EvalLoop(parts.reader(), (), [seen, at(2, evaluated.set)])], spec)
    trainer = outer(tmp_path, actions=[at(4, lambda: evaluated.wait(60))], keep=None)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        training = pool.submit(trainer, parts.counter(), parts.numbers(7), 7, 2)
        specs = [jl.EvalSpec([1], should_eval_fn=lambda context: contexts.append(context) or True)]
        state, outputs = follower(parts.counter(), eval_specs=specs)
    assert (seen.steps, state, outputs.evals["eval"].step) == ([2, 6, 7], training.result()[0], 7)
    assert contexts[-1] == jl.EvalContext(7, 3, True)
    assert said("was deleted")


def test_the_end_is_marked_until_the_run_trains_on(tmp_path):
    marks = []
    for total in (2, 4):
        run = outer(tmp_path, actions=[lambda state, outputs: marks.append((tmp_path / "STOPPED").exists())])
        run(parts.counter(), parts.numbers(9), total)
        marks.append((tmp_path / "STOPPED").exists())
    assert marks == [False, True, False, True]
    spec = jl.CheckpointSpec(tmp_path / "empty", iterate_stop_fn=lambda: True)
    assert jl.OuterLoop(None, [jl.EvalLoop(parts.reader())], spec)({}, eval_specs=[jl.EvalSpec([1])])[1].evals == {}


class Unsavable(parts.Seen):
    def get_state(self):
        return {"file": object()}

    def set_state(self, saved):
        raise AssertionError


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: jl.CheckpointSpec(d, keep=0), "1 or more"),
        (lambda d: jl.CheckpointSpec(d, best_mode="low"), "'min', 'max'"),
        (lambda d: jl.CheckpointSpec(None), "must be a path"),
        (lambda d: jl.OuterLoop(jl.TrainLoop(parts.add), None, d), r"CheckpointSpec\(directory\)"),
        (lambda d: outer(d, best="loss"), "<loop name>/<metric>"),
        (
            lambda d: outer(d, best="train/los", best_mode="min")(parts.counter(), parts.numbers(2), 2),
            "It has: train/loss",
        ),
        (
            lambda d: outer(d, actions=[Unsavable()])(parts.counter(), [], 2),
            r"Unsavable.get_state\(\)/file is a object",
        ),
        (
            lambda d: outer(d, actions=[lambda s, o: checkpoint.save(d, s)])(parts.counter(), parts.numbers(1)),
            "Another run",
        ),
    ],
)
def test_mistakes(mistake, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(tmp_path)
