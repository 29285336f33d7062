"""One interface over Linen, NNX, Equinox and plain pytrees, and wrappers that work on all of them."""

from jaxloop.models._adapt import as_model
from jaxloop.models._base import Model, Variables
from jaxloop.models._frozen import Frozen
from jaxloop.models._lazy import Lazy
from jaxloop.models._lift import lift as lift
from jaxloop.models._lora import LoRA
from jaxloop.models._mixed_precision import MixedPrecision, full_precision
from jaxloop.models._module import Module as Module
from jaxloop.models._module import parameter as parameter
from jaxloop.models._module import random_key as random_key
from jaxloop.models._regularized import L2Regularized, Regularized
from jaxloop.models._reparametrized import Reparametrized
from jaxloop.models._requirements import check_requirements as check_requirements
from jaxloop.models._wrapper import Wrapper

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
    "Wrapper",
    "as_model",
    "full_precision",
]
