"""A step made of a model, a loss and an optimizer."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import logging

from jaxloop import checkpoint, distributed, models
from jaxloop._adapt import _overrides
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _batches, _eval_weights, _hyperparams, _states
from jaxloop._storage import _paths
from jaxloop._util import _arrays, _repr, _settings, _tree
from jaxloop.actions import ActionLike
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import _adopting, _extra_args, _gradients, _keys, _loss, _optimizer, _others, _recipe, _weights
from jaxloop.step._base import BaseStep, Count, batch_index
from jaxloop.step._gradients import Mutables
from jaxloop.step._keys import Keys
from jaxloop.step._microbatches import Microbatches
from jaxloop.step._norms import GroupOf
from jaxloop.types import Batch, Context, LossFn, Output, PyTree, TrainState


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
        skip_nonfinite: A step with a NaN or infinite loss, gradient or statistic changes only the step count.
        ema_decay: Keep an exponential moving average of the weights, in `state.extras["ema"]`. It waits while
            the optimizer only accumulates, as `optax.MultiSteps` does.
        use_ema: Evaluate and `bind` with that average.
        log_norms: Add the outputs `grad_norm` and `update_norm`. A function from a parameter's path to the name of a
            group also adds those, and `weight_norm`, for each group: `grad_norm/<group>`.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        count_examples: Returns the examples in a preprocessed batch on the host; by default, its number of rows.
        count_tokens: Returns the tokens in such a batch. They move the run's clock, and weight nothing.
        state_class: A subclass of `TrainState` for `initialize_model` to make. Its own fields need defaults.

    Example:
        >>> import jax
        >>> import jaxloop as jl
        >>> import numpy as np
        >>> import optax
        >>> def loss_fn(weight, x, ctx):
        ...     return (weight * x - 2) ** 2
        >>> step = jl.Step(jax.random.key(0), 0.0, optax.sgd(0.5), train=True, loss_fn=loss_fn)
        >>> state = step.initialize_model(np.ones(4))
        >>> state, outputs = step(state, np.ones(4))
        >>> float(outputs["loss"]), float(state.params)
        (4.0, 2.0)
    """

    def __init__(
        self,
        base_prng: Keys,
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
        log_norms: bool | GroupOf = False,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
        state_class: type[TrainState] | None = None,
    ) -> None:
        super().__init__(
            partitioner, train, begin_actions, end_actions, count_examples=count_examples, count_tokens=count_tokens
        )
        _check_optimizer(optimizer, train)
        _check_loss_fn(loss_fn)
        self._state_class = _checked_state_class(state_class)
        self._base_prng = _keys.checked(base_prng)
        self._model = model
        self._adapter = models.as_model(model)
        self._optimizer = optimizer
        self._probed_state = None if _overrides.overrides(self, Step, "run") else _optimizer.probed_state(optimizer)
        _optimizer.check_usable(self._probed_state)
        self._loss_fn = loss_fn
        self._recipe = _recipe.Recipe(
            train=train,
            microbatches=microbatches,
            skip_nonfinite=skip_nonfinite,
            ema_decay=ema_decay,
            use_ema=use_ema,
            log_norms=log_norms,
            scales_loss=self._adapter.scales_loss,
        )
        self._state_shapes: TrainState | None = None
        self._has_computed = False
        self._has_doubted_loss = False

    def __repr__(self) -> str:
        return _repr.of(
            self,
            model=self._model,
            train=self.train,
            loss_fn=self._loss_fn,
            partitioner=self.partitioner if self.partitioner.mesh else None,
            params=self.num_params,
        )

    @property
    def model(self) -> Any:
        """The model as it was given, without the trained weights; see `bind`."""
        return self._model

    @property
    def num_params(self) -> int | None:
        """The number of values in the parameters, once `initialize_model` has run."""
        if self._state_shapes is None:
            return None
        return sum(leaf.size for leaf in jax.tree.leaves(self._state_shapes.params))

    def prng_key(self, step: int | jax.Array) -> Keys:
        """Returns a step's key, or dict of keys. In evaluation it also depends on the batch's index.

        Args:
            step: The number of updates so far, usually `state.step`.
        """
        keys = _keys.fold_in(self._base_prng, step)
        return keys if self.train else _keys.for_evaluation(keys, batch_index.get())

    def initialize_model(
        self,
        spec: PyTree,
        log_num_params: bool = False,
        *,
        log_num_flops: bool = False,
        init_fn: Callable[[Keys, Batch], PyTree] | None = None,
        model_state: PyTree = None,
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
        init, batch = self.initializer(spec, init_fn=init_fn, model_state=model_state, **kwargs)
        with _settings.as_asked():
            state = self.partitioner.shard_init_fn(init)(batch)
        self._state_shapes = jax.tree.map(shape_of, state)
        if log_num_flops:
            self._note_flops(state, batch)
            self._counters.log_flops()
        if log_num_params:
            logging.warning("The model has %s parameters.", f"{self.num_params:,}")
        return state

    def initializer(
        self,
        spec: PyTree,
        *,
        init_fn: Callable[[Keys, Batch], PyTree] | None = None,
        model_state: PyTree = None,
        **kwargs: Any,
    ) -> tuple[Callable[[Batch], TrainState], Batch]:
        """Returns what `initialize_model` would run, without running it. `jax.eval_shape` then gives the shapes.

        Args:
            spec: As for `initialize_model`.
            init_fn: As for `initialize_model`.
            model_state: As for `initialize_model`.
            **kwargs: As for `initialize_model`.

        Returns:
            A pure function from a batch to the state at step 0, and a preprocessed batch like `spec`.
        """

        def init(batch: Batch) -> TrainState:
            return self._first_state(batch, init_fn, model_state, kwargs)

        return init, _batches.as_arrays(self.preprocess_batch(_batches.from_spec(spec)))

    def restore_model(
        self, state: TrainState, checkpoint_dir: _paths.PathLike, step: int | str | None = None
    ) -> TrainState:
        """Returns a checkpoint's state. An eval step reads no optimizer state.

        Args:
            state: A state with the structure and the layout to restore into.
            checkpoint_dir: A run's checkpoint directory.
            step: A step, "best", or None for the latest. With None, a directory without checkpoints gives `state`
                back, with a warning.
        """
        try:
            found = checkpoint.Checkpoint.find(checkpoint_dir, step)
        except FileNotFoundError as error:
            if step is not None:
                raise
            is_untrained = not self.train and not _states.step_of(state)
            outcome = "The weights are untrained: check the path." if is_untrained else "The state stays as it is."
            logging.warning("%s %s", error, outcome)
            return state
        restored = found.restore(state, for_evaluation=not self.train)
        given = _hyperparams.record_of(state)
        return _hyperparams.reconciled(restored, given, _hyperparams.recorded_in(found.manifest))[0]

    def adopt(self, state: TrainState, spec: PyTree = None) -> TrainState:
        """Returns the state of another step, made fit for this one, as for unfreezing or for another optimizer.

        The weights, the step count, and the optimizer's leaves that mean the same in both are kept. The rest is
        initialised, and so are injected hyperparameters. A schedule begins again.

        Args:
            state: The other step's state. It stays valid.
            spec: As for `initialize_model`. It is needed only if this model has further weights, as under `LoRA`.
        """
        init, batch = (None, None) if spec is None else self.initializer(spec)

        def adopted(old: TrainState) -> TrainState:
            fresh = fitted(old)
            if _eval_weights.nodes_in(old.opt_state) and not _eval_weights.nodes_in(fresh.opt_state):
                fresh = fitted(old.replace(params=_eval_weights.of(old.params, old.opt_state, old.step)))
            return _adopting.with_progress_of(old, fresh)

        def fitted(old: TrainState) -> TrainState:
            variables = _variables(old)
            if init is not None:
                fresh = _variables(init(batch))._asdict()
                variables = models.Variables(
                    **{name: _adopting.with_weights_of(old, fresh[name], name) for name in fresh}
                )
            try:
                merged = jax.eval_shape(self._adapter.merge_params, variables.params)
            except ValueError as error:
                raise ValueError("This step's model has weights that the state lacks. Pass `spec` too.") from error
            if _tree.has_unnamed_keys(merged):
                raise ValueError(
                    "The state has adapters, such as LoRA's, which this step's model lacks. Adopt "
                    "`state.replace(params=model.merge(state))`."
                )
            return self._state_of(variables)

        if "diverged" in getattr(state, "extras", ()):
            raise ValueError("That is the state of a `VmapStep`. Adopt one of its members: `sweep.member(state, 0)`.")
        state = _states.as_arrays(state)
        shardings = None
        if self.partitioner.mesh is not None:
            shapes = self.partitioner.abstract_state(lambda _: adopted(state), None)
            shardings = jax.tree.map(lambda leaf: leaf.sharding, shapes)
            state = jax.tree.map(
                lambda leaf: leaf if _is_on(leaf, self.partitioner) else distributed.uncommitted(leaf), state
            )
        with self.program().context():
            result = jax.jit(lambda old: adopted(_arrays.in_device_memory(old)), out_shardings=shardings)(state)
        self._state_shapes = jax.tree.map(shape_of, result)
        return result

    def eval_params(self, state: TrainState) -> PyTree:
        """Returns the parameters that `bind` and evaluation use.

        They are the average with `use_ema`, a schedule-free optimizer's own, or the slow ones of lookahead.

        Args:
            state: The train step's state.
        """
        return self._variables_for_inference(state).params

    def bind(self, state: TrainState) -> Any:
        """Returns your kind of model with the weights of `state`, ready for inference.

        Args:
            state: A state of this step, or of the step that trained the model.
        """
        return self._adapter.bind(self._variables_for_inference(state))

    def run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        """Runs the loss and, in training, one update. Pure. An override advances `state.step` itself.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.

        Returns:
            The next state, and the outputs by name. An array from `loss_fn` comes back as its mean. In loops, what
            an override returns under the same name has the weight of that array.
        """
        state, outputs = self._compute(state, batch)
        return state, _weights.shown_as_scalars(outputs)

    def _run_with_types(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        if not _overrides.overrides(self, Step, "run"):
            return self._compute(state, batch)
        result = super()._run_with_types(state, batch)
        if not self._has_computed:
            self._refuse_ignored_options()
        return result

    def _refuse_ignored_options(self) -> None:
        """For an overridden `run` that turned out not to call `Step.run`."""
        ignored = [f"`{name}`" for name in self._recipe.options_in_use()]
        if self.train and isinstance(self._adapter, models.Wrapper):
            ignored.append(type(self._adapter).__name__)
        if ignored:
            raise ValueError(
                f"{type(self).__name__} overrides `run`, which would ignore {' and '.join(ignored)}. Drop that, or "
                "call `super().run(state, batch)`."
            )

    def _state_shapes_for(self, batch: Batch | None) -> TrainState | None:
        if self._state_shapes is None and batch is not None:
            return jax.eval_shape(lambda batch: self._first_state(batch, None, None, {}), batch)
        return self._state_shapes

    def _frozen_paths(self, state: TrainState) -> list[str]:
        mask = _tree.named_leaves(self._adapter.trainable_mask(state.params))
        return [_tree.under("params", path) for path, is_trained in mask if not is_trained]

    def _first_state(
        self,
        batch: Batch,
        init_fn: Callable[[Keys, Batch], PyTree] | None,
        model_state: PyTree,
        model_kwargs: dict[str, Any],
    ) -> TrainState:
        return self._state_of(self._first_variables(batch, init_fn, model_state, model_kwargs))

    def _state_of(self, variables: models.Variables) -> TrainState:
        trainable = self._trainable(variables.params)
        trained = trainable.select(variables.params)
        if self.train and jax.tree.leaves(variables.params) and not jax.tree.leaves(trained):
            raise ValueError("Every parameter is frozen, so there is nothing to train. Narrow `where`.")
        optimizer = self._optimizer and self._fitted_optimizer(trainable, variables.params)
        # Only the trained parameters get optimizer state.
        state = self._state_class.create(
            params=trained,
            apply_fn=self._adapter.apply_fn,
            tx=optimizer,
            extras=self._recipe.initial_extras(trained),
            **_mutables(variables),
        )
        if optimizer and not _overrides.overrides(self, Step, "run"):
            state = state.replace(opt_state=_optimizer.with_lasting_dtypes(optimizer, trained, state.opt_state))
        return state.replace(params=variables.params, tx=self._optimizer)

    def _fitted_optimizer(self, trainable: _recipe.Trainable, params: PyTree) -> optax.GradientTransformation:
        assert self._optimizer is not None
        optimizer = self._optimizer
        if self._probed_state is None and not _overrides.overrides(self, Step, "run"):
            fitted = _optimizer.fitted(optimizer, self._adapter, trainable, params)
            self._probed_state = jax.eval_shape(fitted.init, trainable.select(params))
            _optimizer.check_usable(self._probed_state)
        if isinstance(self._probed_state, optax.LookaheadState):
            optimizer = _optimizer.with_slow_weights(optimizer)
        return _optimizer.fitted(optimizer, self._adapter, trainable, params)

    def _has_own_loss(self) -> bool:
        return self._loss_fn is not None or _overrides.overrides(self, Step, "run")

    def _as_member(self, index: jax.Array) -> "Step":
        """Returns this step as one member of a `VmapStep` runs it."""
        member = copy.copy(self)
        member._base_prng = _keys.fold_in(self._base_prng, index)
        member._partitioner = SingleDevicePartitioner()
        return member

    def _first_variables(
        self,
        batch: Batch,
        init_fn: Callable[[Keys, Batch], PyTree] | None,
        model_state: PyTree,
        model_kwargs: dict[str, Any],
    ) -> models.Variables:
        unused = set(model_kwargs)
        if init_fn and not self._adapter.takes_init_fn:
            unused.add("init_fn")
        if model_state is not None and self._adapter.takes_init_fn:
            unused.add("model_state")

        def run_model(model: Any, ctx: Context) -> object:
            if self._loss_fn:
                return _others.current.get().as_far_as_possible(functools.partial(self._loss_fn, model, batch, ctx))
            unused.difference_update(model_kwargs)
            return _call_model(model, batch, **model_kwargs)

        key, rngs = _keys.for_context(self._base_prng)
        ctx = Context(
            key=key,
            rngs=rngs,
            train=self.train,
            step=jnp.zeros((), jnp.int32),
            model_state=model_state,
            models=_others.current.get(),
            linen_variables=init_fn(self._base_prng, batch) if init_fn else None,
        )
        variables = self._adapter.init(ctx, run_model)
        models.check_requirements(self._adapter, variables.params, ctx)
        if unused:
            raise TypeError(
                f"`initialize_model` has no use for {', '.join(sorted(unused))} here. `init_fn` is for Linen, "
                "`model_state` for plain pytrees, and other keywords for a Linen model without a `loss_fn`."
            )
        return variables

    def _compute(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output]:
        """`run`, with averages and skips that have their types."""
        variables = _variables(state) if self.train else self._variables_for_inference(state)
        microbatches = self._microbatches(batch)
        self._has_computed = True
        if self.train:
            return self._train_on(state, _mutables(variables), batch, microbatches)
        forward = functools.partial(self._forward, state.step, variables.params, _mutables(variables))
        if microbatches is None:
            outputs, _ = forward(batch, None)
            return state, _loss.with_step_outputs(outputs, {})

        def evaluate(carry: None, microbatch: Batch, index: jax.Array, rows: int) -> tuple[None, Output]:
            outputs, _ = forward(microbatch, index)
            return carry, outputs

        _, outputs = microbatches.scan(evaluate, None)
        return state, _loss.with_step_outputs(outputs, {})

    def _microbatches(self, batch: Batch) -> Microbatches | None:
        count = self._recipe.microbatches
        if count == 1:
            return None
        microbatches = Microbatches(batch, count, self.partitioner)
        # A short last batch is no news, so only the first is reported.
        if microbatches.count < count and not self._has_computed:
            logging.warning(
                "A device has only %d row(s) of this batch, so there are that many microbatches, not %d.",
                microbatches.count,
                count,
            )
        return microbatches

    def _train_on(
        self, state: TrainState, mutables: Mutables, batch: Batch, microbatches: Microbatches | None
    ) -> tuple[TrainState, Output]:
        if state.tx is None:
            raise ValueError("The state has no optimizer state. Make it with the train step's `initialize_model`.")
        trainable = self._trainable(state.params)
        trained = trainable.select(state.params)
        loss_scale = self._recipe.loss_scale(state)

        def forward(
            trained: PyTree, mutables: Mutables, batch: Batch, microbatch: jax.Array | None
        ) -> tuple[Output, Mutables]:
            return self._forward(state.step, trainable.merge(state.params, trained), mutables, batch, microbatch)

        def gradients_at(trained: PyTree) -> _gradients.Gradients:
            if microbatches is None:
                return _gradients.of_batch(forward, trained, mutables, batch, loss_scale)
            return _gradients.of_microbatches(forward, trained, mutables, microbatches, loss_scale)

        gradients = gradients_at(trained)
        optimizer = _extra_args.supplied(self._fitted_optimizer(trainable, state.params), gradients, gradients_at)
        new_state, of_step = self._recipe.update(state, optimizer, trainable, gradients)
        return new_state, _loss.with_step_outputs(gradients.outputs, of_step)

    def _forward(
        self, step: int | jax.Array, params: PyTree, mutables: Mutables, batch: Batch, microbatch: jax.Array | None
    ) -> tuple[Output, Mutables]:
        def run_model(model: Any, ctx: Context) -> Output:
            ctx.added_losses.clear()  # A model may be traced twice.
            result = self._loss_fn(model, batch, ctx) if self._loss_fn else _call_model(model, batch)
            if self._loss_fn is None and not self._has_doubted_loss:
                self._has_doubted_loss = _loss.warn_if_prediction(result)
            outputs = _loss.outputs_of(result, self.train, has_loss_fn=self._loss_fn is not None)
            return {**outputs, **_loss.added_outputs(ctx.added_losses)}

        keys = self.prng_key(step)
        if microbatch is not None:
            keys = _keys.fold_in(keys, microbatch)
        key, rngs = _keys.for_context(keys)
        ctx = Context(
            key=key, rngs=rngs, train=self.train, step=step, batch_index=batch_index.get(), models=_others.current.get()
        )
        outputs, variables = self._adapter.apply(models.Variables(params, **mutables), ctx, run_model)
        models.check_requirements(self._adapter, params, ctx)
        if self.train and ctx.penalties:
            outputs = {**outputs, _loss.PENALTY: sum(ctx.penalties)}
        return outputs, _mutables(variables)

    def _trainable(self, params: PyTree) -> _recipe.Trainable:
        mask = self._adapter.trainable_mask(params)
        if not _overrides.overrides(self, Step, "run"):  # An update of the user's own may train integers.
            pairs = zip(jax.tree.leaves(mask), jax.tree.leaves(params), strict=True)
            flags = [is_trained and (_tree.is_inexact(leaf) or isinstance(leaf, float)) for is_trained, leaf in pairs]
            mask = jax.tree.unflatten(jax.tree.structure(mask), flags)
        return _recipe.Trainable(mask)

    def _variables_for_inference(self, state: TrainState) -> models.Variables:
        variables = _variables(state)
        if not self._recipe.use_ema:
            return variables._replace(params=_eval_weights.of(state.params, state.opt_state, state.step))
        trainable = self._trainable(state.params)
        trained = trainable.select(state.params)
        averaged = optax.tree.cast_like(_recipe.moving_average(state, trained), trained)
        return variables._replace(params=trainable.merge(state.params, averaged))


def _is_on(array: jax.Array, partitioner: Partitioner) -> bool:
    return getattr(array.sharding, "mesh", None) == partitioner.mesh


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


def _variables(state: object) -> models.Variables:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"The state is a {type(state).__module__}.{type(state).__name__}, but this step needs a "
            "`jaxloop.types.TrainState`, as `initialize_model` returns. For a state of your own, use `FunctionStep`."
        )
    return models.Variables(state.params, state.batch_stats, state.model_state)


def _mutables(variables: models.Variables) -> Mutables:
    return {"batch_stats": variables.batch_stats, "model_state": variables.model_state}


def _check_optimizer(optimizer: object, train: bool) -> None:
    if train and optimizer is None:
        raise ValueError("`train=True` needs an optimizer. Pass one, such as `optax.adam(1e-3)`.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` must be optax's, such as `optax.adam(1e-3)`; got {optimizer!r:.80}.")


def _checked_state_class(state_class: type[TrainState] | None) -> type[TrainState]:
    assigned = sys.modules["jaxloop.step"].State
    if state_class is None and assigned is not TrainState:
        raise TypeError(
            f"`step.State = {assigned.__name__}` has no effect here. Pass `state_class={assigned.__name__}`."
        )
    if not (state_class is None or (isinstance(state_class, type) and issubclass(state_class, TrainState))):
        raise TypeError(f"`state_class` must be a subclass of `jaxloop.TrainState`; got {state_class!r}.")
    return state_class or TrainState


def _check_loss_fn(loss_fn: LossFn | None) -> None:
    if loss_fn is None:
        return
    try:
        inspect.signature(loss_fn).bind("model", "batch", "ctx")
    except TypeError as error:
        raise TypeError(f"`loss_fn` must be a function of `(model, batch, ctx)`: {error}.") from None
    except ValueError:  # Some built-in callables do not tell their signature.
        pass
