"""What `copy.deepcopy` and pickling leave out of a part, so that any part can be copied after it has run.

A part also holds no closure over itself, which a deep copy would share with the original. A bound method, or a
`functools.partial` of one, follows the copy.
"""

import copy
import io
import types
import weakref
from collections.abc import Callable
from typing import Any


class Cache(dict[Any, Any]):
    """A dict whose copies are empty."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class WeakCache(weakref.WeakKeyDictionary[Any, Any]):
    """One with weak keys, which is empty once it has been pickled."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def resetting(**values: object) -> Callable[[Any], dict[str, Any]]:
    """Returns a `__getstate__` that gives a copy these values for what belongs to one run or one process."""
    return lambda part: {**vars(part), **copy.deepcopy(values)}


def sharing_handles(part: Any, memo: dict[int, Any]) -> Any:
    """A `__deepcopy__` for a part that holds a module or an open file. The copy holds the same one."""
    state = part.__getstate__()
    for value in state.values():
        if isinstance(value, types.ModuleType | io.IOBase):
            memo.setdefault(id(value), value)
    twin = memo[id(part)] = object.__new__(type(part))
    set_state = getattr(twin, "__setstate__", vars(twin).update)
    set_state(copy.deepcopy(state, memo))
    return twin
