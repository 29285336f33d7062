"""A `VmapStep` against its members, each run alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloop as jl
from tests import parts

KEY = jax.random.key(3)
RATES = [0.3, 0.1, 0.03, 0.01]


def steps(library="linen", key=KEY, rate=0.1, partitioner=None, **options):
    make, loss_fn = parts.LIBRARIES[library]
    model = parts.LinenNet() if library == "linen" else jl.models.Lazy(make)
    optimizer = optax.inject_hyperparams(optax.sgd)(rate, momentum=0.5)
    train = jl.Step(key, model, optimizer, partitioner, True, loss_fn=loss_fn, **options)
    return train, jl.Step(key, model, None, partitioner, loss_fn=loss_fn)


def sweep(library="linen", rates=RATES, **options):
    train, evaluate = steps(library, **options)
    return jl.VmapStep(train, len(rates), hyperparams={"learning_rate": rates}), jl.VmapStep(evaluate, len(rates))


def fit(train, evaluate, total=12, directory=None, actions=(), **spec):
    actions = [*actions, jl.SummaryAction(jl.writers.JsonlWriter(directory))] if directory else actions
    spec = directory and jl.CheckpointSpec(directory / "checkpoints", **spec)
    outer = jl.OuterLoop(jl.TrainLoop(train, end_actions=actions), [jl.EvalLoop(evaluate, end_actions=actions)], spec)
    data = parts.loader(48, shuffle=True, repeat=True)
    return outer(lambda: train.initialize_model(parts.arrays(1)), data, total, 4, [jl.EvalSpec(parts.loader(20))])


@pytest.mark.parametrize(
    ("library", "options"),
    [("linen", {}), ("nnx", {}), ("equinox", {}), ("linen", {"microbatches": 2, "ema_decay": 0.9})],
)
def test_a_member_equals_a_run_of_its_own(library, options):
    train, evaluate = sweep(library, **options)
    state, outputs = fit(train, evaluate)
    for index in (0, 3):
        alone, expected = fit(*steps(library, jax.random.fold_in(KEY, index), RATES[index], **options))
        parts.assert_close(train.member(state, index), alone, 1e-4)
        parts.assert_close(outputs.member(index)["loss"], expected["loss"], 1e-4)
        evaluation = outputs.evals["eval"]
        assert evaluation.member(index).summary() == pytest.approx(expected.evals["eval"].summary(), abs=1e-4)
        assert evaluation.summary()["loss"][index] == evaluation.member(index).summary()["loss"]
        parts.assert_close(evaluation.member(index)["logits"], expected.evals["eval"]["logits"], 1e-4)


def test_a_resume_is_exact_and_each_member_is_logged(tmp_path):
    straight, outputs = fit(*sweep(), directory=tmp_path / "a", best="eval/loss")
    fit(*sweep(), 8, tmp_path / "b", best="eval/loss")
    parts.assert_same(fit(*sweep(), directory=tmp_path / "b", best="eval/loss")[0], straight)
    log = parts.read_log(tmp_path / "a")
    assert log == parts.read_log(tmp_path / "b")
    losses = outputs.evals["eval"].summary()["loss"]
    assert [log[-1][f"eval/loss/member_{index}"] for index in range(4)] == losses.tolist()
    assert log[-1]["eval/loss"] == np.median(losses)

    figure = jl.report.plot(tmp_path / "a")
    assert [axes.get_title("left") for axes in figure.axes] == ["loss", "accuracy", "diverged", "learning_rate"]
    assert len(figure.axes[0].collections) == 4
    assert len(jl.report.plot(tmp_path / "a", "eval/loss/member_2").axes[0].lines) == 1
    jl.report.write_html(tmp_path / "a", tmp_path / "report.html")
    assert "member_" not in (tmp_path / "report.html").read_text()


def test_a_member_that_diverges_is_reported_once_and_left_behind(tmp_path, said):
    rates = [0.3, 1e30, 0.03, 0.01]
    fit(*sweep(rates=rates), 8, tmp_path)
    state, outputs = fit(*sweep(rates=rates), 12, tmp_path)
    healthy, _ = fit(*sweep())
    assert len(said("diverged")) == len(said("Member 1 diverged at step")) == 1
    assert not said("NaN")
    others = np.array([0, 2, 3])
    parts.assert_same(*(jax.tree.map(lambda leaf: leaf[others], each.params) for each in (state, healthy)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.params))
    assert np.isnan(outputs.summary()["loss"]).tolist() == [False, True, False, False]
    assert np.isfinite(parts.read_log(tmp_path)[-1]["eval/loss"])
    assert jl.checkpoint.steps(tmp_path / "checkpoints")[-1] == 12


def test_the_run_fails_once_all_have_diverged():
    with pytest.raises(jl.NonFiniteError, match="every member"):
        fit(*sweep(rates=[1e30, 1e35]))


def test_members_are_spread_over_devices(tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    train, evaluate = sweep(partitioner=jl.DataParallelPartitioner(mesh))
    fit(train, evaluate, 8, tmp_path)
    state, outputs = fit(train, evaluate, 12, tmp_path)
    expected, expected_outputs = fit(*sweep())
    assert {leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(state.params)} == {2}
    parts.assert_close(state, expected, 1e-4)
    parts.assert_close(outputs.evals["eval"].summary(), expected_outputs.evals["eval"].summary(), 1e-4)


def test_each_member_can_have_its_own_batch():
    step = jl.Step(KEY, 0.0, optax.sgd(0.5), train=True, loss_fn=lambda w, x, ctx: (w - x) ** 2)
    both = jl.VmapStep(step, 2, batch_axis=1)
    state, outputs = jl.TrainLoop(both)(both.initialize_model((1, 2)), [np.array([[1.0, 5.0]] * 3)] * 2)
    assert (state.params.tolist(), outputs.num_examples) == ([1, 5], 6)
    with pytest.raises(ValueError, match="each of the 2 members"):
        jl.TrainLoop(both)(state, [np.ones((3, 4))])


def test_any_metric_is_computed_for_each_member():
    class Spread(jl.metrics.Metric):
        def __init__(self, values):
            self.low = values.min()
            self.high = values.max()

        def merge(self, other):
            return Spread(np.array([self.low, self.high, other.low, other.high]))

        def compute(self):
            return self.high - self.low

    step = jl.Step(KEY, 1.0, loss_fn=lambda w, x, ctx: (w * x, {"spread": Spread(w * x)}))
    both = jl.VmapStep(step, 2)
    state = both.initialize_model((1,)).replace(params=jnp.array([1.0, 2.0]))
    _, outputs = jl.EvalLoop(both)(state, [np.array([1.0, 2.0]), np.array([6.0])])
    assert {name: value.tolist() for name, value in outputs.summary().items()} == {"loss": [3, 6], "spread": [5, 10]}


def test_the_observers_take_vectors(tmp_path, capsys):
    stop = jl.EarlyStoppingAction("loss", patience=100)
    fit(*sweep(), actions=[jl.ProgressAction(), jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), per_step=True)])
    train, evaluate = sweep()
    jl.EvalLoop(evaluate, end_actions=[stop])(train.initialize_model(parts.arrays(1)), parts.loader())
    assert [row["step"] for row in parts.read_log(tmp_path) if "train/loss/member_3" in row] == list(range(1, 13))
    assert "eval/loss" in "".join(capsys.readouterr())


def test_what_cannot_work_is_refused_when_the_step_is_made():
    train, evaluate = steps()
    cases = {
        "takes `Step`s": lambda: jl.VmapStep(parts.adder(), 2),
        "a value for each of the 2": lambda: jl.VmapStep(train, 2, hyperparams={"learning_rate": [1.0]}),
        "injected constants are": lambda: jl.VmapStep(train, 2, hyperparams={"rate": [1.0, 2.0]}),
        "a step that trains": lambda: jl.VmapStep(evaluate, 2, hyperparams={"learning_rate": [1.0, 2.0]}),
        "never be called": lambda: jl.VmapStep(steps(end_actions=[print])[0], 2),
        "do not split": lambda: jl.VmapStep(steps(partitioner=jl.DataParallelPartitioner())[0], 3),
        "not their weights": lambda: jl.VmapStep(steps(partitioner=jl.FSDPPartitioner())[0], 8),
    }
    for message, make in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    with pytest.raises(TypeError, match="not one of 2 members"):
        jl.TrainLoop(jl.VmapStep(train, 2))(train.initialize_model(parts.arrays(1)), parts.loader())


def test_values_are_not_rounded_and_a_sweep_is_not_adopted():
    with pytest.raises(ValueError, match="cannot hold"):
        sweep(rate=0)[0].initialize_model(parts.arrays(1))
    with pytest.raises(ValueError, match="one of its members"):
        steps()[0].adopt(sweep()[0].initialize_model(parts.arrays(1)))


class Total(jl.metrics.Metric):
    def __init__(self, values):
        self.total = values.sum()

    def merge(self, other):
        return self.from_fields(total=self.total + other.total)

    def compute(self):
        return self.total


class Doubled(jl.metrics.Mean):
    def compute(self):
        return 2 * super().compute()


def measured(rate=0.0, model=1.0, optimizer=optax.sgd, **options):
    def loss_fn(w, x, ctx):
        return (jax.tree.leaves(w)[-1] - x) ** 2, {
            "rows": jl.metrics.Sum(jnp.ones(x.shape, int)),
            "max": jl.metrics.Max(x),
            "min": jl.metrics.Min(x.astype(int)),
            "std": jl.metrics.Std(x),
            "classes": jl.metrics.Confusion(x > 1, x > 2),
            "own": Total(x),
            "doubled": Doubled(x),
        }

    return jl.Step(KEY, model, optax.inject_hyperparams(optimizer)(rate), train=True, loss_fn=loss_fn, **options)


def swept(step, rates):
    return jl.VmapStep(step, len(rates), hyperparams={"learning_rate": rates})


def trained(step, batches):
    return jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)


GOOD = np.arange(1, 5, dtype=np.float32)


@pytest.mark.parametrize("kind", ["skip_nonfinite", "float16"])
def test_a_skipped_step_is_left_out_of_every_metric(kind):
    options = {"skip_nonfinite": True}
    if kind == "float16":
        options = {"model": jl.models.MixedPrecision(1.0, jnp.float16)}
    batches = [GOOD / 4, GOOD * np.nan, GOOD / 3]
    _, outputs = trained(swept(measured(**options), [0.0, 0.1]), batches)
    _, alone = trained(measured(0.1, **options), batches)
    assert outputs.summary()["rows"].tolist() == [8, 8]
    assert outputs.member(1).summary() == pytest.approx({**alone.summary(), "diverged": 0}, rel=1e-3)


def test_too_many_skips_in_a_row_end_a_sweep_as_they_end_the_step():
    batches = [GOOD] * 2 + [GOOD * np.nan] * 300
    errors = []
    for step in (measured(skip_nonfinite=True), swept(measured(skip_nonfinite=True), [0.0, 0.1])):
        with pytest.raises(jl.NonFiniteError, match="100 steps in a row, from step 3") as caught:
            trained(step, batches)
        errors.append((str(caught.value), caught.value.step))
    assert errors[0] == errors[1]
    _, outputs = trained(step, batches[:101] * 2)
    assert (outputs.summary()["diverged"].tolist(), outputs.summary()["skipped"].tolist()) == ([0, 0], [198, 198])


def test_a_member_that_only_skips_is_left_behind_also_across_a_resume(tmp_path, said):
    sweep = swept(measured(skip_nonfinite=True), [0.1, 1e30])
    for total in (60, 120):
        outer = jl.OuterLoop(jl.TrainLoop(sweep), [], jl.CheckpointSpec(tmp_path))
        _, outputs = outer(sweep.initialize_model(GOOD), [GOOD] * 120, total, 60)
    assert (outputs.summary()["diverged"].tolist(), outputs.summary()["skipped"].tolist()) == ([0, 101], [0, 41])
    assert len(said("Member 1 diverged at step 101")) == 1


def test_models_that_skip_in_turns_have_not_diverged():
    def step(column):
        optimizer = optax.inject_hyperparams(optax.sgd)(0.0)
        return jl.Step(KEY, 1.0, optimizer, train=True, loss_fn=lambda w, x, ctx: w * x[column], skip_nonfinite=True)

    sweep = swept(jl.MultiStep({"a": step(0), "b": step(1)}), [0.0, 0.1])
    turns = [np.array([1, np.nan]), np.array([np.nan, 1])]
    assert trained(sweep, turns * 110)[1].summary()["diverged"].tolist() == [0, 0]
    with pytest.raises(jl.NonFiniteError, match="from step 2 on"):
        trained(sweep, [turns[1]] + [turns[0]] * 100)


def test_the_metrics_of_a_member_that_has_diverged_stop():
    sweep = swept(measured(), [0.1, 1e30])
    state, outputs = trained(sweep, [GOOD, 2 * GOOD, 3 * GOOD])
    summary = outputs.member(1).summary()
    assert [summary[name] for name in ("diverged", "rows", "max", "own", "classes/accuracy")] == [2, 4, 4, 10, 0.75]
    assert np.isnan([summary["loss"], summary["doubled"]]).all()
    later = jl.TrainLoop(sweep)(state, [GOOD])[1].summary()
    assert later["rows"].tolist() == [4, 0]
    assert all(np.isnan(later[name]).tolist() == [False, True] for name in ("max", "min", "std", "own", "classes/f1"))


@pytest.mark.parametrize("what", ["weights", "moment"])
def test_a_member_that_overflows_has_diverged_and_a_mask_has_not(what):
    optimizer = optax.sgd(1e10) if what == "weights" else optax.adam(0.1)
    optimizer = optax.chain(optimizer, optax.contrib.reduce_on_plateau(accumulation_size=99))
    model = {"mask": np.array([0, -np.inf]), "w": 0.0}
    step = jl.Step(KEY, model, optimizer, train=True, loss_fn=lambda model, x, ctx: model["w"] * x)
    state, outputs = trained(jl.VmapStep(step, 2, batch_axis=1), [np.array([[1, 1e30]]), np.ones((1, 2))])
    assert (outputs.summary()["diverged"].tolist(), state.params["w"][1]) == ([0, 1], 0)


def finished(library):
    """A model that has its weights, and a loss without random numbers."""
    if library == "nnx":
        return nnx.Linear(4, 1, rngs=nnx.Rngs(0)), lambda model, x, ctx: model(x) ** 2
    if library == "equinox":
        return eqx.nn.Linear(4, 1, key=KEY), lambda model, x, ctx: jax.vmap(model)(x) ** 2
    return np.ones(4), lambda w, x, ctx: (x @ w) ** 2


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("library", ["nnx", "equinox", "plain"])
def test_members_that_would_all_be_equal_are_refused(library, microbatches):
    model, loss_fn = finished(library)
    step = jl.Step(KEY, model, optax.adam(0.1), train=True, loss_fn=loss_fn, microbatches=microbatches)
    x = np.ones((2, 4))
    sweep = jl.VmapStep(step, 4)
    state = sweep.initialize_model(x)
    for begin in (lambda: jl.TrainLoop(sweep)(state, [x]), lambda: sweep(state, x)):
        with pytest.raises(ValueError, match=r"4 members .* would end the same.*Lazy"):
            begin()
    evaluate = jl.VmapStep(jl.Step(KEY, model, loss_fn=loss_fn), 4)
    assert len(set(jl.EvalLoop(evaluate)(state, [x])[1].summary()["loss"])) == 1
    apart = state.replace(params=jax.tree.map(lambda leaf: leaf.at[3].add(1), state.params))
    assert len(set(jl.TrainLoop(sweep)(apart, [x])[1].summary()["loss"])) == 2


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_members_may_differ_by_their_dropout_alone(library):
    sweep = jl.VmapStep(parts.build(library)[0], 3)
    assert len(set(trained(sweep, [parts.arrays(8)] * 2)[1].summary()["loss"])) == 3
