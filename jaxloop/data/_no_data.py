"""The dataset of a step that needs none."""

from collections.abc import Mapping
from typing import Self

from jaxloop._util import _repr


class NoData:
    """An endless dataset whose batches are None, for a step that draws its own points or runs its own environment.

    A step counts as one example, unless it has a `count_examples`.

    Example:
        >>> import jaxloop as jl
        >>> halve = jl.FunctionStep(lambda x, batch: (x / 2, None))
        >>> float(jl.TrainLoop(halve)(8.0, jl.data.NoData(), num_steps=3)[0])
        1.0
    """

    is_endless = True
    is_fixed = True
    position_is_global = True

    def __repr__(self) -> str:
        return _repr.of(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> None:
        return None

    def get_state(self) -> dict[str, int]:
        """Returns its position, which is always the same."""
        return {}

    def set_state(self, saved: Mapping[str, int]) -> None:
        """Does nothing.

        Args:
            saved: What `get_state` returned.
        """
