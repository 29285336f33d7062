import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.harvest import call_and_reap, plant, reap, sow, sow_grad
from tests import parts

X = np.array([0.3, -0.7], np.float32)


def tagged(x, name="a"):
    return sow(x, tag="t", name=name)


@jax.custom_jvp
def steep(x):
    return jnp.tanh(x)


steep.defjvp(lambda xs, ts: (jnp.tanh(xs[0]), 3 * ts[0]))


def transformed(kinds, mark):
    """Nests the transforms, with a tag at each level."""
    if not kinds:
        return jnp.sin
    inner = transformed(kinds[1:], mark)
    wrapped = {
        "jit": jax.jit(inner),
        "remat": jax.checkpoint(inner),
        "custom": lambda x: inner(steep(x)),
        "cond": lambda x: jax.lax.cond(x.sum() > 0, inner, lambda x: inner(-x), x),
        "scan": lambda x: jax.lax.scan(lambda c, k: (inner(c * k), None), x, jnp.array([1.0, 2]), reverse=True)[0],
        "vmap": lambda x: jax.vmap(inner, 1)(jnp.stack([x, x + 1, 2 * x], 1)).mean(0),
    }[kinds[0]]
    return lambda x: mark(wrapped(x), tag="t", name=str(len(kinds))) + x


