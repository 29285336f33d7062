import dataclasses

import clu.metrics
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics

import jaxloop as jl
from jaxloop import metrics
from tests import parts


def evaluate(fn, data, batch_size):
    step = jl.Step(jax.random.key(0), {}, loss_fn=lambda model, batch, ctx: (None, fn(batch)))
    return jl.EvalLoop(step)(jl.TrainState.create(params={}), jl.data.ArrayLoader(data, batch_size))[1]


@pytest.mark.parametrize("batch_size", [1, 3, 4, 10, 64])
def test_short_last_batch(batch_size):
    outputs = evaluate(lambda x: {"array": x, "scalar": x.mean()}, np.arange(10.0), batch_size)
    assert outputs.summary() == {"array": 4.5, "scalar": 4.5}
    assert outputs.num_examples == 10


def test_sums_do_not_saturate():
    ones = np.ones(4096, jnp.bfloat16)
    assert evaluate(lambda x: {"scalar": x[0], "array": x}, ones, 1).summary() == {"scalar": 1.0, "array": 1.0}
    assert evaluate(lambda x: {"n": metrics.Sum(x), "m": x}, ones[:1001], 1001).summary() == {"n": 1001, "m": 1}


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("sign", [1, -1])
def test_counts_do_not_wrap(batch_size, sign):
    outputs = evaluate(lambda x: {"n": metrics.Sum(x)}, np.full(3, sign * 2**30, np.int32), batch_size)
    assert outputs.summary()["n"] == sum(outputs["n"]) == sign * 3_221_225_472


