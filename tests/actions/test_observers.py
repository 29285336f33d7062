"""The run's record, its use of time, profiles and the machine's load."""

import dataclasses
import gzip
import hashlib
import itertools
import json
import subprocess
import sys
import types

import flax.linen as nn
import jax
import ml_collections
import numpy as np
import optax
import pytest
from absl import flags

import jaxloop as jl
from jaxloop.actions import _system
from tests import engine, parts

SCRIPT = """
import sys, jaxloop as jl
from tests import parts
step, _, state = parts.build()
config = {"lr": float(sys.argv[1]), "data": "https://me:hunter2@localhost/x", "dbs": [{"password": "hunter" + "2"}]}
info = jl.RunInfoAction("run", config)
jl.OuterLoop(jl.TrainLoop(step, end_actions=[info]))(state, parts.loader(), 3)
"""


def test_the_record_of_two_launches(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.setenv("MY_TOKEN", "hunter2")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / ".env").touch()
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    git("remote", "add", "origin", "https://me:hunter2@localhost/repo.git")
    parts.python("train.py", 0.1, "--api_key", "a hunter2", "token=hunter2", cwd=tmp_path)
    before = (tmp_path / "run/run_info.json").read_text()
    (tmp_path / "train.py").write_text(SCRIPT + "# changed\n")
    (tmp_path / ".env").write_text("KEY=hunter2")
    said = parts.python("train.py", 0.2, cwd=tmp_path).stderr
    assert "config.lr was 0.1 and is 0.2; the script has changed; the uncommitted diff has changed." in said
    assert (tmp_path / "run/run_info.json").read_text() == before
    assert not any("hunter2" in path.read_text() for path in (tmp_path / "run").iterdir())
    record = json.loads((tmp_path / "run/run_info.2.json").read_text())
    assert record["git"]["commit"] == git("rev-parse", "HEAD")
    assert record["git"]["remote"] == "https://localhost/repo.git"
    assert "train.py | 1 +" in record["git"]["changes"]
    assert record["source_sha256"] == hashlib.sha256((tmp_path / "train.py").read_bytes()).hexdigest()
    assert "Dense_0/kernel" in record["parameters"]
    assert record["packages"]["jax"] == jax.__version__
    assert json.loads((tmp_path / "run/usage.2.json").read_text())["usage"]["steps"] == 3


def test_every_kind_of_config_without_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    values = flags.FlagValues()
    flags.DEFINE_float("opt.lr", 0.5, "", flag_values=values)
    nested = dataclasses.make_dataclass("Config", ["opt"])({"lr": np.float32(0.5)})
    for i, config in enumerate([values, nested, ml_collections.ConfigDict({"opt": {"lr": 0.5}})]):
        jl.TrainLoop(parts.adder(), [jl.RunInfoAction(tmp_path / str(i), config)])(parts.counter(), parts.numbers(1))
        record = json.loads((tmp_path / f"{i}/run_info.json").read_text())
        assert (record["config"], record["git"]) == ({"opt.lr": 0.5}, None)


def test_the_time_adds_up_and_goes_to_its_cause(stopwatch):
    stopwatch.tick = 0
    spend = stopwatch.spend
    evaluation = jl.EvalLoop(lambda state, x: spend(7, (state, None)), end_actions=[lambda *_: spend(1)])
    outer_loop = jl.OuterLoop(jl.TrainLoop(lambda state, x: spend(2, (state, None))), [evaluation])
    data = (spend(5, np.ones(3)) for _ in itertools.count())
    _, outputs = outer_loop({}, data, 10, 5, [jl.EvalSpec([np.ones(1)])])
    usage = outputs.usage
    assert usage.seconds == {"steps": 20, "input": 50, "compile": 0, "eval": 14, "action": 2, "save": 0}
    assert (usage.wall_seconds, usage.steps, usage.examples) == (stopwatch.seconds, 10, 30)
    assert usage.verdict.startswith("58% of the time went to waiting for input")


@pytest.mark.parametrize(("seconds_per_batch", "is_blamed"), [(0.01, True), (50e-6, False)])
def test_only_a_slow_loader_gets_the_verdict(stopwatch, seconds_per_batch, is_blamed):
    # The CPU runs a step this small before the dispatch returns, so no reading is hidden behind the device.
    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()))
    data = (stopwatch.spend(seconds_per_batch, batch) for batch in parts.numbers(3000))
    state, _ = outer_loop(parts.counter(), data, 1, 20)
    _, outputs = outer_loop(state, data, 3000, 20)
    assert outputs.usage.seconds["input"] > 0.1
    assert ("waiting for input" in str(outputs.usage)) == is_blamed


