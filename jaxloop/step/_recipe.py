"""A step's options, and the update that follows from them."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxloop._jaxpr import _inspect, _optimizer_state
from jaxloop._state import _finite
from jaxloop._util import _checks, _tree
from jaxloop.outputs import Skipped
from jaxloop.step import _norms
from jaxloop.step._gradients import GradientFn, Gradients
from jaxloop.step._norms import GroupOf
from jaxloop.step._split_loss import Mutables
from jaxloop.types import Output, PyTree, TrainState

_FIRST_LOSS_SCALE = 2.0**15
_LARGEST_LOSS_SCALE = 2.0**24
_GOOD_STEPS_TO_DOUBLE = 2000


class Trainable:
    """Takes the parameters that are trained out of their tree, and puts them back.

    Args:
        mask: A tree like the parameters, with True for those that are trained.
    """

    def __init__(self, mask: PyTree) -> None:
        self._mask, self._structure = jax.tree.flatten(mask)

    def select(self, params: PyTree) -> PyTree:
        """Returns the tree with None in place of each frozen parameter."""
        pairs = zip(jax.tree.leaves(params), self._mask, strict=True)
        return jax.tree.unflatten(self._structure, [leaf if is_trained else None for leaf, is_trained in pairs])

    def merge(self, params: PyTree, trained: PyTree) -> PyTree:
        """Returns `params` with the leaves of `trained`, which is shaped like the result of `select`."""
        return self.fill(trained, jax.tree.leaves(params))

    def fill(self, trained: PyTree, leaves: list[object]) -> PyTree:
        """Returns `trained` with its gaps filled from `leaves`, which has an entry for every parameter."""
        new = iter(jax.tree.leaves(trained))
        pairs = zip(leaves, self._mask, strict=True)
        return jax.tree.unflatten(self._structure, [next(new) if is_trained else leaf for leaf, is_trained in pairs])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `Step`, and whether its model needs its loss scaled."""

    train: bool
    microbatches: int
    skip_nonfinite: bool
    gradient_fn: GradientFn | None
    ema_decay: float | optax.Schedule | None
    use_ema: bool
    log_norms: bool | GroupOf
    axis_names: tuple[str, ...]
    scales_loss: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "microbatches", _checks.integer("microbatches", self.microbatches))
        for name, value in self._switches().items():
            if not (isinstance(value, bool) or (name == "log_norms" and callable(value))):
                raise TypeError(f"`{name}` must be True or False; got {value!r}.")
        decay = self.ema_decay
        if callable(decay):
            _check_schedule(decay)
        elif decay is not None and not (isinstance(decay, numbers.Real) and 0 <= float(decay) < 1):
            raise ValueError(f"`ema_decay` must be at least 0 and less than 1, such as 0.999; got {decay!r}.")
        if self.gradient_fn is not None and not (callable(self.gradient_fn) and self.train):
            raise TypeError("`gradient_fn` must be a function of `(objective, params, batch)`, on a step that trains.")
        if self.train and self.use_ema and decay is None:
            raise ValueError("`use_ema=True` on a train step needs `ema_decay`.")
        has_unused_decay = decay is not None and not self.use_ema
        if not self.train and (self.skip_nonfinite or self.log_norms or has_unused_decay):
            raise ValueError(
                "`skip_nonfinite`, `log_norms` and `ema_decay` are for a step with `train=True`. To evaluate the "
                "averaged weights, pass `use_ema=True`."
            )

    def options_in_use(self) -> list[str]:
        """Returns the names of the options that are set. Only `Step.run` acts on them."""
        in_use = {
            "microbatches": self.microbatches > 1,
            "gradient_fn": self.gradient_fn is not None,
            "ema_decay": self.ema_decay is not None,
            "axis_name": bool(self.axis_names),
            **self._switches(),
        }
        return [name for name, is_set in in_use.items() if is_set]

    def in_words(self) -> list[str]:
        """Returns the options that change the training, for a resume to compare."""
        decay = "a schedule" if callable(self.ema_decay) else self.ema_decay
        return [f"microbatches={self.microbatches}", f"skip_nonfinite={self.skip_nonfinite}", f"ema_decay={decay}"]

    def initial_extras(self, trained: PyTree) -> dict[str, PyTree]:
        """Returns the first `TrainState.extras`."""
        extras = {}
        if self.ema_decay is not None or self.use_ema:
            # In bfloat16, the small steps of an average would be rounded away.
            extras["ema"] = jax.tree.map(lambda leaf: jnp.array(leaf, _at_least_float32(leaf)), trained)
        if callable(self.ema_decay):
            extras["ema_updates"] = jnp.int32(0)
        if self.scales_loss and self.train:
            extras["loss_scale"] = {"scale": jnp.float32(_FIRST_LOSS_SCALE), "good_steps": jnp.int32(0)}
        return extras

    def loss_scale(self, state: TrainState) -> jax.Array | None:
        if not self.scales_loss:
            return None
        return _extra(state, "loss_scale", made_by="a float16 model")["scale"]

    def update(
        self, state: TrainState, optimizer: optax.GradientTransformation, trainable: Trainable, gradients: Gradients
    ) -> tuple[TrainState, Output]:
        """Returns the state one step later, and the outputs that the options add."""
        recorder = _UpdateRecorder(optimizer)
        old = state.replace(params=trainable.select(state.params), tx=recorder.optimizer)
        opt_state = _optimizer_state.restarted(optimizer.init, old.params, old.opt_state, old.step, only_optax=True)
        old = old.replace(opt_state=opt_state)
        if self.ema_decay is not None:
            old = _with_extra(old, "ema", moving_average(state, old.params))
        grads = _as_expected_by(optimizer, old, gradients)
        new = old.apply_gradients(grads=grads, value=gradients.value, **gradients.mutables)
        outputs = _learning_rates(new.opt_state)
        if self.ema_decay is not None:
            averaged = self._averaged(old, new.params, self.ema_decay)
            is_accumulating = _is_accumulating(new.opt_state, recorder.updates)
            if is_accumulating is not None:
                averaged = _select(is_accumulating, {name: old.extras[name] for name in averaged}, averaged)
            new = new.replace(extras={**new.extras, **averaged})
        if self.log_norms:
            group_of = self.log_norms if callable(self.log_norms) else None
            outputs.update(_norms.outputs_of(group_of, gradients.grads, recorder.updates, new.params))
        if self.skip_nonfinite or self.scales_loss:
            is_finite = _is_finite(gradients) & ~_has_overflowed(state, gradients.mutables)
            new = _select(is_finite, new, old).replace(step=new.step)
            outputs["skipped"] = Skipped(~is_finite)
            if self.scales_loss:
                outputs["loss_scale"] = self.loss_scale(state)
                new = _with_extra(new, "loss_scale", _next_loss_scale(is_finite, **state.extras["loss_scale"]))
        return new.replace(params=trainable.merge(state.params, new.params), tx=state.tx), outputs

    def _averaged(self, old: TrainState, params: PyTree, decay: float | optax.Schedule) -> dict[str, PyTree]:
        """Returns the extras of the average after one more update."""
        extras = {}
        rate: Any = decay
        if callable(decay):
            updates = _extra(old, "ema_updates", made_by="a schedule as its `ema_decay`")
            extras["ema_updates"] = updates + 1
            rate = jnp.asarray(decay(updates), jnp.float32)
        ema = old.extras["ema"]
        return {**extras, "ema": optax.incremental_update(optax.tree.cast_like(params, ema), ema, 1 - rate)}

    def _switches(self) -> dict[str, object]:
        return {"skip_nonfinite": self.skip_nonfinite, "use_ema": self.use_ema, "log_norms": self.log_norms}