@pytest.mark.parametrize("seed", range(4))
def test_every_metric_equals_numpy_at_any_batch_size(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(20, 60)
    values = rng.normal(1000, 3, (rows, 5)).astype(np.float32)
    weights = (rng.random((rows, 5)) * (rng.random((rows, 1)) > 0.4)).astype(np.float32)
    data = {"v": np.where(weights == 0, np.nan, values), "w": weights}
    kinds = ("Mean", "Sum", "Min", "Max", "Std")
    outputs = evaluate(lambda b: {k: getattr(metrics, k)(b["v"], b["w"]) for k in kinds}, data, rng.integers(1, 9))
    values, mean = values.astype(float), np.average(values.astype(float), weights=weights)
    expected = {
        "Mean": mean,
        "Sum": (values * weights).sum(),
        "Min": values[weights > 0].min(),
        "Max": values[weights > 0].max(),
        "Std": np.average((values - mean) ** 2, weights=weights) ** 0.5,
    }
    assert outputs.summary() == pytest.approx(expected, rel=1e-5)


def test_an_array_is_averaged_over_its_elements_when_lengths_vary():
    step = jl.Step(jax.random.key(0), {}, loss_fn=lambda model, batch, ctx: batch)
    batches, state = [np.full((2, 1), 4.0), np.zeros((2, 3))], jl.TrainState.create(params={})
    assert jl.EvalLoop(step)(state, batches)[1].summary() == {"loss": 1.0}
    with jax.disable_jit():
        assert jl.EvalLoop(step)(state, batches)[1].summary() == {"loss": 1.0}


def test_confusion_equals_scikit_learn():
    rng = np.random.default_rng(0)
    data = {"scores": rng.normal(size=(70, 4)), "y": rng.integers(3, size=70)}
    outputs = evaluate(lambda b: {"c": metrics.Confusion(b["scores"], b["y"])}, data, 16)
    y, predicted = data["y"], data["scores"].argmax(-1)
    p, r, f, _ = sklearn.metrics.precision_recall_fscore_support(y, predicted, average="macro", zero_division=0)
    expected = {"c/accuracy": (y == predicted).mean(), "c/precision": p, "c/recall": r, "c/f1": f}
    assert outputs.summary() == pytest.approx(expected)
    np.testing.assert_array_equal(outputs.metrics["c"].matrix, sklearn.metrics.confusion_matrix(y, predicted))


def test_confusion_refuses_a_label_out_of_range_unless_it_is_masked():
    labels = np.array([0, 1, -1])
    with pytest.raises(ValueError, match="1 labels or predictions outside 0 to 1"):
        metrics.Confusion(np.array([0, 1, 1]), labels, 2).compute()
    assert metrics.Confusion(np.array([0, 1, 1]), labels, 2, weights=labels >= 0).compute()["accuracy"] == 1


def test_predictions_come_back_in_order():
    data = np.arange(46, dtype=np.float32).reshape(23, 2)
    outputs = evaluate(lambda x: {"twice": metrics.Collect(2 * x)}, data, 5)
    np.testing.assert_array_equal(outputs.concatenate("twice"), 2 * data)
    assert outputs.summary() == {}
    with pytest.raises(KeyError, match="there are: twice"):
        outputs.concatenate("thrice")


def test_clu_metrics_merge():
    collection = clu.metrics.Collection.create(
        mean=clu.metrics.Average.from_output("v"),
        std=clu.metrics.Std.from_output("v"),
        last=clu.metrics.LastValue.from_output("v"),
    )

    @flax.struct.dataclass
    class Median(clu.metrics.CollectingMetric.from_outputs(["v"])):
        def compute(self):
            return np.median(super().compute()["v"])

    def fn(v):
        big = clu.metrics.Average(total=jnp.float32(2**30), count=jnp.int32(2**30))
        return {"all": collection.single_from_model_output(v=v), "median": Median.from_model_output(v=v), "big": big}

    outputs = evaluate(fn, np.arange(10.0), 4)
    expected = {"all/mean": 4.5, "all/std": np.arange(10).std(), "all/last": 8.5, "median": 4.5, "big": 1}
    assert outputs.summary() == pytest.approx(expected)
    assert outputs["all/mean"] == [1.5, 5.5, 8.5]


@pytest.mark.parametrize("kind", [metrics.Mean, metrics.Sum, metrics.Min, metrics.Max, metrics.Std])
def test_merging_works_on_the_host_and_under_jit(kind):
    def merged(x):
        return kind(x[:2]).merge(kind(x[2:])).compute()

    x = jnp.array([3, 1, 4, 1, 5])
    assert merged(x) == pytest.approx(float(kind(x)))
    assert float(jax.jit(merged)(x)) == pytest.approx(float(kind(x)))


@pytest.mark.parametrize(("values", "weights"), [((4,), (4, 1)), ((4, 3), (4,)), ((), (4,))])
def test_weights_that_do_not_fit_are_refused(values, weights):
    with pytest.raises(ValueError, match="do not broadcast"):
        metrics.Mean(np.ones(values), np.ones(weights))


class Spread(metrics.Metric):
    """The largest value less the least. Adding up its fields would give a wrong result."""

    def __init__(self, values, unit="m"):
        self.low = values.min()
        self.high = values.max()
        self.unit = unit

    def merge(self, other):
        low = jnp.minimum(self.low, other.low)
        return self.from_fields(low=low, high=jnp.maximum(self.high, other.high), unit=self.unit)

    def compute(self):
        return {self.unit: self.high - self.low}


class SpreadOfFields(metrics.Metric):
    def merge(self, other):
        return type(self)(jnp.minimum(self.low, other.low), jnp.maximum(self.high, other.high))

    def compute(self):
        return self.high - self.low


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSpread(SpreadOfFields):
    low: jax.Array
    high: jax.Array


@flax.struct.dataclass
class FlaxSpread(SpreadOfFields):
    low: jax.Array
    high: jax.Array


class SquaredMean(metrics.Mean):
    def compute(self):
        return super().compute() ** 2


def own_metrics_step(**options):
    def loss_fn(w, x, ctx):
        ends = x.min(), x.max()
        return w * x, {"own": Spread(x), "frozen": FrozenSpread(*ends), "flax": FlaxSpread(*ends), "sq": SquaredMean(x)}

    step = jl.Step(jax.random.key(0), 1.0, optax.sgd(0), train=True, loss_fn=loss_fn, skip_nonfinite=True, **options)
    return step, step.initialize_model((3,))


OWN_BATCHES = [np.array(rows, np.float32) for rows in ([1, 2, 3], [np.nan, 99, 0], [4, 5, 9])]
OWN_SUMMARY = {"loss": 4, "own/m": 8, "frozen": 8, "flax": 8, "sq": 16, "skipped": 1}


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_subclass_needs_only_merge_and_compute(microbatches):
    step, state = own_metrics_step(microbatches=microbatches)
    _, outputs = jl.TrainLoop(step)(state, OWN_BATCHES)
    assert outputs.summary() == pytest.approx(OWN_SUMMARY)
    assert (outputs["own/m"][::2], outputs["sq"][::2], outputs.metrics["own"].high) == ([2, 5], [4, 36], 9)


@pytest.mark.parametrize("cut", [1, 3])
def test_a_subclass_survives_a_restart_in_mid_loop(cut, said):
    step, state = own_metrics_step()
    accumulator = jl.outputs.Accumulator()
    for number, batch in enumerate(OWN_BATCHES, 1):
        accumulator.add(jl.outputs.stack_outputs(step.program().call(state, batch)[1]), [len(batch)])
        if number == cut:
            saved = accumulator.get_state()
            accumulator = jl.outputs.Accumulator()
            accumulator.set_state(saved)
    assert accumulator.outputs("train", 3).summary() == pytest.approx(OWN_SUMMARY)
    assert not said()


@pytest.mark.parametrize(("kind", "expected"), [(Spread, {"m": 5}), (metrics.Max, 5), (SquaredMean, 6.25)])
def test_reducing_what_vmap_stacked(kind, expected):
    assert jax.vmap(kind)(jnp.arange(6.0).reshape(3, 2)).reduce().compute() == expected


def test_a_subclass_that_lacks_a_method_is_refused():
    class Half(metrics.Metric):
        def compute(self):
            return 0

    with pytest.raises(TypeError, match=r"Half lacks `merge`. A metric needs `merge\(self, other\)`"):
        Half()


def test_a_merge_must_return_its_result():
    class InPlace(metrics.Sum):
        def merge(self, other):
            self.total += other.total

    with pytest.raises(TypeError, match=r"InPlace.merge` must return the merged metric; got None"):
        metrics.merge_all([InPlace(1), InPlace(2), InPlace(3)])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_a_metric_of_nothing_is_not_logged(tmp_path, dtype):
    def measure(state, x):
        passes = x > 4
        return state, {
            "max": jl.metrics.Max(x, passes),
            "min": jl.metrics.Min(x, passes),
            "zero": jl.metrics.Max(0 * x),
            "classes": jl.metrics.Confusion(passes, passes, weights=passes),
        }

    data = [np.array(rows, dtype) for rows in ([1, 2], [3, 4], [1, 2], [5, 7])]
    loop = jl.TrainLoop(jl.FunctionStep(measure), end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(tmp_path))])
    _, outputs = jl.OuterLoop(loop)(0.0, data, 4, 2)
    nothing, some = parts.read_log(tmp_path)
    assert (nothing["train/zero"], some["train/max"], some["train/min"], some["train/classes/f1"]) == (0, 7, 5, 1)
    assert not nothing.keys() & {"train/max", "train/min", "train/classes/f1"}
    assert ["max" in row for row in outputs.by_step()] == [False, True]
    outputs["max"][1] += 1
    assert outputs.summary()["max"] == 8
