"""A run that rolls back ends as one whose data never had the bad batches."""

import itertools
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._storage import _files
from tests import parts
from tests.recovery.runs import Batches, assert_like_twin, fit, loops

KEY = jax.random.key(0)
SPECS = {
    "each loop": {"keep": 1, "best": "eval/loss"},
    "within loops": {"interval": jl.Every(steps=3), "keep": 1},
    "no save yet": {"interval": jl.Every(steps=1000)},
    "no checkpoints": None,
}


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("bad", [[23], [20, 21, 44]], ids=str)
def test_spikes(tmp_path, spec, bad, said):
    outputs = assert_like_twin(tmp_path, Batches(dict.fromkeys(bad, 100)), spec=SPECS[spec], per_step=len(bad) == 1)
    expected = [index + 1 - count for count, index in enumerate(bad)]
    assert [repair.step for repair in outputs.history.rollbacks] == expected
    assert len(said("is bad: loss jumped to")) == len(bad)
    assert outputs.history.useful_steps == 60 == outputs.usage.steps - outputs.history.repeated_steps
    if spec == "within loops":
        assert outputs.history.repeated_steps < 14 * len(bad)


@pytest.mark.parametrize("bad", [{0: np.nan}, {9: np.inf, 10: np.nan}, {59: np.nan}], ids=str)
def test_numbers_that_are_not_finite(tmp_path, bad):
    outputs = assert_like_twin(tmp_path, Batches(bad), actions=[], on_nonfinite="rollback")
    assert "its batch has" in outputs.history.rollbacks[0].reason


def test_a_spike_that_leads_to_a_nan_is_blamed():
    step = jl.FunctionStep(lambda level, x: (level * level * x[0], {"loss": level * x[0]}))
    data = [np.ones(1)] * 70 + [np.full(1, 1e3)] + [np.ones(1)] * 20
    _, outputs = jl.OuterLoop(jl.TrainLoop(step, [], [jl.SpikeAction()], on_nonfinite="rollback"))(1.0, data)
    assert ([repair.step for repair in outputs.history.rollbacks], outputs.step) == ([71], 90)


def test_a_bad_gradient_is_traced_to_its_own_step():
    step = jl.Step(KEY, 1.0, optax.sgd(0.1), train=True, loss_fn=lambda w, x, ctx: jnp.sqrt(w * w * x))
    data = [np.ones(1)] * 3 + [np.zeros(1)] + [np.ones(1)] * 3
    _, outputs = jl.OuterLoop(jl.TrainLoop(step, on_nonfinite="rollback"))(step.initialize_model((1,)), data)
    assert ([repair.step for repair in outputs.history.rollbacks], outputs.step) == ([4], 6)


@pytest.mark.parametrize("seed", range(12))
def test_any_rollbacks_in_any_order(tmp_path, seed):
    """The state is the list of the batches that were trained on."""
    rng = np.random.default_rng(seed)
    plan = [(int(rng.integers(1, 25)), int(rng.integers(1, 4))) for _ in range(4)]
    expected = [index % 7 for index in range(100)]
    for step, count in plan:
        del expected[step - 1 : step - 1 + count]

    def ask(state, outputs):
        if plan and outputs.step >= plan[0][0]:
            raise jl.Rollback(*plan.pop(0))

    def note(state, batch):
        return {"step": state["step"] + 1, "seen": state["seen"].at[state["step"]].set(batch[0])}, None

    loader = jl.data.ArrayLoader(np.arange(7), 1, repeat=True)
    data = [loader, iter(loader), lambda: itertools.cycle(np.arange(7)[:, None]), jl.data.prefetch(loader)][seed % 4]
    spec = jl.CheckpointSpec(tmp_path, interval=jl.Every(steps=int(rng.integers(2, 30))), keep=2)
    outer = jl.OuterLoop(jl.TrainLoop(jl.FunctionStep(note), end_actions=[ask]), [], spec)
    state, _ = outer({"step": 0, "seen": jnp.zeros(30, int)}, data, 30, int(rng.integers(1, 9)))
    assert state["seen"].tolist() == expected[:30]


