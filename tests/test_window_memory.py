"""The memory of a window is used again, and never while anything can still read it."""

import collections
import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from jaxloop._engine import memory

ROWS = 2**16
INT = np.dtype(np.int32)
HOLDERS = {
    "itself": lambda array: array,
    "view": lambda array: array.reshape(2, -1)[1].view(np.uint32),
    "buffer": memoryview,
    "device": jax.device_put,
    "view of the device's": lambda array: np.asarray(jax.device_put(array)),
}


@pytest.fixture(autouse=True)
def no_spares(monkeypatch):
    monkeypatch.setattr(memory, "_spares", collections.deque())


def test_an_array_that_is_dropped_gives_its_memory_to_the_next():
    memory.empty((ROWS,), INT)[:] = 7
    [spare] = memory._spares
    assert np.shares_memory(memory.empty((2, ROWS // 2), INT), spare)


@pytest.mark.parametrize("seed", range(3))
def test_what_is_held_is_never_overwritten(seed):
    rng, held = np.random.default_rng(seed), {}
    for value in range(200):
        array = memory.empty((ROWS * int(rng.integers(1, 3)),), INT)
        assert array.ctypes.data % 64 == 0
        array[:] = value
        held[value] = HOLDERS[rng.choice(list(HOLDERS))](array)
        if len(held) > 5:
            oldest = rng.choice(list(held))
            assert (np.asarray(held.pop(oldest)) == oldest).all()


def test_spares_of_other_sizes_do_not_pile_up():
    for rows in (*range(ROWS, ROWS + 50), 2**24):
        memory.empty((rows,), INT)
    assert [spare.size for spare in memory._spares] == [(ROWS + 49) * 4 + 64]


def keep(state, batch):
    return {"step": state["step"] + 1, "last": batch}, {"least": batch.min(), "most": batch.max()}


@pytest.mark.parametrize("steps_per_call", [1, 3])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_loops_in_two_threads_see_their_own_batches_and_may_keep_them(steps_per_call, dtype):
    def run(values):
        seen = []
        loop = jl.TrainLoop(
            jl.FunctionStep(keep), [], [lambda *given: seen.append(given)], steps_per_call=steps_per_call
        )
        state = {"step": jnp.int32(0), "last": jnp.zeros(ROWS, jnp.int32)}
        jl.OuterLoop(loop)(state, (np.full(ROWS, value, dtype) for value in values), len(values), 10)
        assert [set(np.asarray(state["last"]).tolist()) for state, _ in seen] == [{x} for x in values[9::10]]
        for name in ("least", "most"):
            assert [x for _, outputs in seen for x in outputs[name]] == list(values)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(run, [range(100), range(1000, 1100)]))
