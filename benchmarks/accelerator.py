"""Checks results, memory and speed on this machine's first device, and prints one table.

python benchmarks/accelerator.py [--small]

It exits with 1 if a result is wrong. A figure that misses its target is only marked.
"""

import dataclasses
import itertools
import statistics
import tempfile
import time

import contenders
import jax
import jax.numpy as jnp
import memory
import numpy as np
import processes
import timing
from absl import app, flags
from workloads import GPT, MLP, WORKLOADS, TextWorkload, loss_fn

import jaxloop as jl

SMALL = flags.DEFINE_bool("small", False, "Sizes for a CPU, which show that the script works and nothing more.")
LEAST_SPEED_UP = 0.9
MOST_COPIES = {
    "default": 1.3,
    "default, while saving": 1.5,
    "default, after a resume": 1.3,
    "function": 0.3,
    "function, while saving": 0.5,
    "function, after a resume": 0.3,
}


def workloads(small):
    if small:
        return [
            dataclasses.replace(WORKLOADS["mlp"], steps=200),
            TextWorkload("GPT of one layer", GPT(65, 16, 1, 2, jnp.bfloat16), (8,), 4, steps=20, loop_steps=10),
        ]
    small_gpt = GPT(65, 384, 6, 6, jnp.bfloat16)
    gpt2 = GPT(50_304, 768, 12, 12, jnp.bfloat16)
    return [
        WORKLOADS["mlp"],
        dataclasses.replace(WORKLOADS["wide"], steps=2000),
        dataclasses.replace(WORKLOADS["cnn"], steps=2000),
        dataclasses.replace(WORKLOADS["large"], steps=500),
        TextWorkload("GPT of 11M, 64 x 256 tokens", small_gpt, (256,), 64, steps=100, loop_steps=50),
        TextWorkload("GPT of 124M, 8 x 1,024 tokens", gpt2, (1024,), 8, steps=40, loop_steps=20),
    ]


def describe_device():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


def metrics_are_exact():
    """Evaluates batches of which the last is short, and compares with NumPy on the same logits."""
    workload = WORKLOADS["mlp"]
    batches = workload.batches()
    batches[-1] = {name: x[:5] for name, x in batches[-1].items()}

    def with_logits(model, batch, ctx):
        loss, metrics = loss_fn(model, batch)
        return loss, {**metrics, "logits": jl.metrics.Collect(model(batch["x"]))}

    step = jl.Step(jax.random.key(0), workload.model, loss_fn=with_logits)
    _, outputs = jl.EvalLoop(step)(step.initialize_model(batches[0]), batches)
    logits = outputs.concatenate("logits").astype(np.float64)
    labels = np.concatenate([batch["y"] for batch in batches])
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(labels)), labels]
    summary = outputs.summary()
    expected = [losses.mean(), np.mean(logits.argmax(-1) == labels)]
    return bool(np.allclose([summary["loss"], summary["accuracy"]], expected, rtol=1e-6))


def resume_is_bit_equal(width):
    """Compares a run that is resumed in mid-loop with unbroken ones, under each setting of `donate`."""
    workload = dataclasses.replace(WORKLOADS["mlp"], model=MLP((width,) * 2))
    arrays = jax.tree.map(lambda *rows: np.concatenate(rows), *workload.batches())
    step = jl.Step(jax.random.key(0), workload.model, contenders.OPTIMIZER, train=True, loss_fn=loss_fn)

    def fit(total_steps, directory=None, donate="auto"):
        data = jl.data.ArrayLoader(arrays, workload.batch_size, shuffle=True, repeat=True)
        outer_loop = jl.OuterLoop(jl.TrainLoop(step, donate=donate), None, directory and jl.CheckpointSpec(directory))
        state, _ = outer_loop(step.initialize_model(workload.batches(1)[0]), data, total_steps, 25)
        return jax.tree.leaves((state.params, state.opt_state))

    with tempfile.TemporaryDirectory() as directory:
        fit(37, directory)
        resumed = fit(75, directory)
    return all(all(map(np.array_equal, resumed, fit(75, donate=donate))) for donate in ("auto", True, False))


def correctness(small):
    rows = [("Metrics equal NumPy's", metrics_are_exact())]
    for size, width in [("small", 32)] if small else [("small", 32), ("medium", 1024), ("large", 4096)]:
        rows.append((f"Resume of a {size} state is bit-equal, for each `donate`", resume_is_bit_equal(width)))
    return describe_device(), rows


def speed(small):
    """Returns each workload's title, jaxloop's seconds for a step, and its speed-up over the hand loop."""
    rows = []
    for workload in workloads(small):
        batches = workload.batches()
        loops = {"hand": contenders.by_hand(workload, batches), "jaxloop": contenders.with_jaxloop(workload, batches)}
        timing.check_that_they_train(loops)
        times = timing.seconds_in_turns(loops, rounds=1 if small else 5)
        speed_up = statistics.median(np.divide(times["hand"], times["jaxloop"]))
        rows.append((workload.title, statistics.median(times["jaxloop"]) / workload.steps, speed_up))
    return rows


def print_row(title, figure, target="", is_met=True):
    print(f"{title:<60}{figure:>22}{target:>14}  {'' if is_met else 'MISSED'}".rstrip(), flush=True)


def main(_):
    # This process leaves the device alone: a TPU serves one process at a time.
    started = time.perf_counter()
    small = SMALL.value
    device, checks = processes.call("accelerator.correctness", small, xla_flags="--xla_gpu_deterministic_ops=true")
    print_row(device, "Result", "Target")
    for title, holds in checks:
        print_row(title, "yes" if holds else "no", "yes", holds)
    for title, seconds, speed_up in processes.call("accelerator.speed", small):
        figure = f"{seconds * 1e6:,.0f} us, {speed_up:.2f}x"
        print_row(f"Speed: {title}", figure, f">= {LEAST_SPEED_UP}x", small or speed_up >= LEAST_SPEED_UP)
    cases = itertools.islice(memory.copies(800), 1) if small else memory.copies(1024, ["default", "function"])
    for title, copies in cases:
        most = MOST_COPIES[title]
        print_row(f"Further copies of the state: {title}", f"{copies:.2f}", f"<= {most}", small or copies <= most)
    print(f"This took {time.perf_counter() - started:.0f} s.")
    return 0 if all(holds for _, holds in checks) else 1


if __name__ == "__main__":
    app.run(main)
