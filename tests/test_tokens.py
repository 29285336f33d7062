"""Tokens as a clock, and the figures that follow from it."""

import io
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._jaxpr import _peaks
from tests import parts
from tests.checkpoint.test_resume import at, terminate

LENGTHS = np.random.default_rng(0).integers(0, 9, 60)
BATCHES = [(np.arange(8) < length).astype(np.float32) for length in LENGTHS]
TOTALS = LENGTHS.cumsum()


def counting(**options):
    return parts.adder(count_tokens=np.sum, **options)


def step_reaching(tokens):
    return int(np.searchsorted(TOTALS, tokens)) + 1


class ByHand(jl.TrainLoop):
    def run(self, state, dataset, num_steps=None):
        for batch in itertools.islice(dataset, num_steps):
            state, _ = self.step(state, batch)
        return state, {}


@pytest.mark.parametrize("loop_steps", [None, 1, 7])
@pytest.mark.parametrize("make", [jl.TrainLoop, ByHand, lambda step: jl.TrainLoop(step, steps_per_call=3)])
def test_a_budget_ends_with_the_step_that_reaches_it_and_reads_no_further(make, loop_steps):
    data = iter(BATCHES)
    state, outputs = jl.OuterLoop(make(counting()))(parts.counter(), data, None, loop_steps, train_total_tokens=150)
    steps = step_reaching(150)
    assert (state["step"], outputs.stop_reason, len(list(data))) == (steps, "completed", 60 - steps)
    assert outputs.usage.tokens == outputs.clock.tokens == state["total"] == TOTALS[steps - 1]
    assert outputs.num_tokens == LENGTHS[steps - outputs.num_steps : steps].sum()


@pytest.mark.parametrize("cut", [None, 3, 10, 17])
def test_intervals_and_totals_are_exact_across_a_restart(tmp_path, cut):
    seen = parts.Seen(jl.Every(tokens=40))

    def launch(*actions):
        log = jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), stats=True)
        spec = jl.CheckpointSpec(tmp_path / "ck", keep=1, keep_every=jl.Every(tokens=70))
        loop = jl.TrainLoop(counting(end_actions=[seen, *actions]), end_actions=[log])
        return jl.OuterLoop(loop, [], spec)(parts.counter(), BATCHES, None, 10, train_total_tokens=200)[1]

    if cut:
        with pytest.raises(jl.Preempted):
            launch(at(cut, terminate))
    last = launch()
    assert seen.steps == [step_reaching(tokens) for tokens in range(40, 201, 40)]
    assert jl.checkpoint.steps(tmp_path / "ck") == [step_reaching(tokens) for tokens in (70, 140, 200)]
    rows = parts.read_log(tmp_path)
    assert [row["train/total_tokens"] for row in rows] == [TOTALS[row["step"] - 1] for row in rows]
    for start, row in zip([0, *[row["step"] for row in rows]], rows, strict=False):
        first = cut if cut and start < cut < row["step"] else start
        tokens_per_step = row["train/tokens_per_sec"] / row["train/steps_per_sec"]
        assert tokens_per_step == pytest.approx(LENGTHS[first : row["step"]].mean())
    assert last.clock.tokens == TOTALS[step_reaching(200) - 1]


def test_tokens_weight_nothing_and_an_evaluation_moves_no_clock():
    _, outputs = jl.EvalLoop(parts.reader(count_tokens=np.sum))({}, BATCHES)
    assert (outputs.num_tokens, outputs.clock.tokens) == (TOTALS[-1], 0)
    assert outputs.summary()["value"] == pytest.approx(np.mean(BATCHES))
    _, outputs = jl.EvalLoop(parts.reader(count_examples=np.sum))({}, BATCHES)
    assert outputs.summary()["value"] == pytest.approx(np.average(LENGTHS / 8, weights=LENGTHS))


def test_mistakes():
    with pytest.raises(ValueError, match="needs a train step that counts them"):
        jl.OuterLoop(jl.TrainLoop(parts.adder()))(parts.counter(), BATCHES, train_total_tokens=9)
    with pytest.raises(ValueError, match="needs a train step that counts them"):
        jl.TrainLoop(parts.adder(), end_actions=[parts.Seen(jl.Every(tokens=9))])(parts.counter(), BATCHES)
    with pytest.raises(ValueError, match=r"one whole number.*float32\[8\]"):
        jl.TrainLoop(parts.adder(count_tokens=lambda batch: batch))(parts.counter(), BATCHES)
    with pytest.raises(TypeError, match="must be a function of a batch"):
        parts.adder(count_tokens=64)


def test_mfu_leaves_out_recomputation():
    def trained(wrap):
        def loss_fn(weights, x, ctx):
            return jax.lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, weights)[0] ** 2

        step = jl.Step(
            jax.random.key(0), jnp.ones((4, 64, 64)), optax.sgd(0), train=True, loss_fn=loss_fn, count_tokens=len
        )
        file, x = io.StringIO(), np.ones((256, 64))
        loop = jl.TrainLoop(step, end_actions=[jl.ProgressAction(file)], peak_flops=1e9)
        return jl.OuterLoop(loop)(step.initialize_model(x), [x] * 3, 3)[1], file.getvalue()

    plain, _ = trained(lambda fn: fn)
    outputs, printed = trained(jax.checkpoint)
    usage = outputs.usage
    assert usage.flops / plain.usage.flops == pytest.approx(4 / 3, rel=0.03)
    assert usage.mfu / usage.utilization == pytest.approx(3 / 4, rel=0.03)
    assert outputs.stats["mfu"] * outputs.stats["seconds"] * 1e9 == pytest.approx(plain.usage.flops, rel=0.03)
    assert re.search(r"[\d,]+ tokens/s  MFU [\d.]+%", printed) and "768 tokens in" in printed


def test_the_peaks_of_devices():
    kinds = ["TPU v5 lite", "TPU v5", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4"]
    assert [_peaks.flops_of(kind) / 1e12 for kind in kinds] == [197, 459, 756, 989, 312, 121]
    assert [_peaks.flops_of(kind) for kind in ("cpu", "NVIDIA L40", "NVIDIA RTX A1000")] == [None] * 3


def test_a_step_whose_work_is_not_all_counted_has_no_mfu():
    def trained(transform):
        step = jl.FunctionStep(lambda weights, x: (weights, {"loss": abs(transform(x @ weights)).sum()}))
        return jl.OuterLoop(jl.TrainLoop(step, peak_flops=1e9))(jnp.ones((8, 8)), [np.ones((4, 8))] * 3, 3)[1]

    assert trained(jnp.tanh).stats["mfu"] > 0
    outputs = trained(jnp.fft.fft)
    assert "mfu" not in outputs.stats
    assert outputs.usage.mfu is None