@pytest.mark.parametrize("index", [0, 8, 9])
@pytest.mark.parametrize("interval", [1, jl.Every(steps=1)], ids=str)
def test_an_epoch_ends_where_the_twins_does(tmp_path, index, interval):
    options = {"actions": [], "on_nonfinite": "rollback", "limits": {"train_epochs": 3}, "spec": {"interval": interval}}
    assert assert_like_twin(tmp_path, Batches({index: np.nan}, count=10), **options).step == 27


def own_loop(directory, dataset):
    train, evaluate = loops(directory)
    data = jl.data.Stream(dataset)
    saver = jl.Checkpointer(jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(steps=25)))
    due = jl.schedule.Trigger(jl.Every(steps=20))
    run = jl.RunContext([train, evaluate], data, limits={"steps": 60}, monitors=[saver], components={"due": due})
    state = first = train.step.initialize_model(next(iter(dataset)))
    if snapshot := saver.load(like=first):
        state = run.restore(snapshot)
    while True:
        try:
            with run.running(state):
                while not run.stop_reason:
                    state, _ = train(state, data, 10)
                    if due.is_due(run.clock):
                        evaluate(state, Batches({}, count=2))
                        due.done(run.clock)
                    run.commit(state)
            return state, run.history()
        except jl.Rollback as rollback:
            state = run.roll_back(rollback, first)


def test_in_a_loop_of_ones_own(tmp_path):
    assert len(assert_like_twin(tmp_path, Batches({22: 100, 47: 100}), own_loop).rollbacks) == 2


@pytest.mark.parametrize("index", [8, 23])
def test_a_kill_after_any_write_of_the_rollback(tmp_path, monkeypatch, index):
    """Each copy of the directory is what a kill at that moment would leave."""
    data = Batches({index: 100})
    options = {"spec": {"interval": jl.Every(steps=3 if index > 10 else 9), "keep": 2, "best": "eval/loss"}}
    copies = []

    def copying(operation):
        def wrapped(*arguments, **keywords):
            operation(*arguments, **keywords)
            rollbacks = jl.types.History.read(tmp_path / "run/checkpoints").rollbacks
            if rollbacks and len(copies) < 9:
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy_{len(copies)}"))

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("write_pieces", "rename"):
            patch.setattr(_files, name, copying(getattr(_files, name)))
        fit(tmp_path / "run", data, **options)
    expected, _ = fit(tmp_path / "twin", data.twin, **options)
    assert not jl.types.History.read(copies[0] / "checkpoints").rollbacks[0].is_done
    for copy in copies:
        state, outputs = fit(copy, data, **options)
        parts.assert_same(state, expected)
        assert (parts.read_log(copy), len(outputs.history.rollbacks)) == (parts.read_log(tmp_path / "twin"), 1)
        best = [jl.checkpoint.Checkpoint.find(each / "checkpoints", "best") for each in (copy, tmp_path / "twin")]
        assert best[0].manifest.leaves == best[1].manifest.leaves


def test_the_skipped_batches_can_be_looked_at(tmp_path):
    data = Batches({23: 100})
    fit(tmp_path, data, actions=[jl.SpikeAction(window=16, skip_batches=2)])
    assert sorted(os.listdir(tmp_path / "checkpoints/skipped")) == ["epoch_0_batch_23.npz", "epoch_0_batch_24.npz"]
    parts.assert_same(np.load(tmp_path / "checkpoints/skipped/epoch_0_batch_23.npz")["batch/y"], list(data)[23]["y"])


def test_after_too_many_the_run_stops_with_its_last_good_state(tmp_path, said):
    data = Batches({23: 100, 35: 100})
    for _ in range(2):
        state, outputs = fit(tmp_path / "run", data, actions=[jl.SpikeAction(window=16, max_rollbacks=1)])
        assert (outputs.stop_reason, outputs.step) == ("stopped", 34)
    assert len(said("at step 35, loss jumped")) == len(said("`max_rollbacks=1` is used up")) == 2
    parts.assert_same(state, fit(tmp_path / "twin", data.twin, limits={"train_total_steps": 34})[0])
    state, _ = fit(tmp_path / "run", data, spec={"ignore_stop": True})
    parts.assert_same(state, fit(tmp_path / "twin", data.twin)[0])


