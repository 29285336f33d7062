"""`data.prefetch`, alone and under the loops. Resuming is tested with the other datasets."""

import collections.abc
import concurrent.futures
import dataclasses
import itertools
import os
import signal
import sqlite3
import sys
import threading
import time
import weakref

import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop.data import prefetch
from jaxloop.data._reader import Reader
from tests import parts

# Only a test that fails waits this long.
TIMEOUT = 120


def until(holds):
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "jaxloop-prefetch"}


def is_blocked(thread, function, queue):
    """Whether `thread` is in that method of a `Reader`, with nothing in the queue that the method takes from."""
    frame = sys._current_frames()[thread.ident]
    return frame.f_code is function.__code__ and getattr(frame.f_locals["self"], queue).empty()


def waits_for_a_batch(thread):
    return is_blocked(thread, Reader.take, "_results")


def signal_the_wait(number):
    """From a dataset: sends a signal once the main thread has taken every batch, and waits for the next."""
    until(lambda: waits_for_a_batch(threading.main_thread()))
    # Python misses a signal that comes in the instant before it blocks.
    threading.Timer(0.2, os.kill, [os.getpid(), number]).start()


class Numbers:
    """An iterator with a position, which writes every batch into one buffer."""

    def __init__(self, fails_at=None, width=1):
        self.at = 0
        self.reads = 0
        self.fails_at = fails_at
        self.buffer = np.zeros(width, np.float32)

    def __iter__(self):
        return self

    def __next__(self):
        self.thread = threading.current_thread()
        self.reads += 1
        if self.at == self.fails_at:
            raise OSError("no such shard")
        self.buffer[:] = self.at
        self.at += 1
        return self.buffer

    def get_state(self):
        return {"at": self.at}

    def set_state(self, saved):
        self.at = saved["at"]


@pytest.mark.parametrize(
    "size, width, ahead", [(3, 1, 3), (None, 1, 1000), (None, 2**22, 4), (None, 2**24 + 1, 2)], ids=str
)
def test_it_reads_as_far_ahead_as_it_may(size, width, ahead):
    source = Numbers(width=width)
    data = prefetch(source, size)
    assert source.reads == 0
    for taken in (1, 2):
        assert next(data)[0] == taken - 1
        until(lambda: source.reads >= taken + ahead)  # noqa: B023
        until(lambda: is_blocked(source.thread, Reader._run, "_requests"))
        assert source.reads == taken + ahead
        assert data.get_state() == {"at": taken}


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_of_reads_and_seeks_is_that_of_the_dataset(seed):
    rng = np.random.default_rng(seed)
    plain = Numbers()
    data = prefetch(Numbers(), int(rng.integers(1, 9)))
    for choice in rng.integers(10, size=300):
        if choice == 0:
            saved = {"at": int(rng.integers(100))}
            plain.set_state(saved)
            data.set_state(saved)
        elif choice == 1:
            assert iter(data) is data
        else:
            assert next(data) == next(plain)
        assert data.get_state() == plain.get_state()


def test_an_error_comes_in_its_turn_and_the_data_goes_on_once_it_is_mended():
    source = Numbers(fails_at=5)
    data = prefetch(source)
    loop = jl.TrainLoop(parts.adder())
    assert loop(parts.counter(), data, 5)[1]["loss"] == [0, 1, 2, 3, 4]
    with pytest.raises(OSError, match="no such shard") as caught:
        next(data)
    assert caught.traceback[-1].locals["self"] is source
    assert source.reads == 6
    source.fails_at = None
    assert loop(parts.counter(), data, 2)[1]["loss"] == [5, 6]


def test_a_loop_alone_takes_each_batch_once():
    data = prefetch(iter(parts.numbers(30)))
    loop = jl.TrainLoop(parts.adder())
    state = parts.counter()
    losses = []
    for steps in (1, 7, 20, None):
        state, outputs = loop(state, data, steps)
        losses += outputs["loss"]
    assert losses == list(range(30))
    with pytest.raises(ValueError, match="already spent"):
        loop(state, data)


def test_the_result_is_of_the_datasets_kind():
    batches = parts.numbers(3)
    iterable, iterator, function = map(prefetch, (batches, iter(batches), lambda: iter(batches)))
    assert list(iterable) == list(iterable) == list(function()) == list(function()) == batches
    assert (list(iterator), list(iterator)) == (batches, [])
    assert [isinstance(x, collections.abc.Iterator) for x in (iterable, iterator, function)] == [False, True, False]
    assert len(iterable) == 3
    assert not any(hasattr(iterable, name) for name in ("set_epoch", "get_state", "state_dict"))
    with pytest.raises(ValueError, match="a list_iterator can be read only once"):
        jl.OuterLoop(jl.TrainLoop(parts.adder()))(parts.counter(), iterator, train_epochs=2)


