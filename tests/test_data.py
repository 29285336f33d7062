import itertools

import jax
import numpy as np
import pytest

from jaxloop import data


def rows(batches):
    return np.concatenate(list(batches)).tolist()


def test_each_epoch_has_every_row_once_in_a_new_order():
    loader = data.ArrayLoader(np.arange(23), 5, shuffle=True)
    first = rows(loader)
    second = rows(loader)
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    loader.set_epoch(0)
    assert rows(loader) == first
    assert rows(itertools.islice(data.ArrayLoader(np.arange(23), 5, shuffle=True, repeat=True), 10)) == first + second
    assert rows(data.ArrayLoader(np.arange(23), 5, shuffle=True, seed=1)) not in (first, second)


def test_the_remainder():
    assert [len(batch) for batch in data.ArrayLoader(np.arange(10), 4)] == [4, 4, 2]
    assert [len(batch) for batch in data.ArrayLoader(np.arange(10), 4, drop_remainder=True)] == [4, 4]


@pytest.mark.parametrize(("drop_remainder", "ends"), [(False, [False, False, True]), (True, [False, True])])
def test_a_loader_declares_its_abilities(drop_remainder, ends):
    assert not data.ArrayLoader(np.arange(10), 4).is_endless
    loader = data.ArrayLoader(np.arange(10), 4, repeat=True, drop_remainder=drop_remainder)
    assert (loader.is_endless, loader.marks_epochs, loader.position_is_global) == (True, True, True)
    batches = iter(loader)
    assert [batches.ends_epoch() for _ in itertools.islice(batches, 2 * len(loader))] == ends * 2


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, {}, "arrays/x has 3; arrays/y has 4"),
        (np.ones(0), {}, "at least one"),
        ({"x": [1, 2]}, {}, "np.asarray"),
        (np.ones(1), {"drop_remainder": True}, "give no batch"),
    ],
)
def test_bad_arrays(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        data.ArrayLoader(arrays, 2, **options)


@pytest.mark.parametrize(("sizes", "lengths"), [([7, 4], [7, 4]), ([0.7, 0.2, 0.1], [8, 2, 1])])
def test_random_split_deals_every_row_once(sizes, lengths):
    parts = data.random_split(jax.random.key(0), (np.arange(11), -np.arange(11)), sizes)
    assert [len(x) for x, _ in parts] == lengths
    assert rows(x for x, _ in parts) == rows(-y for _, y in parts) != list(range(11))
    assert sorted(rows(x for x, _ in parts)) == list(range(11))


@pytest.mark.parametrize("sizes", [[5, 5], [0.5, 0.4], [12, -1], [0.999, 0.001]])
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match="11 rows"):
        data.random_split(jax.random.key(0), np.arange(11), sizes)
