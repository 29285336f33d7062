"""A step made of a model, a loss and an optimizer."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from absl import logging

from jaxloop import checkpoint, models
from jaxloop._adapt import _optimizers
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _eval_weights, _hyperparams, _static
from jaxloop._storage import _paths
from jaxloop._util import _repr
from jaxloop.partition import Partitioner
from jaxloop.step import _adapter, _adopting, _keys, _recipe, _replicas
from jaxloop.step._base import BaseStep, Count
from jaxloop.step._forward import Forward, InitOptions
from jaxloop.step._gradients import GradientFn
from jaxloop.step._kernel import Env
from jaxloop.step._keys import Keys
from jaxloop.step._model import ModelKernel
from jaxloop.step._norms import GroupOf
from jaxloop.step._optimizer import Optimizer
from jaxloop.types import ActionLike, Batch, LossFn, Output, PyTree, TrainState


class Step(BaseStep):
    """One update or one evaluation of a model.

    Say what it computes in one of three ways: let `model(batch)` be the loss, pass a `loss_fn`, or
    override `run`.

    With `microbatches`, the step finds the loss's sums, means and extremes over the rows, and merges those. A loss
    that is not linear in them, such as the root of a mean, costs a second forward pass. A microbatch is a run of
    adjacent rows: make its size a multiple of the data shards, and of any groups of rows that belong together.
    BatchNorm, a router's capacity and a permutation of the rows see only the microbatch. Model state passes from one
    to the next, and media come from the last. Under `jax.disable_jit()` the batch is not cut. The first step refuses:

    - rows that meet each other, as in a contrastive loss or a sort, and a statistic of the outputs that goes back into
      each row. Return `metrics.Mean(scalar)` if each microbatch's own value is meant;
    - a ratio of sums inside `scan`, `cond` or `jax.checkpoint`. Return the two sums from there, and divide outside;
    - a carry for each row in the model's state. Put it into the batch.

    An optimizer's masks and labels may be written for the model's own parameters, also when some are frozen. Complex
    weights get the conjugate of JAX's gradient, unless the optimizer begins by conjugating it. `optax.contrib.dpsgd`
    gets all the examples' gradients at once, so `microbatches` bounds only the activations; BatchNorm and `axis_name`
    are refused with it. Under Poisson sampling, pad the batches and return `metrics.Mean(losses, mask)`.

    Args:
        base_prng: A key, or a dict of keys, from which all of the step's randomness follows.
        model: A Linen, NNX, Equinox or `jaxloop.nn` module, a pytree of arrays, or a `models.Model`.
        optimizer: An optax optimizer; needed with `train=True`.
        partitioner: Where the state and the batches live; by default, on one device.
        train: Whether the step updates the state.
        loss_fn: `(model, batch, ctx) -> loss` or `(loss, metrics)`. `model` is your own kind of object with
            the current weights, and `ctx` is a `types.Context`. In evaluation the loss may be None.
        microbatches: Run a batch in that many parts, one after the other, for one update and less memory.
        skip_nonfinite: A step with a NaN or infinite loss, gradient or statistic changes only the step count. The
            output `skipped` counts such steps, which other summaries leave out. A hundred in a row raise an error.
        gradient_fn: `(objective, params, batch) -> (grads, aux)`, in place of `jax.grad(objective, has_aux=True)`.
            `objective(params, batch)` returns the loss and `aux`, and `params` are those that are trained. With
            `microbatches`, it is called for each, and the results are averaged. Return the `aux` of the call whose
            outputs should count, made outside any `vmap` or `scan`. Under float16 it sees the unscaled loss.
        ema_decay: Keep an exponential moving average of the weights, in `state.extras["ema"]`. It waits while
            the optimizer only accumulates, as `optax.MultiSteps` does. It may be a function of the number of updates
            before this one, as an optax schedule is. The average is kept in float32, starts from the weights at
            step 0, and has no bias correction.
        use_ema: Evaluate and `bind` with that average. BatchNorm's statistics are not averaged.
        log_norms: Add the outputs `grad_norm` and `update_norm`. A function from a parameter's path to the name of a
            group also adds those, and `weight_norm`, for each group: `grad_norm/<group>`. A group of None is left
            out. `grad_norm` is taken before any clipping.
        begin_actions: Called before a step.
        end_actions: Called after a step, with its outputs.
        count_examples: Returns the examples in a preprocessed batch on the host; by default, its number of rows.
        count_tokens: Returns the tokens in such a batch. They move the run's clock, and weight nothing.
        state_class: A subclass of `TrainState` for `initialize_model` to make. Its own fields need defaults.
        deterministic: Compile so that a GPU gives the same bits in every run, which may cost speed. Under your own
            `jit`, pass it `compiler_options=step.program().compiler_options`. `initialize_model` and `adopt` are
            compiled without them.
        axis_name: The axis, or a tuple of them, along which your own `shard_map`, `pmap` or `vmap` splits the batch's
            rows. `run` must be called inside that, and gives every replica the state and the outputs of the whole
            batch. Each replica's rows count as microbatches, and the model's state is updated once, from all rows.
            Equinox's BatchNorm needs `check_vma=False` there.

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

    _initializes = True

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
        gradient_fn: GradientFn | None = None,
        ema_decay: float | optax.Schedule | None = None,
        use_ema: bool = False,
        log_norms: bool | GroupOf = False,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
        count_examples: Count | None = None,
        count_tokens: Count | None = None,
        state_class: type[TrainState] | None = None,
        deterministic: bool = False,
        axis_name: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            partitioner,
            train,
            begin_actions,
            end_actions,
            count_examples=count_examples,
            count_tokens=count_tokens,
            deterministic=deterministic,
        )
        _check_optimizer(optimizer, train)
        _check_loss_fn(loss_fn)
        self._state_class = _checked_state_class(state_class)
        self._given_prng = _keys.checked(base_prng)
        self._model = model
        self._as_model = models.as_model(model)
        self._optimizer = optimizer
        self._optimizers = {} if optimizer is None else {"": optimizer}
        self._probed_optimizer = None if optimizer is None else Optimizer(optimizer)
        self._check_optimizer_early()
        self._loss_fn = loss_fn
        self._has_loss = loss_fn is not None
        self._recipe = _recipe.Recipe(
            train=train,
            microbatches=microbatches,
            skip_nonfinite=skip_nonfinite,
            gradient_fn=gradient_fn,
            ema_decay=ema_decay,
            use_ema=use_ema,
            log_norms=log_norms,
            axis_names=_replicas.checked_names(axis_name),
            scales_loss=self._as_model.scales_loss,
        )
        self._state_shapes: TrainState | None = None
        self._makes_own_update = False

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
            step: The number of updates so far, usually `state.step`. An evaluation that is compared with others,
                as under an `EvalSpec`, takes 0 in its place.
        """
        if self.train:
            return _keys.fold_in(self._base_prng, step)
        env = _adapter.current_env()
        return _keys.for_evaluation(_keys.fold_in(self._base_prng, 0 if env.same_keys else step), env.batch_index)

    def initialize_model(
        self,
        spec: PyTree,
        log_num_params: bool = False,
        *,
        init_fn: Callable[[Keys, Batch], PyTree] | None = None,
        model_state: PyTree = None,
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
        state = self._run_initializer(*self.initializer(spec, init_fn=init_fn, model_state=model_state, **kwargs))
        self._state_shapes = jax.tree.map(shape_of, state)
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
        _static.check_no_refs("model_state", model_state)
        options = InitOptions(init_fn, model_state, kwargs)

        def init(batch: Batch) -> TrainState:
            return self._first_state(batch, _adapter.current_env(), options)

        return init, self._example_batch(spec)

    def restore_model(
        self, state: TrainState, checkpoint_dir: _paths.PathLike, step: int | str | None = None
    ) -> TrainState:
        """Returns a checkpoint's state. An eval step reads no optimizer state.

        Args:
            state: A state with the structure and the layout to restore into.
            checkpoint_dir: A run's checkpoint directory.
            step: A step, "best", or None for the latest. With None, a train step gives `state` back, with a warning,
                if the directory has no checkpoint yet.
        """
        try:
            found = checkpoint.Checkpoint.find(checkpoint_dir, step)
        except FileNotFoundError as error:
            if step is not None or not self.train:
                raise
            logging.warning("%s The state stays as it is.", error)
            return state
        restored = found.restore(state, for_evaluation=not self.train)
        given = _hyperparams.record_of(state)
        return _hyperparams.reconciled(restored, given, _hyperparams.recorded_in(found.manifest))[0]

    def adopt(self, state: TrainState, spec: PyTree = None) -> TrainState:
        """Returns the state of another step, made fit for this one, as for unfreezing or for another optimizer.

        The weights, the step count, and the optimizer's leaves that mean the same in both are kept. The rest is
        initialised, and so are injected hyperparameters. A schedule begins again. So does Adam after unfreezing,
        since it has no moments for the new weights.

        Args:
            state: The other step's state. It stays valid.
            spec: As for `initialize_model`. It is needed only if this model has further weights, as under `LoRA`.
        """
        init, batch = (None, None) if spec is None else self.initializer(spec)

        def fresh_state_for(old: TrainState) -> TrainState:
            variables = _adopting.variables_for(self._as_model, old, None if init is None else init(batch))
            return self._state_of(variables)

        result = _adopting.adopted(state, fresh_state_for, self.partitioner)
        self._state_shapes = jax.tree.map(shape_of, result)
        return result

    def eval_params(self, state: TrainState) -> PyTree:
        """Returns the parameters that `bind` and evaluation use.

        They are the average with `use_ema`, a schedule-free optimizer's own, or the slow ones of lookahead.

        Args:
            state: The train step's state.
        """
        return self._own_kernel.variables_for_inference(state).params

    def eval_weights(self, state: TrainState) -> PyTree:
        """Returns the whole model that an evaluation uses, without any wrapper, for `checkpoint.export_weights`.

        That is `eval_params` with adapters merged, and all statistics and buffers. The tree is that of the model's own
        library: Linen's variables, or only its parameters if it has nothing else; NNX's state, without random streams;
        the Equinox model, or the pair with its `State`. A plain pytree with a `model_state` is a dict of both.

        Args:
            state: A state of this step, or of the step that trained the model.
        """
        if not isinstance(state, TrainState):  # An overridden `run` may have a state of its own.
            return _eval_weights.of_any_state(state)
        return self._as_model.merge_variables(self._own_kernel.variables_for_inference(state))

    def bind(self, state: TrainState) -> Any:
        """Returns your kind of model with the weights of `state`, ready for inference.

        Args:
            state: A state of this step, or of the step that trained the model.
        """
        return self._as_model.bind(self._own_kernel.variables_for_inference(state))

    def run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        """Runs the loss and, in training, one update. Pure. An override advances `state.step` itself.

        Options such as `microbatches`, and wrapped models, take effect here. If an override never calls it, a step
        that has any of them is refused. An output that an override renames keeps its weight only if its value is
        unchanged; otherwise the step warns once.

        Args:
            state: The state before the step.
            batch: A preprocessed batch.

        Returns:
            The next state, and the outputs by name. An array from `loss_fn` comes back as its mean. In loops, what
            an override returns under the same name has the weight of that array.
        """
        return _adapter.run(self._own_kernel, self.partitioner, state, batch)

    _built_in_run = run

    @property
    def _base_prng(self) -> Keys:
        return _keys.of_member(self._given_prng, _adapter.current_env().member)

    @functools.cached_property
    def _own_kernel(self) -> ModelKernel:
        forward = Forward(self._as_model, self._loss_fn, self.train, self._given_prng, self._current_prng_key)
        return ModelKernel(forward, self._probed_optimizer, self._recipe, self.partitioner, self._state_class)

    def _current_prng_key(self, step: int | jax.Array) -> Keys:
        """A script may replace `prng_key` after the kernel was made."""
        return self.prng_key(step)

    @property
    def _eval_weights_fn(self) -> Callable[[TrainState], PyTree]:
        return self.eval_weights

    def _settings(self) -> dict[str, list[str]]:
        return {
            "the key": _keys.in_words(self._given_prng),
            "the optimizer": _optimizers.parts_of(self._optimizer),
            "the step's options": self._recipe.in_words(),
        }

    def _takes_empty_batches(self) -> bool:
        """Poisson sampling draws some, and privacy needs their noise."""
        return self._probed_optimizer is not None and self._probed_optimizer.needs_each_example()

    def _call_run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Output | None]:
        result = self.run(state, batch)
        if not self._own_kernel.has_applied:
            self._refuse_ignored_options()
        return result

    def _refuse_ignored_options(self) -> None:
        """For an overridden `run` that turned out not to call `Step.run`."""
        ignored = [f"`{name}`" for name in self._recipe.options_in_use()]
        if self.train and isinstance(self._as_model, models.Wrapper):
            ignored.append(type(self._as_model).__name__)
        if ignored:
            raise ValueError(
                f"{type(self).__name__} overrides `run`, which would ignore {' and '.join(ignored)}. Drop that, or "
                "call `super().run(state, batch)`."
            )

    def _check_optimizer_early(self) -> None:
        """The kernel checks it before every update. Without an override, it is already known that one will come."""
        if self._probed_optimizer and not self._find_overrides().run:
            self._probed_optimizer.check_usable()

    def _first_state(self, batch: Batch, env: Env, options: InitOptions | None = None) -> TrainState:
        variables = self._own_kernel.forward.init(batch, env, options or InitOptions())
        if self._find_overrides().run and self._own_kernel.adapts_state(variables.params):
            self._makes_own_update = not self._reaches_kernel(variables, batch, env)
        return self._state_of(variables)

    def _reaches_kernel(self, variables: models.Variables, batch: Batch, env: Env) -> bool:
        """Whether an overridden `run` calls `Step.run`. Only a trace can tell."""
        kernel = self._own_kernel
        if not kernel.has_applied:
            # An update of the user's own may well fail on the state that `Step.run` needs.
            with contextlib.suppress(Exception), _adapter.given(env, is_kernel=True):
                jax.eval_shape(lambda batch: self.run(kernel.state_of(variables), batch), batch)
        return kernel.has_applied

    def _state_of(self, variables: models.Variables) -> TrainState:
        state = self._own_kernel.state_of(variables, self._makes_own_update)
        self._check_optimizer_early()
        return state

    def _state_shapes_for(self, batch: Batch | None) -> TrainState | None:
        if self._state_shapes is None and batch is not None:
            return jax.eval_shape(lambda batch: self._first_state(batch, Env()), batch)
        return self._state_shapes


def _check_optimizer(optimizer: object, train: bool) -> None:
    if train and optimizer is None:
        raise ValueError("`train=True` needs an optimizer. Pass one, such as `optax.adam(1e-3)`.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` must be optax's, such as `optax.adam(1e-3)`; got a {type(optimizer).__name__}.")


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
