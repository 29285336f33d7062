"""Measures speed, memory and repeatability on this machine's first device, and prints one table.

python benchmarks/accelerator.py [--parts gpt2,mixed,deterministic,small,stall,resume,memory] [--rounds 3] [--small]

    gpt2           GPT-2 124M with a log and checkpoints, in turns with a hand loop and with `torch.compile`
    mixed          That model in float32 under `MixedPrecision`, in turns with the one that casts by hand
    deterministic  That model with `deterministic=True`, in turns with the default
    small          Models whose steps take 2 ms or less, in turns with a hand loop and with Keras
    stall          How long a save of 1.5 GB holds up training, in turns with plain Orbax
    resume         Whether a run that a new process resumes ends bit-equal to one that was never stopped
    memory         The copies of the state that jaxloop holds beyond a hand loop's

It needs no network, and for GPT-2 beside PyTorch a GPU of 80 GB.
It exits with 1 if a result is wrong. A figure that misses its target is only marked.
"""

import dataclasses
import importlib.util
import statistics
import tempfile
import time

import contenders
import jax
import memory
import numpy as np
import peers
import processes
import timing
from absl import app, flags
from workloads import MLP, WORKLOADS, Workload

GPT2_PARTS = ("gpt2", "mixed", "deterministic")
ALL_PARTS = (*GPT2_PARTS, "small", "stall", "resume", "memory")

