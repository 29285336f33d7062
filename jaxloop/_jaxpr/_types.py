"""Names for the types that traced programs are made of."""

from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr

__all__ = ["AnyJaxpr", "ClosedJaxpr", "Jaxpr", "Params", "PyTree"]

AnyJaxpr = Jaxpr | ClosedJaxpr
Params = dict[str, Any]
"""The static parameters of an equation."""
PyTree = Any
