"""Takes each batch from one of several datasets."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, SupportsFloat

import numpy as np
from absl import logging

from jaxloop._adapt import _datasets
from jaxloop._util import _checks, _repr
from jaxloop.data import _reader
from jaxloop.data._stream import Stream
from jaxloop.types import Batch, Dataset, Position

Weights = Mapping[str, SupportsFloat]

_DRAWS_AT_ONCE = 1024


def mix(datasets: Mapping[str, Dataset], weights: Weights | Callable[[int], Weights], *, seed: int = 0) -> "Mix":
    """Returns an iterator that takes each batch whole from one of the datasets, chosen by the seed and its index.

    It ends when the dataset that is chosen has no batch left, so let them repeat. It resumes exactly, and in another
    number of processes, if they do. To mix the examples within a batch, use Grain.

    A mix has no epochs. To read ahead while an action calls `set_weights`, prefetch its datasets and not the mix.

    Args:
        datasets: The datasets by name.
        weights: For each name, a number of 0 or more, which is divided by their sum; or a function from the batch's
            index, counted from 0, to those.
        seed: Decides the choices.

    Example:
        >>> import itertools
        >>> import jaxloop as jl
        >>> parts = {"web": itertools.repeat("web"), "code": itertools.repeat("code")}
        >>> mixed = jl.data.mix(parts, lambda index: {"web": index < 2, "code": index >= 2})
        >>> list(itertools.islice(mixed, 3))
        ['web', 'web', 'code']
    """
    return Mix(datasets, weights, seed)


class Mix:
    """What `mix` returns.

    Attributes:
        is_endless: Whether all of its datasets repeat without end.
        position_is_global: Whether the position in each holds for any number of processes.
    """

    def __init__(self, datasets: Mapping[str, Dataset], weights: Weights | Callable[[int], Weights], seed: int) -> None:
        if not (isinstance(datasets, Mapping) and datasets and all(isinstance(name, str) for name in datasets)):
            raise TypeError(f'`datasets` must be a dict such as `{{"web": loader, ...}}`; got {datasets!r:.80}.')
        for name, dataset in datasets.items():
            _datasets.check(f"datasets[{name!r}]", dataset)
        self._parts = {name: Stream(datasets[name]) for name in sorted(datasets)}
        self._names = list(self._parts)
        self._seed = _checks.integer("seed", seed, minimum=0)
        self._schedule = weights if callable(weights) else None
        self._given = (
            self._checked("weights(0)", weights(0)) if callable(weights) else self._checked("weights", weights)
        )
        self._set: dict[str, float] | None = None
        self._index = 0
        self._is_read_ahead = False
        self._states = {name: part.first_position.to_dict() for name, part in self._parts.items()}
        self.is_endless = all(map(_datasets.is_endless, datasets.values()))
        self.position_is_global = all(map(_datasets.is_global, datasets.values()))

    def __repr__(self) -> str:
        return _repr.of(self, weights=self.weights, index=self._index)

    @property
    def weights(self) -> dict[str, float]:
        """Those of the next batch."""
        if self._set is not None or self._schedule is None:
            return dict(self._set or self._given)
        return self._checked(f"weights({self._index})", self._schedule(self._index))

    def set_weights(self, weights: Weights) -> None:
        """Sets the weights of all later batches, in place of those that `mix` was given. Checkpoints keep them.

        Args:
            weights: A number for each name.
        """
        if self._is_read_ahead:
            raise ValueError(
                "`prefetch` has read this mix ahead, so new weights would begin at a batch that depends on timing. "
                "Prefetch its datasets instead: `mix({name: prefetch(dataset), ...}, weights)`."
            )
        self._set = self._checked("weights", weights)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._is_read_ahead = _reader.is_this_thread()
        bounds = list(itertools.accumulate(self.weights.values()))
        block, place = divmod(self._index, _DRAWS_AT_ONCE)
        name = self._names[bisect.bisect_right(bounds, _draws(self._seed, block)[place] * bounds[-1])]
        part = self._parts[name]
        try:
            batch = next(part)
        except StopIteration:
            logging.warning("The mix ends after %d batches, since %r has no more.", self._index, name)
            raise
        self._index += 1
        self._states[name] = part.get_state()
        return batch

    def get_state(self) -> dict[str, Any]:
        """Returns the index, what `set_weights` was given, and the position in each dataset."""
        return {"index": self._index, "weights": self._set, "parts": dict(self._states)}

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Goes to a position that `get_state` returned. A dataset that is new since then starts at its beginning.

        Args:
            saved: That position.
        """
        states = {name: saved["parts"][name] for name in self._parts if name in saved["parts"]}
        positions = {name: Position.from_dict(state) for name, state in states.items()}
        for name, position in positions.items():
            if change := self._parts[name].change_since(position):
                raise ValueError(f"in {name!r}, {change}")
        weights = saved["weights"]
        self._set = self._checked("weights", weights) if weights is not None else None
        for name, position in positions.items():
            self._parts[name].seek(position)
        self._states.update(states)
        self._index = saved["index"]

    def _checked(self, argument: str, weights: Weights) -> dict[str, float]:
        if not isinstance(weights, Mapping) or set(weights) != set(self._names):
            raise ValueError(
                f"`{argument}` must be a dict with a number for each of {self._names}; got {weights!r:.200}."
            )
        numbers = {name: float(weights[name]) for name in self._names}
        if not (all(number >= 0 for number in numbers.values()) and 0 < sum(numbers.values()) < math.inf):
            raise ValueError(f"`{argument}` must be finite and 0 or more, and not all 0; got {numbers}.")
        return numbers


@functools.lru_cache(8)
def _draws(seed: int, block: int) -> list[float]:
    # Unlike `Generator`, `RandomState` promises the same stream in every NumPy release. The last number sets this
    # stream apart from the shuffle of an `ArrayLoader` with the same seed.
    return np.random.RandomState(np.random.PCG64([seed, block, 1])).random_sample(_DRAWS_AT_ONCE).tolist()
