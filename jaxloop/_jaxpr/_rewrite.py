"""Replaces primitives in a traced program, in its nested programs too."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.extend.core as core

Rule = Callable[..., Any]
"""`(primitive, params, *operands) -> result`, with the result's shape and dtype unchanged."""


def rewritten(jaxpr: Any, names: Collection[str], rule: Rule) -> Any:
    """Returns an open or closed jaxpr in which `rule` stands for each primitive of those names."""

    def has_any(jaxpr: Any) -> bool:
        return any(e.primitive.name in names or any(map(has_any, core.jaxprs_in_params(e.params))) for e in jaxpr.eqns)

    def within(param: Any) -> Any:
        if not isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return tuple(map(within, param)) if type(param) is tuple else param
        if not has_any(param):
            return param
        if not isinstance(param, core.Jaxpr):
            return param.replace(jaxpr=within(param.jaxpr))
        return param.replace(eqns=list(map(replaced, param.eqns)))

    def replaced(equation: Any) -> Any:
        if equation.primitive.name not in names:
            return equation.replace(params={name: within(value) for name, value in equation.params.items()})
        substitute = jax.jit(functools.partial(rule, equation.primitive, equation.params))
        with equation.ctx.manager:
            (call,) = jax.make_jaxpr(substitute)(*(variable.aval for variable in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)

    return within(jaxpr)


def through(rewrite: Callable[[Any], Any], fn: Callable[[], Any]) -> Any:
    """Traces `fn`, which may close over tracers, and returns the result of the rewritten program."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(rewrite(traced).jaxpr, traced.consts))
