"""The state at one instant."""

import operator
from typing import Any, Protocol

import jax
import numpy as np

from jaxloop.types import State

Leaves = list[Any]


class Replay(Protocol):
    """A way to compute a state again, after a later call has overwritten it."""

    def leaves(self) -> Leaves:
        """Returns the state's leaves, in new arrays."""
        ...


class StateHandle:
    """The state at one instant, whatever a hook does to its containers later. It copies no device array.

    Attributes:
        leaves: The state's leaves. A later call may overwrite them.
        structure: Its tree structure.
        replay: How to compute it again, if that can be done.
    """

    __slots__ = ("__weakref__", "_original", "leaves", "replay", "structure")

    def __init__(self, leaves: Leaves, structure: Any, replay: Replay | None = None, original: State = None) -> None:
        self.leaves = leaves
        self.structure = structure
        self.replay = replay
        self._original = original

    @classmethod
    def of(cls, state: State) -> "StateHandle":
        leaves, structure = jax.tree.flatten(state)
        leaves = [leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in leaves]
        return cls(leaves, structure, original=state)

    def followed_by(self, state: State) -> "StateHandle":
        """Returns a handle for what the user's code has made of this state. If that is nothing, the replay holds."""
        handle = StateHandle.of(state)
        if self.replay is not None and self.is_same(handle):
            handle.replay = self.replay
        return handle

    def is_same(self, other: "StateHandle") -> bool:
        """Whether the two have the very same leaves, in the same places."""
        return self.structure == other.structure and all(map(operator.is_, self.leaves, other.leaves))

    def has_other_arrays_than(self, other: "StateHandle") -> bool:
        """Like `not is_same`, but for NumPy leaves, of which each handle has copies."""
        if self.structure != other.structure:
            return True
        pairs = zip(self.leaves, other.leaves, strict=True)
        return any(mine is not theirs and type(mine) is not np.ndarray for mine, theirs in pairs)

    def peek(self) -> State:
        """Returns the state in new containers. It stays valid only until the next dispatch; see `Ownership`."""
        return self.structure.unflatten(self.leaves)

    def original(self) -> State:
        """Returns the very object that the handle was made of, which a plain function may update in place."""
        return self.peek() if self._original is None else self._original

    def is_overwritten(self) -> bool:
        return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self.leaves)

    def recover(self) -> bool:
        """Computes an overwritten state again, if its replay allows. Returns whether the state is valid now."""
        if not self.is_overwritten():
            return True
        if self.replay is None:
            return False
        self.leaves = self.replay.leaves()
        self._original = None
        return True