PARTS = flags.DEFINE_list("parts", list(ALL_PARTS), "What to measure.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "How often each loop is timed.", lower_bound=1)
SMALL = flags.DEFINE_bool("small", False, "Sizes for a CPU, which show that the script works and nothing more.")
flags.register_validator(PARTS, lambda parts: set(parts) <= set(ALL_PARTS), f"The parts are {', '.join(ALL_PARTS)}.")

MOST_COPIES = {
    "default": 1.3,
    "default, while saving": 1.5,
    "default, after a resume": 1.3,
    "function": 0.3,
    "function, while saving": 0.5,
    "function, after a resume": 0.3,
}


class Table:
    """Prints rows, and remembers whether a check has failed."""

    def __init__(self, marks_misses):
        self.marks_misses = marks_misses
        self.has_failed = False

    def row(self, title, figure, target="", mark=""):
        print(f"{title:<68}{figure:>28}{target:>10}  {mark}".rstrip(), flush=True)

    def figure(self, title, figure, target, is_met):
        self.row(title, figure, target, "MISSED" if self.marks_misses and not is_met else "")

    def speed_up(self, title, ours, theirs, least=None):
        """`ours` and `theirs` are the speeds in each round."""
        figure = timing.ratio(ours, theirs)
        if least is None:
            self.row(title, figure)
        else:
            self.figure(title, figure, f">= {least}x", np.median(np.divide(ours, theirs)) >= least)

    def check(self, title, holds):
        self.has_failed |= not holds
        self.row(title, "yes" if holds else "no", "yes", "" if holds else "WRONG")


def describe_device():
    device = jax.devices()[0]
    return device.platform, f"jax {jax.__version__} on {device.device_kind}"


def gpt2(table, parts, platform):
    """The parts share one process, so that the model that they are all compared with is compiled once."""
    names = ["jaxloop", *(part for part in parts if part != "gpt2")]
    if "gpt2" in parts:
        names.append("hand")
        if platform == "gpu" and importlib.util.find_spec("torch"):
            names.append("torch")
        else:
            table.row("GPT-2, torch: skipped, since it needs PyTorch and a GPU", "")
    gpu_share = 0.6 if "torch" in names else 0.9
    results = processes.call("gpt2.compare", SMALL.value, names, ROUNDS.value, gpu_share=gpu_share)
    ours = results["jaxloop"]
    for name, result in results.items():
        first, *_, last = result["losses"]
        speed = statistics.median(result["typical"])
        table.row(f"GPT-2, {name}: the loss falls from {first:.3f} to {last:.3f}", f"{speed:,.0f} tokens/s")
    last_losses = [result["losses"][-1] for result in results.values()]
    table.check("GPT-2: all end within 2% of the same loss", np.allclose(last_losses, ours["losses"][-1], rtol=0.02))
    if "hand" in results:
        hand = results["hand"]
        table.speed_up("GPT-2: jaxloop over the hand loop, between saves", ours["typical"], hand["typical"], 0.98)
        table.speed_up("GPT-2: the same, with a save in 60 steps", ours["overall"], hand["overall"], 0.98)
        peaks = f"{hand['peak'] / 1e9:.2f}, {ours['peak'] / 1e9:.2f} GB"
        table.row("GPT-2: peak memory after the hand loop, and after jaxloop too", peaks)
    if "torch" in results:
        table.speed_up("GPT-2: jaxloop over torch.compile", ours["typical"], results["torch"]["typical"], 1)
    if "mixed" in results:
        table.speed_up("GPT-2: MixedPrecision over casts by hand", results["mixed"]["typical"], ours["typical"], 0.95)
    if "deterministic" in results:
        table.speed_up("GPT-2: deterministic over the default", results["deterministic"]["typical"], ours["typical"])


def small_workloads(small):
    if small:
        return [dataclasses.replace(WORKLOADS["mlp"], steps=200)]
    return [
        WORKLOADS["mlp"],
        dataclasses.replace(WORKLOADS["deep"], steps=1000),
        dataclasses.replace(WORKLOADS["cnn"], steps=1000),
        dataclasses.replace(WORKLOADS["transformer"], steps=1000),
        Workload("MLP of 4 x 2,048, batch 256", MLP((2048,) * 4), (256,), 256, steps=1000),
        Workload("MLP of 4 x 4,096, batch 512", MLP((4096,) * 4), (256,), 512, steps=400),
    ]


def time_small_models(small, rounds, has_keras):
    """Returns each loop's steps a second in each round, by the workload's title."""
    speeds = {}
    for workload in small_workloads(small):
        batches = workload.batches()
        loops = {"hand": contenders.by_hand(workload, batches), "jaxloop": contenders.with_jaxloop(workload, batches)}
        steps = dict.fromkeys(loops, workload.steps)
        if has_keras:
            short = dataclasses.replace(workload, steps=min(workload.steps, 1000))
            loops["Keras"], steps["Keras"] = peers.with_keras(short, batches)
        timing.check_that_they_train(loops)
        times = timing.seconds_in_turns(loops, rounds)
        speeds[workload.title] = {name: [steps[name] / seconds for seconds in times[name]] for name in loops}
    return speeds


def small_models(table):
    has_keras = importlib.util.find_spec("keras") is not None
    if not has_keras:
        table.row("Keras: skipped, since it is not installed", "")
    results = processes.call("accelerator.time_small_models", SMALL.value, ROUNDS.value, has_keras)
    for title, speeds in results.items():
        ours = speeds.pop("jaxloop")
        table.row(title, f"{1e6 / statistics.median(ours):,.0f} us a step")
        least = 2 if title == WORKLOADS["mlp"].title else 0.95
        table.speed_up("  jaxloop over the hand loop", ours, speeds["hand"], least)
        if has_keras:
            table.speed_up("  jaxloop over Keras", ours, speeds["Keras"])


def stall(table):
    megabytes = 10 if SMALL.value else 1500
    ours, bare = processes.call("save_stall.stalls", megabytes, ROUNDS.value)
    figure = f"{ours * 1e3:,.0f} ms, {bare * 1e3:,.0f} ms"
    table.figure(f"Stall of a save of {megabytes:,} MB: jaxloop, plain Orbax", figure, "no longer", ours <= bare)


def resume(table):
    """Each run has a process of its own. One stops after 7 of 20 steps, in mid-loop, and another goes on from there."""

    def runs(steps, directory=None):
        calls = []
        for deterministic in (False, True):
            own_directory = directory and f"{directory}/{deterministic}"
            calls.append(("gpt2.digest_after", SMALL.value, steps, own_directory, deterministic))
        return calls

    with tempfile.TemporaryDirectory() as directory:
        default, deterministic, *_ = processes.call_at_once(runs(20) + runs(7, directory))
        resumed_default, resumed_deterministic = processes.call_at_once(runs(20, directory))
    table.row("Resume in a new process is bit-equal, by default", "yes" if resumed_default == default else "no")
    table.check("Resume in a new process is bit-equal, with deterministic=True", resumed_deterministic == deterministic)


def peak_memory(table):
    cases = memory.copies(256, ["function"]) if SMALL.value else memory.copies(2040, ["default", "function"])
    for title, copies in cases.items():
        most = MOST_COPIES[title]
        table.figure(f"Further copies of the state: {title}", f"{copies:.2f}", f"<= {most}", copies <= most)


def main(_):
    # This process leaves the device alone: a TPU serves one process at a time.
    table = Table(marks_misses=not SMALL.value)
    platform, device = processes.call("accelerator.describe_device")
    table.row(device, "Result", "Target")
    work = {"small": small_models, "stall": stall, "resume": resume, "memory": peak_memory}
    work = {part: measure for part, measure in work.items() if part in PARTS.value}
    gpt2_parts = [part for part in GPT2_PARTS if part in PARTS.value]
    if gpt2_parts:
        work = {",".join(gpt2_parts): lambda table: gpt2(table, gpt2_parts, platform), **work}
    for name, measure in work.items():
        started = time.perf_counter()
        measure(table)
        print(f"({name} took {time.perf_counter() - started:.0f} s)", flush=True)
    return int(table.has_failed)


if __name__ == "__main__":
    app.run(main)
