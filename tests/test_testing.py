import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from jaxloop.testing import check_partitioner
from tests import parts


class Plain(jl.Partitioner):
    """The three methods, as a user would first write them."""

    mesh = property(lambda self: jl.partition.make_mesh())

    def shard_init_fn(self, init_fn):
        return jax.jit(init_fn, out_shardings=NamedSharding(self.mesh, P()))

    def shard_batch(self, batch):
        return jax.device_put(batch, NamedSharding(self.mesh, P("data")))

    def partition(self, fn, **options):
        whole = NamedSharding(self.mesh, P())
        return jax.jit(fn, in_shardings=(whole, NamedSharding(self.mesh, P("data"))), out_shardings=whole, **options)


class Drops(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: x[: len(x) // 8 * 8], batch))


class Pads(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: np.pad(x, ((0, -len(x) % 8), (0, 0))), batch))


class Reverses(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: x[::-1], batch))


class ForgetsToAverage(Plain):
    def partition(self, fn, **options):
        return jax.jit(jax.shard_map(fn, mesh=self.mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False))


class Donates(Plain):
    def partition(self, fn, **options):
        return super().partition(fn, donate_argnums=0)


class StaysOnOne(Plain):
    def shard_init_fn(self, init_fn):
        return lambda batch: jax.device_put(jax.jit(init_fn)(batch), jax.devices()[0])


class Narrows(Plain):
    def shard_init_fn(self, init_fn):
        return super().shard_init_fn(lambda batch: jax.tree.map(lambda x: x.astype("float16"), init_fn(batch)))


def test_sound_partitioners_pass():
    assert check_partitioner(Plain()) is None
    spmd = jl.SPMDPartitioner(jl.partition.make_mesh(data=4, model=2), "data", [("Dense_1/kernel", P("model"))])
    assert check_partitioner(spmd, model=parts.LinenNet(), loss_fn=parts.linen_loss, batch=parts.arrays()) is None


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Drops, "training. outputs/loss is off"),
        (Pads, "training. outputs/loss is off"),
        (Reverses, "evaluating. outputs/errors is off"),
        (ForgetsToAverage, "training. outputs/loss is off"),
        (Donates, "training.* deleted"),
        (StaysOnOne, "initialising. state/step is on 1 of the mesh's 8"),
        (Narrows, r"initialising.* state/step went from int32\[\] to float16"),
    ],
)
def test_broken_partitioners_are_caught(broken, message):
    with pytest.raises(AssertionError, match=message):
        check_partitioner(broken())


# Resumes.


def fit_with(make_data=lambda: parts.loader(48, shuffle=True, repeat=True), loop=jl.TrainLoop, saves=True):
    def fit(directory, total_steps):
        step = jl.FunctionStep(lambda total, batch: (total / 2 + batch["x"].sum(), None))
        spec = jl.CheckpointSpec(directory) if saves else None
        return jl.OuterLoop(loop(step), [], spec)(0.0, make_data(), total_steps, 1)[0]

    return fit


class Forgetful(jl.TrainLoop):
    seen = 0

    def end(self, state, outputs):
        self.seen += 1
        return state + self.seen, outputs


def test_check_resume():
    jl.testing.check_resume(fit_with())
    broken = {
        "even without a restart": fit_with(lambda: [{"x": np.random.default_rng().normal(size=2)}] * 20),
        "resuming from step 1. state is off": fit_with(loop=Forgetful),
        "did not go on": lambda directory, total_steps: fit_with()(directory / f"run{total_steps}", total_steps),
        "left no checkpoint": fit_with(saves=False),
    }
    for message, fit in broken.items():
        with pytest.raises(AssertionError, match=message):
            jl.testing.check_resume(fit)


# Models.


class Gain(jl.models.Model):
    def init(self, ctx, use):
        return jl.models.Variables(jax.numpy.float32(2), {}, {})

    def apply(self, variables, ctx, use):
        return use(lambda x: variables.params * x, ctx), variables

    def bind(self, variables):
        return lambda x: variables.params * x


class Unseeded(Gain):
    def init(self, ctx, use):
        return jl.models.Variables(jax.numpy.float32(np.random.default_rng().normal()), {}, {})


class IgnoresWeights(Gain):
    def apply(self, variables, ctx, use):
        return use(lambda x: 2 * x, ctx), variables


class CountsInPython(Gain):
    calls = 0

    def apply(self, variables, ctx, use):
        self.calls += 1
        return use(lambda x: variables.params * x + self.calls, ctx), variables


class BindsFirstWeights(Gain):
    def bind(self, variables):
        return lambda x: 2 * x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Unseeded, "same key"),
        (IgnoresWeights, "No parameter"),
        (CountsInPython, "resuming"),
        (BindsFirstWeights, "binding"),
    ],
)
def test_check_model_catches(model, message):
    with pytest.raises(AssertionError, match=message):
        jl.testing.check_model(model(), lambda model, x, ctx: (model(x) - 1) ** 2, np.arange(4.0))


def test_check_model_passes_sound_ones():
    jl.testing.check_model(Gain(), lambda model, x, ctx: (model(x) - 1) ** 2, np.arange(4.0))
    jl.testing.check_model(jl.models.LoRA(parts.LinenNet(), 2, "kernel"), parts.linen_loss, parts.arrays(8))
    for library in ("nnx", "equinox"):
        make, loss_fn = parts.LIBRARIES[library]
        jl.testing.check_model(jl.models.Lazy(make), loss_fn, parts.arrays(8))


# Metrics.


class Average(jl.metrics.Metric):
    def __init__(self, values):
        self.total = values.sum()
        self.count = len(values)

    def merge(self, other):
        return self.from_fields(total=self.total + other.total, count=self.count + other.count)

    def compute(self):
        return self.total / self.count


class MeanOfMeans(Average):
    def __init__(self, values):
        self.total = values.mean()
        self.count = 1


class MergesInPlace(Average):
    def merge(self, other):
        vars(self).update(vars(super().merge(other)))
        return self


class NeedsValues(Average):
    def __init__(self, values):
        super().__init__(np.asarray(values))


def test_check_metric():
    values = np.arange(9.0) ** 2
    for sound in (Average, jl.metrics.Sum, jl.metrics.Min):
        jl.testing.check_metric(sound, values)
    for broken, message in {MeanOfMeans: "unequal size", MergesInPlace: "in place", NeedsValues: "compiled"}.items():
        with pytest.raises(AssertionError, match=message):
            jl.testing.check_metric(broken, values)
