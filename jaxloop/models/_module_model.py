"""A `jaxloop.nn` module as the model of a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxloop.models import _params
from jaxloop.models._base import Model, Use, Variables
from jaxloop.models._module import Module
from jaxloop.models._tracing import ModuleRun
from jaxloop.types import Context, PyTree


class ModuleModel(Model):
    """`loss_fn` gets the module itself, and runs where modules can be called."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def init(self, ctx: Context, use: Use) -> Variables:
        run = ModuleRun(key=ctx.rngs.get("params", ctx.key), train=ctx.train, initializing=True)
        _, params = self.module._run(run, None, lambda: use(self.module, ctx))
        weights, stats = _params.split_stats(params)
        return Variables(weights, stats, model_state={})

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        # The fold keeps the module's keys apart from those that `loss_fn` gets by splitting `ctx.key`.
        run = ModuleRun(key=jax.random.fold_in(ctx.key, 2**31), train=ctx.train)
        params = _params.join_stats(variables.params, variables.batch_stats)
        result, updated = self.module._run(run, params, lambda: use(self.module, ctx))
        ctx.penalties.extend(run.penalties.values())
        _, stats = _params.split_stats(updated)
        return result, variables._replace(batch_stats=stats)

    def bind(self, variables: Variables) -> Callable[..., Any]:
        params = _params.join_stats(variables.params, variables.batch_stats)
        return functools.partial(self._infer, params)

    def merge_params(self, params: PyTree) -> PyTree:
        return self.module._merge_params(params)

    def merge_variables(self, variables: Variables) -> PyTree:
        return _params.join_stats(self.merge_params(variables.params), variables.batch_stats)

    def _infer(self, params: PyTree, *inputs: Any, key: jax.Array | None = None, **keywords: Any) -> Any:
        result, _ = self.module._run(ModuleRun(key=key), params, lambda: self.module(*inputs, **keywords))
        return result