class _UpdateRecorder:
    """Wraps an optimizer to keep its last updates, which `TrainState.apply_gradients` does not return."""

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self.updates: PyTree = None
        self._inner = optax.with_extra_args_support(optimizer)

    @property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._inner.init, self._update)

    def _update(self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree) -> tuple[PyTree, PyTree]:
        self.updates, state = self._inner.update(updates, state, params, **extra)
        return self.updates, state


def _check_schedule(decay: optax.Schedule) -> None:
    try:
        jax.eval_shape(decay, jnp.int32(0))
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "`ema_decay` gets a traced number. Use `jnp.minimum` or `jnp.where` in place of Python's."
        ) from error
    for updates in (0, 1, 10, 10**3, 10**6):
        with jax.ensure_compile_time_eval():
            value = decay(jnp.int32(updates))
        if jnp.ndim(value) or not 0 <= value <= 1:
            raise ValueError(f"`ema_decay({updates})` must be one number from 0 to 1, such as 0.999; got {value}.")


def _as_expected_by(optimizer: optax.GradientTransformation, state: TrainState, gradients: Gradients) -> PyTree:
    """An optimizer that begins by conjugating a complex gradient was written for the one that JAX returns."""
    leaves, structure = jax.tree.flatten(gradients.grads)
    if not any(map(jnp.iscomplexobj, leaves)):
        return gradients.grads
    update = optax.with_extra_args_support(optimizer).update
    traced = jax.make_jaxpr(lambda grads: update(grads, state.opt_state, state.params, value=gradients.value))
    for i in _inspect.only_conjugated(traced(gradients.grads).jaxpr):
        leaves[i] = leaves[i].conj()
    return jax.tree.unflatten(structure, leaves)


