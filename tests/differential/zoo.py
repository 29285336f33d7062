"""Models, optimizers and loaders to draw from. Nothing here imports jaxloop.

Given a key, which only Linen uses, a model's `plain` gives its parameters, its other variables, and
`(params, variables, x) -> (y, aux, variables)`, written as its library teaches.
Its `forward` is what a user of jaxloop would write: `(model, x, ctx) -> (y, aux)`.
"""

import dataclasses
import operator
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

KEY = jax.random.key(0)
WIDTH = 8
NUM_ROWS = 36
ACCUMULATED = 3
OVERWRITTEN = "_overwrite_with_gradient"
ROWS = np.random.default_rng(0).normal(size=(NUM_ROWS, WIDTH)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Model:
    make: Callable
    forward: Callable
    plain: Callable
    first_layer: str
    has_state: bool = False
    has_batch_norm: bool = False
    is_stacked: bool = False
    is_narrow: bool = False
    is_complex: bool = False


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        self.sow("losses", "aux", (x**2).mean(), reduce_fn=operator.add, init_fn=lambda: 0.0)
        return jnp.tanh(nn.Dense(WIDTH)(x)), None


class Linen(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0, "losses": 0}, "split_rngs": {"params": True}}
        if self.kind == "scan":
            x, _ = nn.scan(nn.remat(Layer), length=3, **axes)(name="first")(x, None)
        elif self.kind == "vmap":
            x = nn.vmap(Layer, in_axes=None, axis_size=3, **axes)(name="first")(x)[0].mean(0)
        elif self.kind == "fp8":
            x = nn.Dense(WIDTH, dot_general_cls=nn.Fp8DirectDotGeneralOp, name="first")(x)
        elif self.kind == "bfloat16":
            x = nn.Dense(WIDTH, param_dtype=jnp.bfloat16, name="first")(x)
        elif self.kind == "tied":
            table = nn.Embed(WIDTH, WIDTH, name="first")
            x = table.attend(jnp.tanh(x + table(x.argmax(-1))))
        else:
            x = nn.BatchNorm(False, momentum=0.8)(nn.Dense(WIDTH, use_bias=False, name="first")(x))
            has_begun = self.has_variable("cache", "peak")
            peak = self.variable("cache", "peak", jnp.zeros, WIDTH)
            calls = self.variable("counters", "calls", jnp.zeros, (), jnp.int32)
            x += peak.value
            if has_begun:
                peak.value = jax.lax.stop_gradient(x.max(0)) / 10
                calls.value += 1
        return nn.Dense(WIDTH, name="last")(jnp.tanh(x))


def total(sown):
    return sum(leaf.sum() for leaf in jax.tree.leaves(sown))


def linen(kind, **traits):
    module = Linen(kind)

    def plain(key):
        variables = module.init(key, ROWS[:8])
        variables.pop("losses", None)

        def apply(params, variables, x):
            y, updated = module.apply({"params": params, **variables}, x, mutable=["losses", *variables])
            return y, total(updated.pop("losses", {})), updated

        return variables.pop("params"), variables, apply

    def forward(model, x, ctx):
        return model(x), total(model.variables.get("losses", {}))

    return Model(lambda: module, forward, plain, "first", **traits)


class Calls(nnx.Variable):
    pass


class Nnx(nnx.Module):
    def __init__(self, kind):
        rngs = nnx.Rngs(0)
        self.kind = kind
        if kind == "scan":
            self.first = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
        else:
            self.first = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.last = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        if kind == "tied":
            self.middle = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
            self.middle.kernel = self.first.kernel
        if kind == "state":
            self.norm = nnx.BatchNorm(WIDTH, momentum=0.8, rngs=rngs)
            self.calls = Calls(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        if self.kind == "scan":
            x = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)(x, self.first)
        else:
            x = self.first(x)
        if self.kind == "tied":
            x = self.middle(jnp.tanh(x))
        if self.kind == "state":
            x = self.norm(x)
            self.calls[...] += 1
        self.sow(nnx.Intermediate, "aux", (x**2).mean(), reduce_fn=operator.add, init_fn=lambda: 0.0)
        return self.last(jnp.tanh(x))


def in_nnx(kind, **traits):
    def plain(key):
        graph, params, variables = nnx.split(Nnx(kind), nnx.Param, ...)

        def apply(params, variables, x):
            model = nnx.merge(graph, params, variables, copy=True)
            y = model(x)
            return y, total(nnx.pop(model, nnx.Intermediate)), nnx.state(model, nnx.Not(nnx.Param))

        return params, variables, apply

    return Model(lambda: Nnx(kind), lambda model, x, ctx: (model(x), model.aux[...]), plain, "first", **traits)


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm | None
    last: eqx.nn.Linear
    order: jax.Array

    def __init__(self, kind):
        keys = jax.random.split(KEY, 4)

        def make(key):
            return eqx.nn.Linear(WIDTH, WIDTH, use_bias=kind == "vmap", key=key)

        self.first = eqx.filter_vmap(make)(keys[1:]) if kind == "vmap" else make(keys[1])
        self.norm = eqx.nn.BatchNorm(WIDTH, "rows", momentum=0.8, mode="batch") if kind == "state" else None
        self.last = eqx.nn.Linear(WIDTH, WIDTH, key=keys[0])
        self.order = jnp.arange(WIDTH)[::-1]

    def __call__(self, x, state):
        if self.norm is None:
            x = eqx.filter_vmap(lambda layer: layer(x[self.order]))(self.first).mean(0)
        else:
            x, state = self.norm(self.first(x[self.order]), state)
        return self.last(jnp.tanh(x)), state


