"""A resume checks itself. A change that would give a wrong result is refused, and any other is said."""

import itertools

import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import checkpoint, models
from jaxloop.errors import CheckpointError
from tests import parts
from tests.trace import runs
from tests.trace.runs import fit, killed, make_step, verdict


def test_steps_that_are_made_again_verify_a_resume(tmp_path, said):
    killed(tmp_path / "checkpoints")
    _, outputs = fit(tmp_path / "checkpoints", loop_steps=3, actions=[jl.RunInfoAction(tmp_path)])
    assert verdict(outputs) == ("verified", "9 step(s) were made again, with the same results")
    assert said() == [f"Resuming from step 10 of {tmp_path / 'checkpoints'}."]
    jl.report.write_html(tmp_path, tmp_path / "report.html")
    assert "verified: 9 step(s)" in (tmp_path / "report.html").read_text()


class Forgetful(jl.TrainLoop):
    """It keeps a count that no checkpoint holds."""

    count = 0

    def begin(self, state, dataset):
        self.count += 1
        return state.replace(params={"w": state.params["w"] + self.count}), dataset


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_other_results_are_a_change_unless_the_device_does_not_repeat_them(tmp_path, said, monkeypatch, device):
    monkeypatch.setattr(jl, "TrainLoop", Forgetful)
    monkeypatch.setattr("jaxloop.run._run_tracer._DEVICES_THAT_REPEAT", ["cpu"] if device == "cpu" else [])
    killed(tmp_path)
    status, reason = verdict(fit(tmp_path)[1])
    if device == "cpu":
        assert (status, len(said("not exact: step 11 gives other results"))) == ("changed", 1)
    else:
        assert (status, said("exact")) == ("unverified", [])
        assert "the batches of 9 step(s) were the same" in reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"key": 1}, "the key from [0, 0] to [0, 1]"),
        ({"optimizer": optax.adamax(runs.RATE)}, "to scale_by_adamax("),
        ({"optimizer": optax.adam(0.5)}, "-0.5"),
    ],
)
def test_a_harmless_change_goes_on_and_is_said_once(tmp_path, said, change, words):
    killed(tmp_path)
    status, reason = verdict(fit(tmp_path, 20, step=make_step(**change))[1])
    assert status == "changed"
    assert words in reason
    fit(tmp_path, 22, step=make_step(**change))
    assert len(said("changed")) == len(said(words)) == 1
    assert not said("not exact")


class Fixed:
    is_fixed = True

    def __init__(self, arrays):
        self.arrays = arrays

    def __iter__(self):
        return iter(jl.data.ArrayLoader(self.arrays, 8))


def negated(arrays):
    return {**arrays, "y": -arrays["y"]}


HOLDERS = {
    "loader": lambda arrays: jl.data.ArrayLoader(arrays, 8, shuffle=True),
    "prefetched": lambda arrays: jl.data.prefetch(iter(jl.data.ArrayLoader(arrays, 8))),
    "list": lambda arrays: list(jl.data.ArrayLoader(arrays, 8)),
    "declared": lambda arrays: type("Plain", (Fixed,), {"__iter__": lambda self: (x for x in Fixed.__iter__(self))})(
        arrays
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_fixed_data_that_has_changed_is_refused_unless_that_is_allowed(tmp_path, said, holder):
    arrays = parts.arrays(200)
    fit(tmp_path, 10, data=HOLDERS[holder](arrays))
    with pytest.raises(CheckpointError, match=r'data has changed.*allow_changes=\["data"\]'):
        fit(tmp_path, 12, data=HOLDERS[holder](negated(arrays)))
    assert checkpoint.steps(tmp_path) == [10]
    _, outputs = fit(tmp_path, 12, data=HOLDERS[holder](negated(arrays)), spec={"allow_changes": ["data"]})
    assert (outputs.step, verdict(outputs)[0], len(said("It is allowed"))) == (12, "changed", 1)
    assert fit(tmp_path, 14, data=HOLDERS[holder](negated(arrays)))[1].step == 14


def total_of(directory, data, steps, **options):
    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), [], jl.CheckpointSpec(directory, **options))
    state, outputs = outer_loop(parts.counter(), data, steps)
    return float(state["total"]), outputs


