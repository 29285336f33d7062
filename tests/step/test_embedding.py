"""A step inside the user's own transformations, against plain JAX on one device."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from jaxloop import metrics, partition
from tests import parts
from tests.parts import assert_close, assert_same

KEY = jax.random.key(0)
SGD = optax.sgd(0.1)
WEIGHTS = {"w": np.linspace(-1, 1, 8, dtype=np.float32), "b": np.float32(0.5)}
SHARDS = 4


def rows(count=12):
    """The shards have unequal masks, and the first has no row that counts."""
    rng = np.random.default_rng(0)
    mask = rng.random(count) < 0.7
    mask[: count // SHARDS] = False
    x = rng.normal(size=(count, 8)).astype(np.float32)
    return {"x": x, "y": x[:, 0] + 1, "mask": mask.astype(np.float32)}


def errors(weights, batch):
    return (batch["x"] @ weights["w"] + weights["b"] - batch["y"]) ** 2


def masked_mean(weights, batch):
    return (errors(weights, batch) * batch["mask"]).sum() / batch["mask"].sum()


def step_of(loss_fn, optimizer=SGD, model=WEIGHTS, **options):
    return jl.Step(KEY, model, optimizer, train=optimizer is not None, loss_fn=loss_fn, **options)


def descended(objective, batch, weights=WEIGHTS):
    value, grads = jax.jit(jax.value_and_grad(objective))(weights, batch)
    return value, jax.tree.map(lambda weight, grad: weight - 0.1 * grad, weights, grads)


def mesh_of(**sizes):
    sizes = sizes or {"data": SHARDS}
    return partition.make_mesh(devices=jax.devices()[: np.prod(list(sizes.values()))], **sizes)


def in_shard_map(fn, state, batch, mesh=None, spec=P("data")):  # noqa: B008
    """JAX itself checks that the results are replicated."""
    return jax.jit(jax.shard_map(fn, mesh=mesh or mesh_of(), in_specs=(P(), spec), out_specs=P()))(state, batch)


def of_any_replica(results):
    first = jax.tree.map(lambda leaf: leaf[0], results)
    for index in range(1, SHARDS):
        assert_same(jax.tree.map(lambda leaf: leaf[index], results), first)  # noqa: B023
    return first


def in_unchecked_shard_map(fn, state, batch):
    def stacked(state, batch):
        return jax.tree.map(lambda leaf: leaf[None], fn(state, batch))

    mapped = jax.shard_map(stacked, mesh=mesh_of(), in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False)
    return of_any_replica(jax.jit(mapped)(state, batch))


def cut(batch):
    return jax.tree.map(lambda leaf: leaf.reshape(SHARDS, -1, *leaf.shape[1:]), batch)


def in_pmap(fn, state, batch):
    return of_any_replica(jax.pmap(fn, "data", in_axes=(None, 0))(state, cut(batch)))


def in_vmap(fn, state, batch):
    return of_any_replica(jax.jit(jax.vmap(fn, in_axes=(None, 0), axis_name="data"))(state, cut(batch)))


EVERY_MAP = pytest.mark.parametrize("mapped", [in_shard_map, in_unchecked_shard_map, in_pmap, in_vmap])


class Count(metrics.Metric):
    def __init__(self, values):
        self.count = (values > 1).sum()

    def merge(self, other):
        return self.from_fields(count=self.count + other.count)

    def compute(self):
        return self.count


def with_metrics(weights, batch, ctx):
    each = errors(weights, batch)
    ctx.add_loss("decay", 0.3 * (weights["w"] ** 2).sum())
    return metrics.Mean(each, batch["mask"]), {
        "mean": each,
        "rms": jnp.sqrt(each.mean()),
        "sum": metrics.Sum(batch["mask"] > 0),
        "max": metrics.Max(each, batch["mask"]),
        "std": metrics.Std(each),
        "count": Count(each),
        "all": metrics.Collect(each),
    }


def assert_metrics_of_whole_batch(outputs, batch):
    each, mask = errors(WEIGHTS, batch), batch["mask"] > 0
    expected = {
        "loss": each[mask].mean(),
        "decay": 0.3 * (WEIGHTS["w"] ** 2).sum(),
        "mean": each.mean(),
        "rms": np.sqrt(each.mean()),
        "sum": mask.sum(),
        "max": each[mask].max(),
        "std": each.std(),
        "count": (each > 1).sum(),
        "all": each,
    }
    found = {name: outputs[name].compute() if metrics.is_metric(outputs[name]) else outputs[name] for name in expected}
    assert_close(found, expected)


@pytest.mark.parametrize("microbatches", [1, 2])
@EVERY_MAP
def test_replicas_make_the_update_of_the_whole_batch(mapped, microbatches):
    batch = rows()
    step = step_of(with_metrics, axis_name="data", microbatches=microbatches, ema_decay=0.75, log_norms=True)
    state, outputs = mapped(step.run, step.initialize_model(batch), batch)
    _, weights = descended(lambda weights, batch: masked_mean(weights, batch) + 0.3 * (weights["w"] ** 2).sum(), batch)
    change = jax.tree.map(jnp.subtract, weights, WEIGHTS)
    assert_close(state.params, weights)
    assert_close(state.extras["ema"], optax.tree.add_scale(WEIGHTS, 0.25, change))
    assert_close(outputs["grad_norm"], 10 * optax.tree.norm(change))
    assert_metrics_of_whole_batch(outputs, batch)


@EVERY_MAP
def test_replicas_evaluate_the_whole_batch(mapped):
    step = step_of(with_metrics, None, axis_name="data")
    assert_metrics_of_whole_batch(mapped(step.run, step.initialize_model(rows()), rows())[1], rows())


LOSSES = {
    "ratio": masked_mean,
    "sum": lambda weights, batch: errors(weights, batch).sum() + (weights["w"] ** 2).sum(),
    "root": lambda weights, batch: jnp.sqrt(masked_mean(weights, batch)),
    "max": lambda weights, batch: errors(weights, batch).max(),
    "normalised": lambda weights, batch: (errors(weights, batch) * (batch["mask"] / batch["mask"].sum())).sum(),
}


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("mapped", [in_shard_map, in_vmap])
@pytest.mark.parametrize("name", LOSSES)
def test_a_scalar_loss_is_that_of_the_whole_batch(name, mapped, count):
    batch = rows(count)
    step = step_of(lambda weights, batch, ctx: LOSSES[name](weights, batch), axis_name="data")
    state, outputs = mapped(step.run, step.initialize_model(batch), batch)
    assert_close((outputs["loss"], state.params), descended(LOSSES[name], batch))


@pytest.mark.parametrize("sizes", [{"a": 2, "b": 2}, {"a": 1, "b": 1}])
def test_several_axes(sizes):
    step = step_of(with_metrics, axis_name=["a", "b"])
    _, outputs = in_shard_map(step.run, step.initialize_model(rows()), rows(), mesh_of(**sizes), P(("a", "b")))
    assert_metrics_of_whole_batch(outputs, rows())


def test_an_array_that_the_replicas_share_has_no_rows():
    def loss(weights, batch):
        return masked_mean(weights, {**batch, "x": batch["x"] * batch["scale"]})

    batch = {**rows(), "scale": np.arange(8, dtype=np.float32) / 8}
    step = step_of(lambda weights, batch, ctx: loss(weights, batch), axis_name="data")
    spec = {**dict.fromkeys(rows(), P("data")), "scale": P()}
    assert_close(in_shard_map(step, step.initialize_model(batch), batch, spec=spec)[0].params, descended(loss, batch)[1])


def test_a_penalty_counts_once():
    model = jl.models.Regularized(WEIGHTS, lambda weight: (weight**2).sum(), where="w")
    step = step_of(lambda weights, batch, ctx: metrics.Sum(errors(weights, batch)), model=model, axis_name="data")
    state, outputs = in_shard_map(step.run, step.initialize_model(rows()), rows())
    assert_close((outputs["loss"].total + outputs["penalty"], state.params), descended(LOSSES["sum"], rows()))


def test_a_line_search_sees_the_whole_batch():
    def loss_fn(weights, batch, ctx):
        return masked_mean(weights, batch)

    step, plain = step_of(loss_fn, optax.lbfgs(), axis_name="data"), step_of(loss_fn, optax.lbfgs())
    state = step.initialize_model(rows())
    assert_close(in_shard_map(step.run, state, rows())[0].params, plain(state, rows())[0].params)


@EVERY_MAP
def test_each_microbatch_of_each_replica_has_its_own_key(mapped):
    def loss_fn(weights, batch, ctx):
        return errors(weights, batch), {"noise": metrics.Collect(jax.random.normal(ctx.key, batch["y"].shape))}

    step = step_of(loss_fn, axis_name="data", microbatches=2)
    _, outputs = mapped(step.run, step.initialize_model(rows()), rows(16))
    assert len(set(outputs["noise"].values.tolist())) == 16


@pytest.mark.parametrize("mapped", [in_shard_map, in_pmap])
@pytest.mark.parametrize("library", parts.LIBRARIES)
def test_models_with_dropout_and_statistics(library, mapped):
    """One device gives the same with a microbatch for each shard, but for the statistics that it carries along."""
    batch = parts.arrays(16)
    step, _, state = parts.build(library, optimizer=SGD, axis_name="data")
    new, outputs = mapped(step.run, state, batch)
    whole, _ = parts.build(library, optimizer=SGD)[0](state, batch)
    if library in ("linen", "nnx"):
        by_parts, expected = parts.build(library, optimizer=SGD, microbatches=SHARDS)[0](state, batch)
        assert_close((new.params, outputs), (by_parts.params, expected))
    if library != "equinox":  # Its variance is taken about each shard's own mean.
        assert_close((new.batch_stats, new.model_state), (whole.batch_stats, whole.model_state))
    else:
        assert_close(jax.tree.leaves(new.model_state)[0], jax.tree.leaves(whole.model_state)[0])


class Normalised(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.tanh(nn.BatchNorm(False, momentum=0.5, axis_name=self.axis_name)(nn.Dense(3)(x)))
        return nn.Dense(1)(x)[:, 0]


@EVERY_MAP
def test_a_batch_norm_over_the_axis_gives_what_one_device_does(mapped):
    def loss_fn(model, batch, ctx):
        return metrics.Mean((model(batch["x"]) - batch["y"]) ** 2, batch["mask"])

    step = step_of(loss_fn, model=Normalised("data"), axis_name="data")
    state = step.initialize_model(rows())
    assert_close(mapped(step.run, state, rows()), step_of(loss_fn, model=Normalised())(state, rows()))


@pytest.mark.parametrize("optimizer", [SGD, None])
@pytest.mark.parametrize("mapped", [in_shard_map, in_vmap])
def test_the_models_state_is_that_of_the_whole_batch(mapped, optimizer):
    def updated(old, each, mask):
        return {
            "calls": old["calls"] + 1,
            "rows": old["rows"] + len(each),
            "large": old["large"] + (each > 1).sum(),
            "most": jnp.maximum(old["most"], each.max()),
            "mean": 0.5 * old["mean"] + 0.5 * (each * mask).sum() / mask.sum(),
        }

    def loss_fn(weights, batch, ctx):
        ctx.update(updated(ctx.model_state, errors(weights, batch), batch["mask"]))
        return errors(weights, batch)

    batch = rows()
    first = {"calls": 3, "rows": 5, "large": 7, "most": np.float32(0), "mean": np.float32(1)}
    step = step_of(loss_fn, optimizer, axis_name="data", microbatches=2)
    state, _ = mapped(step.run, step.initialize_model(batch, model_state=first), batch)
    assert_close(state.model_state, updated(first, errors(WEIGHTS, batch), batch["mask"]))


@EVERY_MAP
def test_one_bad_shard_makes_all_skip(mapped):
    batch = rows()
    batch["x"][-1] = np.inf
    model = jl.models.MixedPrecision(WEIGHTS, jnp.float16)
    step = step_of(lambda weights, batch, ctx: errors(weights, batch), model=model, axis_name="data")
    before = step.initialize_model(batch)
    state, outputs = mapped(step.run, before, batch)
    assert_same(state.params, before.params)
    assert (outputs["skipped"], state.step, state.extras["loss_scale"]["scale"]) == (1, 1, 2**14)


def test_steps_are_scanned_within_a_shard_map():
    step, _, state = parts.build("pytree", axis_name="data", skip_nonfinite=True)
    batch = parts.arrays(8)
    twice = in_shard_map(step.run, in_shard_map(step.run, state, batch)[0], batch)[0]

    def scanned(state, batch):
        return jax.lax.scan(lambda state, _: step.run(state, batch), state, length=2)

    assert_close(in_shard_map(scanned, state, batch)[0], twice)


def test_the_inputs_stay_on_their_devices():
    step = step_of(lambda weights, batch, ctx: masked_mean(weights, batch), axis_name="data")
    mapped = jax.shard_map(step.run, mesh=mesh_of(), in_specs=(P(), P("data")), out_specs=P())
    text = jax.jit(mapped).lower(step.initialize_model(rows()), rows()).compile().as_text()
    assert "f32[3,8]" in text and "f32[12,8]" not in text


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda each: jnp.median(each), "cannot be put together(.|\n)*`axis_name`"),
        (lambda each: (each[:, None] * each).mean(), "rows by rows(.|\n)*`axis_name`"),
        (lambda each: jax.lax.psum(each.sum(), "data"), "combined twice.*test_embedding.py"),
        (lambda each: jax.lax.all_gather(each, "data").sum(), "combined twice"),
    ],
)
@pytest.mark.parametrize("mapped", [in_shard_map, in_vmap])
def test_a_loss_that_shards_cannot_give_is_refused(mapped, loss, message):
    step = step_of(lambda weights, batch, ctx: loss(errors(weights, batch)), axis_name="data")
    with pytest.raises(ValueError, match=message):
        mapped(step.run, step.initialize_model(rows()), rows())


def test_mistakes_with_axis_name():
    class Own(jl.Step):
        def run(self, state, batch):
            return state, {}

    step = step_of(with_metrics, axis_name="rows")
    state = step.initialize_model(rows())
    for call in (step, functools.partial(in_vmap, step.run), lambda state, batch: jl.TrainLoop(step)(state, [batch])):
        with pytest.raises(ValueError, match="`axis_name='rows'`, but it runs in no"):
            call(state, rows())
    for name in (0, (), ("a", "a")):
        with pytest.raises(TypeError, match="`axis_name` must be"):
            step_of(with_metrics, axis_name=name)
    with pytest.raises(ValueError, match="would ignore `axis_name`"):
        in_vmap(Own(KEY, WEIGHTS, SGD, train=True, axis_name="data"), state, rows())
    private = step_of(with_metrics, optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), axis_name="data")
    with pytest.raises(ValueError, match="`dpsgd`.*`axis_name`"):
        in_vmap(private.run, private.initialize_model(rows()), rows())


def plain_loss(weights, batch, ctx):
    return errors(weights, batch)


def mean_error(weights, batch):
    return errors(weights, batch).mean()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicated_weights_without_axis_name_are_refused(microbatches):
    step = step_of(plain_loss, microbatches=microbatches)
    with pytest.raises(ValueError, match="varies along 'data' but params/b is replicated.*`axis_name=`"):
        in_shard_map(step.run, step.initialize_model(rows()), rows())


def test_a_loss_with_its_own_pmean_needs_no_axis_name():
    step = step_of(lambda weights, batch, ctx: jax.lax.pmean(mean_error(weights, batch), "data"))
    state, _ = in_shard_map(step.run, step.initialize_model(rows()), rows())
    assert_close(state.params, descended(mean_error, rows())[1])


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_each_replica_may_have_weights_of_its_own(axis_name):
    step = step_of(plain_loss, axis_name=axis_name)

    def island(state, batch):
        state, _ = step.run(jax.lax.pcast(state, "island", to="varying"), batch)
        return jax.tree.map(lambda leaf: leaf[None], state.params)

    spec = P(("island", "data")) if axis_name else P("island")
    mapped = jax.shard_map(island, mesh=mesh_of(island=SHARDS, data=2), in_specs=(P(), spec), out_specs=P("island"))
    expected = jax.vmap(lambda batch: descended(mean_error, batch)[1])(cut(rows(16)))
    assert_close(jax.jit(mapped)(step.initialize_model(rows()), rows(16)), expected)
