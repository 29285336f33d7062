"""One interface over Linen, NNX, Equinox and plain pytrees."""

from jaxloop.models._adapt import Lazy, as_model
from jaxloop.models._base import Model, Variables

__all__ = ["Lazy", "Model", "Variables", "as_model"]
