"""Gathering, editing and storing outputs, on the host alone."""

import json
import pickle

import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop import metrics
from jaxloop.outputs import Accumulator, Averaged, Skipped, stack_outputs


def mean(value, weight, kind=metrics.Mean):
    return kind.from_fields(total=np.float32(value * weight), weight=np.float32(weight))


def total(value, kind=metrics.Sum):
    return kind.from_fields(total=np.int32(value), estimate=np.float32(value))


def gathered(*steps, counts=None):
    """Adds the steps as one stack, as a fused call does."""
    accumulator = Accumulator()
    stacked = jax.tree.map(lambda *rows: np.concatenate(rows), *map(stack_outputs, steps))
    accumulator.add(stacked, counts or [1] * len(steps))
    return accumulator


def restarted(accumulator, num_steps=None):
    other = Accumulator()
    other.set_state(json.loads(json.dumps(accumulator.get_state(num_steps), allow_nan=False)))
    return other


def outputs_of(accumulator):
    return accumulator.outputs("train", accumulator.num_steps)


def test_the_last_step_has_values_in_place_of_lists():
    steps = [{"loss": mean(i, 2), "rows": metrics.Collect(np.full(2, i)), "pair": [i, i]} for i in (1, 3)]
    last = gathered(*steps, counts=[5, 7]).last_step("train", 12)
    assert (last["loss"], last["rows"].tolist(), last["pair"]) == (3, [3, 3], [3, 3])
    assert (last.name, last.step, last.num_steps, last.num_examples) == ("train", 12, 1, 7)
    assert last.summary() == {"loss": 3}


def test_the_last_step_of_simple_numbers_agrees_with_the_merged_one():
    wrapped = metrics.Sum.from_fields(total=np.int32(-(2**31)), estimate=np.float32(2**31))
    simple = {"loss": mean(0.1, 3, Averaged), "empty": mean(0, 0), "sum": total(4), "plain": 2.5, "flag": True}
    for step in (simple, {**simple, "wrapped": wrapped}):
        accumulator = gathered(step, step)
        seen = accumulator.last_step("train", 2)
        accumulator.add(stack_outputs({"loss": mean(9, 9, Averaged)}), [1])
        merged = outputs_of(gathered(step))
        np.testing.assert_equal(dict(seen), {name: entries[0] for name, entries in merged.items()})
        assert pickle.loads(pickle.dumps(seen)).summary() == seen.summary() == merged.summary()
        assert (seen.metrics["loss"].weight, seen.lacks_weight("empty")) == (3, True)
        assert accumulator.last_step("train", 3) == {"loss": 9}


def test_there_must_be_a_last_step():
    with pytest.raises(ValueError, match="no last step"):
        Accumulator().amend({"loss": 1})
    with pytest.raises(ValueError, match="from 0 to the 1 steps"):
        gathered({"loss": 1.0}).get_state(2)


@pytest.mark.parametrize("restart", [lambda accumulator: accumulator, restarted])
def test_amending_changes_only_the_last_step_and_keeps_weights(restart):
    def step(i, weight):
        return {"mean": mean(i, weight), "sum": total(i), "plain": float(i), "gone": float(i), "also": mean(i, 1)}

    accumulator = gathered(step(1, 9), step(2, 1), counts=[1, 3])
    accumulator.amend({"mean": 11.0, "sum": 10, "plain": 5.0, "new": {"a": 7.0}}, removed=["gone", "also"])
    accumulator = restart(accumulator)
    assert accumulator.last_step("train", 2) == {"mean": 11, "sum": 10, "plain": 5, "new/a": 7}
    accumulator.add(stack_outputs(step(3, 10)), [4])
    outputs = outputs_of(accumulator)
    assert (outputs["mean"], outputs["gone"], outputs["also"], outputs["new/a"]) == ([1, 11, 3], [1, 3], [1, 3], [7])
    assert outputs.summary() == {"mean": 2.5, "sum": 14, "plain": 3.5, "gone": 2.6, "also": 2, "new/a": 7}


def test_amending_collected_values_and_the_parts_of_a_metric(said):
    def step(prediction):
        return {"rows": metrics.Collect(np.ones(2)), "parts": metrics.Confusion([prediction], [1], 2)}

    accumulator = gathered(step(1), step(0))
    seen = accumulator.last_step("eval", 0)
    seen["rows"] *= 3
    seen["parts/accuracy"] = 0.5
    seen["parts/own"] = 4.0
    del seen["parts/f1"]
    changes, removed = accumulator.changes_in(seen)
    assert (sorted(changes), removed) == (["parts/accuracy", "parts/own", "rows"], ["parts/f1"])
    assert outputs_of(accumulator).concatenate("rows").tolist() == [1, 1, 1, 1]
    accumulator.amend(changes, removed)
    outputs = outputs_of(accumulator)
    assert (outputs.concatenate("rows").tolist(), outputs["parts/f1"]) == ([1, 1, 3, 3], [1])
    expected = {"parts/accuracy": 0.75, "parts/f1": 1, "parts/own": 4, "parts/precision": 0.5, "parts/recall": 0.25}
    assert outputs.summary() == expected
    assert said("'parts/accuracy' were changed")


def test_an_untouched_step_has_no_changes():
    accumulator = gathered({"loss": np.nan, "array": np.array([np.nan, 1]), "text": "a"})
    assert accumulator.changes_in(accumulator.last_step("train", 1)) == ({}, [])