def test_what_counts_as_the_same_data(tmp_path):
    values = np.random.default_rng(0).normal(size=(2000, 40)).astype(np.float32)
    total_of(tmp_path, jl.data.ArrayLoader(values, 4), 2)
    rounded_otherwise = np.nextafter(values, 0)
    assert total_of(tmp_path, jl.data.ArrayLoader(rounded_otherwise.astype(float), 8), 3)[1].step == 3
    one_row = values.copy()
    one_row[1234] = values[0]
    for other in (jl.data.ArrayLoader(one_row, 4), jl.data.ArrayLoader(values, 4, shuffle=True), list(values)):
        with pytest.raises(CheckpointError, match="allow_changes"):
            total_of(tmp_path, other, 4)


def test_a_longer_list_goes_on_and_other_data_begins_at_its_start(tmp_path):
    total_of(tmp_path, parts.numbers(5), 3)
    assert total_of(tmp_path, parts.numbers(9), 7)[0] == sum(range(7))
    other = jl.data.ArrayLoader(np.array([100.0, 200, 400]), 1)
    assert total_of(tmp_path / "fork", other, 9, start_from=tmp_path / "7")[0] == sum(range(7)) + 300
    assert total_of(tmp_path, other, 9, allow_changes="data")[0] == sum(range(7)) + 300


@pytest.mark.parametrize("declares", [False, True])
def test_fresh_random_data_goes_on_unverified(tmp_path, said, declares):
    class Fresh:
        is_fixed = declares

        def __iter__(self):
            yield np.zeros(2)
            yield from np.random.default_rng().normal(size=(20, 2))

    total_of(tmp_path, Fresh(), 6)
    _, outputs = total_of(tmp_path, Fresh(), 9)
    assert (outputs.step, verdict(outputs)[0]) == (9, "unverified")
    assert len(said("To make it exact")) == 1


def test_so_do_batches_that_differ_only_after_the_checkpoint(tmp_path, said):
    def batches(seed):
        return itertools.chain(parts.loader(112), jl.data.ArrayLoader(parts.arrays(160, seed), 8))

    killed(tmp_path, data=batches(1))
    assert verdict(fit(tmp_path, data=batches(2))[1]) == (
        "unverified",
        "the batch of step 15 is not what it was before the restart",
    )
    assert len(said("To make it exact")) == 1


class Stalling:
    """Its position stops moving once it has been restored."""

    def __init__(self, stalls):
        self.stalls = stalls
        self.next = self.reported = 0
        self.is_restored = False

    def __iter__(self):
        while True:
            self.next += 1
            self.reported = 0 if self.is_restored and self.stalls else self.next
            yield np.full(1, self.next - 1.0)

    def state_dict(self):
        return {"next": self.reported}

    def load_state_dict(self, saved):
        self.next = self.reported = saved["next"]
        self.is_restored = True


def test_a_position_that_has_stopped_moving_is_refused(tmp_path):
    for steps in (2, 4, 6):
        assert total_of(tmp_path / "sound", Stalling(False), steps)[0] == sum(range(steps))
    for steps in (2, 4):
        assert total_of(tmp_path / "stalls", Stalling(True), steps)[0] == sum(range(steps))
    with pytest.raises(CheckpointError, match="has not moved"):
        total_of(tmp_path / "stalls", Stalling(True), 6)


def lora(alpha):
    return lambda model: models.LoRA(model, 2, "w", alpha=alpha)


