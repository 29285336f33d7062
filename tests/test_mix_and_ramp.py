"""Data that follows a schedule, or the training."""

import itertools
import random

import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.data import ArrayLoader, mix
from tests import parts


def sources(low=0.0):
    def counted():
        return (np.array([100.0 + i]) for i in range(1000))

    return {"low": ArrayLoader(low + np.arange(7.0), 1, shuffle=True, repeat=True), "high": counted}


def firsts(batches, count):
    return [float(batch[0]) for batch in itertools.islice(batches, count)]


def test_the_shares_follow_the_weights_and_each_part_keeps_its_order():
    values = np.array(firsts(mix(sources(), {"low": 3, "high": 1}), 2000))
    high = values[values >= 100]
    assert len(high) == pytest.approx(500, abs=60)
    assert high.tolist() == list(range(100, 100 + len(high)))
    assert firsts(mix(sources(), {"high": 1, "low": 3}, seed=1), 50) != values[:50].tolist()
    scheduled = firsts(mix(sources(), lambda index: {"low": index < 5, "high": index >= 5}), 7)
    assert scheduled[5:] == [100, 101]


def fit(directory, data, total, actions=(), loop_steps=5, spec=None, **limits):
    seen = parts.Seen()
    step = parts.adder(count_tokens=lambda batch: 2 * batch.size)
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=[seen, *actions]), [], jl.CheckpointSpec(directory, **(spec or {}))
    )
    state, outputs = outer_loop(parts.counter(), data, total, loop_steps, **limits)
    return float(state["total"]), outputs.clock


def adaptive():
    data = mix(sources(), {"low": 1, "high": 1})

    def reweigh(state, outputs):
        if outputs.step % 5 == 0:
            data.set_weights({"low": float(state["total"]), "high": 500})

    return data, reweigh


@pytest.mark.parametrize("cut", [5, 13])
def test_an_adaptive_mix_equals_the_plain_loop_across_a_resume(tmp_path, cut):
    data, _ = adaptive()
    total = 0.0
    for step in range(1, 41):
        total += next(data).sum()
        if step % 5 == 0:
            data.set_weights({"low": total, "high": 500})
    for steps in (cut, 40):
        data, reweigh = adaptive()
        found, _ = fit(tmp_path, data, steps, [reweigh])
    assert found == total


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: (batch for batch in data)], ids=["itself", "wrapped"])
def test_a_mix_that_is_read_ahead_refuses_new_weights(wrap):
    data, _ = adaptive()
    data.set_weights({"low": 0, "high": 1})
    with jl.data.prefetch(wrap(data)) as batches:
        next(batches)
        with pytest.raises(ValueError, match="Prefetch its datasets instead"):
            data.set_weights({"low": 1, "high": 0})


def test_a_part_that_has_changed_is_refused(tmp_path):
    weights = {"low": 1, "high": 1}
    fit(tmp_path, mix(sources(), weights), 10)
    with pytest.raises(jl.errors.CheckpointError, match=r"in 'low'.*allow_changes"):
        fit(tmp_path, mix(sources(low=1), weights), 12)
    assert fit(tmp_path, mix(sources(low=1), weights), 12, spec={"allow_changes": ["data"]})[1].steps == 12


def test_it_ends_with_the_first_part_that_runs_out(said):
    values = firsts(mix({"few": parts.numbers(3, 100), "many": parts.numbers(50)}, {"few": 1, "many": 1}), 50)
    assert [value for value in values if value >= 100] == [100, 101, 102]
    assert said(f"ends after {len(values)} batches, since 'few' has no more")


@pytest.mark.parametrize(
    "weights", [{"low": 1}, {"low": 0, "high": 0}, {"low": -1, "high": 2}, {"low": np.nan, "high": 1}, [1, 2]]
)
def test_bad_weights(weights):
    for use in (
        lambda: mix(sources(), weights),
        lambda: mix(sources(), lambda index: weights),
        lambda: adaptive()[0].set_weights(weights),
    ):
        with pytest.raises(ValueError, match=r"`weights.*must be"):
            use()


def sizes_by_hand(rows, size_at, drop_remainder, epochs):
    sizes = []
    for _ in range(epochs):
        left = rows
        while left >= (size_at(len(sizes)) if drop_remainder else 1):
            sizes.append(min(left, size_at(len(sizes))))
            left -= sizes[-1]
    return sizes


@pytest.mark.parametrize("seed", range(4))
def test_a_ramp_has_exact_counts_across_a_resume(tmp_path, said, seed):
    draw = random.Random(seed)
    options = {"shuffle": True, "repeat": seed < 2, "drop_remainder": bool(seed % 2)}
    schedule = optax.piecewise_constant_schedule(2, {3: 2, draw.randint(4, 9): 2})

    def loader():
        return ArrayLoader(np.arange(18.0), schedule, **options)

    sizes = sizes_by_hand(18, lambda index: int(schedule(index)), options["drop_remainder"], 3)
    straight, clock = fit(tmp_path / "straight", loader(), None, train_epochs=3)
    assert (clock.steps, clock.examples, clock.tokens) == (len(sizes), sum(sizes), 2 * sum(sizes))
    for total in (draw.randint(1, len(sizes) - 1), None):
        found, resumed = fit(tmp_path / "cut", loader(), total, train_epochs=3)
    assert (found, resumed.steps, resumed.examples) == (straight, clock.steps, clock.examples)
    assert jl.report.diff(tmp_path / "straight", tmp_path / "cut") is None
    assert said() == said("Resuming")
    late = loader()
    late.set_epoch(2)
    assert len(next(iter(late))) == sizes[len(sizes_by_hand(18, schedule, options["drop_remainder"], 2))]


def test_each_size_is_compiled_once():
    step = parts.adder()
    jl.TrainLoop(step)(
        parts.counter(), ArrayLoader(np.arange(64.0), lambda index: [2, 4][index // 8 % 2], repeat=True), 40
    )
    assert step.program().counters.traces == 2


def test_bad_sizes_and_settings():
    for size, message in [(0, "1 or more"), (2.5, "whole number"), (9, "give no batch")]:
        with pytest.raises((TypeError, ValueError), match=message):
            ArrayLoader(np.arange(8), lambda index, size=size: size, drop_remainder=True)
    loader = ArrayLoader(np.arange(8), 4)
    with pytest.raises(AttributeError, match="give it a function"):
        loader.batch_size = 8


@pytest.mark.parametrize("writer", [jl.writers.JsonlWriter, jl.writers.CsvWriter])
def test_checkpoints_that_are_evaluated_again_are_logged_once(tmp_path, writer):
    for total in (10, 15):
        fit(tmp_path / "checkpoints", parts.numbers(20), total)
        evaluate = jl.EvalLoop(parts.reader(), end_actions=[jl.SummaryAction(writer(tmp_path))])
        follower = jl.OuterLoop(None, [evaluate], jl.CheckpointSpec(tmp_path / "checkpoints"))
        follower(parts.counter(), eval_specs=[jl.EvalSpec(parts.numbers(2))])
    assert jl.report.read_metrics(tmp_path)["eval/value"].steps.tolist() == [5, 10, 15]
    assert len(writer(tmp_path).path.read_text().splitlines()) == 3 + (writer is jl.writers.CsvWriter)
