"""The interface between a step and a model library."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax

from jaxloop._state import _eval_weights
from jaxloop._util import _repr
from jaxloop.types import Context, PyTree

UserModel = Any
"""A model as its own library has it: a Linen, NNX, Equinox or `jaxloop.nn` module, or a pytree of arrays."""
Use = Callable[[UserModel, Context], Any]
"""Runs the user's `loss_fn` on a model of the user's own kind."""


class Variables(NamedTuple):
    """A model's arrays, as `TrainState` keeps them.

    Attributes:
        params: The parameters. Only these are trained.
        batch_stats: BatchNorm statistics.
        model_state: Every other array.
    """

    params: PyTree
    batch_stats: PyTree
    model_state: PyTree


class _NoneOnInstances:
    """A default of None that the class does not show, or a dataclass would take it for the default of its field."""

    def __get__(self, instance: object, owner: type) -> None:
        if instance is None:
            raise AttributeError("Only an instance has this attribute.")


class Model(abc.ABC):
    """Turns arrays into a model object and back. `Step` accepts any implementation as its model.

    Derive from this class to support another model library: `init`, `apply` and `bind` are enough. To change how
    an existing model is trained, derive from `Wrapper`.

    A step asks only the outermost model what to train and whether to scale the loss. So a model that holds a `Frozen`,
    a `LoRA` or a float16 `MixedPrecision` must pass on `trainable_mask` and `scales_loss`, as `Wrapper` does.

    Attributes:
        inner: The model that this one wraps, or None.
        apply_fn: The value for `TrainState.apply_fn`. Only an unwrapped Linen model has one.
        takes_init_fn: Whether `init` reads the result of `initialize_model`'s `init_fn`, in `ctx.linen_variables`.
        scales_loss: Whether a train step must scale the loss dynamically, as float16 needs.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import jaxloop as jl
        >>> class Gain(jl.models.Model):
        ...     def init(self, ctx, use):
        ...         return jl.models.Variables(params=jnp.float32(2), batch_stats={}, model_state={})
        ...
        ...     def apply(self, variables, ctx, use):
        ...         return use(self.bind(variables), ctx), variables
        ...
        ...     def bind(self, variables):
        ...         return lambda x: variables.params * x
        >>> step = jl.Step(jax.random.key(0), Gain())
        >>> float(step.bind(step.initialize_model((1,)))(3))
        6.0
    """

    inner = cast("Model | None", _NoneOnInstances())
    apply_fn: Callable[..., Any] | None = None
    takes_init_fn: bool = False
    scales_loss: bool = False

    def __repr__(self) -> str:
        return _repr.of(self, inner=self.inner)

    @property
    def trains_in_float32(self) -> bool:
        """Internal. Whether a state holds the trained weights in float32, if the model has them in half precision."""
        return isinstance(self.inner, Model) and self.inner.trains_in_float32

    @property
    def has_batch_norm_in_state(self) -> bool:
        """Internal. Whether it has a BatchNorm whose statistics are in `model_state`, rather than in `batch_stats`."""
        return isinstance(self.inner, Model) and self.inner.has_batch_norm_in_state

    @abc.abstractmethod
    def init(self, ctx: Context, use: Use) -> Variables:
        """Returns the first variables.

        Args:
            ctx: Holds the random keys.
            use: `use(model, ctx)` runs the loss on an example batch. Call it if the model learns its shapes that way.
        """

    @abc.abstractmethod
    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Builds the model and runs the loss on it. Must be pure.

        Args:
            variables: The current arrays.
            ctx: Holds the random keys and the mode.
            use: `use(model, ctx)` runs the loss on the current batch.

        Returns:
            The result of `use`, and the variables as that call left them.
        """

    @abc.abstractmethod
    def bind(self, variables: Variables) -> UserModel:
        """Returns the user's kind of model, ready for inference.

        Args:
            variables: The arrays that it should hold.
        """

    def merge_params(self, params: PyTree) -> PyTree:
        """Returns the parameters of the model inside all wrappers. By default, `params` itself.

        Args:
            params: This model's parameters.
        """
        return params

    def merge_variables(self, variables: Variables) -> PyTree:
        """Returns all the arrays of the model inside all wrappers, in a tree like its own library's, for an export.

        By default that is `merge_params`; with further arrays, a dict of "params", "batch_stats" and "model_state".

        Args:
            variables: This model's arrays.
        """
        others = {"batch_stats": variables.batch_stats, "model_state": variables.model_state}
        return _eval_weights.beside(self.merge_params(variables.params), others)

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns `params` with a Python bool in place of each array: whether it is trained. By default, all are.

        Args:
            params: This model's parameters. They may be tracers, so go by their paths and shapes.
        """
        return jax.tree.map(lambda leaf: True, params)

    def native_params(self, params: PyTree) -> PyTree:
        """Returns `params` in the containers of the model's own library, for an optimizer's mask that was made there.

        Args:
            params: A tree like this model's parameters. The order of its leaves must be kept.
        """
        return params if self.inner is None else self.inner.native_params(params)
