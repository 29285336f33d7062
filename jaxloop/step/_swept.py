"""The hyperparameters in which the members of a `VmapStep` differ."""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxloop._state import _hyperparams
from jaxloop._util import _tree
from jaxloop.step import _optimizer
from jaxloop.types import State


class Hyperparams:
    """A value for each member, for some constants of `optax.inject_hyperparams`.

    Args:
        values: By name. Of several models, "critic/learning_rate" is for one, and "learning_rate" for the others.
        size: The number of members.
        optimizers: Those that are known before there is a state, by their model's name.
    """

    def __init__(
        self, values: Mapping[str, Sequence[float]], size: int, optimizers: Mapping[str, optax.GradientTransformation]
    ) -> None:
        self._values = {name: np.asarray(each) for name, each in values.items()}
        self._models = optimizers.keys() - {""}
        for name, array in self._values.items():
            if array.shape != (size,):
                raise ValueError(f"`hyperparams[{name!r}]` needs a value for each of the {size} members; got {array}.")
        if not (values and optimizers):
            return
        states = {name: _optimizer.probed_state(optimizer) for name, optimizer in optimizers.items()}
        if all(state is not None for state in states.values()):
            self._check_injected(_hyperparams.constants(states))

    def put_into(self, members: State) -> State:
        """Returns the members' stacked states with these values."""
        constants = _hyperparams.constants(members)
        self._check_injected(constants)

        def value_of(path: str, leaf: jax.Array) -> jax.Array:
            names = [name for name in self._names_of(path) if name in self._values]
            if path not in constants or not names:
                return leaf
            values = self._values[names[0]]
            if not _tree.is_inexact(leaf) and (values.astype(leaf.dtype) != values).any():
                raise ValueError(f"{path} is {leaf.dtype}, which cannot hold {values}. In the optimizer, write `0.0`.")
            return jnp.asarray(values, leaf.dtype)

        return _tree.map_named(value_of, members)

    def _names_of(self, path: str) -> list[str]:
        """Returns the names by which a constant goes, the more specific first."""
        model = path.partition("/")[0]
        name = path.rpartition("/")[2]
        return [f"{model}/{name}", name] if model in self._models else [name]

    def _check_injected(self, constants: Collection[str]) -> None:
        known = sorted({name for path in constants for name in self._names_of(path)})
        for name in self._values:
            if name not in known:
                raise ValueError(
                    f"`hyperparams` has {name!r}, but the optimizer's injected constants are {known}. Make it as "
                    f"`optax.inject_hyperparams(optax.adam)({name.rpartition('/')[2]}=...)`, with a number rather "
                    "than a schedule."
                )
