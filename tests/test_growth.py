"""Work and memory that must not grow with the length of a run. `benchmarks/growth.py` has the figures."""

import json
import tracemalloc

import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop.checkpoint import _checksum
from jaxloop.outputs import Accumulator
from tests import parts


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_saved_loop_holds_one_stack_however_many_calls_it_took():
    accumulator = Accumulator()
    for call in range(500):
        accumulator.add({"loss": np.full(2, call, np.float32)}, [3, 300])
    saved = accumulator.get_state()
    assert len(saved["stacks"]["loss"]) == 1
    restored = Accumulator()
    restored.set_state(json.loads(json.dumps(saved)))
    outputs = restored.outputs("train", 1000)
    assert (outputs["loss"], outputs.num_examples) == (np.repeat(range(500), 2).tolist(), 500 * 303)
    assert outputs.summary() == {"loss": 249.5}


class Shuffler:
    """Its state holds its whole order, which it shuffles in place after every 50 batches."""

    def __init__(self, size):
        self.state = {"order": np.arange(size), "next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        if self.state["next"] % 50 == 0:
            np.random.default_rng(self.state["next"]).shuffle(self.state["order"])
        self.state["next"] += 1
        return self.state["order"][self.state["next"] % 50, None].astype(np.float32)

    def get_state(self):
        return self.state

    def set_state(self, saved):
        self.state = {"order": np.array(saved["order"]), "next": saved["next"]}


@pytest.mark.parametrize("wrap", [lambda data: data, jl.data.prefetch])
def test_the_order_in_a_loaders_state_is_not_copied_for_each_batch(wrap, tmp_path):
    step = parts.adder()
    size = 100_000

    def fit(total, name):
        spec = jl.CheckpointSpec(tmp_path / name)
        return jl.OuterLoop(jl.TrainLoop(step), None, spec)(parts.counter(), wrap(Shuffler(size)), total, 100)[0]

    fit(45, "resumed")
    assert peak_bytes(lambda: fit(200, "whole")) < 50 * size * 8  # A chunk has 100 batches.
    assert fit(200, "resumed") == fit(200, "whole")


def test_many_leaves_share_a_few_checksum_programs(monkeypatch):
    programs = set()
    on_device = _checksum._on_device

    def noting(arrays):
        programs.add(tuple(array.shape for array in arrays))
        return on_device(arrays)

    monkeypatch.setattr(_checksum, "_on_device", noting)
    arrays = [np.full(1 + i % 2, i, np.float32) for i in range(640)]
    assert _checksum.start(jax.device_put(arrays))() == _checksum.start(arrays)()
    assert sorted(map(len, programs)) == [32, 32]


@pytest.mark.parametrize("kind", [jl.writers.JsonlWriter, jl.writers.CsvWriter])
def test_a_rewind_does_not_hold_the_log(kind, tmp_path):
    writer = kind(tmp_path)
    with writer.batched():
        for step in range(1500):
            writer.write_scalars(step, {f"metric/{i}": step / 7 for i in range(40)})
    size = writer.path.stat().length
    assert peak_bytes(lambda: kind(tmp_path).rewind(1490)) < size / 2
    assert len(writer.path.read_text().splitlines()) == 1491 + (kind is jl.writers.CsvWriter)
