"""The identity primitive that carries a tag."""

import contextvars
import functools
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
from jax.interpreters import ad, batching, mlir

from jaxloop._util import _tree


class Label(NamedTuple):
    """Marks one leaf of a sown tree. `kind` is "value", "gradient", or "promise" for a gradient that is to come."""

    tag: str
    name: str
    kind: str
    structure: Any
    leaf: int


sow_p = core.Primitive("jaxloop_sow")
sow_p.def_impl(lambda x, label: x)
sow_p.def_abstract_eval(lambda x, label: x)
mlir.register_lowering(sow_p, lambda context, x, label: [x])
ad.primitive_jvps[sow_p] = lambda primals, tangents, label: (sow_p.bind(*primals, label=label), tangents[0])
ad.primitive_transposes[sow_p] = lambda cotangent, x, label: [cotangent]
batching.primitive_batchers[sow_p] = lambda xs, axes, label: (
    (sow_p.bind(xs[0], label=label), None)
    if axes[0] is None
    else (sow_p.bind(jax.numpy.moveaxis(xs[0], axes[0], 0), label=label), 0)
)

# The tags and names that Python has come past, for each harvest under way. JAX may drop them from the trace.
witnesses: contextvars.ContextVar[tuple[set[tuple[str, str]], ...]] = contextvars.ContextVar("witnesses", default=())


def sow(value: Any, *, tag: str, name: str) -> Any:
    """Returns `value`, a pytree of arrays, marked for `reap` and `plant`. Go on with what it returns."""
    return _marked(value, tag, name, "value")


def sow_grad(value: Any, *, tag: str, name: str) -> Any:
    """Returns `value`, marked so that `reap(jax.grad(fn), tag=tag)` collects its gradient."""
    value = _marked(value, tag, name, "promise")
    for path, leaf in _tree.named_leaves(value):
        if not _tree.is_inexact(jax.typeof(leaf)):
            raise TypeError(f"{_tree.under(name, path)} is {_tree.describe(leaf)}, which has no gradient. Use `sow`.")
    return _sowing_backwards(tag, name, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sowing_backwards(tag: str, name: str, value: Any) -> Any:
    return value


_sowing_backwards.defvjp(
    lambda tag, name, value: (value, None), lambda tag, name, _, gradient: (_marked(gradient, tag, name, "gradient"),)
)


def _marked(value: Any, tag: str, name: str, kind: str) -> Any:
    if not (isinstance(tag, str) and isinstance(name, str)):
        raise TypeError(f"`tag` and `name` must be strings; got {tag!r} and {name!r}.")
    leaves, structure = jax.tree.flatten(value)
    if not leaves or not all(map(core.valid_jaxtype, leaves)):
        raise TypeError(f"Only arrays, and trees of them, can be sown; {name!r} is {value!r:.60}.")
    for seen in witnesses.get():
        seen.add((tag, name))
    marked = [sow_p.bind(leaf, label=Label(tag, name, kind, structure, i)) for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, marked)
