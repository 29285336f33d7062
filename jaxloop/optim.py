"""Optimizers that react to how a run goes. They are optax transformations."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxloop._util import _states, _tree
from jaxloop.actions import Action, needs_outputs
from jaxloop.outputs import Outputs
from jaxloop.types import PyTree, State

__all__ = ["PlateauAction"]

_PLATEAU = "plateau"


class PlateauAction(Action):
    """Lowers the learning rate when an evaluation's metric stops improving.

    Put `scale` at the end of the optimizer's chain, and attach the action to the eval loop. Its record is part of the
    optimizer's state, which it changes in place. So the eval loop must be given the train step's state.

    Args:
        monitor: The metric's name in that loop's summary, such as `"loss"`. Lower is better.
        transformation: An `optax.contrib.reduce_on_plateau(...)`. It is updated once for each evaluation.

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

    def __init__(self, monitor: str, transformation: optax.GradientTransformationExtraArgs) -> None:
        super().__init__()
        self._monitor = monitor
        self._transformation = transformation
        is_transformation = hasattr(transformation, "init")
        if not (is_transformation and hasattr(jax.eval_shape(transformation.init, jnp.zeros(())), "scale")):
            raise TypeError(
                f"`transformation` must be `optax.contrib.reduce_on_plateau(...)`; got {transformation!r:.60}."
            )
        self.scale = optax.GradientTransformation(self._init, _scaled)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        value = needs_outputs(self, outputs).value_of(self._monitor)
        holders = [node for node in jax.tree.leaves(state, _is_holder) if _is_holder(node)]
        if not holders:
            raise ValueError(
                "The state has no record of a plateau. Put the action's `scale` into the optimizer's chain, and "
                "evaluate the train step's state."
            )
        for holder in holders if value is not None else ():
            holder[_PLATEAU] = self._updated(holder[_PLATEAU], value)

    def _init(self, params: PyTree) -> dict[str, PyTree]:
        return {_PLATEAU: _states.as_arrays(self._transformation.init(jnp.zeros(())))}

    def _updated(self, record: PyTree, value: Any) -> PyTree:
        def update(record: PyTree, value: jax.Array) -> PyTree:
            return self._transformation.update(0.0, record, value=value)[1]

        host = jax.device_get(record)
        if host.scale.ndim:  # The members of a `VmapStep`.
            update = jax.vmap(update)
        with jax.set_mesh(None):
            return jax.tree.map(_tree.placed_like, jax.device_get(update(host, jnp.asarray(value))), record)


def _is_holder(node: PyTree) -> bool:
    return isinstance(node, dict) and isinstance(node.get(_PLATEAU), optax.contrib.ReduceLROnPlateauState)


def _scaled(updates: PyTree, state: dict[str, PyTree], params: PyTree = None) -> tuple[PyTree, PyTree]:
    return jax.tree.map(lambda update: (state[_PLATEAU].scale * update).astype(update.dtype), updates), state
