"""Compares all that a drawn run leaves with what the plain loop does."""

import re

import jax
import numpy as np
import pytest

from tests import parts
from tests.differential import plain, runs, zoo

# What a correct program is told, about its restarts and its speed.
NOTICES = re.compile("Resuming from|Interrupted at|fast-forwarded|back to step|compiled again")


def compare(draw, loaders, directory, said):
    print(draw)
    if refusals := draw.refusals():
        with pytest.raises(ValueError, match="|".join(refusals)):
            runs.Run(draw, loaders, directory).finish()
        return

    run = runs.Run(draw, loaders, directory)
    members = run.members(run.finish())
    log = parts.read_log(directory)
    factors = map(factors_of, run.members(run.first_state))
    tolerance = 5e-2 if draw.precision or zoo.MODELS[draw.model].is_narrow else 2e-4
    for index, (state, first_factors) in enumerate(zip(members, factors, strict=True)):
        expected = plain.train(draw, runs.make_loader(draw, loaders), index if draw.sweep else None, first_factors)
        assert state.step == draw.steps
        assert_close(run.weights(state), expected.weights, tolerance, "weights")
        assert_close(state.opt_state, expected.opt_state, tolerance, "optimizer")
        assert_close(variables_of(state), by_shape(expected.variables), tolerance, "variables")
        if draw.ema:
            assert_close(state.extras["ema"], expected.ema, tolerance, "average")
        check_log(draw, log, f"/member_{index}" if draw.sweep else "", expected.history, tolerance)
    warnings = [message for message in said() if not NOTICES.search(message)]
    if draw.rollouts and draw.donate is True and draw.interruption == "error":  # The last commit may be gone.
        warnings = [message for message in warnings if "last good state was overwritten" not in message]
    assert warnings == []


def factors_of(state):
    nodes = jax.tree.leaves(state.params, lambda node: hasattr(node, "lora_a"))
    return {i: (node.lora_a, node.lora_b) for i, node in enumerate(nodes) if hasattr(node, "lora_a")}


def assert_close(found, expected, tolerance, what):
    for one, other in zip(parts.host(found), parts.host(expected), strict=True):
        if other.dtype.kind in "iub":
            np.testing.assert_array_equal(one, other, err_msg=what)
        one, other = one.astype(np.complex128), other.astype(np.complex128)
        scale = max(1, abs(other[np.isfinite(other)]).max(initial=0))
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=what)


def variables_of(state):
    """Leaves out what the plain loop does not carry: sown values, and Equinox's integer arrays."""
    model_state = state.model_state
    if isinstance(model_state, dict):
        model_state = {name: tree for name, tree in model_state.items() if name not in ("losses", "buffers")}
    return by_shape([state.batch_stats, model_state])


def by_shape(tree):
    """The libraries order their collections differently. Within one shape and dtype, the orders agree."""
    return sorted(parts.host(tree), key=lambda leaf: (leaf.shape, leaf.dtype.name))


def check_log(draw, log, suffix, history, tolerance):
    steps = [row["step"] for row in log]
    if draw.interruption != "limit":  # A run that ends writes a row, and cuts a loop short.
        period = draw.loop_steps * draw.log_interval
        assert steps == sorted({*range(period, draw.steps, period), draw.steps})
    assert steps[-1] == draw.steps
    for start, row in zip([0, *steps], log, strict=False):
        window = history[start : row["step"]]
        if draw.skip:
            assert row[f"train/skipped{suffix}"] == window.count(None)
        if not any(window):  # The summary then covers the skipped steps.
            continue
        losses, weights, sizes = zip(*filter(None, window), strict=True)
        assert row[f"train/rows{suffix}"] == sum(sizes)
        assert row[f"train/loss{suffix}"] == pytest.approx(np.average(losses, weights=weights), rel=tolerance)
