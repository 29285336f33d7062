"""Traces functions whose arguments and results are not all arrays, and runs single equations of the trace."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
from jax.extend import source_info_util

from jaxloop._util import _tree


def arrays_of(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns the arrays and shapes in a tree, and the function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if _tree.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)]

    def rebuilt(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuilt


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Returns an open or closed jaxpr as an open one, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def evaluate(jaxpr: Any, arguments: Sequence[Any], run: Callable[..., Any], lift: Callable[[Any], Any]) -> list[Any]:
    """Runs a jaxpr with `run(equation, inputs) -> outputs`. Its constants go through `lift`."""
    jaxpr, consts = opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(lift, consts), *arguments], strict=True))
    last = {x: equation for equation in jaxpr.eqns for x in equation.invars if isinstance(x, core.Var)}
    last.update(dict.fromkeys(x for x in jaxpr.outvars if isinstance(x, core.Var)))

    def read(variable: Any) -> Any:
        return lift(variable.val) if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
            values.update(zip(equation.outvars, run(equation, list(map(read, equation.invars))), strict=True))
        for variable in equation.invars:
            if isinstance(variable, core.Var) and last[variable] is equation:
                values.pop(variable, None)
    return list(map(read, jaxpr.outvars))


def bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is, custom derivatives included."""
    result = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
    return list(result) if equation.primitive.multiple_results else [result]


def scan_inputs(equation: Any, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns a scan's constants, its carry, and what it scans over."""
    params = equation.params
    if "num_consts" in params:
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = map(len, params["ft_in"].unpack())
    return inputs[:consts], inputs[consts : consts + carry], inputs[consts + carry :]
