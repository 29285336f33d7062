"""The interface between a step and a model library."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxloop.types import Context

Use = Callable[[Any, Context], Any]
"""Runs the user's `loss_fn` on a model of the user's own kind."""


class Variables(NamedTuple):
    """A model's arrays, as `TrainState` keeps them. Only `params` are trained."""

    params: Any
    batch_stats: Any
    model_state: Any


class Model(abc.ABC):
    """Turns arrays into a model object and back. `Step` accepts any implementation as its model."""

    # For `TrainState.apply_fn`. Only Linen has one.
    apply_fn: Callable[..., Any] | None = None
    takes_init_fn = False
    scales_loss = False

    @abc.abstractmethod
    def init(self, ctx: Context, use: Use) -> Variables:
        """Returns the first variables. A model that learns its shapes by being called calls `use`."""

    @abc.abstractmethod
    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Builds the model and returns `use(model, ctx)`, with the variables as that call left them."""

    @abc.abstractmethod
    def bind(self, variables: Variables) -> Any:
        """Returns the user's kind of model, ready for inference."""

    def merge_params(self, params: Any) -> Any:
        """Returns the parameters of the model within all wrappers."""
        return params

    def trainable_mask(self, params: Any) -> Any:
        """Returns `params` with a bool in place of each array."""
        return jax.tree.map(lambda leaf: True, params)