def test_amending_every_step_reads_only_that_step():
    class Counted(metrics.Mean):
        computed = 0

        def compute(self):
            Counted.computed += 1
            return super().compute()

    accumulator = Accumulator()
    for _ in range(200):
        accumulator.add(stack_outputs({"loss": mean(1, 1, Counted)}), [1])
        accumulator.amend({"loss": 2 * accumulator.last_step("train", 0)["loss"]})
    assert Counted.computed <= 2 * 200
    assert outputs_of(accumulator)["loss"] == [2] * 200


def test_an_added_output_leaves_out_skipped_steps_also_after_a_restart():
    accumulator = Accumulator()
    for value in (1.0, np.nan, None, 3.0, None):
        accumulator.add(stack_outputs({"skipped": total(value is np.nan, Skipped)}), [1])
        accumulator.amend({"added": value})
    assert outputs_of(restarted(accumulator)).summary() == {"added": 2, "skipped": 1}


@pytest.mark.parametrize("num_steps", [0, 1, 2, 3])
def test_the_state_of_the_first_steps(num_steps):
    accumulator = gathered(*({"loss": mean(i, 1), "plain": i} for i in range(3)))
    accumulator.amend({"loss": 9.0, "late": 1.0})
    outputs = outputs_of(restarted(accumulator, num_steps))
    assert outputs.get("loss", []) == [0, 1, 9][:num_steps]
    assert outputs.get("plain", []) == [0, 1, 2][:num_steps]
    assert (outputs.num_steps, "late" in outputs) == (num_steps, num_steps == 3)


def test_the_stored_names_and_the_order_of_fields_are_those_of_format_1():
    values = np.array([1.0, 5.0])
    kinds = [Averaged, Skipped, metrics.Collect, metrics.Max, metrics.Mean, metrics.Min, metrics.Std, metrics.Sum]
    step = {kind.__name__: kind(values) for kind in kinds}
    accumulator = gathered({**step, "Confusion": metrics.Confusion([0], [1], 2), "array": 1.0})
    saved = accumulator.get_state()
    assert list(saved) == ["counts", "stacks", "dropped"]
    assert all(stacks[0][0] == name for name, stacks in saved["stacks"].items())
    assert [float(leaf) for leaf in jax.tree.leaves(step["Std"])] == [2, 3, 8]
    assert outputs_of(restarted(accumulator)).summary() == outputs_of(accumulator).summary()


def test_a_summary_follows_entries_that_are_edited_in_place():
    def step(value, weight, skipped=False):
        return {
            "loss": mean(value, weight, Averaged),
            "plain": float(value),
            "array": np.full(2, np.nan_to_num(value)),
            "sum": total(weight),
            "max": metrics.Max(value),
            "skipped": total(skipped, Skipped),
        }

    outputs = outputs_of(gathered(step(1.0, 9), step(np.nan, 5, skipped=True), step(2.0, 1)))
    assert outputs.summary() == {"loss": 1.1, "plain": 1.5, "array": 1, "sum": 10, "max": 2, "skipped": 1}
    assert pickle.loads(pickle.dumps(outputs)).summary() == outputs.summary()
    for name in ("loss", "plain", "array", "sum", "max"):
        outputs[name][0] *= 4
    assert outputs.summary() == {"loss": 3.8, "plain": 3, "array": 2, "sum": 37, "max": 4, "skipped": 1}


def test_a_summary_of_one_step_follows_too():
    seen = gathered({"loss": mean(3, 2), "array": np.ones(2)}).last_step("train", 1)
    seen["loss"] *= 2
    seen["array"] *= 5
    assert seen.summary() == {"loss": 6, "array": 5}


def test_other_entries_keep_the_attributes_and_the_weights():
    outputs = outputs_of(gathered({"loss": mean(0, 9)}, {"loss": mean(1, 1)}, counts=[1, 3]))
    other = outputs.with_entries({**outputs, "copy": list(outputs["loss"]), "one": 2.0})
    assert (other.name, other.num_examples) == ("train", 4)
    assert other.summary() == {"loss": 0.1, "copy": 0.75, "one": 2}


def test_finished_outputs_are_stored_with_their_summaries():
    outputs = outputs_of(gathered({"loss": mean(0, 9), "array": np.ones(2)}, {"loss": mean(1, 1), "array": np.ones(2)}))
    outputs.stats["seconds"] = 2.0
    restored = jl.Outputs.from_state(json.loads(json.dumps(outputs.get_state())))
    assert (restored, restored.summary(), restored.stats) == ({"loss": [0, 1]}, {"loss": 0.1}, {"seconds": 2})
    assert (restored.name, restored.step, restored.num_steps, restored.num_examples) == ("train", 2, 2, 2)


def test_an_output_must_keep_its_kind_of_metric():
    accumulator = gathered({"loss": mean(1, 1)})
    accumulator.add(stack_outputs({"loss": total(1)}), [1])
    with pytest.raises(TypeError, match=r"not the same kind of metric in every step: \['Mean', 'Sum'\]"):
        outputs_of(accumulator)


def test_a_large_metric_stays_exact_across_restarts(said):
    def add(accumulator, predicted):
        confusion = metrics.Confusion(np.array([predicted]), np.array([1]), num_classes=600)
        accumulator.add(stack_outputs({"classes": confusion}), [1])

    accumulator = Accumulator()
    for predicted in (1, 1, 2):
        add(accumulator, predicted)
        saved = json.loads(json.dumps(accumulator.get_state()))
        accumulator = Accumulator()
        accumulator.set_state(saved)
    add(accumulator, 1)
    outputs = accumulator.outputs("train", 4)
    assert (outputs.summary()["classes/accuracy"], outputs.metrics["classes"].matrix.sum()) == (0.75, 4)
    assert not said()
