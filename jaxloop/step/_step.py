"""A step made of a model, a loss and an optimizer."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import logging

from jaxloop import _batches, _paths
from jaxloop.actions._base import ActionLike
from jaxloop.checkpoint import _reading
from jaxloop.models import Variables, as_model
from jaxloop.partition import Partitioner
from jaxloop.step import _keys, _loss
from jaxloop.step._base import BaseStep, as_plain, batch_index
from jaxloop.types import Batch, Context, LossFn, Output, TrainState


class Step(BaseStep):
    """One update or one evaluation of a model.

    Say what it computes in one of three ways: let `model(batch)` be the loss, pass a `loss_fn`, or
    override `run`.

    Args:
        base_prng: A key, or a dict of keys, from which all of the step's randomness follows.
        model: A Linen, NNX or Equinox module, a pytree of arrays, or a `models.Model`.
        optimizer: An optax optimizer; needed with `train=True`.
        partitioner: Where the state and the batches live; by default, on one device.
        train: Whether the step updates the state.
        loss_fn: `(model, batch, ctx) -> loss` or `(loss, metrics)`. `model` is your own kind of object with
            the current weights, and `ctx` is a `types.Context`. In evaluation the loss may be None.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
    """

    def __init__(
        self,
        base_prng: Any,
        model: Any,
        optimizer: optax.GradientTransformation | None = None,
        partitioner: Partitioner | None = None,
        train: bool = False,
        *,
        loss_fn: LossFn | None = None,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
    ) -> None:
        super().__init__(partitioner, train, begin_actions, end_actions)
        if train and optimizer is None:
            raise ValueError("`train=True` needs an optimizer. Pass one, such as `optax.adam(1e-3)`.")
        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"`optimizer` must be optax's, such as `optax.adam(1e-3)`; got {optimizer!r:.80}.")
        _check_loss_fn(loss_fn)
        self._base_prng = _keys.checked(base_prng)
        self._model = model
        self._adapter = as_model(model)
        self._optimizer = optimizer
        self._loss_fn = loss_fn
        self._num_params: int | None = None

    @property
    def model(self) -> Any:
        """The model as it was given, without the trained weights; see `bind`."""
        return self._model

    @property
    def num_params(self) -> int | None:
        """The number of trained values, once `initialize_model` has run."""
        return self._num_params

    def prng_key(self, step: Any) -> Any:
        """Returns that step's key, or dict of keys. In evaluation it also depends on the batch's index."""
        keys = _keys.fold(self._base_prng, step)
        return keys if self.train else _keys.for_evaluation(keys, batch_index.get())

    def initialize_model(
        self,
        spec: Any,
        log_num_params: bool = False,
        *,
        init_fn: Callable[[Any, Batch], Any] | None = None,
        model_state: Any = None,
        **kwargs: Any,
    ) -> TrainState:
        """Returns the state at step 0.

        Args:
            spec: A batch, a shape, or a tree of shapes, `(shape, dtype)` pairs or `ShapeDtypeStruct`s.
            log_num_params: Log the number of parameters.
            init_fn: For Linen, `(key, batch) -> variables`, in place of running `loss_fn`.
            model_state: For a plain pytree, the first value of `ctx.model_state`.
            **kwargs: For a Linen model without a `loss_fn`, further arguments of its call.
        """
        init, batch = self._initializer(spec, init_fn, model_state, kwargs)
        state = self.partitioner.shard_init_fn(init)(batch)
        self._num_params = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        if log_num_params:
            logging.warning("The model has %s parameters.", f"{self._num_params:,}")
        return state

    def _initializer(
        self, spec: Any, init_fn: Any, model_state: Any, kwargs: dict[str, Any]
    ) -> tuple[Callable[[Batch], TrainState], Batch]:
        """Returns the function from a batch to the first state, and the batch to give it."""
        unused = {
            *kwargs,
            *(["init_fn"] if init_fn else []),
            *([] if model_state is None else ["model_state"]),
        }

        def init(batch: Batch) -> TrainState:
            def use(model: Any, ctx: Context) -> Any:
                if self._loss_fn:
                    return self._loss_fn(model, batch, ctx)
                unused.difference_update(kwargs)
                return self._call_model(model, batch, **kwargs)

            ctx = Context(**_keys.streams(self._base_prng), train=self.train, step=jnp.zeros((), jnp.int32))
            ctx = dataclasses.replace(
                ctx, model_state=model_state, _variables=init_fn and init_fn(self._base_prng, batch)
            )
            variables = self._adapter.init(ctx, use)
            unused.discard("init_fn" if self._adapter._apply_fn else "model_state")
            if unused:
                raise TypeError(
                    f"`initialize_model` has no use for {', '.join(sorted(unused))} here. `init_fn` is for Linen, "
                    "`model_state` for plain pytrees, and other keywords for a Linen model without a `loss_fn`."
                )
            return TrainState.create(apply_fn=self._adapter._apply_fn, tx=self._optimizer, **variables._asdict())

        return init, _batches.as_arrays(self.preprocess_batch(_batches.from_spec(spec)))

    def restore_model(
        self, state: TrainState, checkpoint_dir: _paths.PathLike, step: int | str | None = None
    ) -> TrainState:
        """Returns a checkpoint's state, laid out like `state`. An eval step reads no optimizer state.

        `step` is a step, "best", or None for the latest. With None, a directory without checkpoints gives `state`
        back, with a warning.
        """
        try:
            checkpoint = _reading.locate(checkpoint_dir, step)
        except FileNotFoundError as error:
            if step is not None:
                raise
            logging.warning("%s The state stays as it is.", error)
            return state
        return checkpoint.restore(state, for_evaluation=not self.train)

    def bind(self, state: TrainState) -> Any:
        """Returns your kind of model with the weights of `state`, ready for inference."""
        return self._adapter.bind(_variables(state))

    def run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        """Runs the loss and, in training, one update. Pure. An override advances `state.step` itself."""
        state, outputs = self._compute(state, batch)
        return state, as_plain(outputs)

    def _run_exactly(self, state: TrainState, batch: Batch) -> Any:
        return self.run(state, batch) if self._overrides("run", Step) else self._compute(state, batch)

    def _compute(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output]:
        variables = _variables(state)
        keys = _keys.streams(self.prng_key(state.step))
        ctx = Context(**keys, train=self.train, step=state.step, batch_index=batch_index.get())
        if not self.train:
            return state, self._forward(variables, batch, ctx)[0]
        if state.tx is None:
            raise ValueError("The state has no optimizer state. Make it with the train step's `initialize_model`.")

        def objective(params: Any) -> tuple[jax.Array, tuple[Output, Variables]]:
            outputs, after = self._forward(variables._replace(params=params), batch, ctx)
            return _loss.objective(outputs["loss"]), (outputs, after)

        (value, (outputs, after)), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        updated = state.replace(tx=self._optimizer).apply_gradients(
            grads=grads, value=value, batch_stats=after.batch_stats, model_state=after.model_state
        )
        return updated.replace(tx=state.tx), outputs

    def _forward(self, variables: Variables, batch: Batch, ctx: Context) -> tuple[Output, Variables]:
        def use(model: Any, ctx: Context) -> Output:
            result = self._loss_fn(model, batch, ctx) if self._loss_fn else self._call_model(model, batch)
            return _loss.outputs_of(result, self.train, self._loss_fn is not None)

        return self._adapter.apply(variables, ctx, use)

    def _call_model(self, model: Any, batch: Batch, /, **kwargs: Any) -> Any:
        if not callable(model):
            raise TypeError(f"A {type(model).__name__} cannot be called for a loss. Pass a `loss_fn`.")
        try:
            return model(batch, **kwargs)
        except Exception as error:
            error.add_note("The step has no `loss_fn`, so it called the model with the whole batch.")
            raise


def _variables(state: Any) -> Variables:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"The state is a {type(state).__module__}.{type(state).__name__}, but this step needs a "
            "`jaxloop.types.TrainState`, as `initialize_model` returns. For a state of your own, use `FunctionStep`."
        )
    return Variables(state.params, state.batch_stats, state.model_state)


def _check_loss_fn(loss_fn: Any) -> None:
    try:
        if loss_fn is not None:
            inspect.signature(loss_fn).bind("model", "batch", "ctx")
    except TypeError as error:
        raise TypeError(f"`loss_fn` must be a function of `(model, batch, ctx)`: {error}.") from None
    except ValueError:  # Some built-in callables do not tell their signature.
        pass
