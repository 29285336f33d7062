import flax.linen as nn
import jax
import optax
import pytest

import jaxloop as jl
from jaxloop._cli import main
from tests import parts
from tests.test_testing import Plain


def build(partitioner, width=1024):
    step = jl.Step(jax.random.key(0), nn.Dense(width), optax.adam(1), partitioner, True, loss_fn=lambda m, x, ctx: m(x))
    return step, (16, 512)


@pytest.mark.parametrize("kind", [jl.FSDPPartitioner, jl.DataParallelPartitioner, jl.SingleDevicePartitioner, Plain])
def test_the_plan_is_what_happens(kind):
    plan, (step, spec) = jl.plan.dry_run(lambda: build(kind())), build(kind())
    state = step.initialize_model(spec)
    for name, tree in {"parameters": state.params, "optimizer": state.opt_state}.items():
        assert plan.bytes_per_device[name] == sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(tree))
    replicates = kind in (jl.DataParallelPartitioner, Plain)
    assert len(plan.replicated) == 3 * replicates
    assert bool(plan.collectives) == (kind is not jl.SingleDevicePartitioner)
    if replicates:
        assert plan.collectives["all-reduce"][1] >= 512 * 1024 * 4


def test_a_state_of_six_terabytes_from_the_command_line(tmp_path):
    script = "from tests.test_plan import *\nhuge = lambda: build(jl.FSDPPartitioner(), 2**30)"
    (tmp_path / "my model.py").write_text(script)
    out = parts.python("-m", "jaxloop", "plan", "my model.py:huge", "--devices", 64, cwd=tmp_path).stdout
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == f"{513 * 2**30:,} parameters on 64 device(s): data=64"
    assert {"kernel float32[512, 1073741824] (None, data) 34.4 GB", "optimizer 68.9 GB"} <= set(lines)
    assert "CPU compiler's estimate" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.py"], "as in train.py:build"),
        (["b.py:f"], "There is no script"),
        (["a.py:h"], "It has: f, g"),
        (["a.py:f"], "must return `(step, batch spec)`"),
        (["a.py:g"], "a.py, line 2: ZeroDivisionError"),
        (["a.py:f", "--devices=0"], "`devices` must be 1 or more"),
        (["a.py:f", "--devices=3"], "already started with 8"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    jax.devices()
    (tmp_path / "a.py").write_text("def f(): return 1\ndef g(): return 1 / 0")
    assert main(["plan", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("width", "copies"), [(2**12, 3), (2**16, 1)])
def test_the_total_counts_the_copies_that_a_run_holds(width, copies):
    memory = jl.plan.dry_run(lambda: build(jl.SingleDevicePartitioner(), width)).bytes_per_device
    assert memory["copies"] == pytest.approx(copies * (memory["parameters"] + memory["optimizer"]), rel=1e-4)
