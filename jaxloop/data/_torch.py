"""Makes the passes over a PyTorch `DataLoader` repeatable.

Its order and its workers' seeds come from the generators that it was given, or else from PyTorch's global one. So each
pass notes their states. It also has a global state of its own, which an evaluation's loader cannot advance.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

from jaxloop.types import Batch

Seeds = Mapping[str, Any]
"""Checkpoints hold these keys: the "states" of the generators, and whether the loader "was_used" before."""


def is_loader(dataset: object) -> bool:
    """Whether it is a `DataLoader` that keeps no position of its own."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(dataset, data.DataLoader) and not hasattr(dataset, "state_dict")


class SeededPass:
    """An iterator over a loader.

    Args:
        loader: The loader.
        seeds: Those of an earlier pass: its `first_seeds` to repeat it, or its `seeds()` to follow it.
        is_first: Whether the loader has yet to be opened in this launch.

    Attributes:
        first_seeds: Those that it began with.
    """

    def __init__(self, loader: Any, seeds: Seeds | None, is_first: bool) -> None:
        self._torch = torch = sys.modules["torch"]
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        generators = [getattr(owner, "generator", None) for owner in owners]
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]
        self._global_state = torch.get_rng_state()
        if seeds is None or len(seeds["states"]) != len(self._generators) + 1:
            torch.empty((), dtype=torch.int64).random_()  # So that the next stream does not begin alike.
            self.first_seeds: Seeds = {**self.seeds(), "was_used": False}
        else:
            if seeds["was_used"] and is_first and loader.persistent_workers:
                iter(loader)  # Only its first pass draws a seed for the workers.
            self._set(seeds)
            self.first_seeds = seeds
        with self._own_global_state():
            self._iterator = iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with self._own_global_state():
            return next(self._iterator)

    def seeds(self) -> Seeds:
        states = [self._global_state, *(generator.get_state() for generator in self._generators)]
        return {"states": [state.numpy().tobytes() for state in states], "was_used": True}

    def _set(self, seeds: Seeds) -> None:
        states = [self._torch.frombuffer(bytearray(state), dtype=self._torch.uint8) for state in seeds["states"]]
        self._global_state, *others = states
        for generator, state in zip(self._generators, others, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def _own_global_state(self) -> Iterator[None]:
        outer = self._torch.get_rng_state()
        self._torch.set_rng_state(self._global_state)
        try:
            yield
        finally:
            self._global_state = self._torch.get_rng_state()
            self._torch.set_rng_state(outer)
