"""Runs a model and its loss on one batch: to make the model's variables, and to compute the outputs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp

from jaxloop import models
from jaxloop.step import _adapter, _keys, _loss
from jaxloop.step._kernel import Env
from jaxloop.step._keys import Keys
from jaxloop.step._others import Others
from jaxloop.types import Batch, Context, LossFn, Output, PyTree


@dataclasses.dataclass(frozen=True)
class InitOptions:
    """The arguments of `Step.initialize_model` that are for the model."""

    init_fn: Callable[[Keys, Batch], PyTree] | None = None
    model_state: PyTree = None
    model_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Forward:
    """A model with its loss and its keys.

    Args:
        model: The model.
        loss_fn: Its loss; None if the model's own call gives that.
        train: Whether it runs in train mode.
        base_prng: The keys for initialisation.
        prng_key: Returns the keys of a step, given its number.
    """

    def __init__(
        self,
        model: models.Model,
        loss_fn: LossFn | None,
        train: bool,
        base_prng: Keys,
        prng_key: Callable[[int | jax.Array], Keys],
    ) -> None:
        self.model = model
        self._loss_fn = loss_fn
        self._train = train
        self._base_prng = base_prng
        self._prng_key = prng_key

    def init(self, batch: Batch, env: Env, options: InitOptions) -> models.Variables:
        """Returns the model's first variables."""
        unused = set(options.model_kwargs)
        if options.init_fn and not self.model.takes_init_fn:
            unused.add("init_fn")
        if options.model_state is not None and self.model.takes_init_fn:
            unused.add("model_state")

        def run_model(model: Any, ctx: Context) -> object:
            if self._loss_fn is None:
                unused.difference_update(options.model_kwargs)
                return _call_model(model, batch, **options.model_kwargs)
            loss = functools.partial(self._loss_fn, model, batch, ctx)
            return env.models.as_far_as_possible(loss) if isinstance(env.models, Others) else loss()

        keys = _keys.of_member(self._base_prng, env.member)
        key, rngs = _keys.for_context(keys)
        ctx = Context(
            key=key,
            rngs=rngs,
            train=self._train,
            step=jnp.zeros((), jnp.int32),
            model_state=options.model_state,
            models=env.models,
            linen_variables=options.init_fn(keys, batch) if options.init_fn else None,
        )
        try:
            with _adapter.given(env):
                variables = self.model.init(ctx, run_model)
        except KeyError as error:
            error.add_note("`initialize_model` runs the loss, so its example needs all that a batch has, labels too.")
            raise
        except flax.errors.ApplyScopeInvalidVariablesTypeError as error:
            error.add_note("The first argument of a `loss_fn` is the model with its weights in it. Simply call it.")
            raise
        models.check_requirements(self.model, variables.params, ctx)
        if unused:
            raise TypeError(
                f"`initialize_model` has no use for {', '.join(sorted(unused))} here. `init_fn` is for Linen, "
                "`model_state` for plain pytrees, and other keywords for a Linen model without a `loss_fn`."
            )
        return variables

    def apply(
        self, variables: models.Variables, batch: Batch, env: Env, step: int | jax.Array, microbatch: jax.Array | None
    ) -> tuple[Output, models.Variables]:
        """Returns the losses and the metrics, and the variables as the model left them.

        An evaluation gets the very `variables` back, unless its loss has called `ctx.update`.
        """
        is_updated = False

        def run_model(model: Any, ctx: Context) -> Output:
            nonlocal is_updated
            ctx.added_losses.clear()  # A model may be traced twice.
            result = self._loss_fn(model, batch, ctx) if self._loss_fn else _call_model(model, batch)
            is_updated = ctx.updated
            outputs = _loss.outputs_of(result, self._train, has_loss_fn=self._loss_fn is not None)
            return {**outputs, **_loss.added_outputs(ctx.added_losses)}

        with _adapter.given(env):  # `prng_key` may be the user's, and the loss may call it.
            keys = self._prng_key(step)
            if microbatch is not None:
                keys = _keys.fold_in(keys, microbatch)
            key, rngs = _keys.for_context(keys)
            ctx = Context(
                key=key, rngs=rngs, train=self._train, step=step, batch_index=env.batch_index, models=env.models
            )
            outputs, new_variables = self.model.apply(variables, ctx, run_model)
        models.check_requirements(self.model, variables.params, ctx)
        if self._train and ctx.penalties:
            outputs = {**outputs, _loss.PENALTY: sum(ctx.penalties)}
        return outputs, new_variables if self._train or is_updated else variables


def _call_model(model: Any, batch: Batch, /, **kwargs: Any) -> object:
    """Calls the model for its loss, in a step without a `loss_fn`."""
    if not callable(model):
        raise TypeError(f"A {type(model).__name__} cannot be called for a loss. Pass a `loss_fn`.")
    takes_several_arguments = isinstance(model, models.Module) and type(batch) is tuple
    arguments = batch if takes_several_arguments else (batch,)
    try:
        return model(*arguments, **kwargs)
    except Exception as error:
        error.add_note("The step has no `loss_fn`, so it called the model with the whole batch.")
        raise
