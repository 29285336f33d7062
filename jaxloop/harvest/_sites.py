"""Finds the sown values in a traced program, before any of it is run."""

import jax
import jax.extend.core as core
from absl import logging

from jaxloop._util import _tree
from jaxloop.harvest._sow import Label, sow_p

Shapes = dict[Label, jax.ShapeDtypeStruct]

# The names of the primitives that hold a program, in the JAX versions that are supported.
CALLS = ("jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr")
REMATS = ("remat2", "checkpoint", "remat")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_SUPPORTED = ("scan", "cond", *CALLS, *REMATS, *CUSTOM_DERIVATIVES)


def labels_in(equation: core.JaxprEqn) -> list[Label]:
    """Returns the labels of an equation and of the programs inside it, under any tag."""
    if equation.primitive is sow_p:
        return [equation.params["label"]]
    labels = []
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            labels.extend(labels_in(inner))
    return labels


def is_recomputation(equation: core.JaxprEqn) -> bool:
    """Whether this is the backward pass of a `jax.checkpoint`, which sows the forward values a second time."""
    return equation.primitive.name in REMATS and bool(equation.params.get("differentiated"))


def shapes_in(jaxpr: core.Jaxpr, tag: str) -> Shapes:
    """Returns the shape in which each leaf is collected. Raises if one cannot be."""
    shapes: Shapes = {}
    seen = set()
    for equation in jaxpr.eqns:
        for label, shape in _shapes_in_equation(equation, tag).items():
            if (label.name, label.leaf) in seen:
                raise ValueError(
                    f"The name {label.name!r} is sown twice under the tag {tag!r}. Give each place, and each layer or "
                    "trip of a Python loop, a name of its own. Under `vmap`, all branches of a `cond` may run."
                )
            seen.add((label.name, label.leaf))
            shapes[label] = shape
    return shapes


def _shapes_in_equation(equation: core.JaxprEqn, tag: str) -> Shapes:
    labels = [label for label in labels_in(equation) if label.is_harvested_by(tag)]
    if not labels:
        return {}
    if equation.primitive is sow_p:
        value = equation.invars[0].aval
        return {labels[0]: jax.ShapeDtypeStruct(value.shape, value.dtype)}  # type: ignore[attr-defined]

    primitive = equation.primitive.name
    if primitive not in _SUPPORTED:
        shown = "while_loop" if primitive == "while" else primitive
        raise NotImplementedError(
            f"{labels[0].name!r} is sown inside `{shown}`, from where it cannot be harvested. Sow it outside; for a "
            "loop, use `scan`."
        )
    bodies = [shapes_in(jaxpr, tag) for jaxpr in core.jaxprs_in_params(equation.params)]
    if primitive == "cond":
        return _merge_branches(bodies)
    shapes = bodies[0]
    if primitive == "scan":
        length = equation.params["length"]
        return {label: value.update(shape=(length, *value.shape)) for label, value in shapes.items()}
    if is_recomputation(equation):
        return {label: value for label, value in shapes.items() if label.kind == "gradient"}
    return shapes


def _merge_branches(branches: list[Shapes]) -> Shapes:
    merged: Shapes = {}
    for branch in branches:
        merged.update(branch)
    for label, shape in merged.items():
        structures_differ = any(other.name == label.name and other.structure != label.structure for other in merged)
        shapes_differ = any(branch.get(label, shape) != shape for branch in branches)
        if structures_differ or shapes_differ:
            raise ValueError(f"{label.name!r} is {_tree.describe(shape)} in one branch of a `cond`, but not in all.")
        if not all(label in branch for branch in branches):
            logging.log_first_n(
                logging.WARNING, "%r is zero when a `cond` takes a branch that lacks it.", 3, label.name
            )
    return merged
