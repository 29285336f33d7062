"""Replaces primitives in a traced program, and in the programs nested in it."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.extend.core as core

from jaxloop._jaxpr._evaluate import manual_axes
from jaxloop._jaxpr._types import AnyJaxpr, ClosedJaxpr

JaxprT = TypeVar("JaxprT", bound=AnyJaxpr)
_T = TypeVar("_T")

Rule = Callable[..., jax.Array]
"""`(primitive, params, *operands) -> result`, with the result's shape and dtype unchanged."""


def contains(jaxpr: AnyJaxpr, names: Collection[str]) -> bool:
    """Whether a primitive of those names is in the program, or in one that is nested in it."""
    for equation in jaxpr.eqns:
        nested = core.jaxprs_in_params(equation.params)
        if equation.primitive.name in names or any(contains(inner, names) for inner in nested):
            return True
    return False


def rewritten(jaxpr: JaxprT, names: Collection[str], rule: Rule) -> JaxprT:
    """Returns an open or closed jaxpr in which `rule` stands for each primitive of those names."""

    needs_rewriting = functools.partial(contains, names=names)

    def rewrite_param(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewrite_param, param))
        if not isinstance(param, AnyJaxpr) or not needs_rewriting(param):
            return param
        if isinstance(param, core.Jaxpr):
            return param.replace(eqns=[rewrite_equation(equation) for equation in param.eqns])
        return param.replace(jaxpr=rewrite_param(param.jaxpr))

    def rewrite_nested(equation: core.JaxprEqn) -> core.JaxprEqn:
        return equation.replace(params={name: rewrite_param(value) for name, value in equation.params.items()})

    def rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive.name == "shard_map" and needs_rewriting(equation.params["jaxpr"]):
            return _as_in_body(equation, functools.partial(rewrite_nested, equation))
        if equation.primitive.name not in names:
            return rewrite_nested(equation)
        # Under `jit`, the rule traces to a single equation, which can take the old one's place.
        substitute = jax.jit(functools.partial(rule, equation.primitive, equation.params))
        operands = [variable.aval for variable in equation.invars]
        with equation.ctx.manager:
            (call,) = jax.make_jaxpr(substitute)(*operands).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)

    return rewrite_param(jaxpr)


def _as_in_body(shard_map: core.JaxprEqn, fn: Callable[[], _T]) -> _T:
    """Calls `fn` under the axes of a `shard_map`. Only there does tracing note along which of them a value varies."""
    params = shard_map.params
    results = []
    mapped = jax.shard_map(
        lambda: results.append(fn()),
        mesh=params["mesh"].abstract_mesh,
        in_specs=(),
        out_specs=None,
        axis_names=manual_axes(params),
        check_vma=params["check_vma"],
    )
    with shard_map.ctx.manager:
        jax.make_jaxpr(mapped)()
    return results[0]


def through(rewrite: Callable[[ClosedJaxpr], ClosedJaxpr], fn: Callable[[], _T]) -> _T:
    """Traces `fn`, which may close over tracers, and returns the result of the rewritten program."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    leaves = jax.core.eval_jaxpr(rewrite(traced).jaxpr, traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
