"""Runs a traced program one equation at a time, and traces functions whose arguments are not all arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.extend.core as core
from jax.extend import source_info_util

from jaxloop._jaxpr._types import AnyJaxpr, Params, PyTree
from jaxloop._util import _tree

_Value = TypeVar("_Value")


def arrays_of(tree: PyTree) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """Returns the arrays and `ShapeDtypeStruct`s in a tree, and a function that rebuilds the tree with others."""
    leaves, structure = jax.tree.flatten(tree)
    indices = [i for i, leaf in enumerate(leaves) if _tree.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)]

    def rebuild(arrays: Sequence[Any]) -> PyTree:
        new_leaves = list(leaves)
        for i, array in zip(indices, arrays, strict=True):
            new_leaves[i] = array
        return jax.tree.unflatten(structure, new_leaves)

    return [leaves[i] for i in indices], rebuild


def opened(jaxpr: AnyJaxpr) -> tuple[core.Jaxpr, list[jax.Array]]:
    """Returns an open or closed jaxpr as an open one, and its constants."""
    if isinstance(jaxpr, core.ClosedJaxpr):
        return jaxpr.jaxpr, list(jaxpr.consts)
    return jaxpr, []


def evaluate(
    jaxpr: AnyJaxpr,
    arguments: Sequence[_Value],
    run: Callable[[core.JaxprEqn, list[_Value]], Sequence[_Value]],
    lift: Callable[[Any], _Value],
) -> list[_Value]:
    """Interprets a jaxpr, and returns its results.

    Args:
        jaxpr: The program.
        arguments: A value for each of its inputs.
        run: From an equation and the values of its inputs to those of its outputs.
        lift: Turns a constant of the program into a value.
    """
    jaxpr, consts = opened(jaxpr)
    values = dict(zip(jaxpr.constvars, map(lift, consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))
    last_uses = _last_uses(jaxpr)

    def read(variable: core.Var | core.Literal) -> _Value:
        if isinstance(variable, core.Literal):
            return lift(variable.val)
        return values[variable]

    for equation in jaxpr.eqns:
        source = equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack), equation.ctx.manager:
            outputs = run(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
        for variable in equation.invars:
            if isinstance(variable, core.Var) and last_uses.get(variable) is equation:
                values.pop(variable, None)
    return [read(variable) for variable in jaxpr.outvars]


def _last_uses(jaxpr: core.Jaxpr) -> dict[core.Var, core.JaxprEqn]:
    """Returns the equation after which each variable can be freed. The program's results are left out."""
    last_uses = {}
    for equation in jaxpr.eqns:
        for variable in equation.invars:
            if isinstance(variable, core.Var):
                last_uses[variable] = equation
    for variable in jaxpr.outvars:
        if isinstance(variable, core.Var):
            last_uses.pop(variable, None)
    return last_uses


def bind(equation: core.JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs an equation as it is, custom derivatives included."""
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def manual_axes(params: Params) -> frozenset[str]:
    """Returns the axes that a `shard_map` maps over. Versions of JAX record them under different names."""
    return frozenset(params.get("newly_manual_axes") or params.get("manual_axes") or params["mesh"].axis_names)


def scan_inputs(equation: core.JaxprEqn, inputs: list[_Value]) -> tuple[list[_Value], list[_Value], list[_Value]]:
    """Returns a scan's constants, its carry, and what it scans over."""
    params = equation.params
    # Versions of JAX record these counts in different ways.
    if "num_consts" in params:
        num_consts = params["num_consts"]
        num_carry = params["num_carry"]
    else:
        num_consts, num_carry, _ = map(len, params["ft_in"].unpack())
    carry_end = num_consts + num_carry
    return inputs[:num_consts], inputs[num_consts:carry_end], inputs[carry_end:]
