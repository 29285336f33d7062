"""Short descriptions of parts, for a prompt or a notebook."""

import inspect
import os
from collections.abc import Mapping

import jax

from jaxloop._util import _tree

_MOST_CHARACTERS = 60
_MOST_ITEMS = 4


def of(part: object, **settings: object) -> str:
    """Returns the class's name with the settings, less those that are None or empty."""
    is_shown = {name: not (value is None or (type(value) is list and not value)) for name, value in settings.items()}
    shown = [f"{name}={short(value)}" for name, value in settings.items() if is_shown[name]]
    return f"{type(part).__name__}({', '.join(shown)})"


def by_arguments(part: object) -> str:
    """Shows the constructor's arguments that the part has kept under their names, unless they are the defaults."""
    settings = {}
    for name, parameter in inspect.signature(type(part)).parameters.items():
        value = vars(part).get(f"_{name}", vars(part).get(name))
        is_default = isinstance(value, int | float | str) and value == parameter.default
        settings[name] = None if is_default else value
    return of(part, **settings)


def short(value: object) -> str:
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return f"[{_tree.some(map(short, value), _MOST_ITEMS, ', ')}]"
    if type(value) is dict:
        assert isinstance(value, Mapping)
        return f"{{{_tree.some((f'{name}: {short(item)}' for name, item in value.items()), _MOST_ITEMS, ', ')}}}"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, jax.sharding.Mesh):
        return str(dict(value.shape))
    if _tree.is_array(value):
        return _tree.describe(value)
    if inspect.isroutine(value):
        return value.__name__
    text = repr(value)
    is_telling = len(text) <= _MOST_CHARACTERS and "\n" not in text and " at 0x" not in text
    return text if is_telling or isinstance(value, str) else f"{type(value).__name__}(...)"
