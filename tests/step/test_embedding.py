"""A step inside the user's own transformations, against plain JAX on one device."""

import functools

import equinox as eqx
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
    assert_close(
        in_shard_map(step, step.initialize_model(batch), batch, spec=spec)[0].params, descended(loss, batch)[1]
    )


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


# With `check_vma`, JAX fails on a `pmean` over the axis of a `vmap`, which Equinox's BatchNorm needs.
@pytest.mark.parametrize(
    ("library", "mapped"),
    [("linen", in_shard_map), ("nnx", in_shard_map), ("pytree", in_vmap), ("equinox", in_pmap), ("nnx", in_pmap)],
)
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


def test_equinox_batch_norm_over_the_axis():
    def loss_fn(model, batch, ctx):
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(batch["x"], ctx.model_state)
        ctx.update(state)
        return (y[:, 0] - batch["y"]) ** 2

    def norm(axis_name):
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, axis_name, momentum=0.5, mode="batch")

    step, plain = step_of(loss_fn, model=norm(("rows", "data")), axis_name="data"), step_of(loss_fn, model=norm("rows"))
    assert_close(
        in_pmap(step.run, step.initialize_model(rows()), rows()), plain(plain.initialize_model(rows()), rows())
    )


def test_statistics_within_a_checkpointed_layer_are_averaged():
    step = step_of(
        lambda model, x, ctx: model(x) ** 3, model=nn.remat(nn.BatchNorm)(False, momentum=0), axis_name="data"
    )
    x = rows()["x"]
    state, _ = in_shard_map(step.run, step.initialize_model(x), x)
    assert_close(state.batch_stats, {"mean": x.mean(0), "var": cut(x).var(1).mean(0)})


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (jnp.median, "cannot be put together"),
        (lambda each: jax.lax.psum(each.sum(), "data"), "would be combined twice"),
    ],
)
def test_a_state_that_shards_cannot_give_is_refused(update, message):
    def loss_fn(weights, batch, ctx):
        ctx.update({"seen": update(errors(weights, batch))})
        return errors(weights, batch)

    step = step_of(loss_fn, axis_name="data")
    with pytest.raises(ValueError, match=f"state/model_state/seen {message}"):
        in_vmap(step.run, step.initialize_model(rows(), model_state={"seen": 0.0}), rows())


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
    with pytest.raises(ValueError, match=r"`dpsgd`.*`axis_name`"):
        in_vmap(private.run, private.initialize_model(rows()), rows())


def plain_loss(weights, batch, ctx):
    return errors(weights, batch)


def mean_error(weights, batch):
    return errors(weights, batch).mean()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicated_weights_without_axis_name_are_refused(microbatches):
    step = step_of(plain_loss, microbatches=microbatches)
    with pytest.raises(ValueError, match=r"varies along 'data' but params/b is replicated.*`axis_name=`"):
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


def test_steps_of_a_multi_step_and_of_a_sweep_combine_their_replicas():
    step = step_of(plain_loss, axis_name="data", partitioner=partition.DataParallelPartitioner(mesh_of()))
    multi = jl.MultiStep({"only": step})
    expected = descended(mean_error, rows())[1]
    assert_close(in_shard_map(multi, multi.initialize_model(rows()), rows())[0]["only"].params, expected)
    step = step_of(plain_loss, optax.inject_hyperparams(optax.sgd)(0.0), axis_name="data")
    sweep = jl.VmapStep(step, 2, hyperparams={"learning_rate": [0.5, 0.1]})
    assert_close(sweep.member(in_shard_map(sweep.run, sweep.initialize_model(rows()), rows())[0], 1).params, expected)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (3,))(x[..., None]).reshape(len(x), -1)
        x = nn.remat(nn.Dense)(4)(x)
        layers = nn.scan(
            lambda layer, x, _: (nn.tanh(layer(x)), None), {"params": 0}, split_rngs={"params": True}, length=2
        )
        return nn.Dense(1)(layers(nn.Dense(4), x, None)[0])[:, 0]


