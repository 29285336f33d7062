"""The short way of a step that is called without a loop keeps every check."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from tests import parts


def warm():
    step = parts.adder()
    return step, step(parts.counter(), np.ones(2))[0]


def test_a_loader_may_reuse_its_buffer():
    step = jl.FunctionStep(lambda state, batch: (batch, {"rows": batch}))
    buffer = np.zeros(2**16 + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4  # JAX reads an aligned array where it is.
    buffer = buffer[start : start + 2**16]
    state = jnp.zeros(2**16)
    seen = []
    for value in range(4):
        buffer[:] = value
        state, outputs = step(state, buffer)
        seen.append(outputs["rows"])
    assert [float(rows.mean()) for rows in seen] == [0, 1, 2, 3]


def test_a_bad_batch_is_named_after_good_ones():
    step, state = warm()
    with pytest.raises(OverflowError, match="batch/ids holds 4294967296"):
        step(state, {"ids": np.array([2**32])})
    with pytest.raises(TypeError, match="batch/name is a str"):
        step(state, {"name": "a"})


def test_a_state_that_is_edited_between_calls_is_not_compiled_again():
    step, state = warm()
    for total, guard in itertools.product((5.0, jnp.asarray(5.0), np.float64(5)), ("allow", "disallow")):
        state["total"] = total
        with jax.transfer_guard(guard):
            state, _ = step(state, np.ones(2))
    assert step.program().counters.traces == 1
    with pytest.raises(TypeError, match="state/total is a str"):
        step({**state, "total": "a"}, np.ones(2))


def test_a_state_follows_a_batch_that_is_committed():
    step, state = warm()
    device = jax.devices()[1]
    assert step(state, jax.device_put(np.ones(2, "f4"), device))[0]["total"].devices() == {device}
