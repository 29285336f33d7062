"""The other models of a `MultiStep`, as a `loss_fn` finds them in `ctx.models`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import flax.errors

_INCOMPLETE = (flax.errors.ScopeParamNotFoundError, flax.errors.ScopeCollectionNotFound)


class _NotReady(Exception):
    """A model was used that has not been initialised yet."""


class _Placeholder:
    """It fails only when it is used, so that `ctx.models["critic"](model(x))` still runs `model`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _NotReady

    __getitem__ = __iter__ = __call__

    def __getattr__(self, name: str) -> "_Placeholder":
        return self


class Others(Mapping[str, Any]):
    """Binds a model when it is asked for.

    A Linen model is initialised by running its loss, which may need a model whose loss needs the first. So a loss may
    run as far as it gets, and is run again once the others have got further.

    Args:
        binders: For each name, a function that returns the model; None if it has no state yet.

    Attributes:
        was_cut_short: Whether a loss has stopped at a model that is not ready.
    """

    def __init__(self, binders: Mapping[str, Callable[[], Any] | None]) -> None:
        self.was_cut_short = False
        self._binders = binders

    def __getitem__(self, name: str) -> Any:
        if name not in self._binders:
            raise KeyError(f"`ctx.models` has no {name!r}. It has: {', '.join(self) or 'none, outside a `MultiStep`'}.")
        bind = self._binders[name]
        return _Placeholder() if bind is None else bind()

    def __iter__(self) -> Iterator[str]:
        return iter(self._binders)

    def __len__(self) -> int:
        return len(self._binders)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Makes these the `ctx.models` of the steps that run within the block."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    @contextlib.contextmanager
    def as_far_as_possible(self) -> Iterator[None]:
        """Goes around a loss that is run to initialise a model."""
        try:
            yield
        except (_NotReady, *_INCOMPLETE):
            if not self._binders:
                raise
            self.was_cut_short = True


# `run` takes only a state and a batch.
current: contextvars.ContextVar[Others] = contextvars.ContextVar("others", default=Others({}))  # noqa: B039
