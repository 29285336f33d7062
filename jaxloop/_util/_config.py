"""A user's configuration as a flat dict of plain values, without its secrets."""

import argparse
import dataclasses
import enum
import inspect
import math
import os
import re
import shlex
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from absl import flags

from jaxloop._util import _tree

_HIDDEN = "<hidden>"
# The tokens of a vocabulary are no secrets.
_SECRET = r"(?:password|secret|(?:api|access|wandb)[-_]?key|(?<!(?:pad|eos|bos|unk|sep|cls)_)(?<!mask_)token(?![a-z_]))"
_LIBRARIES = ("absl", "chex", "etils", "flax", "grain", "jax", "orbax")


def flat(config: Any) -> dict[str, Any]:
    """Takes a dict, a dataclass, a `ConfigDict`, a `Namespace` or absl's flags. Nested names are joined with dots."""
    if config is not None and _fields(config) is None:
        raise TypeError(f"A config must be a dict, a dataclass, a `ConfigDict` or absl's `FLAGS`; got {config!r:.80}.")
    return dict(_flatten("", config or {}))


def without_secrets(text: str) -> str:
    """Takes credentials out of URLs, and the values out of flags such as `--api_key`."""
    text = re.sub(r"://[^/\s'\"]*@", "://", text)
    flag = rf"--[\w.-]{{0,80}}{_SECRET}[= ]|(?<![\w.])[\w.]{{0,80}}{_SECRET}="
    return re.sub(rf"(?i)({flag})('[^'\n]*'|\"[^\"\n]*\"|[^\s&,)]+)", rf"\1{_HIDDEN}", text)


def command_line(arguments: list[str]) -> str:
    def shown(before: str, argument: str) -> str:
        name, is_pair, _ = argument.partition("=")
        if re.fullmatch(rf"(?i)--?[\w.-]*{_SECRET}", before):
            return _HIDDEN
        return (
            f"{name}={_HIDDEN}"
            if is_pair and re.search(_SECRET, name, re.I)
            else shlex.quote(without_secrets(argument))
        )

    return " ".join(map(shown, ["", *arguments], arguments))


def differences(configs: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns the values of each name that is not the same in all."""
    values = {name: [config.get(name, "(absent)") for config in configs] for config in configs for name in config}
    return {name: row for name, row in values.items() if row != row[:1] * len(row)}


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if value is os.environ:
        raise ValueError("The environment may hold secrets, so it is not recorded. Pick the values that matter.")
    if isinstance(value, flags.FlagValues):
        modules = value.flags_by_module_dict().items()
        return {f.name: f.value for module, own in modules if module.split(".")[0] not in _LIBRARIES for f in own}
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return dict(value.items()) if hasattr(value, "items") and not isinstance(value, type) else None


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    fields = _fields(value)
    if fields is None and isinstance(value, list | tuple) and any(_fields(x) is not None for x in value):
        fields = dict(enumerate(value))
    if fields is None:
        yield name, _HIDDEN if re.search(_SECRET, name, re.I) and isinstance(value, str) else _plain(value)
    for key, field in (fields or {}).items():
        yield from _flatten(f"{name}.{key}" if name else str(key), field)


def _plain(value: Any) -> Any:
    if _tree.is_array(value) and not value.ndim and not _tree.is_key(value):
        value = np.asarray(value).item()
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, types.FunctionType):  # What a schedule closes over is what sets it apart.
        held = inspect.getclosurevars(value).nonlocals.items()
        value = f"{value.__qualname__}({', '.join(f'{k}={x}' for k, x in held if isinstance(x, int | float))})"
    # An address would differ from launch to launch.
    text = re.sub(r" at 0x[0-9a-f]+", "", str(getattr(value, "__qualname__", value)))
    return without_secrets(text).encode(errors="backslashreplace").decode()
