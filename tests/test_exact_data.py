"""The steps see the batches that the loader meant, also after a resume, or a warning says that they do not."""

import collections
import json

import grain
import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop._util import _json
from tests import parts


class Hooked(jl.FunctionStep):
    def end(self, state, outputs):
        return state, outputs


def refilling(count, place=lambda buffer: buffer):
    memory = np.zeros(64, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:16]

    def batches():
        for i in range(count):
            buffer[:] = i / 16
            yield place(buffer)

    return batches


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("kind", ["fused", "one by one", "hooked", "sharded"])
def test_a_buffer_behind_device_put_may_be_refilled(kind, prefetch):
    partitioner = jl.partition.DataParallelPartitioner() if kind == "sharded" else None
    step = Hooked(parts.add) if kind == "hooked" else parts.adder(partitioner=partitioner)
    data = refilling(200, jax.device_put)
    loop = jl.TrainLoop(step, steps_per_call=1 if kind == "one by one" else "auto")
    state, _ = jl.OuterLoop(loop)(parts.counter(), jl.data.prefetch(data) if prefetch else data, 200, 30)
    assert state["total"] == 19_900


@pytest.mark.parametrize("place", [lambda buffer: buffer, jax.device_put])
@pytest.mark.parametrize("kind", [jl.FunctionStep, Hooked])
def test_one_buffer_may_serve_training_and_evaluation(kind, place):
    data = refilling(100, place)
    outer = jl.OuterLoop(jl.TrainLoop(kind(parts.add)), [jl.EvalLoop(parts.reader())])
    state, _ = outer(parts.counter(), data, None, 10, [jl.EvalSpec(data)], train_epochs=1)
    assert state["total"] == 4950


def test_a_hook_that_makes_more_batches_than_it_takes_is_reported(tmp_path, said):
    class Echoing(jl.TrainLoop):
        def begin(self, state, dataset):
            return state, (batch for batch in dataset for _ in range(2))

    jl.OuterLoop(Echoing(parts.adder()), [], jl.CheckpointSpec(tmp_path))(parts.counter(), parts.numbers(9), 8, 4)
    assert len(said("made several batches from one")) == 1


def fit(directory, data, total, epochs=None):
    seen = parts.Seen()
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[seen]), [], jl.CheckpointSpec(directory))
    outer(parts.counter(), data, total, train_epochs=epochs)
    return [loss for outputs in seen.outputs for loss in outputs["loss"]]


class Part:
    def __init__(self, **parts):
        vars(self).update(parts)
        self.epochs = []


class Told(Part):
    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Loader(Part):
    def __iter__(self):
        return iter(parts.numbers(2))


@pytest.mark.parametrize("wrap", [lambda loader: loader, jl.data.prefetch, lambda loader: lambda: loader])
def test_set_epoch_reaches_the_parts_of_a_loader_once(tmp_path, wrap):
    sampler, dataset = Told(), Told()
    loader = Loader(sampler=sampler, batch_sampler=Part(sampler=sampler), dataset=Part(datasets=[dataset]))
    fit(tmp_path, wrap(loader), None, epochs=3)
    assert sampler.epochs == dataset.epochs == [0, 1, 2]


Cursor = collections.namedtuple("Cursor", ["file", "row"])
RECORDS = np.array([(1, [0.5, 2]), (2, [1, 3])], [("id", ">i4"), ("scores", "f2", (2,))])
STATES = [
    collections.deque([1, (2,)], 5),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    frozenset([1]),
    range(1, 9, 2),
    bytearray(b"a"),
    1j,
    RECORDS,
    RECORDS[0],
]


@pytest.mark.parametrize("state", STATES, ids=lambda state: type(state).__name__)
def test_a_loaders_state_comes_back_as_it_was(state):
    decoded = _json.decode(json.loads(json.dumps(_json.encode({"x": state}, "state"))))["x"]
    assert type(decoded) is type(state) and repr(decoded) == repr(state)


class Stateful:
    def __init__(self, extra):
        self.state = {"cursor": Cursor("a", 0), "extra": extra}

    def __iter__(self):
        return self

    def __next__(self):
        self.state["cursor"] = Cursor("a", self.state["cursor"].row + 1)
        return np.array([self.state["cursor"].row], np.float32)

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_a_state_is_resumed_or_refused_before_the_first_step(tmp_path):
    assert fit(tmp_path / "a", Stateful(STATES), 2) + fit(tmp_path / "a", Stateful(None), 4) == [1, 2, 3, 4]
    seen = parts.Seen()
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder(end_actions=[seen])), [], jl.CheckpointSpec(tmp_path / "b"))
    with pytest.raises(TypeError, match="state/extra is a Generator, which a checkpoint cannot hold"):
        outer(parts.counter(), Stateful(np.random.default_rng(0)), 5)
    assert not seen.states