@pytest.mark.parametrize("fused", [True, False])
def test_flops_and_utilisation(fused):
    step = jl.Step(jax.random.key(0), nn.Dense(256), optax.sgd(0), train=True, loss_fn=lambda m, x, ctx: m(x))
    if not fused:
        step.compile(keep_unused=True)
    data = jl.data.ArrayLoader(np.ones((640, 512), np.float32), 256)
    outer_loop = jl.OuterLoop(jl.TrainLoop(step, peak_flops=1e12))
    _, outputs = outer_loop(step.initialize_model((1, 512)), data, train_epochs=2)
    usage = outputs.usage
    assert usage.flops == pytest.approx(2 * 4 * 640 * 512 * 256, rel=0.01)
    assert step.num_flops == pytest.approx(4 * 256 * 512 * 256, rel=0.01)
    assert usage.utilization == usage.flops_per_sec / 1e12
    assert "of the peak" in str(usage)


def read_trace(directory):
    (path,) = directory.rglob("perfetto_trace.json.gz")
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def traced_calls(events):
    """Returns the step before each call of the device, and the number of steps in that call."""
    arguments = [event["args"] for event in events if "after_step" in event.get("args", ())]
    return [(int(call["after_step"]), int(call["steps"])) for call in arguments]


def test_a_profile_holds_just_the_chosen_steps(tmp_path, said, monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)
    actions = [jl.ProfileAction(tmp_path, 13, 25), jl.ProfileAction(tmp_path, 999, 1)]
    jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=actions))(parts.counter(), parts.numbers(200), 200, 20)
    events = [event for event in read_trace(tmp_path) if "jaxloop/" in event.get("name", "")]
    calls = traced_calls(events)
    assert min(after_step for after_step, _ in calls) == 13
    assert sum(steps for _, steps in calls) == 25
    assert {"jaxloop/input", "jaxloop/action", "jaxloop/wait"} <= {event["name"] for event in events}
    assert said("no profile from step 999")


@pytest.mark.parametrize("gpus", [False, True])
def test_system_stats(tmp_path, monkeypatch, gpus):
    """CUDA puts the fastest GPU first and NVML goes by the bus, so here CUDA's second GPU is NVML's sixth."""

    def get_device(pointer, ordinal):
        pointer.contents.value = ordinal
        return 0

    def get_bus_id(text, size, device):
        text.value = [b"0000:c1:00.0", b"0000:9b:00.0"][device.value]
        return 0

    if gpus:
        cuda = types.SimpleNamespace(cuDeviceGet=get_device, cuDeviceGetPCIBusId=get_bus_id)
        driver = types.SimpleNamespace(
            **dict.fromkeys(["nvmlInit", "nvmlShutdown"], lambda: None),
            nvmlDeviceGetIndex=lambda handle: handle,
            nvmlDeviceGetHandleByPciBusId={b"0000:9b:00.0": 5, b"0000:c1:00.0": 6}.get,
            nvmlDeviceGetUtilizationRates=lambda handle: types.SimpleNamespace(gpu=32 + handle),
            NVMLError=OSError,
        )
        gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=1, memory_stats=dict)
        monkeypatch.setattr(_system, "jax", types.SimpleNamespace(local_devices=lambda: [gpu]))
        monkeypatch.setattr(_system.ctypes, "CDLL", lambda name: cuda)
        monkeypatch.setitem(sys.modules, "pynvml", driver)
    writer = jl.writers.JsonlWriter(tmp_path)
    parts.logged_run(tmp_path, writer, 20, jl.SystemStatsAction(writer))
    log = jl.report.read_metrics(tmp_path)
    assert log["system/cpu_percent"].steps.tolist() == [10, 20]
    assert log["system/process_memory_bytes"].values.min() > 1e7
    found = {name: series.values.tolist() for name, series in log.items() if "gpu" in name}
    assert found == ({"system/gpu5/utilization_percent": [37, 37]} if gpus else {})


def test_a_config_shows_what_matters_and_hides_secrets():
    config = {
        "rate": optax.cosine_decay_schedule(0.125, 10),
        "set": {"b", "a"},
        "github_token": "x",
        "pad_token": "<p>",
    }
    found = jl._adapt._config.flat(config)
    assert "init_value=0.125" in found.pop("rate")
    assert found == {"set": "['a', 'b']", "github_token": "<hidden>", "pad_token": "<p>"}


def test_a_profile_spans_the_calls_of_a_loop_that_is_used_alone(tmp_path):
    loop = jl.TrainLoop(parts.adder(), end_actions=[jl.ProfileAction(tmp_path, 5, 20)])
    state = parts.counter()
    for _ in range(3):
        state, _ = loop(state, parts.numbers(10))
    assert sum(steps for _, steps in traced_calls(read_trace(tmp_path))) == 20