def test_a_loader_that_is_its_own_iterator_begins_each_pass():
    class Restarting:
        def __len__(self):
            return 6

        def __iter__(self):
            self.left = parts.numbers(6)
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop(0)

    data = prefetch(Restarting(), 2)
    kept = []
    for steps in (2, 1, None, 3, None):
        kept.append(iter(data))
        assert list(itertools.islice(kept[-1], steps)) == parts.numbers(6)[:steps]
    assert len(data) == 6


@pytest.mark.parametrize("make", [itertools.count, lambda: map(abs, range(9)), lambda: (i for i in range(9))])
def test_prefetching_an_iterator_again_is_refused(make):
    iterator = make()
    assert next(prefetch(iterator, 2)) == 0
    assert [next(prefetch(make(), 2)) for _ in range(20)] == [0] * 20
    again = prefetch(iterator, 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="was prefetched before"):
            next(again)


def test_so_is_a_second_pass_over_the_same_generator():
    class Shared:
        stream = (i for i in range(99))

        def __iter__(self):
            return self.stream

    for data, begin in [(prefetch(Shared()), iter), (prefetch(lambda: Shared.stream), lambda function: function())]:
        Shared.stream = (i for i in range(99))
        assert next(begin(data)) == 0
        with pytest.raises(ValueError, match="was prefetched before"):
            next(begin(data))


def test_an_iterator_that_has_ended_or_was_put_back_may_be_prefetched_again():
    spent = iter(range(3))
    assert [list(prefetch(spent)) for _ in range(2)] == [[0, 1, 2], []]
    source = Numbers()
    with prefetch(source, 2) as first:
        next(first)
        until(lambda: source.reads == 3)
    with pytest.raises(ValueError, match="was prefetched before"):
        next(prefetch(source))
    source.set_state(first.get_state())
    assert next(prefetch(source)) == 1


def test_an_iterator_whose_position_is_set_may_be_prefetched_again():
    source = Numbers(fails_at=1)
    next(prefetch(source))
    until(lambda: source.reads == 2)
    data = prefetch(source)
    data.set_state({"at": 5})
    assert next(data) == 5
    data.get_state().clear()
    assert data.get_state() == {"at": 6}


@pytest.mark.parametrize("wrap", [prefetch, lambda dataset: prefetch(batch for batch in dataset)])
def test_a_hook_cannot_prefetch(wrap):
    class Hooked(jl.TrainLoop):
        def begin(self, state, dataset):
            return state, wrap(dataset)

    with pytest.raises(ValueError, match="Wrap `train_dataset`"):
        jl.OuterLoop(Hooked(parts.adder()))(parts.counter(), parts.numbers(40), 12, 4)


def test_a_list_keeps_its_epochs():
    seen = parts.Seen(jl.Every(epochs=1))
    loop = jl.TrainLoop(parts.adder(), end_actions=[seen])
    jl.OuterLoop(loop)(parts.counter(), prefetch(parts.numbers(6)), 12, train_epochs=3)
    assert seen.steps == [6, 12]


def test_the_thread_makes_arrays_as_the_caller_would():
    def batches():
        yield jax.random.uniform(jax.random.key(0), [3])

    with jax.enable_x64(True), jax.threefry_partitionable(False):
        np.testing.assert_array_equal(next(prefetch(batches())), next(batches()), strict=True)


def test_a_long_wait_for_the_last_pass_is_explained(said, monkeypatch):
    monkeypatch.setattr("jaxloop.data._prefetch._LONG_WAIT_SECONDS", 0.01)
    stuck = threading.Event()

    def stream():
        yield 1
        stuck.set()
        until(lambda: said("waits for a read"))

    data = prefetch(stream)
    first = data()
    assert next(first) == 1
    assert stuck.wait(TIMEOUT)
    assert list(data()) == [1]
    assert said("waits for a read")
    assert list(first) == []


def test_an_array_loader_keeps_its_epochs():
    def run(wrap):
        seen = parts.Seen(jl.Every(epochs=2))
        evaluated = parts.Seen()
        data = wrap(jl.data.ArrayLoader(np.arange(7.0), 2, shuffle=True, repeat=True))
        loops = jl.TrainLoop(parts.adder(), end_actions=[seen]), [jl.EvalLoop(parts.reader(), end_actions=[evaluated])]
        jl.OuterLoop(*loops)(parts.counter(), data, 21, eval_specs=[jl.EvalSpec(data, num_steps=3)])
        with pytest.raises(ValueError, match="repeats without end"):
            jl.EvalSpec(data)
        return seen.steps, [x["loss"] for x in seen.outputs], [x["value"] for x in evaluated.outputs]

    assert run(prefetch) == run(lambda data: data)
    assert run(prefetch)[0] == [8, 16]