def halved(objective, params, batch):
    grads, aux = jax.grad(objective, has_aux=True)(params, batch)
    return optax.tree.scale(0.5, grads), aux


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"model": Deep()},
        lambda: {"model": jl.models.LoRA(Deep(), 2, where="^Dense_0/kernel")},
        lambda: {"model": jl.models.Frozen(Deep(), "Conv"), "gradient_fn": halved},
        lambda: {"model": Deep(), "optimizer": optax.MultiSteps(SGD, 2), "ema_decay": 0.5, "skip_nonfinite": True},
    ],
)
def test_layers_wrappers_and_options_within_shard_map(options):
    def loss_fn(model, batch, ctx):
        return metrics.Mean((model(batch["x"]) - batch["y"]) ** 2, batch["mask"])

    step, plain = step_of(loss_fn, axis_name="data", **options()), step_of(loss_fn, **options())
    state = step.initialize_model(rows())
    assert_close(in_shard_map(step.run, state, rows()), plain(state, rows()))


def test_fp8_scales_follow_the_largest_input_of_all_shards():
    model = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    step = step_of(lambda model, x, ctx: model(x) ** 2, model=model, axis_name="data")
    x = rows()["x"]
    state, _ = in_pmap(step.run, step.initialize_model(x), x)
    [scales] = state.model_state["_overwrite_with_gradient"].values()
    assert scales["input_amax_history"][0] == np.abs(x).max()


def test_other_ways_to_name_the_axes():
    step = step_of(plain_loss, axis_name="data")
    state, expected = step.initialize_model(rows()), descended(mean_error, rows())[1]
    explicit = jax.make_mesh((SHARDS,), ("data",))
    placed = jax.device_put(rows(), jax.NamedSharding(explicit, P("data")))
    assert_close(in_shard_map(step.run, state, placed, explicit)[0].params, expected)
    assert_close(
        of_any_replica(
            jax.pmap(step, "data")(jax.tree.map(lambda leaf: np.stack([leaf] * SHARDS), state), cut(rows()))
        )[0].params,
        expected,
    )
    both = step_of(plain_loss, axis_name=("data", "inner"))
    inner = jax.vmap(both.run, in_axes=(None, 0), out_axes=None, axis_name="inner")
    in_threes = jax.tree.map(lambda leaf: leaf[:, None], rows())
    assert_close(in_pmap(inner, state, in_threes)[0].params, expected)


def constrained_loss(weights, batch, ctx):
    """A bare `PartitionSpec` needs the step's mesh."""
    return jax.lax.with_sharding_constraint(errors(weights, batch), P("data"))


def under_jit(fn, state, batch):
    return jax.jit(fn)(state, batch)


def under_scan(fn, state, batch):
    state, outputs = jax.lax.scan(fn, state, jax.tree.map(lambda leaf: leaf[None], batch))
    return state, jax.tree.map(lambda leaf: leaf[0], outputs)


def under_vmap(fn, state, batch):
    results = jax.vmap(fn, in_axes=(None, 0))(state, jax.tree.map(lambda leaf: np.stack([0 * leaf, leaf]), batch))
    return jax.tree.map(lambda leaf: leaf[1], results)


class Offloading(partition.DataParallelPartitioner):
    def opt_state_spec(self, path, leaf):
        return jax.NamedSharding(self.mesh, P("data"), memory_kind="pinned_host")


PARTITIONERS = {
    "data": partition.DataParallelPartitioner,
    "fsdp": partition.FSDPPartitioner,
    "optimizer": functools.partial(partition.FSDPPartitioner, shard_params=False),
}


def assert_laid_out_alike(one, other):
    for leaf, expected in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert leaf.sharding.is_equivalent_to(expected.sharding, leaf.ndim)


@pytest.mark.parametrize("method", ["__call__", "run"])
@pytest.mark.parametrize("transformed", [under_jit, under_scan, under_vmap])
@pytest.mark.parametrize(("kind", "count"), [("optimizer", 12), ("fsdp", 12), ("data", 7)])
def test_a_step_on_a_mesh_under_a_transformation(kind, count, transformed, method):
    batch = rows(count)
    # Where nothing is compiled, JAX takes a bare spec only under `jax.set_mesh`.
    loss_fn = plain_loss if (transformed, method) == (under_vmap, "run") else constrained_loss
    step = step_of(loss_fn, optax.sgd(0.1, momentum=0.9), partitioner=PARTITIONERS[kind](mesh_of()))
    before = step.initialize_model(batch)
    state, outputs = transformed(getattr(step, method), before, batch)
    assert_close((outputs["loss"], state.params), descended(mean_error, batch))
    assert_laid_out_alike(state, before)


