import itertools

import numpy as np
import pytest

import jaxloop as jl
from jaxloop.data import Stream
from tests import parts


class Marked:
    """An endless iterator of the user's own, without a state, that says where its epochs end."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return np.array([self.count], np.float32)

    def ends_epoch(self):
        return self.count % 4 == 0


class MarkedWithState(Marked):
    def get_state(self):
        return self.count

    def set_state(self, count):
        self.count = count


def loader(**options):
    return jl.data.ArrayLoader(np.arange(7.0), 2, shuffle=True, **options)


DATA = {
    "list": (lambda: parts.numbers(4), 3),
    "function": (lambda: lambda: iter(parts.numbers(4)), 3),
    "loader": (loader, 3),
    "endless": (lambda: loader(repeat=True), None),
    "function of endless": (lambda: lambda: loader(repeat=True), None),
    "iterator of endless": (lambda: iter(loader(repeat=True)), None),
    "prefetched": (lambda: jl.data.prefetch(loader()), 3),
    "marked": (Marked, None),
    "marked, in epochs": (Marked, 3),
    "marked, with a state": (MarkedWithState, 3),
}


def take(stream, count):
    return [(batch.tolist(), stream.position.epoch) for batch in itertools.islice(stream, count)]


@pytest.mark.parametrize("name", DATA)
def test_a_stream_goes_on_from_any_position(name):
    make, epochs = DATA[name]
    expected = take(Stream(make(), epochs), 12)
    assert [epoch for _, epoch in expected] == [0] * 4 + [1] * 4 + [2] * 4
    for cut, peeks in itertools.product(range(13), [False, True]):
        first = Stream(make(), epochs)
        found = take(first, cut)
        if peeks:
            first.has_next()
        second = Stream(make(), epochs)
        second.set_state(first.get_state())
        assert found + take(second, 12 - cut) == expected, (cut, peeks)
        assert second.has_next() == (epochs is None)


def test_one_pass_by_default():
    assert [len(list(Stream(data))) for data in (parts.numbers(4), loader(), iter(loader()))] == [4, 4, 4]


def test_an_iterator_of_ones_own_gives_a_run_its_epochs():
    seen = parts.Seen(jl.Every(epochs=1))
    jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[seen]))(parts.counter(), Marked(), 10)
    assert seen.steps == [4, 8]


def test_a_position_from_other_processes_carries_over_only_if_that_is_declared(said):
    position = jl.data.Position(epoch=0, taken=2, holder="iterator", state=2, processes=2)
    for is_global, expected in [(True, 3), (False, 1)]:
        assert not said()
        data = MarkedWithState()
        data.position_is_global = is_global
        stream = Stream(data)
        stream.seek(position)
        assert next(stream) == expected
    assert said("does not carry over")


def test_going_back():
    stream = Stream(loader(), 2)
    take(stream, 2)
    saved = stream.get_state()
    expected = take(stream, 9)
    stream.set_state(saved)
    assert take(stream, 9) == expected

    stream = Stream(iter(parts.numbers(9)))
    saved = stream.get_state()
    take(stream, 2)
    with pytest.raises(ValueError, match="cannot go back"):
        stream.set_state(saved)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Stream({"x": np.ones(3)}), "ArrayLoader"),
        (lambda: Stream(iter([1]), 2), "read only once"),
        (lambda: Stream([1], -1), "0 or more"),
        (lambda: next(Stream([])), "no batches"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
