"""Imports of packages that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {module.split('.')[0]}, which comes with jaxloop's extra {extra!r}. "
            f'In the clone, run `pip install ".[{extra}]"`.'
        ) from error
