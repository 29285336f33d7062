"""The transformations that collect and replace sown values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._adapt._flax_modules import ModuleTracker
from jaxloop._jaxpr import _evaluate
from jaxloop._util import _tree
from jaxloop.harvest import _sites, _sow
from jaxloop.harvest._interpreter import Interpreter, Values
from jaxloop.types import PyTree

_Function = Callable[..., Any]


def reap(fn: _Function, *, tag: str) -> Callable[..., dict[str, PyTree]]:
    """Collects the values that a function sows.

    Values from a `scan` are stacked. Around `jax.grad`, only those of `sow_grad` are sure to be kept: reap other
    values inside it.

    | Sown inside | What happens |
    |---|---|
    | `jit`, `checkpoint` | The same as outside |
    | `scan`, `vmap` | A leading axis for each, with those of scans first. A `vmap` that does not batch it adds none |
    | `cond` | Branches may sow the same name. One that lacks it gives zeros, with a warning |
    | `custom_jvp`, `custom_vjp` | It can be reaped, without a gradient, but not planted |
    | `while_loop`, `shard_map` | An error |

    Under Explicit mesh axes, the shardings of a planted value, or of a name in several branches, must agree. A Flax
    model's BatchNorm and dropout keep working if the model is `fn`, one of its arguments, or a variable that it names.
    For a `jaxloop.nn` module with those, harvest its `apply`.

    Args:
        fn: A function that JAX can trace.
        tag: Collect the values that are sown under this tag.

    Returns:
        A function of `fn`'s arguments that gives the values by name.

    Example:
        >>> from jaxloop import harvest
        >>> def fn(x):
        ...     return harvest.sow(2 * x, tag="probe", name="doubled") + 1
        >>> float(harvest.reap(fn, tag="probe")(3.0)["doubled"])
        6.0
    """

    def reaping(*args: Any, **kwargs: Any) -> dict[str, PyTree]:
        _, values = _harvest(fn, tag, None, args, kwargs)
        return values

    return reaping


def call_and_reap(fn: _Function, *, tag: str) -> Callable[..., tuple[Any, dict[str, PyTree]]]:
    """Like `reap`, but keeps the function's result too.

    Args:
        fn: A function that JAX can trace.
        tag: Collect the values that are sown under this tag.

    Returns:
        A function of `fn`'s arguments that gives `(result, values)`.
    """

    def calling_and_reaping(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, PyTree]]:
        return _harvest(fn, tag, None, args, kwargs)

    return calling_and_reaping


def plant(fn: _Function, *, tag: str) -> _Function:
    """Replaces values that a function sows.

    Args:
        fn: A function that JAX can trace.
        tag: Replace values that are sown under this tag.

    Returns:
        A function of `(values, *args, **kwargs)` that runs `fn` with those values. `values` is a dict of some or all
        of the names, shaped as `reap` gives them.

    Example:
        >>> from jaxloop import harvest
        >>> def fn(x):
        ...     return harvest.sow(2 * x, tag="probe", name="doubled") + 1
        >>> float(harvest.plant(fn, tag="probe")({"doubled": 10.0}, 3.0))
        11.0
    """

    def planting(values: Mapping[str, PyTree], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(values, Mapping):
            raise TypeError(f"The first argument must be a dict of the values to plant; got {_tree.describe(values)}.")
        result, _ = _harvest(fn, tag, values, args, kwargs)
        return result

    return planting


def _harvest(
    fn: _Function, tag: str, to_plant: Mapping[str, PyTree] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, PyTree]]:
    """Traces `fn`, and runs the trace. Reaps if there is nothing `to_plant`."""
    modules = ModuleTracker()
    rebuilders = []

    def call() -> list[jax.Array]:
        own_fn, own_args, own_kwargs = map(modules.track, (fn, args, kwargs))
        result = own_fn(*own_args, **own_kwargs)
        arrays, rebuild = _evaluate.arrays_of((result, modules.changes()))
        rebuilders.append(rebuild)
        return arrays

    # Without jit, a scan is a Python loop, which sows its names again and again.
    with _sow.record_names() as sown, jax.disable_jit(False):
        traced = jax.make_jaxpr(call)()
    shapes = _sites.shapes_in(traced.jaxpr, tag)

    if to_plant is None:
        # A function that JAX has traced before is not called again, so its names are only in the trace.
        for equation in traced.eqns:
            sown.update((label.tag, label.name) for label in _sites.labels_in(equation))
        _check_all_are_reapable(shapes, sown, tag)
    planted = _leaves_by_label(to_plant or {}, shapes, tag)

    outputs, reaped = Interpreter(tag, reaps=to_plant is None).run(traced, [], planted)
    result, changes = rebuilders[0](outputs)
    modules.write_back(changes)
    return result, _trees_by_name(reaped)


def _check_all_are_reapable(shapes: _sites.Shapes, sown: _sow.SownNames, tag: str) -> None:
    expected = {name for sown_tag, name in sown if sown_tag == tag}
    complete = {label.name for label in shapes if all(sibling in shapes for sibling in label.siblings())}
    missing = sorted(expected - complete)
    if missing:
        raise ValueError(
            f"There is no value for {missing}. `sow_grad` has one only under `reap(jax.grad(fn))`, if the gradient "
            "flows through what it returns. Around `jax.grad`, `sow` may be dropped: reap inside it."
        )
    if not shapes:
        tags = sorted({sown_tag for sown_tag, _ in sown})
        raise ValueError(f"Nothing is sown under the tag {tag!r}. The function has the tags: {tags}.")


def _trees_by_name(reaped: Values) -> dict[str, PyTree]:
    trees = {}
    for label in reaped:
        if label.leaf == 0:
            leaves = [reaped[sibling] for sibling in label.siblings()]
            trees[label.name] = jax.tree.unflatten(label.structure, leaves)
    return trees


def _leaves_by_label(trees: Mapping[str, PyTree], shapes: _sites.Shapes, tag: str) -> Values:
    """Checks the values to plant against what is sown, and casts them to its dtypes."""
    labels = {label.name: label for label in shapes}
    planted = {}
    for name, tree in trees.items():
        if name not in labels:
            raise ValueError(f"{name!r} is never sown under the tag {tag!r}. There are: {sorted(labels)}.")
        leaves, structure = jax.tree.flatten(tree)
        if structure != labels[name].structure:
            raise ValueError(f"{name!r} is sown as {labels[name].structure}, but is planted as {structure}.")
        for label, leaf in zip(labels[name].siblings(), map(jnp.asarray, leaves), strict=True):
            expected = shapes.get(label, leaf)
            would_truncate = _tree.is_inexact(leaf) and not _tree.is_inexact(expected)
            if leaf.shape != expected.shape or would_truncate:
                raise ValueError(
                    f"{name!r} needs the shape {_tree.describe(expected)}, but is planted as {_tree.describe(leaf)}."
                )
            planted[label] = leaf if leaf.dtype == expected.dtype else leaf.astype(expected.dtype)
    return planted