def test_what_cannot_go_back_is_refused_before_the_first_step(tmp_path):
    seen = parts.Seen()
    data = Batches({})
    with pytest.raises(ValueError, match="generator can be read only once"):
        fit(tmp_path / "a", iter(data), actions=[seen], on_nonfinite="rollback")
    with pytest.raises(ValueError, match="fast_forward=False"):
        fit(tmp_path / "b", data, actions=[seen, jl.SpikeAction()], spec={"fast_forward": False})
    train, _ = loops(tmp_path, [seen, jl.SpikeAction()], donate=True)
    state = train.step.initialize_model(next(iter(data)))
    with pytest.raises(ValueError, match="used alone"):
        train(state, data)
    with pytest.raises(ValueError, match="Pass a function"):
        jl.OuterLoop(train)(state, data)
    assert not seen.states


@pytest.mark.parametrize("spec", [None, {"interval": 100}])
def test_a_dataset_with_a_state_of_its_own_goes_back_to_its_start(tmp_path, spec):
    class Counting(Batches):
        taken = 0

        def __iter__(self):
            for batch in list(super().__iter__())[self.taken :]:
                self.taken += 1
                yield batch

        def get_state(self):
            return self.taken

        def set_state(self, saved):
            self.taken = saved

    assert_like_twin(tmp_path, Counting({23: 100}), spec=spec)


def test_a_second_call_keeps_what_the_caller_changed(tmp_path):
    step = jl.FunctionStep(lambda state, x: ({"step": state["step"] + 1, "sum": state["sum"] + x}, {"loss": x}))
    export = jl.ExportAction(tmp_path / "export", select=lambda state: state)
    late = [jl.Rollback(13), jl.Rollback(3)]

    def ask(state, outputs):
        if outputs.step in (16, 20) and late:
            raise late.pop(0)

    outer = jl.OuterLoop(jl.TrainLoop(step, end_actions=[export, ask]), [], jl.CheckpointSpec(tmp_path / "saved"))
    data = [1.0] * 15 + [2.0]
    state, _ = outer({"step": 0, "sum": 0.0}, data, 10)
    state, _ = outer({**state, "sum": 100.0}, data, 20)
    assert (state["step"], state["sum"]) == (15, 106)
    assert sorted(os.listdir(tmp_path / "export")) == ["10.safetensors", "15.safetensors", "superseded"]
    with pytest.raises(ValueError, match="steps 16 to 20"):
        outer(state, data * 2, 20)
    assert jl.checkpoint.steps(tmp_path / "saved") == [10, 15]


def test_a_hook_that_drops_batches_is_refused():
    class Filtering(jl.TrainLoop):
        def begin(self, state, dataset):
            return state, (x for x in dataset if x != 2)

    loop = Filtering(jl.FunctionStep(lambda total, x: (total + x, None)), on_nonfinite="rollback")
    with pytest.raises(ValueError, match="does not take one batch"):
        jl.OuterLoop(loop)(0.0, [1.0, 2.0, 3.0])


def test_mistakes(tmp_path):
    def too_late(state, outputs):
        raise jl.Rollback(500)

    with pytest.raises(ValueError, match="steps 1 to 10"):
        fit(tmp_path / "a", Batches({}), actions=[too_late])
    with pytest.raises(ValueError, match="the outputs are loss"):
        fit(tmp_path / "b", Batches({}), actions=[jl.SpikeAction("train/los")])
    (tmp_path / "b/checkpoints/history.json").write_text("{")
    with pytest.raises(jl.errors.CheckpointError, match=r"history\.json cannot be read"):
        fit(tmp_path / "b", Batches({}))


def test_the_summary_and_the_report_cover_the_whole_run(tmp_path, capsys):
    data = Batches({23: 100})
    fit(tmp_path, data, limits={"train_total_steps": 10})
    fit(tmp_path, data, actions=[jl.SpikeAction(window=16), jl.ProgressAction()])
    printed = capsys.readouterr().err
    assert "60 useful and 10 repeated steps" in printed
    assert "Time line: rolled back at 30, completed at 60." in printed
    jl.report.write_html(tmp_path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("10 repeated steps", "0 to 30", "20 to 60", "loss jumped to"))


