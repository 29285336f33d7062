"""One interface over Linen, NNX, Equinox and plain pytrees, and wrappers that work on all of them."""

from jaxloop.models._adapt import Lazy, as_model
from jaxloop.models._base import Model, Variables
from jaxloop.models._reparametrized import LoRA, Reparametrized
from jaxloop.models._wrappers import Frozen, L2Regularized, MixedPrecision, Regularized

__all__ = [
    "Frozen",
    "L2Regularized",
    "Lazy",
    "LoRA",
    "MixedPrecision",
    "Model",
    "Regularized",
    "Reparametrized",
    "Variables",
    "as_model",
]
