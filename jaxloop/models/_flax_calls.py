"""Listens to a few of Flax's methods while a model runs.

Flax leaves no mark on a variable that `sow` made, or on a parameter that was written to. Only the calls tell.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

# A method is replaced for all threads, so only one may do that at a time.
_lock = threading.RLock()


@contextlib.contextmanager
def intercepted(cls: type, name: str, interceptor: Callable[..., Any]) -> Iterator[None]:
    """Has this thread's calls of a method go to `interceptor(original, instance, *arguments, **keywords)`."""
    thread = threading.get_ident()
    with _lock:
        original = getattr(cls, name)

        @functools.wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*arguments, **keywords)
            return interceptor(original, *arguments, **keywords)

        setattr(cls, name, method)
        try:
            yield
        finally:
            setattr(cls, name, original)
