"""The transformations that collect and replace sown values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._jaxpr import _evaluate
from jaxloop._util import _tree
from jaxloop._util._flax_modules import ModuleTracker
from jaxloop.harvest import _sites, _sow
from jaxloop.harvest._interpreter import Interpreter, Values

_Fn = Callable[..., Any]


def reap(fn: _Fn, *, tag: str) -> Callable[..., dict[str, Any]]:
    """Returns a function of `fn`'s arguments that gives the values sown under `tag`, by name.

    Those from a `scan` are stacked. Around `jax.grad`, only `sow_grad` is promised: reap other values inside it.
    """
    both = call_and_reap(fn, tag=tag)
    return lambda *arguments, **keywords: both(*arguments, **keywords)[1]


def call_and_reap(fn: _Fn, *, tag: str) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Like `reap`, but gives `(result, values)`."""
    return lambda *arguments, **keywords: _harvest(fn, tag, None, arguments, keywords)


def plant(fn: _Fn, *, tag: str) -> _Fn:
    """Returns a function of `(values, *arguments)` that runs `fn` with those values, shaped as `reap` gives them."""

    def planted(values: Mapping[str, Any], /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(values, Mapping):
            raise TypeError(f"The first argument must be a dict of the values to plant; got {_tree.describe(values)}.")
        return _harvest(fn, tag, values, arguments, keywords)[0]

    return planted


def _harvest(fn: _Fn, tag: str, values: Any, arguments: Any, keywords: Any) -> tuple[Any, dict[str, Any]]:
    modules, seen, rebuilders = ModuleTracker(), set[tuple[str, str]](), []

    def call() -> list[Any]:
        own_fn, own_arguments, own_keywords = map(modules.entered, (fn, arguments, keywords))
        arrays, rebuilt = _evaluate.arrays_of((own_fn(*own_arguments, **own_keywords), modules.changes()))
        rebuilders.append(rebuilt)
        return arrays

    token = _sow.witnesses.set((*_sow.witnesses.get(), seen))
    try:
        with jax.disable_jit(False):  # Without jit, a scan is a Python loop, which sows its names again and again.
            traced = jax.make_jaxpr(call)()
    finally:
        _sow.witnesses.reset(token)
    labels = [label for equation in traced.eqns for label in _sites.labels_in(equation)]
    shapes = _sites.shapes_in(traced.jaxpr, tag)
    if values is None:
        _check_complete(shapes, {*seen, *((label.tag, label.name) for label in labels)}, tag)
    outputs, reaped = Interpreter(tag, values is None).run(traced, [], _leaves(values or {}, shapes, tag))
    result, changes = rebuilders[0](outputs)
    modules.write_back(changes)
    firsts = [label for label in reaped if not label.leaf]
    return result, {x.name: x.structure.unflatten([reaped[label] for label in _siblings(x)]) for x in firsts}


def _siblings(label: _sow.Label) -> list[_sow.Label]:
    return [label._replace(leaf=i) for i in range(label.structure.num_leaves)]


def _check_complete(shapes: _sites.Shapes, sown: set[tuple[str, str]], tag: str) -> None:
    whole = {label.name for label in shapes if all(sibling in shapes for sibling in _siblings(label))}
    if missing := sorted({name for own, name in sown if own == tag} - whole):
        raise ValueError(
            f"There is no value for {missing}. `sow_grad` has one only under `reap(jax.grad(fn))`, if the gradient "
            "flows through what it returns. Around `jax.grad`, `sow` may be dropped: reap inside it."
        )
    if not shapes:
        tags = sorted({own for own, _ in sown})
        raise ValueError(f"Nothing is sown under the tag {tag!r}. The function has the tags: {tags}.")


def _leaves(values: Mapping[str, Any], shapes: _sites.Shapes, tag: str) -> Values:
    labels, planted = {label.name: label for label in shapes}, {}
    for name, value in values.items():
        if name not in labels:
            raise ValueError(f"{name!r} is never sown under the tag {tag!r}. There are: {sorted(labels)}.")
        leaves, structure = jax.tree.flatten(value)
        if structure != labels[name].structure:
            raise ValueError(f"{name!r} is sown as {labels[name].structure}, but is planted as {structure}.")
        for label, leaf in zip(_siblings(labels[name]), map(jnp.asarray, leaves), strict=True):
            shape = shapes.get(label, leaf)
            if leaf.shape != shape.shape or (_tree.is_inexact(leaf) and not _tree.is_inexact(shape)):
                raise ValueError(
                    f"{name!r} needs the shape {_tree.describe(shape)}, but is planted as {_tree.describe(leaf)}."
                )
            planted[label] = leaf if leaf.dtype == shape.dtype else leaf.astype(shape.dtype)
    return planted