def test_another_alpha_is_refused_wherever_the_weights_are_read(tmp_path):
    state, _ = fit(tmp_path / "run", 5, step=make_step(wrap=lora(8)))
    checkpoint.save(tmp_path / "by hand", state)
    other = make_step(wrap=lora(None))
    like = other.initialize_model(parts.arrays(1))
    reads = [
        lambda: fit(tmp_path / "run", 6, step=other),
        lambda: other.restore_model(like, tmp_path / "by hand"),
        lambda: checkpoint.warm_start(tmp_path / "by hand", like.params),
    ]
    for read in reads:
        with pytest.raises(
            CheckpointError, match=r"`alpha` at 8, but the model has LoRA's `alpha` at 2.*allow_changes"
        ):
            read()
    assert fit(tmp_path / "run", 6, step=other, spec={"allow_changes": ["model"]})[1].step == 6


def test_another_frozen_base_is_refused(tmp_path, said):
    for total in (5, 6):
        fit(tmp_path, total, step=make_step(wrap=lora(8)))
    other = make_step(first=0.25, wrap=lora(8))
    with pytest.raises(CheckpointError, match=r"other frozen weights.*allow_changes"):
        fit(tmp_path, 7, step=other)
    state, outputs = fit(tmp_path, 7, step=other, spec={"allow_changes": ["model"]})
    assert (state.params["w"].base[0, 0], verdict(outputs)[0]) == (0.5, "changed")
    assert said("the checkpoint's are used")


def test_only_known_changes_can_be_allowed(tmp_path):
    with pytest.raises(ValueError, match="'data', 'model'"):
        jl.CheckpointSpec(tmp_path, allow_changes=["optimizer"])


class Tally:
    def __init__(self, label):
        self.label = label
        self.seen = []

    def __call__(self, state, outputs):
        self.seen.append(self.label)

    def get_state(self):
        return self.seen

    def set_state(self, saved):
        self.seen = saved


def evaluated(directory, total, actions, name="eval"):
    """The "loss" falls and the "error" is tiny, so a stopper with the other's best would stop."""
    step = jl.FunctionStep(lambda state, x: {"loss": 100.0 - state["step"], "error": 1 / state["step"]}, train=False)
    evaluate = jl.EvalLoop(step, end_actions=actions, name=name)
    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), [evaluate], jl.CheckpointSpec(directory))
    return outer_loop(parts.counter(), parts.numbers(9), total, 1, [jl.EvalSpec(parts.numbers(1))])[1]


def stoppers(*metrics):
    return [jl.EarlyStoppingAction(metric, patience=1) for metric in metrics]


def test_a_state_goes_only_to_the_action_that_saved_it(tmp_path, said):
    evaluated(tmp_path, 2, [*stoppers("error", "loss"), Tally("a")])
    tallies = [Tally("new"), Tally("a")]
    assert evaluated(tmp_path, 3, [*stoppers("loss", "error"), *tallies]).stop_reason == "completed"
    assert [tally.seen for tally in tallies] == [["new"], ["a"] * 3]
    assert len(said("afresh")) == len(said("this Tally of the loop 'eval'")) == 1
    evaluated(tmp_path, 4, [*stoppers("error"), Tally("a"), Tally("new")])
    edited = [Tally("a"), Tally("renamed")]
    assert evaluated(tmp_path, 5, [*stoppers("loss"), *edited]).stop_reason == "completed"
    assert edited[1].seen == ["new", "new", "renamed"]
    assert len(said("this EarlyStoppingAction")) == 1
    evaluated(tmp_path, 6, stoppers("loss"), name="valid")
    assert said("this EarlyStoppingAction of the loop 'valid'")


def test_a_spike_action_with_another_metric_has_a_new_window(tmp_path):
    step = jl.FunctionStep(lambda total, x: (total + 1, {"loss": x.mean(), "norm": 1e4 * x.mean()}))
    data = list(np.random.default_rng(0).uniform(1, 2, (120, 1)))
    for total, metric in [(100, "loss"), (120, "norm")]:
        loop = jl.TrainLoop(step, end_actions=[jl.SpikeAction(metric)])
        _, outputs = jl.OuterLoop(loop, [], jl.CheckpointSpec(tmp_path))(0.0, data, total)
    assert (outputs.step, outputs.history.rollbacks) == (120, ())