def reference(kinds, x, planted):
    """The same in plain Python. Returns the result, and the tagged values."""
    if not kinds:
        return jnp.sin(x), {}
    kind, *inner_kinds = kinds
    name = str(len(kinds))
    inner_planted = {key: value for key, value in planted.items() if key[0] != name}

    def trip(index, given):
        return reference(inner_kinds, given, {key: value[index] for key, value in inner_planted.items()})

    def stacked(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    if kind == "scan":  # In reverse.
        y, found_last = trip(1, 2 * x)
        y, found_first = trip(0, y)
        found = stacked([found_first, found_last])
    elif kind == "vmap":
        ys, found = stacked([trip(index, given) for index, given in enumerate([x, x + 1, 2 * x])])
        y = ys.mean(0)
    elif kind == "custom":
        y, found = reference(inner_kinds, steep(x), inner_planted)
    elif kind == "cond" and x.sum() <= 0:
        y, found = reference(inner_kinds, -x, inner_planted)
    else:
        y, found = reference(inner_kinds, x, inner_planted)
    y = planted.get(name, y) + planted.get(f"{name}+", 0)
    return y + x, {**found, name: y}


@pytest.mark.parametrize("seed", range(12))
def test_random_nestings_agree_with_plain_python(seed):
    rng = np.random.default_rng(seed)
    kinds = list(rng.choice(["jit", "remat", "custom", "cond", "scan"], 4))
    # A vmap's axis comes after that of a scan within it, and a cond within it runs both branches.
    innermost = max((index for index, kind in enumerate(kinds) if kind in ("cond", "scan")), default=-1)
    kinds.insert(rng.integers(innermost + 1, 5), "vmap")
    fn = transformed(kinds, sow)
    result, values = reference(kinds, X, {})
    parts.assert_close(call_and_reap(fn, tag="t")(X), (result, values))
    name = str(rng.integers(1, 6))
    given = {name: rng.normal(size=values[name].shape).astype(np.float32)}
    parts.assert_close(reap(plant(fn, tag="t"), tag="t")(given, X), reference(kinds, X, given)[1])
    parts.assert_close(jax.jit(plant(fn, tag="t"))(given, X), reference(kinds, X, given)[0])
    gradient = jax.grad(lambda x: call_and_reap(fn, tag="t")(x)[0].sum())(X)
    parts.assert_close(gradient, jax.grad(lambda x: reference(kinds, x, {})[0].sum())(X), 1e-4)
    gradients = reap(jax.grad(lambda x: transformed(kinds, sow_grad)(x).sum()), tag="t")(X)
    expected = jax.grad(lambda zero: reference(kinds, X, {f"{name}+": zero})[0].sum())(0 * values[name])
    parts.assert_close(gradients[name], expected, 1e-4)


def test_trees_tags_and_a_function_that_was_compiled_before():
    @jax.jit
    def fn(x):
        return sow(tagged({"u": x, "v": (1, 2 * x)})["v"][1], tag="other", name="a") + 1

    fn(X)
    parts.assert_close(reap(fn, tag="t")(X), {"a": {"u": X, "v": (1, 2 * X)}})
    parts.assert_close(plant(fn, tag="other")({"a": np.zeros(2)}, X), np.ones(2))
    with jax.disable_jit():
        assert reap(lambda x: jax.lax.map(tagged, x), tag="t")(X)["a"].shape == (2,)


def test_a_tag_leaves_nothing_in_the_program():
    def text(mark):
        return jax.jit(jax.grad(lambda x: jnp.sin(mark(jnp.cos(x), tag="t", name="a")))).lower(1.0).as_text()

    assert text(sow) == text(sow_grad) == text(lambda x, **_: x)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_inside_a_custom_derivative(kind):
    fn = getattr(jax, f"custom_{kind}")(lambda x: tagged(2 * x) + 1)
    if kind == "jvp":
        fn.defjvp(lambda xs, ts: (2 * xs[0] + 1, 7 * ts[0]))
    else:
        fn.defvjp(lambda x: (2 * x + 1, None), lambda _, g: (7 * g,))
    assert jax.grad(call_and_reap(fn, tag="t"), has_aux=True)(1.0) == (7, {"a": 2})
    with pytest.raises(NotImplementedError, match="custom derivative"):
        plant(fn, tag="t")({"a": 0.0}, 1.0)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_inside_a_loss_fn_the_model_still_carries_its_state(library):
    make, loss_fn = parts.LIBRARIES[library]

    def harvesting(model, batch, ctx):
        if library == "equinox":
            (logits, state), found = call_and_reap(parts.equinox_forward, tag="t")(
                lambda x, *rest: model(tagged(x), *rest), ctx.model_state, batch["x"], ctx.key
            )
            ctx.update(state)
        elif library == "linen":
            logits, found = call_and_reap(lambda x: model(tagged(x), ctx.train), tag="t")(batch["x"])
        else:
            logits, found = call_and_reap(lambda x: model(tagged(x)), tag="t")(batch["x"])
        return parts.scored(logits, batch)[0], {"a": jl.types.MetricWithMetadata(found["a"], "histogram")}

    def train(fn):
        key = jax.random.key(0)
        step = jl.Step(key, make(key), optax.sgd(0.1), train=True, loss_fn=fn)
        return jl.TrainLoop(step)(step.initialize_model(parts.arrays(1)), [parts.arrays(8)] * 3)

    expected, _ = train(loss_fn)
    state, outputs = train(harvesting)
    parts.assert_close(state, expected)
    parts.assert_close(outputs["a"][-1].value, parts.arrays(8)["x"])


def test_a_branch_without_the_name_gives_zeros():
    fn = reap(lambda x: jax.lax.cond(x > 0, tagged, jnp.negative, x), tag="t")
    assert (fn(2.0), fn(-2.0)) == ({"a": 2}, {"a": 0})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reap(lambda x: tagged(jax.jit(tagged)(x)), tag="t")(X), "'a' is sown twice"),
        (lambda: reap(tagged, tag="u")(X), r"has the tags: \['t'\]"),
        (lambda: plant(tagged, tag="t")({"b": X}, X), "'b' is never sown"),
        (lambda: plant(tagged, tag="t")({"a": 0.0}, X), r"needs the shape float32\[2\]"),
        (lambda: plant(tagged, tag="t")({"a": [X]}, X), "is sown as"),
        (lambda: reap(lambda x: jax.lax.while_loop(lambda x: x < 0, tagged, x), tag="t")(1.0), "`while_loop`"),
        (lambda: reap(lambda x: sow_grad(x, tag="t", name="a"), tag="t")(X), "no value for"),
        (lambda: reap(jax.grad(lambda w, x: w * sow_grad(x, tag="t", name="a")), tag="t")(1.0, 2.0), "no value for"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()
