"""Finds the sown values in a traced program, before any of it is run."""

from typing import Any

import jax
import jax.extend.core as core
from absl import logging

from jaxloop._util import _tree
from jaxloop.harvest._sow import Label, sow_p

Shapes = dict[Label, jax.ShapeDtypeStruct]
CALLS = ("jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr")
REMATS = ("remat2", "checkpoint", "remat")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def labels_in(equation: Any) -> list[Label]:
    if equation.primitive is sow_p:
        return [equation.params["label"]]
    return [x for inner in core.jaxprs_in_params(equation.params) for own in inner.eqns for x in labels_in(own)]


def repeats_forward(equation: Any) -> bool:
    """Whether this is a gradient's recomputation, whose values have been sown before."""
    return equation.primitive.name in REMATS and bool(equation.params.get("differentiated"))


def shapes_in(jaxpr: Any, tag: str) -> Shapes:
    """Returns the shape in which each leaf is collected. Refuses what cannot be."""
    found: Shapes = {}
    taken = set()
    for equation in jaxpr.eqns:
        for label, shape in _shapes_of(equation, tag).items():
            if (label.name, label.leaf) in taken:
                raise ValueError(
                    f"The name {label.name!r} is sown twice under the tag {tag!r}. Give each place, and each layer or "
                    "trip of a Python loop, a name of its own. Under `vmap`, all branches of a `cond` may run."
                )
            taken.add((label.name, label.leaf))
            found[label] = shape
    return found


def _shapes_of(equation: Any, tag: str) -> Shapes:
    labels, kind = [x for x in labels_in(equation) if x.tag == tag and x.kind != "promise"], equation.primitive.name
    if not labels:
        return {}
    if equation.primitive is sow_p:
        return {labels[0]: jax.ShapeDtypeStruct(equation.invars[0].aval.shape, equation.invars[0].aval.dtype)}
    if kind not in ("scan", "cond", *CALLS, *REMATS, *CUSTOM):
        raise NotImplementedError(
            f"{labels[0].name!r} is sown inside `{'while_loop' if kind == 'while' else kind}`, from where it cannot be "
            "harvested. Sow it outside; for a loop, use `scan`."
        )
    inner = [shapes_in(jaxpr, tag) for jaxpr in core.jaxprs_in_params(equation.params)]
    if kind == "scan":
        return {label: x.update(shape=(equation.params["length"], *x.shape)) for label, x in inner[0].items()}
    if repeats_forward(equation):
        return {label: x for label, x in inner[0].items() if label.kind == "gradient"}
    return _of_branches(inner) if kind == "cond" else inner[0]


def _of_branches(branches: list[Shapes]) -> Shapes:
    found = {label: shape for branch in branches for label, shape in branch.items()}
    for label, shape in found.items():
        others = [x for x in found if x.name == label.name and x.structure != label.structure]
        if others or any(branch.get(label, shape) != shape for branch in branches):
            raise ValueError(f"{label.name!r} is {_tree.describe(shape)} in one branch of a `cond`, but not in all.")
        if not all(label in branch for branch in branches):
            logging.log_first_n(
                logging.WARNING, "%r is zero when a `cond` takes a branch that lacks it.", 3, label.name
            )
    return found
