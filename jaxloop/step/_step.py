"""A step made of a model, a loss and an optimizer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import logging

from jaxloop import _compat
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _batches, _paths, _settings
from jaxloop.actions import ActionLike
from jaxloop.checkpoint import _reading
from jaxloop.models import Variables, as_model
from jaxloop.models._module import Module
from jaxloop.models._wrappers import Wrapper
from jaxloop.partition import Partitioner
from jaxloop.step import _gradients, _keys, _loss, _recipe, _weights
from jaxloop.step._base import BaseStep, batch_index
from jaxloop.step._microbatches import Microbatches
from jaxloop.types import Batch, Context, LossFn, Output, TrainState


class Step(BaseStep):
    """One update or one evaluation of a model.

    Say what it computes in one of three ways: let `model(batch)` be the loss, pass a `loss_fn`, or
    override `run`.

    Args:
        base_prng: A key, or a dict of keys, from which all of the step's randomness follows.
        model: A Linen, NNX, Equinox or `jaxloop.nn` module, a pytree of arrays, or a `models.Model`.
        optimizer: An optax optimizer; needed with `train=True`.
        partitioner: Where the state and the batches live; by default, on one device.
        train: Whether the step updates the state.
        loss_fn: `(model, batch, ctx) -> loss` or `(loss, metrics)`. `model` is your own kind of object with
            the current weights, and `ctx` is a `types.Context`. In evaluation the loss may be None.
        microbatches: Run a batch in that many parts, one after the other, for one update and less memory.
        skip_nonfinite: A step with a NaN or infinite loss or gradient changes only the step count.
        ema_decay: Keep an exponential moving average of the weights, in `state.extras["ema"]`.
        use_ema: Evaluate and `bind` with that average.
        log_norms: Add the outputs `grad_norm` and `update_norm`.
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
        microbatches: int = 1,
        skip_nonfinite: bool = False,
        ema_decay: float | None = None,
        use_ema: bool = False,
        log_norms: bool = False,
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
        self._recipe = _recipe.Recipe(
            train=train,
            microbatches=microbatches,
            skip_nonfinite=skip_nonfinite,
            ema_decay=ema_decay,
            use_ema=use_ema,
            log_norms=log_norms,
            scales_loss=self._adapter.scales_loss,
        )
        self._computed = False
        self._state_shapes: TrainState | None = None

    @property
    def model(self) -> Any:
        """The model as it was given, without the trained weights; see `bind`."""
        return self._model

    @property
    def num_params(self) -> int | None:
        """The number of values in the parameters, once `initialize_model` has run."""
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
        log_num_flops: bool = False,
        init_fn: Callable[[Any, Batch], Any] | None = None,
        model_state: Any = None,
        **kwargs: Any,
    ) -> TrainState:
        """Returns the state at step 0.

        Args:
            spec: A batch, a shape, or a tree of shapes, `(shape, dtype)` pairs or `ShapeDtypeStruct`s.
            log_num_params: Log the number of parameters.
            log_num_flops: Log the FLOPs of a step on a batch like `spec`.
            init_fn: For Linen, `(key, batch) -> variables`, in place of running `loss_fn`.
            model_state: For a plain pytree, the first value of `ctx.model_state`.
            **kwargs: For a Linen model without a `loss_fn`, further arguments of its call.
        """
        init, batch = self._initializer(init_fn, kwargs, model_state), self._example(spec)
        with _settings.as_asked():
            state = self.partitioner.shard_init_fn(init)(batch)
        self._state_shapes = jax.tree.map(shape_of, state)
        if log_num_flops:
            self._note_flops(state, batch)
            self._counters.log_flops()
        self._num_params = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        if log_num_params:
            logging.warning("The model has %s parameters.", f"{self._num_params:,}")
        return state

    def _example(self, spec: Any) -> Batch:
        return _batches.as_arrays(self.preprocess_batch(_batches.from_spec(spec)))

    def _initializer(self, init_fn: Any, kwargs: dict[str, Any], model_state: Any) -> Callable[[Batch], TrainState]:
        """Returns the function from a batch to the first state."""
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
            unused.discard("init_fn" if self._adapter.takes_init_fn else "model_state")
            if unused:
                raise TypeError(
                    f"`initialize_model` has no use for {', '.join(sorted(unused))} here. `init_fn` is for Linen, "
                    "`model_state` for plain pytrees, and other keywords for a Linen model without a `loss_fn`."
                )
            trained = self._trained(variables.params).of(variables.params)
            if self.train and jax.tree.leaves(variables.params) and not jax.tree.leaves(trained):
                raise ValueError("Every parameter is frozen, so there is nothing to train. Narrow `where`.")
            fields = {**variables._asdict(), "params": trained, "extras": self._recipe.extras(trained)}
            state = TrainState.create(apply_fn=self._adapter.apply_fn, tx=self._optimizer, **fields)
            return state.replace(params=variables.params)

        return init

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
        return self._adapter.bind(self._for_inference(state))

    def run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        """Runs the loss and, in training, one update. Pure. An override advances `state.step` itself."""
        state, outputs = self._compute(state, batch)
        scalars = _weights.as_scalars(outputs)
        _weights.announce(_weights.pair_up(scalars, _weights.typed_entries(outputs)))
        return state, scalars

    def _run_with_types(self, state: TrainState, batch: Batch) -> Any:
        if not _compat.overrides(self, Step, "run"):
            return self._compute(state, batch)
        result = super()._run_with_types(state, batch)
        if not self._computed:
            self._refuse_ignored_options()
        return result

    def _state_shapes_for(self, batch: Batch | None) -> TrainState | None:
        if self._state_shapes is None and batch is not None:
            return jax.eval_shape(self._initializer(None, {}, None), batch)
        return self._state_shapes

    def initializer(self, spec: Any) -> tuple[Callable[[Batch], TrainState], Batch]:
        """Returns the function from a batch to the first state, and an example batch."""
        return self._initializer(None, {}, None), self._example(spec)

    def _traced(self, state: Any, batch: Any, index: Any) -> Any:
        return self._run_checked(state, batch, index)

    def _placed(self, batch: Any, whole: bool) -> Any:
        return self.program().place_batch(batch, is_global=whole)

    def _refuse_ignored_options(self) -> None:
        wrappers = [type(self._adapter).__name__] if isinstance(self._adapter, Wrapper) and self.train else []
        if ignored := self._recipe.given() + wrappers:
            raise ValueError(
                f"{type(self).__name__} overrides `run`, which would ignore {' and '.join(ignored)}. Drop that, or "
                "call `super().run(state, batch)`."
            )

    def _compute(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output]:
        is_first, self._computed = not self._computed, True
        variables = _variables(state) if self.train else self._for_inference(state)
        carried = {"batch_stats": variables.batch_stats, "model_state": variables.model_state}
        count = self._recipe.microbatches
        parts = Microbatches(batch, count, self.partitioner) if count > 1 else None
        if is_first and parts and parts.count < count:
            logging.warning(
                "A device has only %d row(s) of this batch, so there are that many microbatches, not %d.",
                parts.count,
                count,
            )
        forward = functools.partial(self._forward, state.step)
        if not self.train:
            if parts is None:
                return state, forward(variables.params, carried, batch, None)[0]
            return state, parts.scan(
                lambda _, part, i, rows: (None, forward(variables.params, carried, part, i)[0]), None
            )[1]
        if state.tx is None:
            raise ValueError("The state has no optimizer state. Make it with the train step's `initialize_model`.")
        trained, scale = self._trained(state.params), self._recipe.scale(state)

        def of_trained(params: Any, *rest: Any) -> tuple[Output, Any]:
            return forward(trained.into(state.params, params), *rest)

        if parts is None:
            found = _gradients.whole(of_trained, trained.of(state.params), carried, batch, scale)
        else:
            found = _gradients.accumulated(of_trained, trained.of(state.params), carried, parts, scale)
        state, own = self._recipe.update(state, self._optimizer, trained, found)
        return state, _loss.with_own(found.outputs, own)

    def _forward(self, step: Any, params: Any, carried: Any, batch: Batch, microbatch: Any) -> tuple[Output, Any]:
        def use(model: Any, ctx: Context) -> Output:
            result = self._loss_fn(model, batch, ctx) if self._loss_fn else self._call_model(model, batch)
            return _loss.outputs_of(result, self.train, self._loss_fn is not None)

        keys = self.prng_key(step) if microbatch is None else _keys.fold(self.prng_key(step), microbatch)
        ctx = Context(**_keys.streams(keys), train=self.train, step=step, batch_index=batch_index.get())
        outputs, after = self._adapter.apply(Variables(params, **carried), ctx, use)
        if self.train and ctx._penalties:
            outputs = {**outputs, _loss.PENALTY: sum(ctx._penalties)}
        return outputs, {"batch_stats": after.batch_stats, "model_state": after.model_state}

    def _trained(self, params: Any) -> _recipe.Trained:
        return _recipe.Trained(self._adapter.trainable_mask(params))

    def _for_inference(self, state: TrainState) -> Variables:
        variables = _variables(state)
        if not self._recipe.use_ema:
            return variables
        trained = self._trained(state.params)
        live = trained.of(state.params)
        return variables._replace(
            params=trained.into(state.params, optax.tree.cast_like(_recipe.averaged(state, live), live))
        )

    def _call_model(self, model: Any, batch: Batch, /, **kwargs: Any) -> Any:
        if not callable(model):
            raise TypeError(f"A {type(model).__name__} cannot be called for a loss. Pass a `loss_fn`.")
        try:
            return model(*batch if isinstance(model, Module) and type(batch) is tuple else [batch], **kwargs)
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
