"""Makes sure that a step knows what the wrappers inside its model need.

A step asks only the outermost model which parameters to train and whether to scale the loss. A model that passes
`init` and `apply` on to a wrapper, but not those questions, would turn the wrapper off. So each wrapper that runs
notes its own answers in the context, and the step compares. It does not matter how the wrapper was reached.
"""

import dataclasses
from collections.abc import Iterable

from jaxloop._util import _tree
from jaxloop.models._base import Model
from jaxloop.types import Context, PyTree

_FIX = "Derive the model that holds it from `models.Wrapper`"


@dataclasses.dataclass(frozen=True)
class Requirement:
    """What one wrapper needs from a train step.

    Attributes:
        wrapper_name: For the error message.
        frozen_paths: The parameters that must not be trained, by their paths in the wrapper's own tree.
        scales_loss: Whether the loss must be scaled.
    """

    wrapper_name: str
    frozen_paths: tuple[str, ...]
    scales_loss: bool


def declare(wrapper: Model, params: PyTree, ctx: Context) -> None:
    """Notes in `ctx` what `wrapper` needs in order to train `params`. Call it after the inner model has run."""
    if ctx.train:
        mask = _tree.named_leaves(wrapper.trainable_mask(params))
        frozen_paths = tuple(path for path, is_trained in mask if not is_trained)
        ctx.requirements.append(Requirement(type(wrapper).__name__, frozen_paths, wrapper.scales_loss))


def check_requirements(model: Model, params: PyTree, ctx: Context) -> None:
    """Raises a `TypeError` if `model` hides from a train step what a wrapper inside it needs.

    `Step` calls this after `model.init` and `model.apply`. So should a step of your own that trains a `Model`.

    Args:
        model: The outermost model, whose `trainable_mask` and `scales_loss` the step follows.
        params: Its parameters.
        ctx: The context that `init` or `apply` was just given.
    """
    if not ctx.requirements:
        return
    mask = _tree.named_leaves(model.trainable_mask(params))
    # Inner wrappers come first, so the error names the one that has the need, not one that passes it on.
    for requirement in ctx.requirements:
        paths = _wrongly_trained(requirement.frozen_paths, mask)
        if paths:
            raise TypeError(
                f"{requirement.wrapper_name} freezes {_tree.some(paths, separator=', ')}, but the step's model, "
                f"{type(model).__name__}, does not say so, and the step would train them. {_FIX}, or pass "
                "`trainable_mask` on to it."
            )
        if requirement.scales_loss and not model.scales_loss:
            raise TypeError(
                f"{requirement.wrapper_name} needs its loss scaled, but the step's model, {type(model).__name__}, "
                f"does not say so, and small gradients would round to zero. {_FIX}, or set `scales_loss = True`."
            )


def _wrongly_trained(required: tuple[str, ...], mask: list[tuple[str, bool]]) -> list[str]:
    """Returns the paths in `required` that the outermost model's mask does not freeze."""
    frozen_paths = [path for path, is_trained in mask if not is_trained]
    frozen = _suffixes(frozen_paths)
    missing = [path for path in required if path not in frozen]
    # An outer model may rename the parameters. Then only the number of frozen ones can be compared.
    known = _suffixes(path for path, _ in mask)
    if len(frozen_paths) >= len(required) and not known.issuperset(required):
        return []
    return missing


def _suffixes(paths: Iterable[str]) -> set[str]:
    """Returns each path with all its endings, since an outer model may nest the parameters under keys of its own."""
    suffixes: set[str] = set()
    for path in paths:
        names = path.split("/")
        suffixes.update("/".join(names[start:]) for start in range(len(names) + 1))
    return suffixes
