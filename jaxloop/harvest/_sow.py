"""The identity primitive that carries a tag."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jaxloop._util import _tree
from jaxloop.types import PyTree

Kind = Literal["value", "gradient", "placeholder"]
SownNames = set[tuple[str, str]]
"""Pairs of a tag and a name."""


class Label(NamedTuple):
    """Marks one leaf of a sown tree.

    Attributes:
        tag: As given to `sow`.
        name: As given to `sow`.
        kind: `sow` marks a "value". `sow_grad` marks a "placeholder" on the way forward, and a "gradient" on the
            way back.
        structure: The structure of the sown tree.
        leaf: This leaf's index in it.
    """

    tag: str
    name: str
    kind: Kind
    structure: Any
    leaf: int

    def is_harvested_by(self, tag: str) -> bool:
        return self.tag == tag and self.kind != "placeholder"

    def siblings(self) -> list["Label"]:
        """Returns the labels of all leaves of the same tree, in order."""
        return [self._replace(leaf=index) for index in range(self.structure.num_leaves)]


def _jvp_rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], label: Label) -> tuple[jax.Array, jax.Array]:
    return sow_p.bind(primals[0], label=label), tangents[0]


def _batching_rule(
    values: Sequence[jax.Array], axes: Sequence[int | None], label: Label
) -> tuple[jax.Array, int | None]:
    (value,) = values
    (axis,) = axes
    if axis is None:
        return sow_p.bind(value, label=label), None
    # A harvested value has its batch axis first, wherever `vmap` happens to keep it.
    return sow_p.bind(jnp.moveaxis(value, axis, 0), label=label), 0


sow_p = core.Primitive("jaxloop_sow")
sow_p.def_impl(lambda x, label: x)
sow_p.def_abstract_eval(lambda x, label: x)
mlir.register_lowering(sow_p, lambda context, x, label: [x])
ad.primitive_jvps[sow_p] = _jvp_rule
ad.primitive_transposes[sow_p] = lambda cotangent, x, label: [cotangent]
batching.primitive_batchers[sow_p] = _batching_rule

# One set for each harvest that is under way.
_recorders: contextvars.ContextVar[tuple[SownNames, ...]] = contextvars.ContextVar("recorders", default=())


@contextlib.contextmanager
def record_names() -> Iterator[SownNames]:
    """Yields the names that are sown within the block, including those that JAX then drops from the trace."""
    names: SownNames = set()
    token = _recorders.set((*_recorders.get(), names))
    try:
        yield names
    finally:
        _recorders.reset(token)


def sow(value: PyTree, *, tag: str, name: str) -> PyTree:
    """Marks a value for `reap` and `plant`. It leaves nothing in the compiled program.

    Args:
        value: A pytree of arrays.
        tag: The group of values that are harvested together.
        name: The value's name, which must be unique within the tag.

    Returns:
        `value`. Go on with this result, or a planted value will have no effect.
    """
    return _mark(value, tag, name, "value")


def sow_grad(value: PyTree, *, tag: str, name: str) -> PyTree:
    """Marks a value so that `reap(jax.grad(fn), tag=tag)` collects its gradient.

    Args:
        value: A pytree of floating-point arrays.
        tag: As for `sow`.
        name: As for `sow`.

    Returns:
        `value`. Go on with this result, since the gradient must flow through it.

    Example:
        >>> import jax
        >>> from jaxloop import harvest
        >>> def loss(x):
        ...     return harvest.sow_grad(3 * x, tag="probe", name="scaled") ** 2
        >>> float(harvest.reap(jax.grad(loss), tag="probe")(1.0)["scaled"])
        6.0
    """
    value = _mark(value, tag, name, "placeholder")
    for path, leaf in _tree.named_leaves(value):
        if not _tree.is_inexact(jax.typeof(leaf)):
            raise TypeError(f"{_tree.under(name, path)} is {_tree.describe(leaf)}, which has no gradient. Use `sow`.")
    return _mark_gradient(tag, name, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mark_gradient(tag: str, name: str, value: PyTree) -> PyTree:
    return value


def _mark_gradient_forward(tag: str, name: str, value: PyTree) -> tuple[PyTree, None]:
    return value, None


def _mark_gradient_backward(tag: str, name: str, residuals: None, gradient: PyTree) -> tuple[PyTree]:
    return (_mark(gradient, tag, name, "gradient"),)


_mark_gradient.defvjp(_mark_gradient_forward, _mark_gradient_backward)


def _mark(value: PyTree, tag: str, name: str, kind: Kind) -> PyTree:
    if not (isinstance(tag, str) and isinstance(name, str)):
        raise TypeError(f"`tag` and `name` must be strings; got {tag!r} and {name!r}.")
    leaves, structure = jax.tree.flatten(value)
    if not leaves or not all(map(core.valid_jaxtype, leaves)):
        raise TypeError(f"Only arrays, and trees of them, can be sown; {name!r} is {value!r:.60}.")
    for names in _recorders.get():
        names.add((tag, name))
    marked = [sow_p.bind(leaf, label=Label(tag, name, kind, structure, index)) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, marked)
