"""The kernel of a `Step`: the forward pass, the gradient, and the update that the recipe makes of it."""

import dataclasses
import functools

import jax
import optax

from jaxloop import models
from jaxloop._jaxpr import _explicit
from jaxloop._state import _eval_weights, _static
from jaxloop._util import _settings, _tree
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.step import (
    _extra_args,
    _gradients,
    _loss,
    _master_weights,
    _optimizer,
    _per_example,
    _ragged,
    _recipe,
    _replicas,
)
from jaxloop.step._forward import Forward, InitOptions
from jaxloop.step._kernel import Env
from jaxloop.step._microbatches import Microbatches
from jaxloop.step._optimizer import Optimizer
from jaxloop.step._recipe import Recipe, Trainable
from jaxloop.step._replicas import Replicas
from jaxloop.step._shards import Shards
from jaxloop.step._split_loss import ForwardFn, Mutables, SplitLoss
from jaxloop.types import Batch, Output, PyTree, TrainState


class ModelKernel:
    """One update or one evaluation of a model.

    Args:
        forward: The model with its loss.
        optimizer: None for a step that has none.
        recipe: The step's options.
        partitioner: It says along which axes microbatches are cut.
        state_class: What `init` makes.

    Attributes:
        has_applied: Whether `apply` has been called.
    """

    def __init__(
        self,
        forward: Forward,
        optimizer: Optimizer | None,
        recipe: Recipe,
        partitioner: Partitioner,
        state_class: type[TrainState],
    ) -> None:
        self.forward = forward
        self.has_applied = False
        self._model = forward.model
        self._optimizer = optimizer
        self._recipe = recipe
        self._partitioner = partitioner
        self._state_class = state_class

    def init(self, batch: Batch, env: Env) -> TrainState:
        return self.state_of(self.forward.init(batch, env, InitOptions()))

    def apply(self, state: TrainState, batch: Batch, env: Env) -> tuple[TrainState, Output]:
        self.has_applied = True
        variables = variables_of(state) if self._recipe.train else self.variables_for_inference(state)
        if self._recipe.train:
            return self._train(state, _mutables(variables), batch, env)

        has_carry = False

        def forward(
            params: PyTree, mutables: Mutables, batch: Batch, microbatch: jax.Array | None
        ) -> tuple[Output, Mutables]:
            nonlocal has_carry
            given = self._partitioner.for_model(models.Variables(params, **mutables))
            outputs, updated = self.forward.apply(given, batch, env, state.step, microbatch)
            has_carry = updated is not given
            return outputs, _explicit.like({**mutables, "model_state": updated.model_state}, mutables)

        fitted, microbatches = self._fitted(forward, variables.params, _mutables(variables), batch, env)
        if microbatches is None:
            outputs, mutables = fitted(variables.params, _mutables(variables), batch, None)
        elif isinstance(microbatches, Shards):
            outputs, mutables = microbatches.evaluate(fitted, variables.params, _mutables(variables))
        else:
            outputs, mutables = SplitLoss(fitted, variables.params, _mutables(variables), microbatches).evaluate()
        if has_carry:
            state = state.replace(model_state=mutables["model_state"])
        return state, _loss.with_step_outputs(outputs, {})

    def frozen_paths(self, state: TrainState) -> list[str]:
        mask = _tree.named_leaves(self._model.trainable_mask(state.params))
        return [_tree.under("params", path) for path, is_trained in mask if not is_trained]

    def state_of(self, variables: models.Variables, for_own_update: bool = False) -> TrainState:
        """Returns the state at step 0.

        Args:
            variables: The model's.
            for_own_update: The user's code makes the update, so it gets the optimizer as it was given, with state for
                integer parameters too.
        """
        params = variables.params
        trainable = Trainable(self._model.trainable_mask(params)) if for_own_update else self._trainable(params)
        trained = trainable.select(params)
        if self._recipe.train and jax.tree.leaves(params) and not jax.tree.leaves(trained):
            raise ValueError("Every parameter is frozen, so there is nothing to train. Narrow `where`.")
        extras: dict[str, PyTree] = {}
        if self._model.trains_in_float32:
            trained, extras = _master_weights.widened(trained)
            params = trainable.merge(params, trained)
        optimizer = self._optimizer and self._optimizer.fitted(self._model, trainable, params, for_own_update)
        # Only the trained parameters get optimizer state.
        state = self._state_class.create(
            params=trained,
            apply_fn=self._model.apply_fn,
            tx=optimizer,
            extras=extras | self._recipe.initial_extras(trained),
            **_mutables(variables),
        )
        if optimizer:
            state = state.replace(opt_state=_optimizer.with_lasting_dtypes(optimizer, trained, state.opt_state))
        return state.replace(params=params, tx=self._optimizer and self._optimizer.given)

    def adapts_state(self, params: PyTree) -> bool:
        """Whether `for_own_update` makes a difference to the state of these parameters."""
        if not all(map(_is_differentiable, jax.tree.leaves(params))):
            return True
        return bool(self._optimizer and self._optimizer.is_lookahead(self._model, self._trainable(params), params))

    def variables_for_inference(self, state: TrainState) -> models.Variables:
        variables = variables_of(state)
        if self._recipe.use_ema:
            trainable = self._trainable(state.params)
            trained = trainable.select(state.params)
            averaged = optax.tree.cast_like(_recipe.moving_average(state, trained), trained)
            params = trainable.merge(state.params, averaged)
        else:
            params = _eval_weights.of(state.params, state.opt_state, state.step)
        return variables._replace(params=_master_weights.narrowed(state, params))

    def _train(self, state: TrainState, mutables: Mutables, batch: Batch, env: Env) -> tuple[TrainState, Output]:
        if state.tx is None:
            raise ValueError("The state has no optimizer state. Make it with the train step's `initialize_model`.")
        assert self._optimizer is not None
        trainable = self._trainable(state.params)
        optimizer = self._optimizer.fitted(self._model, trainable, state.params)
        self._optimizer.check_usable()
        if self._model.trains_in_float32:
            _master_weights.check_wide(trainable.select(state.params))
        names = self._recipe.axis_names
        # A wrapper such as LoRA needs the frozen weights to have the type of the others.
        weights = Replicas(names).varying(state.params) if names else state.params

        def forward(
            trained: PyTree, mutables: Mutables, batch: Batch, microbatch: jax.Array | None
        ) -> tuple[Output, Mutables]:
            params = _master_weights.narrowed(state, trainable.merge(weights, trained))
            variables = self._partitioner.for_model(models.Variables(params, **mutables))
            outputs, variables = self.forward.apply(variables, batch, env, state.step, microbatch)
            losses = [value for name, value in outputs.items() if _loss.is_in_objective(name)]
            _replicas.check_gradient_is_not_summed(trained, losses)
            return outputs, _explicit.like(_mutables(variables), mutables)

        fitted, microbatches = self._fitted(forward, trainable.select(state.params), mutables, batch, env)
        adds_up_last = microbatches is not None and self._has_whole_weights(state)
        loss_scale = self._recipe.loss_scale(state)
        backward = _gradients.Backward(fitted, self._recipe.gradient_fn, mutables, loss_scale, adds_up_last)
        if microbatches is None:
            gradients_at = functools.partial(backward.of_batch, batch)
        elif isinstance(microbatches, Shards):
            gradients_at = functools.partial(microbatches.gradients, backward)
        else:
            gradients_at = functools.partial(backward.of_microbatches, microbatches)
        gradients = gradients_at(trainable.select(state.params))
        optimizer = _extra_args.supplied(optimizer, gradients, gradients_at)
        if self._optimizer.needs_each_example():
            of_rows = self._gradients_of_rows(backward, trainable.select(state.params), batch, env, gradients.value)
            gradients = gradients._replace(of_rows=of_rows)
            optimizer = _per_example.given_instead(optimizer, of_rows)
        new_state, of_step = self._recipe.update(state, optimizer, trainable, gradients)
        return _explicit.like(new_state, state), _loss.with_step_outputs(gradients.outputs, of_step)

    def _gradients_of_rows(
        self, backward: _gradients.Backward, trained: PyTree, batch: Batch, env: Env, value: jax.Array
    ) -> PyTree:
        if self._recipe.axis_names:
            raise ValueError(
                "`dpsgd` needs each row's gradient, which a step with `axis_name` does not gather. Drop that and your "
                "`shard_map` or `pmap`, and give the step a `DataParallelPartitioner()`."
            )
        if jax.tree.leaves(backward.mutables["batch_stats"]) or self._model.has_batch_norm_in_state:
            raise ValueError(
                "BatchNorm mixes the examples, so `dpsgd` cannot bound what each one reveals. "
                "Use LayerNorm or GroupNorm."
            )
        microbatches = Microbatches(batch, self._recipe.microbatches, self._partitioner_of_rows(env))
        # An Explicit axis cannot split both the rows and each row's gradient.
        trained = _explicit.replicated(trained)
        backward = dataclasses.replace(backward, mutables=_explicit.replicated(backward.mutables))
        return _per_example.gradients_of_rows(
            lambda row, index: backward.of_batch(row, trained, index), trained, microbatches, value
        )

    def _partitioner_of_rows(self, env: Env) -> Partitioner:
        """A population is split by its members, so each has all of its rows on one device."""
        return self._partitioner if env.member is None else SingleDevicePartitioner()

    def _fitted(
        self, forward: ForwardFn, params: PyTree, mutables: Mutables, batch: Batch, env: Env
    ) -> tuple[ForwardFn, Microbatches | None]:
        count = self._recipe.microbatches
        if self._recipe.axis_names:
            return forward, Shards(batch, count, self._partitioner_of_rows(env), Replicas(self._recipe.axis_names))
        if _settings.jit_is_off():  # A trace of the loss would hide the values from a breakpoint.
            return forward, None
        partitioner = self._partitioner_of_rows(env)
        return _ragged.fitted(forward, params, mutables, batch, count, partitioner, train=self._recipe.train)

    def _has_whole_weights(self, state: TrainState) -> bool:
        """Whether no data axis splits a parameter."""
        if self._partitioner.count_data_shards() == 1:
            return False
        layout = self._partitioner.state_shardings(state)
        shardings = jax.tree.leaves(layout.params if isinstance(layout, TrainState) else layout)
        used = jax.tree.leaves([tuple(getattr(sharding, "spec", ())) for sharding in shardings])
        return bool(shardings) and set(used).isdisjoint(jax.tree.leaves(self._partitioner.data_axis))

    def _trainable(self, params: PyTree) -> Trainable:
        flags, structure = jax.tree.flatten(self._model.trainable_mask(params))
        pairs = zip(flags, jax.tree.leaves(params), strict=True)
        return Trainable(jax.tree.unflatten(structure, [flag and _is_differentiable(leaf) for flag, leaf in pairs]))


def variables_of(state: object) -> models.Variables:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"The state is a {type(state).__module__}.{type(state).__name__}, but this step needs a "
            "`jaxloop.types.TrainState`, as `initialize_model` returns. For a state of your own, use `FunctionStep`."
        )
    _static.check_no_refs("state", state)
    return models.Variables(state.params, state.batch_stats, state.model_state)


def _mutables(variables: models.Variables) -> Mutables:
    return {"batch_stats": variables.batch_stats, "model_state": variables.model_state}


def _is_differentiable(leaf: object) -> bool:
    return _tree.is_inexact(leaf) or isinstance(leaf, float)
