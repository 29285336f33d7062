"""Imports of packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module, or says how to install it.

    Args:
        module: Its full name.
        extra: The extra of jaxloop's that installs it.
        purpose: What needs it, as the subject of the error's sentence.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise ImportError(
            f"{purpose} needs the package {package}, which comes with jaxloop's extra {extra!r}. "
            f'In the clone, run `pip install ".[{extra}]"`.'
        ) from error
