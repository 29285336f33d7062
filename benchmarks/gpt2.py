"""The loops that train the GPT-2 of examples/nanogpt.py, for `accelerator.py`.

Each is a function that trains afresh for some steps, and returns the time and the mean loss at the end of each loop.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import processes

import jaxloop as jl

HERE = pathlib.Path(__file__).parent
LOOP_STEPS = 10
STEPS = 80
SAVE_STEPS = 50

_spec = importlib.util.spec_from_file_location("nanogpt_example", HERE.parent / "examples/nanogpt.py")
example = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)


def make_model(small, **changes):
    size = dataclasses.replace(example.SIZES["gpt2"], **changes)
    if small:
        return example.GPT(256, dataclasses.replace(size, layers=1, heads=2, width=32, context=16, batch_size=4))
    return example.GPT(example.GPT2_VOCABULARY, size)


def make_rows(model, steps=STEPS):
    """Returns random tokens that are as uneven as those of a text: by Zipf's law, over the whole vocabulary."""
    weights = 1 / (np.arange(model.vocabulary) + 3)
    shape = (steps * model.size.batch_size, model.size.context + 1)
    return np.random.default_rng(0).choice(model.vocabulary, shape, p=weights / weights.sum()).astype(np.int32)


def make_step(model, wrap=None, **options):
    return jl.Step(
        jax.random.key(0),
        wrap(model) if wrap else model,
        example.make_optimizer(model.size, STEPS),
        train=True,
        loss_fn=example.loss_fn,
        count_tokens=lambda batch: batch[:, 1:].size,
        **options,
    )


class Mark(jl.Action):
    """Notes the time and the loss at the end of each loop."""

    keeps_state = False

    def __init__(self):
        super().__init__()
        self.marks = []

    def __call__(self, state, outputs):
        loss = float(outputs.summary()["loss"])
        self.marks.append((time.perf_counter(), loss))


def with_jaxloop(model, rows, saves=False, **options):
    """`OuterLoop` with default settings, a log with statistics, and perhaps checkpoints."""
    step = make_step(model, **options)

    def train(steps):
        mark = Mark()
        with tempfile.TemporaryDirectory() as directory:
            log = jl.SummaryAction(jl.writers.JsonlWriter(directory), stats=True)
            spec = jl.CheckpointSpec(f"{directory}/checkpoints", interval=jl.Every(steps=SAVE_STEPS))
            outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=[mark, log]), None, spec if saves else None)
            data = jl.data.ArrayLoader(rows, model.size.batch_size)
            outer_loop(lambda: step.initialize_model(rows[:1]), data, steps, LOOP_STEPS)
        return mark.marks

    return train


def by_hand(model, rows):
    """Jitted and donating. It reads and logs the loss once a loop, and saves with Orbax in the background."""
    optimizer = example.make_optimizer(model.size, STEPS)

    @jax.jit
    def initialize():
        params = model.init(jax.random.key(0), rows[:1, :-1])["params"]
        return params, optimizer.init(params)

    def objective(params, tokens):
        return example.loss_fn(functools.partial(model.apply, {"params": params}), tokens, None).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, tokens):
        params, opt_state = state
        loss, grads = jax.value_and_grad(objective)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    def train(steps):
        state = initialize()
        marks, losses = [], []
        with tempfile.TemporaryDirectory() as directory, ocp.CheckpointManager(f"{directory}/checkpoints") as manager:
            for count, tokens in enumerate(np.split(rows, STEPS)[:steps], 1):
                state, loss = update(state, tokens)
                losses.append(loss)
                if count % LOOP_STEPS == 0:
                    mean = float(np.mean(jax.device_get(losses)))
                    marks.append((time.perf_counter(), mean))
                    losses = []
                    with open(f"{directory}/log", "a") as log:
                        print(count, mean, file=log)
                if count == min(SAVE_STEPS, steps):
                    manager.save(count, args=ocp.args.StandardSave(state))
        return marks

    return train


@contextlib.contextmanager
def with_torch(model, rows):
    """`torch.compile`, without a log or checkpoints."""
    size = model.size
    rate = example.make_schedule(size, STEPS)
    shape = {name: getattr(size, name) for name in ("layers", "heads", "width", "context")}
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/batches.npy", np.split(rows, STEPS))
        options = {
            "batches": f"{directory}/batches.npy",
            "model": {"vocabulary": model.vocabulary, **shape},
            "rates": rate(np.arange(STEPS)).tolist(),
            "b2": size.b2,
            "loop_steps": LOOP_STEPS,
        }
        command = [sys.executable, HERE / "gpt2_torch.py", json.dumps(options)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def train(steps):
                print(steps, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield train


def compare(small, names, rounds):
    """Runs the named loops in turns.

    Returns:
        For each name, a dict. "typical" has each round's tokens a second in its median loop, and "overall" those from
        the end of the first loop to the start of the last. "losses" are those of the last round's loops, and "peak" is
        the most bytes that JAX had held once this loop and those before it had run.
    """
    model = make_model(small)
    rows = make_rows(model)
    with contextlib.ExitStack() as stack:
        makers = {
            "hand": lambda: by_hand(model, rows),
            "jaxloop": lambda: with_jaxloop(model, rows, saves="hand" in names),
            "mixed": lambda: with_jaxloop(make_model(small, dtype=jnp.float32), rows, wrap=jl.models.MixedPrecision),
            "deterministic": lambda: with_jaxloop(model, rows, deterministic=True),
            "torch": lambda: stack.enter_context(with_torch(model, rows)),
        }
        loops = {name: make() for name, make in makers.items() if name in names}
        results = {}
        # One at a time, since each compiler chooses its kernels by timing them.
        for name, train in loops.items():
            started = time.perf_counter()
            train(2 * LOOP_STEPS)
            results[name] = {"typical": [], "overall": [], "peak": processes.peak_bytes()}
            print(f"GPT-2, {name}: warmed up in {time.perf_counter() - started:.0f} s", file=sys.stderr)
        tokens_in_loop = LOOP_STEPS * model.size.batch_size * model.size.context
        for turn in range(rounds):
            for name in list(loops)[:: -1 if turn % 2 else 1]:
                times, losses = np.transpose(loops[name](STEPS))
                seconds = np.diff(times)[:-1]
                results[name]["typical"].append(tokens_in_loop / np.median(seconds))
                results[name]["overall"].append(tokens_in_loop / np.mean(seconds))
                results[name]["losses"] = losses.tolist()
    return results


def digest_after(small, steps, directory, deterministic):
    """Trains two of GPT-2's layers up to that step, perhaps from a checkpoint, and returns a hash of the state."""
    model = make_model(small, layers=2, batch_size=4)
    rows = make_rows(model, 8)
    step = make_step(model, deterministic=deterministic)
    outer_loop = jl.OuterLoop(jl.TrainLoop(step), None, directory and jl.CheckpointSpec(directory))
    data = jl.data.ArrayLoader(rows, model.size.batch_size, shuffle=True, repeat=True)
    state, _ = outer_loop(lambda: step.initialize_model(rows[:1]), data, steps, 5)
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves((state.params, state.opt_state)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()
