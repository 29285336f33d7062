"""The wrapper that keeps parameters from being trained."""

from jaxloop._util import _select, _tree
from jaxloop.models._base import Model, UserModel
from jaxloop.models._wrapper import Wrapper, matching_paths
from jaxloop.types import PyTree


class Frozen(Wrapper):
    """Keeps some parameters as they are: they get no gradient, no optimizer state and no weight decay.

    They stay in `state.params`. BatchNorm statistics still move.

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

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns the inner model's mask, with False for the parameters that `where` selects."""
        frozen = matching_paths(self._where, params)
        inner_mask = super().trainable_mask(params)
        return _tree.map_named(lambda path, is_trained: is_trained and path not in frozen, inner_mask)
