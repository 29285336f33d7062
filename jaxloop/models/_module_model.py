"""A `jaxloop.nn` module as the model of a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxloop.models import _params
from jaxloop.models._base import Model, Use, Variables
from jaxloop.models._module import Module
from jaxloop.models._tracing import Run
from jaxloop.types import Context


class ModuleModel(Model):
    """`loss_fn` gets the module itself, and runs where modules can be called."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def init(self, ctx: Context, use: Use) -> Variables:
        run = Run(key=ctx.rngs.get("params", ctx.key), train=ctx.train, creates=True)
        return Variables(*_params.split(self.module._run(run, None, lambda: use(self.module, ctx))[1]), {})

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        # The fold keeps the module's keys apart from those that `loss_fn` gets by splitting `ctx.key`.
        run = Run(key=jax.random.fold_in(ctx.key, 2**31), train=ctx.train)
        params = _params.joined(variables.params, variables.batch_stats)
        result, after = self.module._run(run, params, lambda: use(self.module, ctx))
        ctx._penalties.extend(run.penalties.values())
        return result, variables._replace(batch_stats=_params.split(after)[1])

    def bind(self, variables: Variables) -> Callable[..., Any]:
        return functools.partial(self._infer, _params.joined(variables.params, variables.batch_stats))

    def merge_params(self, params: Any) -> Any:
        return self.module.merge_params(params)

    def _infer(self, params: Any, *inputs: Any, key: Any = None, **keywords: Any) -> Any:
        return self.module._run(Run(key=key), params, lambda: self.module(*inputs, **keywords))[0]
