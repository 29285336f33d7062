"""Optimizer-only sharding, hybrid sharding, and optimizer state in the host's memory."""

import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._cli import main
from tests import engine, parts


class Offloading(jl.FSDPPartitioner):
    def opt_state_spec(self, path, leaf):
        return jax.NamedSharding(self.mesh, self.param_spec(path, leaf), memory_kind="pinned_host")


OPTIONS = {
    "one device": lambda: None,
    "optimizer only": lambda: jl.FSDPPartitioner(shard_params=False),
    "hybrid": lambda: jl.FSDPPartitioner(jl.partition.make_mesh(data=2, fsdp=4), shard_axis="fsdp"),
    "host": Offloading,
}


def fit(directory, name, total, **options):
    step, evaluate, state = parts.build(partitioner=OPTIONS[name](), optimizer=optax.sgd(0.05, 0.9))
    outer = jl.OuterLoop(jl.TrainLoop(step, **options), [jl.EvalLoop(evaluate)], jl.CheckpointSpec(directory))
    data = parts.loader(48, 16, shuffle=True, repeat=True)
    return outer(state, data, total, 2, [jl.EvalSpec(parts.loader(16))])[0]


@pytest.mark.parametrize(("first", "second"), itertools.permutations(OPTIONS, 2))
def test_each_equals_one_device_and_resumes_under_the_others(tmp_path, said, first, second):
    fit(tmp_path / "cut", first, 3)
    state = fit(tmp_path / "cut", second, 6)
    parts.assert_close(state, fit(tmp_path / "alone", "one device", 6), 1e-4)
    assert said() == said("Resuming from step 3")
    weight, trace = state.params["Dense_0"]["kernel"], state.opt_state[0].trace["Dense_0"]["kernel"]
    found = [leaf.size // leaf.addressable_data(0).size for leaf in (weight, trace)], trace.sharding.memory_kind
    splits = {"one device": [1, 1], "optimizer only": [1, 8], "hybrid": [4, 4], "host": [8, 8]}
    assert found == (splits[second], "pinned_host" if second == "host" else "device")


@pytest.mark.parametrize("options", [{"donate": True}, {"donate": "auto"}, {"steps_per_call": 2}])
def test_host_memory_with_every_way_to_update(tmp_path, monkeypatch, options):
    expected = fit(tmp_path / "plain", "host", 4, donate=False)
    engine.tune(monkeypatch, small_state_bytes=0)
    parts.assert_close(fit(tmp_path / "other", "host", 4, **options), expected)


@pytest.mark.parametrize("name", ["optimizer only", "hybrid", "host"])
def test_each_conforms(name):
    jl.testing.check_partitioner(OPTIONS[name]())
    step, _, state = parts.build(partitioner=OPTIONS[name]())
    after, _ = step(state, parts.arrays(8))
    assert [leaf.sharding for leaf in jax.tree.leaves(after)] == [leaf.sharding for leaf in jax.tree.leaves(state)]


def build(name="host"):
    partitioner = OPTIONS[name]() or jl.DataParallelPartitioner()
    model = nn.Dense(4096, use_bias=False)
    step = jl.Step(
        jax.random.key(0), model, optax.adam(1), partitioner, train=True, loss_fn=lambda m, x, ctx: m(x) ** 2
    )
    return step, (8, 4096)


def test_a_plan_shows_each_and_says_what_to_change(capsys):
    plans = {name: jl.plan.dry_run(lambda name=name: build(name), memory=3e8) for name in OPTIONS}
    size = 4 * 4096**2
    held = {
        name: [plan.bytes_per_device[kind] / size for kind in ("parameters", "optimizer")]
        for name, plan in plans.items()
    }
    np.testing.assert_allclose(list(held.values()), [[1, 2], [1, 1 / 4], [1 / 4, 1 / 2], [1 / 8, 0]], atol=1e-6)
    assert plans["host"].host_bytes_per_device == size / 4 and "split in 8, in the host's memory" in str(plans["host"])
    assert (plans["one device"].fits, plans["host"].fits) == (False, True)
    advice = str(plans["one device"]).partition("It does not fit into 300.0 MB")[2]
    assert "shard_params=False" in advice and "donate=True" in advice
    assert "shard_params" not in str(plans["optimizer only"].savings)
    assert main(["plan", f"{__file__}:build", "--memory", "1GiB"]) == 0
    assert "It fits into 1.1 GB" in capsys.readouterr().out
