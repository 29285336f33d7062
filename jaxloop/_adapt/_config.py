"""A user's configuration as a flat dict of plain values, without its secrets."""

import argparse
import dataclasses
import enum
import inspect
import math
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags

from jaxloop._adapt import _secrets
from jaxloop._util import _checks, _tree

# Their absl flags are not the user's configuration.
_LIBRARIES = ("absl", "chex", "etils", "flax", "grain", "jax", "orbax")

_Plain = int | float | str | None


def flat(config: object) -> dict[str, Any]:
    """Flattens a dict, a dataclass, a `ConfigDict`, a `Namespace` or absl's flags. Dots join nested names."""
    if config is not None and _fields(config) is None:
        raise TypeError(f"A config must be a dict, a dataclass, a `ConfigDict` or absl's `FLAGS`; got {config!r:.80}.")
    return dict(_flatten("", config or {}))


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns, for each name whose value is not the same in all configs, its value in each."""
    names = dict.fromkeys(name for config in configs for name in config)
    differing = {}
    for name in names:
        values = [config.get(name, "(absent)") for config in configs]
        if values != [values[0]] * len(values):
            differing[name] = values
    return differing


def _fields(value: object) -> Mapping[Any, object] | None:
    """Returns the children of a container of settings, or None for a single value."""
    if value is os.environ:
        raise ValueError("The environment may hold secrets, so it is not recorded. Pick the values that matter.")
    if isinstance(value, type):
        return None
    if isinstance(value, flags.FlagValues):
        return _own_flags(value)
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "items"):
        return dict(value.items())
    return None


def _own_flags(values: flags.FlagValues) -> dict[str, object]:
    found = {}
    for module, module_flags in values.flags_by_module_dict().items():
        if module.split(".")[0] not in _LIBRARIES:
            found.update({flag.name: flag.value for flag in module_flags})
    return found


def _flatten(name: str, value: object) -> Iterator[tuple[str, _Plain]]:
    if _checks.is_sequence(value) and not isinstance(value, list):
        value = _checks.plain(value)
    fields = _fields(value)
    if fields is None and isinstance(value, list | tuple) and any(_fields(item) is not None for item in value):
        fields = dict(enumerate(value))
    if fields is not None:
        prefix = f"{name}." if name else ""
        for key, field in fields.items():
            yield from _flatten(prefix + _secrets.hidden_in(str(key)), field)
        return
    plain = _plain(value)
    if _secrets.is_secret(name, plain):
        yield name, _secrets.HIDDEN
    elif isinstance(plain, str):
        yield name, _secrets.hidden_in(plain, name)
    else:
        yield name, plain


def _plain(value: _tree.Leaf) -> _Plain:
    """Returns a value that JSON can hold, and that is the same in every launch."""
    if _tree.is_array(value) and not value.ndim and not _tree.is_key(value):
        value = np.asarray(value).item()
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, types.FunctionType):
        value = _describe_function(value)
    text = str(getattr(value, "__qualname__", value))
    text = re.sub(r" at 0x[0-9a-f]+", "", text)  # An address would differ from launch to launch.
    return text.encode(errors="backslashreplace").decode()


def _describe_function(function: types.FunctionType) -> str:
    """The numbers that a schedule closes over are what sets it apart."""
    closure = inspect.getclosurevars(function).nonlocals
    numbers = [f"{name}={value}" for name, value in closure.items() if isinstance(value, int | float)]
    return f"{function.__qualname__}({', '.join(numbers)})"