def test_buffers_inside_other_objects_are_copied_too():
    @dataclasses.dataclass
    class Record:
        values: np.ndarray

    batches = list(prefetch({"record": Record(x), "name": "a"} for x in itertools.islice(Numbers(), 4)))
    assert [(batch["record"].values[0], batch["name"]) for batch in batches] == [(i, "a") for i in range(4)]


def test_a_batch_keeps_its_containers_and_the_order_of_its_keys():
    Pair = collections.namedtuple("Pair", "left right")
    batch = {"x": [Pair(1, {"z": None, "a": "text"})], "label": (2.0,), 3: collections.OrderedDict(b=1, a=2)}
    batch["counts"] = collections.defaultdict(int, b=1, a=2)
    assert repr(list(prefetch([batch]))) == repr([batch])
    assert next(prefetch(iter([np.ones((2, 3), order="F")]))).flags.f_contiguous


def test_a_generator_may_own_what_is_tied_to_a_thread(tmp_path):
    def rows():
        connection = sqlite3.connect(":memory:")
        for i in range(9):
            yield np.array(connection.execute("select ?", [i]).fetchone(), np.float32)
        connection.close()

    for total in (4, None):  # The second run is fast-forwarded.
        outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), None, jl.CheckpointSpec(tmp_path))
        state, _ = outer_loop(parts.counter(), prefetch(rows), total, train_epochs=1)
    assert state["total"] == sum(range(9))


def test_a_position_that_cannot_be_read_fails_only_when_it_is_asked_for():
    class Unsupported(Numbers):
        def get_state(self):
            raise NotImplementedError

    data = prefetch(Unsupported())
    assert next(data) == 0
    with pytest.raises(NotImplementedError):
        data.get_state()


def test_two_passes_never_enter_the_dataset_at_once():
    inside = threading.Lock()
    clashes = []

    class Exclusive:
        def __iter__(self):
            clashes.append(inside.locked())
            return map(self.read, itertools.count())

        def read(self, i):
            clashes.append(inside.locked())
            with inside:
                time.sleep(0.003)  # A slow read, so that the next pass comes in the middle of one.
            return np.array([i], np.float32)

    before = readers()
    data = prefetch(Exclusive())
    loop = jl.EvalLoop(parts.reader())
    assert [loop(parts.counter(), data, 3)[1]["value"] for _ in range(5)] == [[0, 1, 2]] * 5
    assert clashes
    assert not any(clashes)
    until(lambda: readers() <= before)


def test_a_signal_breaks_into_the_wait_and_no_batch_is_lost(tmp_path):
    release = threading.Event()

    def stuck():
        yield from parts.numbers(6)
        signal_the_wait(signal.SIGTERM)
        release.wait(TIMEOUT)
        raise AssertionError("The wait was not broken.")

    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), None, jl.CheckpointSpec(tmp_path))
    with pytest.raises(jl.errors.Preempted):
        outer_loop(parts.counter(), prefetch(stuck), 9, 2)
    release.set()
    assert outer_loop(parts.counter(), prefetch(parts.numbers(9)), 9, 2)[0]["total"] == sum(range(9))


def test_the_position_holds_when_the_wait_for_the_first_batch_is_interrupted():
    release = threading.Event()

    class Late(Numbers):
        def __next__(self):
            if not self.at:
                signal_the_wait(signal.SIGINT)
                release.wait(TIMEOUT)
            return super().__next__()

    source = Late()
    data = prefetch(source, 3)
    with pytest.raises(KeyboardInterrupt):
        next(data)
    release.set()
    until(lambda: source.at >= 3)
    assert data.get_state() == {"at": 0}
    assert next(data) == 0


def test_a_forked_process_is_told_that_the_thread_is_gone():
    script = """
import itertools, os, jaxloop
data = jaxloop.data.prefetch(itertools.count(), 2)
next(data)
if os.fork():
    os.wait()
else:
    try:
        list(data)
    except RuntimeError as error:
        print(error)
"""
    assert "Call `prefetch` in this process" in parts.python("-c", script).stdout


@pytest.mark.parametrize(
    "work, patience",
    [("threading.Event().wait()", 1), ("jax.numpy.ones((500, 500)).cumsum(0).block_until_ready()", TIMEOUT)],
)
def test_a_script_ends_cleanly_while_the_thread_reads(work, patience):
    script = f"""
import threading, jax, jaxloop
jaxloop.data._reader._JOIN_SECONDS = {patience}  # On a busy machine, one read can take any time.
def batches():
    yield 1
    while True:
        {work}
        yield 2
data = jaxloop.data.prefetch(batches())
print(next(data))
"""
    done = parts.python("-c", script)
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.fixture
def patient_close(monkeypatch):
    """Has `close` wait for its thread however busy the machine is."""
    monkeypatch.setattr("jaxloop.data._reader._JOIN_SECONDS", TIMEOUT)