def test_what_counts_as_a_spike():
    def spike_in(losses, loop_steps=7):
        action = jl.SpikeAction()
        try:
            for start in range(0, len(losses), loop_steps):
                part = list(losses[start : start + loop_steps])
                action(None, jl.Outputs({"loss": part}, step=start + len(part), num_steps=len(part)))
        except jl.Rollback as rollback:
            return rollback.step

    noise = np.random.default_rng(0).normal(size=2000)
    assert spike_in(np.exp(noise)) is None
    assert spike_in([1.0] * 100 + [1e-7] * 200 + [1e-5]) is None
    assert spike_in([1.0] * 63 + [50.0]) is None
    assert spike_in([1.0] * 64 + [np.nan, 100.0]) == 66
    assert spike_in([*noise, 10], 1) == spike_in([*noise, 10], 5000) == 2001
    assert spike_in([*(3 + noise / 50), 3.3]) == 2001

    for loop_steps in (1, 7, 5000):
        for step in (2, 5, 8, 9, 31, 64):
            for usual in (np.exp(noise / 3), noise / 10 - 1):
                assert spike_in([*usual[: step - 1], 2e6, *usual[step:200]], loop_steps) == step
        assert spike_in([1.0, np.nan, 2e6, *[1.0] * 30], loop_steps) == 3
        for steps in (20, 60, 100, 300):
            descent = np.geomspace(1, 3e-9, steps) * np.exp(noise[:steps] / 10)
            assert spike_in([*descent, 0.09, 0.5, 2, 3], loop_steps) == steps + 1
    # How healthy runs begin: far too high, at zero, or with a bump from the first updates.
    assert spike_in([2e6, *np.exp(noise / 3)]) is None
    assert spike_in([1e-9, *np.linspace(0.01, 1, 100)]) is None
    assert spike_in([2.3, 400, 90, 20, 8, *np.exp(noise / 3)]) is None
    for seed in range(100):
        rng = np.random.default_rng(seed)
        squares = rng.chisquare(rng.integers(1, 5), 64)
        assert spike_in(squares * np.geomspace(1, 10.0 ** -rng.integers(6), 64), 64) is None


def test_an_early_spike_is_left_out_also_across_a_save(tmp_path):
    options = {"actions": [jl.SpikeAction()], "spec": {"keep": 1}}
    outputs = assert_like_twin(tmp_path, Batches({3: 1e3, 31: 1e3}), lambda *given: fit(*given, **options))
    assert [repair.step for repair in outputs.history.rollbacks] == [4, 31]


# Without a rollback.


def test_skip_spikes_leaves_out_an_update_and_follows_a_lasting_shift():
    optimizer = jl.optim.skip_spikes(optax.adam(0.1), window=8)
    state = optimizer.init(jnp.zeros(2))
    skipped = []
    for size in [1, 1.2, 0.9, 1.1, 1, 1e3, 1, np.nan, *[1] * 8, 50, 50, 50]:
        before = state
        updates, state = optimizer.update(jnp.full(2, size, float), state)
        skipped.append(not updates.any())
        if skipped[-1]:
            parts.assert_same(state.inner_state, before.inner_state)
    assert (np.flatnonzero(skipped).tolist(), state.skipped) == ([5, 7, 16], 3)


def test_skip_spikes_leaves_out_an_early_leap_and_one_in_a_steep_descent():
    optimizer = jl.optim.skip_spikes(optax.sgd(1.0))
    sizes = np.geomspace(1, 3e-9, 150, dtype="f4")
    sizes[[30, 149]] = 2e6, 0.09
    for part, bad in [(sizes[:40], 30), (np.delete(sizes, 30), 148)]:
        _, updates = jax.lax.scan(lambda state, size: optimizer.update(size, state)[::-1], optimizer.init(0.0), part)
        assert np.flatnonzero(updates == 0).tolist() == [bad]


def test_skip_spikes_in_a_step_equals_the_twin():
    def train(data):
        optimizer = jl.optim.skip_spikes(optax.adam(0.01), window=16)
        step = jl.Step(KEY, np.ones(4), optimizer, train=True, loss_fn=lambda w, b, ctx: (b["x"] @ w - b["y"]) ** 2)
        return jl.TrainLoop(step)(step.initialize_model(next(iter(data))), data)[0]

    state = train(Batches({23: 100}))
    parts.assert_same(state.params, train(Batches({23: 100}).twin).params)
    assert state.opt_state.skipped == 1
