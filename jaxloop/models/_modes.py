"""Decides what a train step does with layers that the user had put in inference mode."""

from collections.abc import Collection

from absl import logging

from jaxloop._util import _tree


class InferenceLayers:
    """The layers of a model that were in inference mode when it was given.

    Args:
        layers: Their paths.
        params: The paths of all of the model's parameters.
        others_train: Whether the model has layers in train mode too.
        train_call: How the model's library switches to training, for the messages.
    """

    def __init__(self, layers: list[str], params: list[str], others_train: bool, train_call: str) -> None:
        self._params_by_layer = {layer: _nearest_params(layer, params) for layer in layers}
        self._others_train = others_train
        self._train_call = train_call
        self._has_warned = False

    def pinned(self, frozen_paths: Collection[str]) -> list[str]:
        """Returns the layers that stay in inference mode, since they are frozen.

        A model that is wholly in that mode, as `Step.bind` gives it, is switched. One in both modes was set on purpose.
        """
        pinned = []
        switched = []
        for layer, params in self._params_by_layer.items():
            if params and all(path in frozen_paths for path in params):
                pinned.append(layer)
            else:
                switched.append(layer or "the model")
        if switched and self._others_train:
            raise ValueError(
                f"The model has {_tree.some(switched, separator=', ')} in inference mode and other layers in train "
                "mode, but a train step sets the mode of all that it trains. To pin the mode, as for a teacher, freeze "
                f"that part with `models.Frozen`. Otherwise use {self._train_call} before you make the step."
            )
        if switched and not self._has_warned:
            self._has_warned = True
            logging.warning(
                "A train step switches %s from inference mode to train mode. To pin the mode, freeze that part with "
                "`models.Frozen`, or set the mode in `loss_fn`. If it should train, use %s before you make the step.",
                _tree.some(switched, separator=", "),
                self._train_call,
            )
        return pinned


def _nearest_params(layer: str, params: list[str]) -> list[str]:
    """Returns a layer's parameters. For one that has none, such as dropout, those of the smallest part around it."""
    while layer:
        inside = [path for path in params if path.startswith(f"{layer}/")]
        if inside:
            return inside
        layer = layer.rpartition("/")[0]
    return params
