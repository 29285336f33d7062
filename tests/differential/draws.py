"""Draws a run from a seed, makes it with jaxloop and with the plain loop, and compares all that they leave."""

import dataclasses
import os
import random
import re
import signal

import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop import models, partition
from tests import parts
from tests.differential import plain, zoo

EPOCHS = 9
PARTITIONERS = {
    "one device": lambda: None,
    "data": lambda: partition.DataParallelPartitioner(partition.make_mesh(data=2, devices=jax.devices()[:2])),
    "fsdp": lambda: partition.FSDPPartitioner(partition.make_mesh(data=4, devices=jax.devices()[:4])),
    "model": lambda: partition.SPMDPartitioner(
        partition.make_mesh(data=2, model=2, devices=jax.devices()[:4]),
        rules=[("last/(kernel|weight)$", jax.P("model"))],
    ),
}
# What a correct program is told, about its restarts and its speed.
NOTICES = re.compile("Resuming from|Interrupted at|fast-forwarded|back to step|compiled again")


@dataclasses.dataclass(frozen=True)
class Draw:
    model: str
    optimizer: str
    loader: str
    partitioner: str
    adapter: str | None
    l2: bool
    precision: bool
    ema: bool
    microbatches: int
    batch_size: int
    prefetch: bool
    steps: int
    loop_steps: int
    log_interval: int
    steps_per_call: int | str
    donate: bool | str
    from_function: bool
    interruption: str | None
    cut: int

    @classmethod
    def of(cls, seed, loaders):
        choose = random.Random(seed).choice
        name = choose(list(zoo.MODELS))
        model = zoo.MODELS[name]
        precision = choose([False] * 5 + [True])
        is_linear = precision or model.is_narrow or model.is_complex
        optimizers = list(zoo.LINEAR_OPTIMIZERS if is_linear else zoo.OPTIMIZERS)
        steps = choose(range(4, 20))
        return cls(
            model=name,
            optimizer=choose(optimizers),
            loader=choose(list(loaders)),
            partitioner=choose(["one device", *PARTITIONERS]),
            adapter=choose([None, None, "frozen", "lora"]),
            l2=choose([False, False, True]),
            precision=precision,
            ema=choose([False, True]),
            microbatches=1 if model.has_state else choose([1, 1, 2]),
            batch_size=choose([8, 12, 12]),
            prefetch=choose([False, False, True]),
            steps=steps,
            loop_steps=choose([1, 3, 4, 7, 50]),
            log_interval=choose([1, 2, 3]),
            steps_per_call=choose(["auto", "auto", 1, 2]),
            donate=choose(["auto", True, False]),
            from_function=choose([False, True]),
            interruption=choose([None, "limit", "signal", "error"]),
            cut=choose(range(1, steps)),
        )


class Crash(Exception):
    pass


class Interrupt(jl.Action):
    def __init__(self, draw):
        super().__init__(10**6)
        self.draw = draw

    def on_run_begin(self, run):
        run.call_at(self.draw.cut, self.interrupt)

    def interrupt(self):
        if self.draw.interruption == "error":
            raise Crash
        os.kill(os.getpid(), signal.SIGTERM)

    def __call__(self, state, outputs):
        pass


class Step(jl.Step):
    def preprocess_batch(self, batch):
        return np.asarray(batch["x"] if isinstance(batch, dict) else batch, np.float32)


def make_step(draw):
    kind = zoo.MODELS[draw.model]
    model = kind.make()
    if draw.l2:
        model = models.L2Regularized(model, plain.L2_SCALE)
    if draw.adapter == "frozen":
        model = models.Frozen(model, kind.first_layer)
    if draw.adapter == "lora":
        model = models.LoRA(model, 2, "kernel|weight|embedding", batch_axes=int(kind.is_stacked))
    if draw.precision:
        model = models.MixedPrecision(model)

    def loss_fn(model, x, ctx):
        y, aux = kind.forward(model, x, ctx)
        return plain.row_losses(y, aux, x), {"rows": jl.metrics.Sum(np.ones(len(x), int))}

    return Step(
        zoo.KEY,
        model,
        zoo.OPTIMIZERS[draw.optimizer],
        PARTITIONERS[draw.partitioner](),
        train=True,
        loss_fn=loss_fn,
        microbatches=draw.microbatches,
        ema_decay=plain.EMA_DECAY if draw.ema else None,
    )


