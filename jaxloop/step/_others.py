"""The other models of a `MultiStep`, as a `loss_fn` finds them in `ctx.models`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn


class _NotReady(ValueError):
    """A model was used that has not been initialised yet."""


class _Placeholder:
    """It fails only when it is used, so that `ctx.models["critic"](model(x))` still runs `model`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _NotReady("A model was used before it had weights.")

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
        error: The one at which a loss has stopped. If no later try gets further, it may be a fault in that loss.
    """

    def __init__(self, binders: Mapping[str, Callable[[], Any] | None]) -> None:
        self.error: Exception | None = None
        self._binders = binders
        self._has_given_any = False

    def __getitem__(self, name: str) -> Any:
        if name not in self._binders:
            raise KeyError(f"`ctx.models` has no {name!r}. It has: {', '.join(self) or 'none, outside a `MultiStep`'}.")
        bind = self._binders[name]
        self._has_given_any = True
        return _Placeholder() if bind is None else bind()

    def __iter__(self) -> Iterator[str]:
        return iter(self._binders)

    def __len__(self) -> int:
        return len(self._binders)

    def as_far_as_possible(self, loss: Callable[[], object]) -> object:
        """Runs a loss to initialise its model. Returns None if it fails after it has asked for another model."""
        try:
            return loss()
        except Exception as error:
            if not self._has_given_any:
                raise
            self.error = error
            return None
