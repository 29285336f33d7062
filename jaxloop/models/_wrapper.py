"""The base of the models that wrap another."""

import abc
from typing import Any

import jax

from jaxloop._state import _eval_weights, _select
from jaxloop._util import _tree
from jaxloop.models import _requirements
from jaxloop.models._adapt import as_model
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._module import Module
from jaxloop.models._pytree import with_buffers
from jaxloop.types import Context, PyTree, TrainState


class Wrapper(Model):
    """A model that passes everything on to an inner model. Derive from it, and override what should differ.

    It has no `apply_fn`, because the inner model's would bypass the wrapper.

    Args:
        model: Any model. `self.inner` is its `Model`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import jaxloop as jl
        >>> class NonNegative(jl.models.Wrapper):
        ...     def inner_params(self, params):
        ...         return jax.tree.map(jnp.abs, params)
        >>> model = NonNegative({"w": -2.0})
        >>> step = jl.Step(jax.random.key(0), model, loss_fn=lambda model, x, ctx: model["w"] * x)
        >>> float(step.bind(step.initialize_model((1,)))["w"])
        2.0
    """

    inner: Model

    def __init__(self, model: UserModel | Model) -> None:
        self.inner = as_model(model)
        self.takes_init_fn = self.takes_init_fn or self.inner.takes_init_fn
        self.scales_loss = self.scales_loss or self.inner.scales_loss

    def init(self, ctx: Context, use: Use) -> Variables:
        """Initialises the inner model, and passes its parameters through `init_params`. See `Model.init`."""
        variables = self.inner.init(ctx, use)
        params = self.init_params(variables.params, ctx.key)
        _requirements.declare(self, params, ctx)
        return variables._replace(params=params)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Applies the inner model to the result of `inner_params`. See `Model.apply`."""
        inner_variables = variables._replace(params=self.inner_params(variables.params))
        result, updated = self.inner.apply(inner_variables, ctx, use)
        _requirements.declare(self, variables.params, ctx)
        return result, updated._replace(params=variables.params)

    def bind(self, variables: Variables) -> UserModel:
        """Binds the inner model to the result of `inner_params`. See `Model.bind`."""
        return self.inner.bind(variables._replace(params=self.inner_params(variables.params)))

    def init_params(self, params: PyTree, key: jax.Array) -> PyTree:
        """Returns the first parameters for the state to hold. By default, the inner model's.

        Args:
            params: The inner model's first parameters.
            key: The random key that the inner model got too. Fold something in before drawing from it.
        """
        return params

    def inner_params(self, params: PyTree) -> PyTree:
        """Returns the parameters that the inner model runs with. By default, `params` itself.

        Args:
            params: This wrapper's parameters. Gradients flow back to them through this method.
        """
        return params

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns the inner model's mask. Override it if `init_params` changes the tree. See `Model.trainable_mask`."""
        return self.inner.trainable_mask(params)

    def merge_params(self, params: PyTree) -> PyTree:
        """Applies `inner_params` of this wrapper and of all inside it. See `Model.merge_params`."""
        return self.inner.merge_params(self.inner_params(params))

    def merge_variables(self, variables: Variables) -> PyTree:
        """Applies `inner_params` of this wrapper and of all inside it. See `Model.merge_variables`."""
        return self.inner.merge_variables(variables._replace(params=self.inner_params(variables.params)))

    def merge(self, params: TrainState | PyTree, *, use_ema: bool = False) -> PyTree:
        """Returns plain weights for the model without any wrapper.

        Args:
            params: A state, or its `params`. Only a state holds the integer arrays of a plain or an Equinox model.
            use_ema: Take the state's averaged weights.
        """
        state = params
        if use_ema:
            params = _averaged_params(state)
        elif isinstance(state, TrainState):
            params = _eval_weights.of(state.params, state.opt_state, state.step)
        else:
            return self.merge_params(params)
        return with_buffers(self.merge_params(params), state.model_state)


class ComposableWrapper(Wrapper):
    """A wrapper that gives a `jaxloop.nn` module when it is put around one, so that other modules can call it."""

    def __new__(cls, model: UserModel | Model = None, *args: Any, **kwargs: Any) -> Any:
        wrapper = super().__new__(cls)
        if not isinstance(model, Module):
            return wrapper
        # Python calls `__init__` only if `__new__` returns an instance of the class.
        wrapper.__init__(model, *args, **kwargs)  # type: ignore[misc]
        return wrapper._as_module(model)

    @abc.abstractmethod
    def _as_module(self, module: Module) -> Module:
        """Returns the module that does to `module` what this wrapper does to a model."""


def matching_paths(where: _select.Where, params: PyTree) -> set[str]:
    """Returns the paths of the parameters that `where` selects. Selecting none is an error."""
    paths = [path for path, _ in _tree.named_leaves(params)]
    return set(_select.select(where, paths))


def _averaged_params(state: TrainState) -> PyTree:
    """Returns `state.params` with the moving average in place of each trained weight."""
    if "ema" not in getattr(state, "extras", ()):
        raise ValueError("`use_ema=True` needs the state of a train step that has `ema_decay`.")
    averages = dict(_tree.named_leaves(state.extras["ema"]))

    def averaged(path: str, weight: jax.Array) -> jax.Array:
        return averages[path].astype(weight.dtype) if path in averages else weight

    return _tree.map_named(averaged, state.params)