def moving_average(state: TrainState, trained: PyTree) -> PyTree:
    """Returns the EMA. It starts from the weights that training starts from, which may have been loaded later."""
    ema = _extra(state, "ema", made_by="`ema_decay`")
    return jax.tree.map(lambda mean, now: jnp.where(state.step == 0, now.astype(mean.dtype), mean), ema, trained)


def _extra(state: TrainState, name: str, made_by: str) -> PyTree:
    if name not in state.extras:
        raise ValueError(f"The state has no `extras[{name!r}]`. Initialise it with a train step that has {made_by}.")
    return state.extras[name]


def _with_extra(state: TrainState, name: str, value: PyTree) -> TrainState:
    return state.replace(extras={**state.extras, name: value})


def _is_finite(gradients: Gradients) -> jax.Array:
    by_leaf = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((gradients.grads, gradients.of_rows)))
    return functools.reduce(jnp.logical_and, by_leaf, jnp.isfinite(gradients.value))


def _has_overflowed(state: TrainState, mutables: Mutables) -> jax.Array:
    """Whether the forward pass spoilt a statistic. One huge input does that to a variance, with a finite loss."""
    found = jnp.array(False)
    for name, tree in mutables.items():
        # A tree that has changed its form is refused later, with a better message.
        before = dict(_tree.named_leaves(getattr(state, name)))
        for path, new in _tree.named_leaves(tree):
            old: PyTree = before.get(path, new)
            if old is not new and _tree.is_inexact(new) and jnp.shape(old) == new.shape:
                found |= (_finite.has_overflowed(new) & jnp.isfinite(old)).any()
    return found


def _is_accumulating(opt_state: PyTree, updates: PyTree) -> jax.Array | None:
    """Whether the optimizer has only added the gradient to a sum. None if it is not of that kind."""
    kinds = optax.MultiStepsState | optax.ApplyEvery
    nodes = [
        node for node in jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds)) if isinstance(node, kinds)
    ]
    if not nodes:
        return None
    counts = [node.count if isinstance(node, optax.ApplyEvery) else node.mini_step for node in nodes]
    has_moved = jnp.array([update.any() for update in jax.tree.leaves(updates)]).any()
    return jnp.array(counts).any() & ~has_moved


def _select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    def select(one: jax.Array, other: jax.Array) -> jax.Array:
        # A leaf that passes through untouched need not be carried by a loop.
        return one if one is other else jnp.where(condition, one, other)

    return jax.tree.map(select, if_true, if_false)


def _next_loss_scale(is_finite: jax.Array, scale: jax.Array, good_steps: jax.Array) -> dict[str, jax.Array]:
    """Halves the scale after an overflow, and doubles it after enough steps without one."""
    good_steps = jnp.where(is_finite, good_steps + 1, 0)
    growth = jnp.where(good_steps == _GOOD_STEPS_TO_DOUBLE, 2, 1)
    factor = jnp.where(is_finite, growth, 0.5).astype(scale.dtype)
    return {
        "scale": jnp.clip(scale * factor, 1 / _LARGEST_LOSS_SCALE, _LARGEST_LOSS_SCALE),
        "good_steps": good_steps % _GOOD_STEPS_TO_DOUBLE,
    }


def _at_least_float32(leaf: jax.Array) -> jnp.dtype:
    return jnp.promote_types(leaf.dtype, "float32")


def _learning_rates(opt_state: PyTree) -> Output:
    """Finds what `optax.inject_hyperparams` used in the last update. Several are told apart by their paths."""
    nodes = _tree.named_leaves(opt_state, lambda node: isinstance(node, tuple) and hasattr(node, "hyperparams"))
    rates = {
        path: jnp.real(node.hyperparams["learning_rate"])  # optax gives it the dtype of the weights.
        for path, node in nodes
        if "learning_rate" in getattr(node, "hyperparams", ())
    }
    if len(rates) == 1:
        return {"learning_rate": next(iter(rates.values()))}
    return {f"learning_rate/{path}": rate for path, rate in rates.items()}
