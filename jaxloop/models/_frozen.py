"""The wrapper that keeps parameters from being trained."""

import dataclasses
from typing import Any

from jaxloop._state import _select
from jaxloop._util import _tree
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._wrapper import Wrapper, matching_paths
from jaxloop.types import Context, PyTree


class Frozen(Wrapper):
    """Keeps some parameters as they are: they get no gradient, no optimizer state and no weight decay.

    They stay in `state.params`. BatchNorm statistics still move, unless that layer of an NNX or Equinox model was put
    in inference mode: a frozen part stays in that mode, as a teacher should.

    Args:
        model: Any model.
        where: A regular expression that is searched in each parameter's path, or a predicate on the path.

    Example:
        >>> from jaxloop.models import Frozen
        >>> params = {"body": 1.0, "head": 2.0}
        >>> Frozen(params, "body").trainable_mask(params)
        {'body': False, 'head': True}
    """

    def __init__(self, model: UserModel | Model, where: _select.Where) -> None:
        super().__init__(model)
        self._where = where

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Names the frozen parameters in `ctx`, and applies the inner model. See `Model.apply`."""
        frozen_paths = ctx.frozen_paths | matching_paths(self._where, variables.params)
        return super().apply(variables, dataclasses.replace(ctx, frozen_paths=frozen_paths), use)

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns the inner model's mask, with False for the parameters that `where` selects."""
        frozen = matching_paths(self._where, params)
        inner_mask = super().trainable_mask(params)
        return _tree.map_named(lambda path, is_trained: is_trained and path not in frozen, inner_mask)