def launch(draw, step, loader, directory, steps, actions=()):
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory), draw.log_interval)
    loop = jl.TrainLoop(step, end_actions=[log, *actions], steps_per_call=draw.steps_per_call, donate=draw.donate)
    spec = jl.CheckpointSpec(directory / "checkpoints", interval=10**6) if draw.interruption else None

    def initialize():
        return step.initialize_model(zoo.ROWS[:8])

    data = jl.data.prefetch(loader) if draw.prefetch else loader
    state = initialize if draw.from_function else initialize()
    return jl.OuterLoop(loop, [], spec)(state, data, steps, draw.loop_steps, train_epochs=EPOCHS)[0]


def first_factors(params):
    nodes = jax.tree.leaves(jax.device_get(params), lambda node: hasattr(node, "lora_a"))
    return {i: (node.lora_a, node.lora_b) for i, node in enumerate(nodes) if hasattr(node, "lora_a")}


def assert_close(found, expected, tolerance, what):
    for one, other in zip(parts.host(found), parts.host(expected), strict=True):
        one, other = one.astype(np.complex128), other.astype(np.complex128)
        scale = max(1, abs(other[np.isfinite(other)]).max(initial=0))
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale, err_msg=what)


def compare(seed, loaders, directory, said):
    draw = Draw.of(seed, loaders)
    print(draw)
    kind = zoo.MODELS[draw.model]
    step = make_step(draw)

    def new_loader():
        return loaders[draw.loader](draw.batch_size)

    if draw.interruption == "limit":
        launch(draw, step, new_loader(), directory, draw.cut)
    elif draw.interruption:
        with pytest.raises((Crash, jl.errors.Preempted)):
            launch(draw, step, new_loader(), directory, draw.steps, [Interrupt(draw)])
    state = launch(draw, step, new_loader(), directory, draw.steps)
    expected = plain.train(
        kind,
        zoo.OPTIMIZERS[draw.optimizer],
        new_loader(),
        draw.steps,
        frozen=kind.first_layer if draw.adapter == "frozen" else None,
        factors=first_factors(step.initialize_model(zoo.ROWS[:8]).params) if draw.adapter == "lora" else None,
        l2=draw.l2,
        precision=draw.precision,
    )

    tolerance = 5e-2 if draw.precision or kind.is_narrow else 2e-4
    assert_close(models.as_model(step.model).merge_params(state.params), expected.weights, tolerance, "weights")
    assert_close(state.opt_state, expected.opt_state, tolerance, "optimizer")
    assert_close(variables_of(state), by_shape(expected.variables), tolerance, "variables")
    if draw.ema:
        assert_close(state.extras["ema"], expected.ema, tolerance, "average")
    check_log(draw, parts.read_log(directory), expected, tolerance)
    assert [message for message in said() if not NOTICES.search(message)] == []


def variables_of(state):
    """Leaves out what the plain loop does not carry: sown values, and Equinox's integer arrays."""
    model_state = state.model_state
    if isinstance(model_state, dict):
        model_state = {name: tree for name, tree in model_state.items() if name not in ("losses", "buffers")}
    return by_shape([state.batch_stats, model_state])


def by_shape(tree):
    """The libraries order their collections differently. Within one shape and dtype, the orders agree."""
    return sorted(parts.host(tree), key=lambda leaf: (leaf.shape, leaf.dtype.name))


def check_log(draw, rows, expected, tolerance):
    steps = [row["step"] for row in rows]
    if draw.interruption != "limit":  # A run that ends writes a row, and cuts a loop short.
        period = draw.loop_steps * draw.log_interval
        assert steps == sorted({*range(period, draw.steps, period), draw.steps})
    assert steps[-1] == draw.steps
    for start, row in zip([0, *steps], rows, strict=False):
        sizes = expected.rows[start : row["step"]]
        assert row["train/rows"] == sum(sizes)
        loss = np.average(expected.losses[start : row["step"]], weights=sizes)
        assert row["train/loss"] == pytest.approx(loss, rel=tolerance)