def equinox(kind, **traits):
    def make():
        return eqx.nn.make_with_state(Equinox)(kind)

    def over_rows(model, x, state):
        return jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="rows")(x, state)

    def forward(model, x, ctx):
        y, state = over_rows(model, x, ctx.model_state)
        ctx.update(state)
        return y, 0.0

    def plain(key):
        model, state = make()
        params, static = eqx.partition(model, eqx.is_inexact_array)

        def apply(params, state, x):
            y, state = over_rows(eqx.combine(params, static), x, state)
            return y, 0.0, state

        return params, state, apply

    return Model(make, forward, plain, "first", **traits)


def pytree(dtype, **traits):
    def make():
        first, last = jax.random.normal(KEY, (2, WIDTH, WIDTH), dtype) / 3
        return {"first": {"kernel": first}, "last": {"kernel": last, "bias": last[0]}}

    def predict(params, x):
        return (jnp.sin(x @ params["first"]["kernel"] / 2) @ params["last"]["kernel"] + params["last"]["bias"]).real

    def plain(key):
        return make(), {}, lambda params, variables, x: (predict(params, x), 0.0, variables)

    return Model(make, lambda model, x, ctx: (predict(model, x), 0.0), plain, "first", **traits)


MODELS = {
    "linen with statistics, a cache and a counter": linen("state", has_state=True, has_batch_norm=True),
    "linen scan": linen("scan", is_stacked=True),
    "linen vmap": linen("vmap", is_stacked=True),
    "linen tied": linen("tied"),
    "linen bfloat16": linen("bfloat16", is_narrow=True),
    "linen fp8": linen("fp8", has_state=True, is_narrow=True),
    "nnx with statistics and a counter": in_nnx("state", has_state=True, has_batch_norm=True),
    "nnx scan": in_nnx("scan", is_stacked=True),
    "nnx tied": in_nnx("tied"),
    "equinox with statistics and integers": equinox("state", has_state=True, has_batch_norm=True),
    "equinox vmap": equinox("vmap", is_stacked=True),
    "pytree": pytree(jnp.float32),
    "pytree complex": pytree(jnp.complex64, is_complex=True),
    "pytree bfloat16": pytree(jnp.bfloat16, is_narrow=True),
}


def matrices(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


# These pass a rounding error on no larger than it is, and take complex weights.
LINEAR_OPTIMIZERS = {
    "sgd": optax.sgd(0.05, momentum=0.9),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, 20), momentum=0.5),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.add_decayed_weights(0.1, matrices), optax.sgd(0.1)),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(0.05), 3),
}
OPTIMIZERS = {
    **LINEAR_OPTIMIZERS,
    "multi_steps": optax.MultiSteps(optax.adam(0.01, eps=1e-3), ACCUMULATED),
    "adamw": optax.adamw(0.01, eps=1e-3, weight_decay=0.1, mask=matrices),
    "injected adam": optax.inject_hyperparams(optax.adam)(0.01, eps=1e-3),
    "partition": optax.partition({True: optax.adam(0.01, eps=1e-3), False: optax.sgd(0.1)}, matrices),
    "lamb": optax.lamb(0.01, eps=1e-3),
    "ema": optax.chain(optax.sgd(0.1), optax.ema(0.5)),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.3)),
    "schedule_free": optax.contrib.schedule_free_adamw(0.01, eps=1e-3),
    "prodigy": optax.contrib.prodigy(eps=1e-3, estim_lr0=1e-3),
    "mechanize": optax.contrib.mechanize(optax.sgd(0.1), s_init=0.1),
    "dog": optax.contrib.dog(init_step=("distance", 0.01)),
    "momo": optax.contrib.momo(0.1),
}
PRIVATE = optax.contrib.dpsgd(0.1, l2_norm_clip=2.0, noise_multiplier=0.1, key=1, momentum=0.5)


class Shuffling:
    def __init__(self, size):
        self.size = size
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows = np.random.default_rng(self.epoch).permutation(ROWS)
        return (rows[i : i + self.size] for i in range(0, NUM_ROWS, self.size))


def in_order(size):
    return [ROWS[i : i + size] for i in range(0, NUM_ROWS, size)]


def refilling(size):
    buffer = np.zeros((size, WIDTH), np.float32)

    def batches():
        for rows in in_order(size):
            buffer[: len(rows)] = rows
            yield buffer[: len(rows)]

    return batches


def shuffled_by_grain(size):
    return grain.MapDataset.source(ROWS).shuffle(0).batch(size).to_iter_dataset(grain.ReadOptions(0))


LOADERS = {"list": in_order, "refilling": refilling, "set_epoch": Shuffling, "grain": shuffled_by_grain}
