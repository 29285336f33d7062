"""Picks the adapter for a model."""

import sys

import flax.linen as nn
import jax

from jaxloop._state import _static
from jaxloop._util import _tree
from jaxloop.models._base import Model, UserModel
from jaxloop.models._linen import LinenModel
from jaxloop.models._module import Module
from jaxloop.models._module_model import ModuleModel
from jaxloop.models._pytree import PytreeModel


def as_model(model: UserModel | Model) -> Model:
    """Returns the `Model` that adapts a model of any supported library.

    - Linen: without a `loss_fn`, the model is initialised by calling it on the batch. A train step refuses a collection
      that the state lacks. Flax's FP8 scales are overwritten with their gradients.
    - NNX: variables are kept in the state as nested dicts, and random streams are reseeded from the step's key. A step
      refuses a change to a `Param`, a variable that is made during the call, and a bare array in a container of
      modules.
    - Equinox and pytrees: float arrays are trained, and other arrays are kept in the state unchanged.

    Sown values start afresh in each step. Initialising counts as no step, so counters and running statistics start
    where their initialisers put them. A train step refuses an NNX or Equinox model that mixes layers in inference mode
    and in train mode, unless the former are `Frozen`. A model that is wholly in inference mode is switched, with a
    warning.

    Args:
        model: A Linen, NNX, Equinox or `jaxloop.nn` module, or a pytree of arrays. A `Model` is returned as it is.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, Module):
        return ModuleModel(model)
    if isinstance(model, type):
        raise TypeError(
            f"The model is the class {model.__name__}, not an instance. Construct it first, or pass "
            f"`models.Lazy(lambda key: {model.__name__}(...))`."
        )
    if isinstance(model, nn.Module):
        return LinenModel(model)
    _static.check_no_refs("model", model)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model)):
        raise TypeError(
            "The model holds shapes in place of weights, as from `eval_shape`. Pass `models.Lazy(lambda key: ...)` "
            "with the code that makes it, which allocates nothing until the state is made."
        )
    # A user with an NNX model has imported NNX; the others need not pay for that.
    nnx = sys.modules.get("flax.nnx")
    if nnx and _tree.nodes_of(nnx.Module, model):
        from jaxloop.models._nnx import NnxModel

        return NnxModel(model)
    if _tree.nodes_of(nn.Module, model):
        raise TypeError("The model is a container of Linen modules. Make them submodules of one module.")
    is_leaf = jax.tree_util.all_leaves([model])
    if is_leaf and not (_tree.is_array(model) or isinstance(model, float)):
        raise TypeError(
            f"The model is a {type(model).__name__}, which holds no arrays. Pass a Linen, NNX or Equinox "
            "module or a pytree of arrays; for a function that builds one, `models.Lazy(function)`."
        )
    return PytreeModel(model)