ROWS = np.arange(32, dtype=np.float32)
BATCHERS = {
    "list": lambda size: [ROWS[i : i + size] for i in range(0, 32, size)],
    "grain": lambda size: grain.MapDataset.source(ROWS).batch(size).to_iter_dataset(grain.ReadOptions(0)),
}


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (3, 3), (5, 5)])
@pytest.mark.parametrize("kind", BATCHERS)
def test_another_batch_size_is_reported(tmp_path, said, kind, before, after):
    fit(tmp_path, BATCHERS[kind](before), 2 if before != 5 else 6, epochs=2)
    if kind == "list" and before != after:
        with pytest.raises(jl.errors.CheckpointError, match="allow_changes"):
            fit(tmp_path, BATCHERS[kind](after), 9, epochs=2)
        return
    fit(tmp_path, BATCHERS[kind](after), 9, epochs=2)
    assert len(said("now gets")) == len(said(f"shape ({before},), and now gets ({after},)")) == (before != after)
    assert said("not exact") == said("now gets")


def test_batches_whose_size_varies_are_not_reported(tmp_path, said):
    data = grain.MapDataset.source([ROWS[:size] for size in [2, 4, 3] * 9])
    for total in (4, 8, 20):
        fit(tmp_path, data, total)
    assert not said("now gets")


class Reshuffling:
    def __init__(self, reshuffles):
        self.rng = np.random.default_rng(0)
        self.reshuffles = reshuffles

    def __iter__(self):
        rows = self.rng.permutation(ROWS) if self.reshuffles else ROWS
        return iter(rows.reshape(4, 8))


@pytest.mark.parametrize("reshuffles", [True, False])
@pytest.mark.parametrize("cut", [2, 4, 6, 8])
def test_a_loader_that_reshuffles_resumes_exactly_or_says_so(tmp_path, said, cut, reshuffles):
    straight = fit(tmp_path / "a", Reshuffling(reshuffles), 12, epochs=3)
    resumed = [loss for total in (cut, 12) for loss in fit(tmp_path / "b", Reshuffling(reshuffles), total, epochs=3)]
    assert resumed[-(12 - cut) :] == straight[cut:] or said("not exact")
    assert reshuffles or not said("not exact")


def test_an_elastic_iterator_over_shards_is_not_taken_for_a_global_one(said):
    def elastic(count):
        shards = grain.MapDataset.range(4).map(lambda shard: grain.MapDataset.range(24 * shard, 24 * shard + 24))
        dataset = grain.experimental.InterleaveIterDataset(shards, cycle_length=1)
        return grain.experimental.ElasticIterator(dataset, 8, grain.sharding.ShardOptions(0, count))

    stream = jl.data.Stream(elastic(2))
    next(stream)
    resumed = jl.data.Stream(elastic(4))
    resumed.seek(jl.data.Position.from_dict(stream.get_state(), processes=2))
    next(resumed)
    assert len(said("does not carry over")) == 1


class Pairs:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ROWS[index], [0, 1, 0, 1][index]


IMAGES = [np.zeros((8, 8))] * 4


@pytest.mark.parametrize("examples", [IMAGES, {"x": IMAGES}, [(image, 1) for image in IMAGES], Pairs()])
def test_examples_in_place_of_columns_are_refused(examples):
    with pytest.raises(TypeError, match=r"of 4 examples.*np\.stack"):
        jl.data.ArrayLoader(examples, 2)
    with pytest.raises(TypeError, match="of 4 examples"):
        jl.data.random_split(jax.random.key(0), examples, [0.5, 0.5])
    assert len(jl.data.ArrayLoader(tuple(IMAGES), 2)) == len(jl.data.ArrayLoader(IMAGES[:2], 2)) == 4


def test_a_script_may_set_the_epoch_of_its_sampler_itself():
    class Loader:
        sampler = jl.data.ArrayLoader(np.arange(6.0), 1, shuffle=True)

        def __iter__(self):
            return iter(self.sampler)

    orders = set()
    for epoch in range(3):
        Loader.sampler.set_epoch(epoch)
        orders.add(tuple(jl.OuterLoop(jl.TrainLoop(parts.adder()))(parts.counter(), Loader())[1]["loss"]))
    assert len(orders) == 3


def test_a_short_batch_within_an_endless_stream_is_not_reported(tmp_path, said):
    for total in (10, 14):
        data = grain.MapDataset.source(np.arange(42.0)).batch(4).repeat().to_iter_dataset(grain.ReadOptions(0))
        jl.OuterLoop(jl.TrainLoop(parts.adder()), [], jl.CheckpointSpec(tmp_path))(parts.counter(), data, total)
    assert not said("now gets")
