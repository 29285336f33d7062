"""Which arrays of the state nobody but the run holds."""

import weakref
from collections.abc import Iterable, Sequence

import jax

from jaxloop._adapt import _overrides


class Ownership:
    """The arrays that a train loop with `donate="auto"` may overwrite. It is a running `RunContext`'s `ownership`.

    It keeps no array alive.

    Attributes:
        holder: The part that last made the run give up its arrays without having declared `keeps_state`, if one did.
    """

    def __init__(self) -> None:
        self.holder: object = None
        self._arrays: dict[int, weakref.ref[jax.Array]] = {}

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def claim(self, leaves: Sequence[object], indices: Iterable[int]) -> None:
        """Notes that these of the state's leaves are the run's alone."""
        for i in indices:
            leaf = leaves[i]
            if isinstance(leaf, jax.Array):
                self._arrays[i] = weakref.ref(leaf)

    def owns(self, leaves: Sequence[object], index: int) -> bool:
        """Whether this one of the state's leaves may be overwritten."""
        reference = self._arrays.get(index)
        return reference is not None and reference() is leaves[index]

    def release(self) -> None:
        """Notes that someone else may now hold the state, so that it must be copied before it is overwritten."""
        self._arrays.clear()
        self.holder = None

    def show_to(self, part: object, *methods: str) -> None:
        """Notes that a part is given the state. It is released, unless the part declares `keeps_state = False`.

        Args:
            part: An action, a monitor, a loop or a step.
            *methods: The part's methods that get the state. A subclass that overrides one must declare anew.
        """
        if self._arrays:
            keeps_state = _overrides.declared(part, "keeps_state", methods)
            if keeps_state is not False:
                self.release()
                self.holder = part if keeps_state is None else None