class Endless:
    def __iter__(self):
        return itertools.count()


KINDS = {
    "iterator": (itertools.count, lambda data: data),
    "iterable": (Endless, iter),
    "function for an iterator": (lambda: Endless().__iter__, lambda data: data()),
    "function for an iterable": (lambda: lambda: Endless(), lambda data: iter(data())),
}


@pytest.mark.parametrize("make, begin_pass", KINDS.values(), ids=KINDS)
def test_closing_ends_the_threads_and_every_pass(make, begin_pass, patient_close):
    before = readers()
    with prefetch(make(), 3) as data:
        passes = [begin_pass(data) for _ in range(3)]
        assert next(passes[0]) == 0
        next(passes[1])
        assert readers() - before
    assert readers() <= before
    data.close()
    for batches in passes:
        with pytest.raises(ValueError, match="is closed"):
            next(batches)
    with pytest.raises(ValueError, match="is closed"):
        next(begin_pass(data))
    with pytest.raises(ValueError, match="is closed"), data:
        pass
    assert readers() <= before


@pytest.mark.parametrize("dataset, begin_pass", [(Endless(), iter), (Endless().__iter__, lambda data: data())])
def test_closing_one_pass_leaves_the_others(dataset, begin_pass):
    with prefetch(dataset, 2) as data:
        other = begin_pass(data)
        with begin_pass(data) as first:
            assert (next(first), next(other)) == (0, 0)
        assert (next(other), next(begin_pass(data))) == (1, 0)


def test_closing_keeps_the_position_and_leaves_the_dataset_open(patient_close):
    source = Numbers()
    with prefetch(source, 5) as data:
        next(data)
        until(lambda: source.reads == 6)
    assert data.get_state() == {"at": 1}
    with pytest.raises(ValueError, match="is closed"):
        data.set_state({"at": 0})
    with pytest.raises(ValueError, match="is closed"):
        jl.TrainLoop(parts.adder())(parts.counter(), data, 1)
    source.set_state(data.get_state())
    assert next(source) == 1


def test_closing_frees_the_batches_that_wait_even_if_a_read_is_stuck(monkeypatch):
    monkeypatch.setattr("jaxloop.data._reader._JOIN_SECONDS", 0)
    stuck = threading.Event()
    release = threading.Event()
    copies = weakref.WeakSet()

    class Tracked:
        def clone(self):
            copy = Tracked()
            copies.add(copy)
            return copy

    def batches():
        yield from [Tracked()] * 4
        stuck.set()
        release.wait(TIMEOUT)
        yield Tracked()

    before = readers()
    data = prefetch(batches(), 9)
    next(data)
    assert stuck.wait(TIMEOUT)
    assert len(copies) == 3
    data.close()
    assert not copies
    assert readers() - before
    release.set()
    until(lambda: readers() <= before)
    until(lambda: not copies)


def test_closing_wakes_a_thread_that_waits_for_a_batch(monkeypatch):
    monkeypatch.setattr("jaxloop.data._reader._JOIN_SECONDS", 0)
    release = threading.Event()
    data = prefetch(iter(release.wait, None))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(threading.current_thread).result()
        waiting = pool.submit(next, data)
        try:
            until(lambda: waits_for_a_batch(consumer))
            data.close()
            with pytest.raises(ValueError, match="is closed"):
                waiting.result(TIMEOUT)
        finally:
            release.set()


def test_a_dropped_yield_from_closes_it_and_the_error_says_so():
    data = prefetch(itertools.count())

    def delegating():
        yield from data

    assert next(delegating()) == 0
    with pytest.raises(ValueError, match="yield from"):
        next(data)


@pytest.mark.parametrize("repeat", [False, True])
def test_it_passes_on_what_the_dataset_declares(repeat):
    data = prefetch(prefetch(parts.loader(repeat=repeat)))
    assert (data.is_endless, data.marks_epochs, data.position_is_global) == (repeat, True, True)
    for plain in ([1], iter([1]), lambda: [1]):
        assert not any(hasattr(prefetch(plain), name) for name in ("is_endless", "marks_epochs", "position_is_global"))


def test_mistakes():
    with pytest.raises(TypeError, match="`dataset` must be an iterable of batches"):
        prefetch(parts.arrays())
    with pytest.raises(ValueError, match="`size` must be"):
        prefetch([], 0)
    with pytest.raises(TypeError, match="cannot copy a memoryview"):
        list(prefetch([{"x": memoryview(b"ab")}]))
    with pytest.raises(AttributeError, match="that of the dataset itself"):
        _ = prefetch(parts.loader()).repeat
