"""Optimizers that react to how a run goes. They are optax transformations."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxloop._state import _spikes, _states
from jaxloop._util import _checks, _tree
from jaxloop.actions import Action, needs_outputs
from jaxloop.outputs import Outputs
from jaxloop.types import PyTree, State

__all__ = ["PlateauAction", "SkipSpikesState", "skip_spikes"]


class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`.

    Attributes:
        recent: The latest gradient norms and losses, as two rows.
        seen: How many finite pairs of those there have been.
        skipped: How many updates were left out.
        inner_state: That of the optimizer.
    """

    recent: jax.Array
    seen: jax.Array
    skipped: jax.Array
    inner_state: optax.OptState


def skip_spikes(
    optimizer: optax.GradientTransformation, window: int = 128, sigmas: float = 6.0
) -> optax.GradientTransformationExtraArgs:
    """Leaves out an update whose gradient norm or loss is a spike, by the rule of `SpikeAction`, or is not finite.

    The weights and the optimizer's state then stay as they are. A spike still enters the window, so that a lasting
    shift becomes the new level. A `Step` passes the loss; with plain optax, pass it as `value=` if you want it watched.
    A loop still raises on a loss that is not finite, unless its step has `skip_nonfinite=True`.

    Args:
        optimizer: Any optax optimizer.
        window: How many updates before to compare with.
        sigmas: How many standard deviations above their mean a spike lies.

    Example:
        >>> import optax
        >>> import jaxloop as jl
        >>> optimizer = jl.optim.skip_spikes(optax.sgd(1.0), window=4)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [1.0, 2.0, 1e6]:
        ...     update, state = optimizer.update(gradient, state)
        >>> float(update), int(state.skipped)
        (0.0, 1)
    """
    window = _checks.integer("window", window, minimum=4)
    sigmas = _checks.positive("sigmas", sigmas)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> SkipSpikesState:
        counts = [jnp.zeros((), jnp.int32) for _ in range(2)]
        return SkipSpikesState(jnp.zeros((2, window), jnp.float32), counts[0], counts[1], inner.init(params))

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, SkipSpikesState]:
        squares = [jnp.sum(jnp.abs(leaf).astype(jnp.float32) ** 2) for leaf in jax.tree.leaves(grads)]
        values = jnp.array([jnp.sqrt(sum(squares)), extra.get("value", 0)], jnp.float32)
        is_finite = jnp.isfinite(values).all()
        known = jnp.where(jnp.arange(window) < state.seen, state.recent, jnp.nan)
        oldest_first = jnp.roll(known, -(state.seen % window), -1)
        is_bad = ~is_finite | _spikes.is_spike(values, oldest_first, sigmas).any()

        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        updates = jax.tree.map(lambda update: jnp.where(is_bad, 0, update), updates)
        inner_state = jax.tree.map(lambda old, new: jnp.where(is_bad, old, new), state.inner_state, inner_state)
        recent = jnp.where(is_finite, state.recent.at[:, state.seen % window].set(values), state.recent)
        return updates, SkipSpikesState(recent, state.seen + is_finite, state.skipped + is_bad, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


class PlateauAction(Action):
    """Lowers the learning rate when an evaluation's metric stops improving.

    Put `scale` at the end of the optimizer's chain, and attach the action to the eval loop. Its record is part of the
    optimizer's state, which it changes in place. So the eval loop must be given the train step's state.

    Args:
        monitor: The metric's name in that loop's summary, such as `"loss"`.
        transformation: An `optax.contrib.reduce_on_plateau(...)`. It is updated once for each evaluation.
        mode: "min" if lower is better, or "max". It may be left out if the name says that it is a loss or an error.

    Attributes:
        scale: The transformation that multiplies the updates by the current factor.

    Example:
        >>> import jax, optax
        >>> import jaxloop as jl
        >>> plateau = jl.optim.PlateauAction("loss", optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
        >>> state = jl.TrainState.create(params=1.0, tx=optax.chain(optax.sgd(0.1), plateau.scale))
        >>> for _ in range(2):
        ...     plateau(state, jl.Outputs({"loss": [0.7]}))
        >>> float(optax.tree.get(state.opt_state, "scale"))
        0.5
    """

    keeps_state = False
    compares_results = True

    def __init__(
        self,
        monitor: str,
        transformation: optax.GradientTransformationExtraArgs,
        *,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        super().__init__()
        self._sign = 1 if _checks.mode_of("mode", mode, monitor) == "min" else -1
        self._monitor = monitor
        self.state_subject = monitor
        self._key = f"plateau_of_{monitor}".replace("/", "_")
        self._transformation = transformation
        is_transformation = hasattr(transformation, "init")
        if not (is_transformation and hasattr(jax.eval_shape(transformation.init, jnp.zeros(())), "scale")):
            raise TypeError(
                f"`transformation` must be `optax.contrib.reduce_on_plateau(...)`; got {transformation!r:.60}."
            )
        self.scale = optax.GradientTransformation(self._init, self._scaled)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        value = needs_outputs(self, outputs).value_of(self._monitor)
        holders = [node for node in jax.tree.leaves(state, self._is_holder) if self._is_holder(node)]
        if not holders:
            raise ValueError(
                "The state has no record of a plateau. Put the action's `scale` into the optimizer's chain, and "
                "evaluate the train step's state."
            )
        for holder in holders if value is not None else ():
            holder[self._key] = self._updated(holder[self._key], self._sign * value)

    def _init(self, params: PyTree) -> dict[str, PyTree]:
        return {self._key: _states.as_arrays(self._transformation.init(jnp.zeros(())))}

    def _updated(self, record: PyTree, value: Any) -> PyTree:
        def update(record: PyTree, value: jax.Array) -> PyTree:
            # optax asks for `value < (1 - rtol) * best`, which a negative best meets without any gain.
            best = record.best_value
            shift = jnp.where(best < 0, -2 * best, 0)
            new = self._transformation.update(0.0, record._replace(best_value=abs(best)), value=value + shift)[1]
            return new._replace(best_value=jnp.where(new.best_value == abs(best), best, new.best_value - shift))

        host = jax.device_get(record)
        if host.scale.ndim:  # The members of a `VmapStep`.
            update = jax.vmap(update)
        with jax.set_mesh(None):
            return jax.tree.map(_tree.placed_like, jax.device_get(update(host, jnp.asarray(value))), record)

    def _is_holder(self, node: PyTree) -> bool:
        return isinstance(node, dict) and self._key in node

    def _scaled(self, updates: PyTree, state: dict[str, PyTree], params: PyTree = None) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda update: (state[self._key].scale * update).astype(update.dtype), updates), state