@pytest.mark.parametrize("method", ["__call__", "run"])
@pytest.mark.parametrize("kind", ["by hand", "offloaded", "function", "multi", "sweep", "equinox", "eval", "explicit"])
def test_every_kind_of_step_is_the_same_under_jit(kind, method):
    mesh, batch, adam = mesh_of(), parts.arrays(8) if kind == "equinox" else rows(), optax.adam(0.1)
    sharded = partition.FSDPPartitioner(mesh, shard_params=False)
    inner = step_of(plain_loss, adam, partitioner=sharded)
    placed = {**WEIGHTS, "w": jax.device_put(WEIGHTS["w"], jax.NamedSharding(mesh, P("data")))}
    seeded = jl.models.Lazy(lambda key: {**WEIGHTS, "b": jax.random.normal(key)})
    step = {
        "by hand": lambda: step_of(plain_loss, adam, placed, partitioner=partition.SPMDPartitioner(mesh)),
        "offloaded": lambda: step_of(plain_loss, adam, partitioner=Offloading(mesh)),
        "function": lambda: jl.FunctionStep(inner.run, sharded, init_fn=lambda key, x: inner.initializer(batch)[0](x)),
        "multi": lambda: jl.MultiStep({"only": inner}),
        "sweep": lambda: jl.VmapStep(step_of(plain_loss, adam, seeded, partitioner=PARTITIONERS["data"](mesh)), 4),
        "equinox": lambda: parts.build("equinox", partitioner=sharded, microbatches=2)[0],
        "explicit": lambda: step_of(
            plain_loss,
            adam,
            partitioner=partition.DataParallelPartitioner(jax.make_mesh((SHARDS,), ("data",)), explicit=True),
        ),
        "eval": lambda: step_of(plain_loss, None, partitioner=PARTITIONERS["fsdp"](mesh)),
    }[kind]()
    before = step.initialize_model(batch)
    expected = step(before, batch)
    found = jax.jit(getattr(step, method))(before, batch)
    assert_close(found, expected)
    assert_laid_out_alike(found[0], expected[0])


def linear_with(**options):
    with nnx.var_defaults(**{"ref": False, **options}):
        return nnx.Linear(8, 1, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"w": jax.new_ref(jnp.ones(8))},
        lambda: jax.new_ref(jnp.ones(8)),
        lambda: jl.models.Lazy(lambda key: {"w": jax.new_ref(jnp.ones(8))}),
        lambda: jl.models.Frozen(linear_with(ref=True), "bias"),
        lambda: jl.models.Lazy(lambda key: linear_with(ref=True)),
        lambda: linear_with(hijax=True),
    ],
)
def test_references_in_a_model_are_refused(make):
    with pytest.raises(TypeError, match=r"model\S* is a reference.*nnx.with_vars"):
        step_of(plain_loss, model=make()).initialize_model(rows())


def test_references_in_a_state_are_refused():
    step = step_of(plain_loss)
    state = step.initialize_model(rows()).replace(params={**WEIGHTS, "w": jax.new_ref(jnp.ones(8))})
    for call in (step, step.run, lambda state, batch: jl.TrainLoop(step)(state, [batch])):
        with pytest.raises(TypeError, match="params/w is a reference"):
            call(state, rows())
    with pytest.raises(TypeError, match="state/total is a reference"):
        parts.adder()({"step": 0, "total": jax.new_ref(jnp.zeros(()))}, np.ones(2))
    with pytest.raises(TypeError, match="mean is a reference"):
        step.initialize_model(rows(), model_state={"mean": jax.new_ref(jnp.ones(8))})


@pytest.mark.parametrize("option", ["ref", "hijax"])
def test_the_fix_for_references_works(option):
    def loss_fn(model, batch, ctx):
        return (model(batch["x"])[:, 0] - batch["y"]) ** 2

    fixed = nnx.with_vars(linear_with(**{option: True}), ref=False, hijax=False)
    step, plain = step_of(loss_fn, model=fixed), step_of(loss_fn, model=linear_with())
    assert_same(step(step.initialize_model(rows()), rows()), plain(plain.initialize_model(rows()), rows()))
