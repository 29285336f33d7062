"""Makes a drawn run with jaxloop, as a user would."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from jaxloop import models, partition
from tests.differential import task, zoo

EPOCHS = 9
PARTITIONERS = {
    "one device": lambda: None,
    "data": lambda: partition.DataParallelPartitioner(partition.make_mesh(data=2, devices=jax.devices()[:2])),
    "fsdp": lambda: partition.FSDPPartitioner(partition.make_mesh(data=4, devices=jax.devices()[:4])),
    "explicit data": lambda: partition.DataParallelPartitioner(
        jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), explicit=True
    ),
    "explicit fsdp": lambda: partition.FSDPPartitioner(
        jax.make_mesh((4,), ("data",), devices=jax.devices()[:4]), explicit=True
    ),
    "model": lambda: partition.SPMDPartitioner(
        partition.make_mesh(data=2, model=2, devices=jax.devices()[:4]),
        rules=[("last/(kernel|weight)$", jax.P("model"))],
    ),
}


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


def make_model(draw):
    kind = zoo.MODELS[draw.model]
    model = kind.make()
    if draw.l2:
        model = models.L2Regularized(model, task.L2_SCALE)
    if draw.lora:
        model = models.LoRA(model, 2, "kernel|weight|embedding", batch_axes=int(kind.is_stacked))
    if draw.frozen:
        model = models.Frozen(model, kind.first_layer)
    if draw.precision:
        model = models.MixedPrecision(model, jnp.dtype(draw.precision))
    return model


def make_step(draw, model):
    class Step(jl.Step):
        def preprocess_batch(self, batch):
            return task.prepared(task.rows_of(batch), draw.skip)

    is_explicit = draw.partitioner.startswith("explicit")  # Most of the models have no types for split rows.

    def loss_fn(model, batch, ctx):
        x, mask = batch["x"], batch["mask"]
        y, aux = zoo.MODELS[draw.model].forward(model, jax.reshard(x, jax.P()) if is_explicit else x, ctx)
        errors = task.errors(y, x)
        if draw.mask == "Mean":
            loss = jl.metrics.Mean(errors, mask)
            ctx.add_loss("aux", jnp.float32(task.AUX_SCALE * aux))
        elif draw.mask == "ratio":
            loss = (errors * mask).sum() / mask.sum() + task.AUX_SCALE * aux
        else:
            loss = errors + task.AUX_SCALE * aux
        return loss, {"rows": jl.metrics.Sum(np.ones(len(x), int))}

    step = Step(
        zoo.KEY,
        model,
        task.optimizer(draw.optimizer, draw.sweep),
        PARTITIONERS[draw.partitioner](),
        train=True,
        loss_fn=loss_fn,
        microbatches=draw.microbatches,
        skip_nonfinite=draw.skip,
        gradient_fn=task.sharpness_aware if draw.gradient_fn else None,
        ema_decay=task.EMA_DECAYS[draw.ema],
    )
    if not draw.sweep:
        return step
    batch_axis = 0 if draw.rollouts else None  # Each member makes its own rollouts.
    return jl.VmapStep(step, len(task.STEP_SIZES), hyperparams={"step_size": task.STEP_SIZES}, batch_axis=batch_axis)


def make_loader(draw, loaders):
    size = task.ramp if draw.ramp else draw.batch_size
    if not draw.mix:
        return loaders[draw.loader](size)
    near = jl.data.ArrayLoader(zoo.ROWS, size, repeat=True)
    far = jl.data.ArrayLoader(0.5 - zoo.ROWS, size, shuffle=True, repeat=True)
    if draw.prefetch and draw.mix == "adaptive":  # The mix itself cannot be read ahead of its weights.
        near, far = jl.data.prefetch(near), jl.data.prefetch(far)
    return jl.data.mix({"near": near, "far": far}, task.mix_weights if draw.mix == "scheduled" else task.mix_weights(1))


class Run:
    def __init__(self, draw, loaders, directory):
        self.draw = draw
        self.loaders = loaders
        self.directory = directory
        self.model = make_model(draw)
        self.step = make_step(draw, self.model)
        self.first_state = None

    def initialize(self):
        example = zoo.ROWS[:8]
        if self.draw.sweep and self.draw.rollouts:
            example = np.stack([example] * self.step.size)
        state = self.step.initialize_model(example)
        if self.draw.precision == "float16":  # The first scale would overflow, in steps that only jaxloop knows.
            scale = dict(state.extras["loss_scale"])
            scale["scale"] = scale["scale"] * 0 + task.LOSS_SCALE  # This keeps its shape and its devices.
            state = state.replace(extras={**state.extras, "loss_scale": scale})
        if not isinstance(state.step, jax.core.Tracer):
            self.first_state = on_host(state.replace(opt_state=None))
        return state

    def members(self, state):
        state = on_host(state)
        return [self.step.member(state, i) for i in range(self.step.size)] if self.draw.sweep else [state]

    def weights(self, member):
        return jax.tree.leaves(models.as_model(self.model).merge_params(member.params))

    def finish(self):
        """Returns the last state, after the interruption and a second launch."""
        if self.draw.interruption == "limit":
            self.launch(self.draw.cut)
        elif self.draw.interruption:
            with pytest.raises((Crash, jl.errors.Preempted)):
                self.launch(self.draw.steps, [Interrupt(self.draw)])
        return self.launch(self.draw.steps)

    def launch(self, steps, actions=()):
        draw = self.draw
        loader = make_loader(draw, self.loaders)

        def reweigh(state, outputs):
            if outputs.step % draw.loop_steps == 0:  # A limit may end a loop anywhere.
                loader.set_weights(task.mix_weights(outputs.step))

        actions = [jl.SummaryAction(jl.writers.JsonlWriter(self.directory), draw.log_interval), *actions]
        if draw.mix == "adaptive":
            actions.append(reweigh)
        loop = jl.TrainLoop(self.step, end_actions=actions, steps_per_call=draw.steps_per_call, donate=draw.donate)
        spec = jl.CheckpointSpec(self.directory / "checkpoints", interval=10**6) if draw.interruption else None
        data = jl.data.prefetch(loader) if draw.prefetch and draw.mix != "adaptive" else loader
        epochs = None if draw.mix else EPOCHS
        if draw.rollouts:
            return self.on_rollouts(loop, jl.data.Stream(data, epochs=epochs), spec, steps)
        state = self.initialize if draw.from_function else self.initialize()
        return jl.OuterLoop(loop, [], spec)(state, data, steps, draw.loop_steps, train_epochs=epochs)[0]

    def on_rollouts(self, loop, prompts, spec, steps):
        savers = [jl.Checkpointer(spec)] if spec else []
        run = jl.RunContext([loop], prompts, limits={"steps": steps}, monitors=[*savers, jl.SignalHandler()])
        state = self.initialize()
        if savers and (snapshot := savers[0].load(like=state)):
            state = run.restore(snapshot)
        with run.running(state):
            while not run.stop_reason:
                x = task.rows_of(next(prompts))
                rollouts = [task.rollout(self.weights(member), x) for member in self.members(state)]
                batch = np.stack(rollouts) if self.draw.sweep else rollouts[0]
                state, _ = loop(state, [batch] * self.draw.loop_steps)
                run.commit(state)
        return state


def on_host(state):
    """Copies, since a view would keep the loop from donating."""
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np.array(leaf), state)
