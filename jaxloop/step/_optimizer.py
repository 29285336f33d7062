"""Fits an optimizer to the parameters that a step trains: their containers, and their dtypes."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxloop import models
from jaxloop._jaxpr import _explicit
from jaxloop._util import _tree
from jaxloop.step._recipe import Trainable
from jaxloop.types import PyTree

_View = Callable[[PyTree], PyTree]

_PRIVATE = optax.contrib.DifferentiallyPrivateAggregateState


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _FrozenWeight:
    """Like None, it is no leaf. But a function that makes a mask can ask it for its shape."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


class Optimizer:
    """A step's optimizer, with what is known of its kind.

    Attributes:
        given: The optimizer as the user gave it.
    """

    def __init__(self, given: optax.GradientTransformation) -> None:
        self.given = given
        self._probed_state = probed_state(given)

    def check_usable(self) -> None:
        """Refuses one that a step's gradient does not suit. One with masks shows that once it has been fitted."""
        if any(node is not self._probed_state for node in _tree.nodes_of(optax.LookaheadState, self._probed_state)):
            raise ValueError("`optax.lookahead` must be outermost. Write `optax.lookahead(optax.chain(...), ...)`.")
        if any(_tree.nodes_of(_PRIVATE, node) for node in _tree.nodes_of(optax.MultiStepsState, self._probed_state)):
            raise ValueError("`optax.MultiSteps` cannot hold a gradient for each example. Use `microbatches` instead.")

    def needs_each_example(self) -> bool:
        """Whether it takes a gradient for each example. One with masks shows that once it has been fitted."""
        return bool(_tree.nodes_of(_PRIVATE, self._probed_state))

    def is_lookahead(self, model: models.Model, trainable: Trainable, params: PyTree) -> bool:
        if self._probed_state is None:
            optimizer = _fitted(self.given, model, trainable, params)
            self._probed_state = jax.eval_shape(optimizer.init, trainable.select(params))
        return isinstance(self._probed_state, optax.LookaheadState)

    def fitted(
        self, model: models.Model, trainable: Trainable, params: PyTree, as_given: bool = False
    ) -> optax.GradientTransformation:
        """Returns an optimizer for `trainable.select(params)`. Unless `as_given`, lookahead keeps its slow weights."""
        if as_given or not self.is_lookahead(model, trainable, params):
            return _fitted(self.given, model, trainable, params)
        return _fitted(_with_slow_weights(self.given), model, trainable, params)


def probed_state(optimizer: optax.GradientTransformation) -> PyTree:
    """Returns the shapes of the optimizer's state for some weights; None if its masks need the real ones."""
    weights = jax.ShapeDtypeStruct((2, 2), np.float32)
    try:
        # Any optimizer takes these for a pytree, and lookahead warns of anything else.
        return jax.eval_shape(optimizer.init, optax.LookaheadParams(weights, weights))
    except Exception:
        return None


def _with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns an optimizer of the fast weights alone, which keeps the slow ones in its state."""

    def init(params: PyTree) -> PyTree:
        slow = jax.tree.map(jnp.copy, params)
        return lookahead.init(optax.LookaheadParams(params, slow)), optax.LookaheadParams(None, slow)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        inner_state, (_, slow) = state
        updates: PyTree
        updates, inner_state = lookahead.update(grads, inner_state, optax.LookaheadParams(params, slow))
        return updates.fast, (inner_state, optax.LookaheadParams(None, optax.apply_updates(slow, updates.slow)))

    return optax.GradientTransformation(init, update)


def _fitted(
    optimizer: optax.GradientTransformation, model: models.Model, trainable: Trainable, params: PyTree
) -> optax.GradientTransformation:
    """Returns an optimizer for `trainable.select(params)`, which has None for frozen weights, in plain containers.

    A mask is hidden in the optimizer's closures, so only `init` can tell which form it was written for.
    """
    if _explicit.is_on():  # Some, such as `optax.flatten`, cannot take arrays whose types are split.
        init = optimizer.init
        update = optax.with_extra_args_support(optimizer).update
        optimizer = optax.GradientTransformationExtraArgs(lambda params: init(_explicit.replicated(params)), update)
    trained = trainable.select(params)
    stand_ins = jax.tree.map(lambda leaf: _FrozenWeight(leaf.shape, leaf.dtype), params)

    def with_stand_ins(tree: PyTree) -> PyTree:
        return trainable.fill(tree, jax.tree.leaves(stand_ins, lambda node: isinstance(node, _FrozenWeight)))

    try:
        jax.eval_shape(optimizer.init, trained)
    except (AttributeError, TypeError, ValueError) as error:
        for view in (with_stand_ins, lambda tree: model.native_params(with_stand_ins(tree))):
            try:
                return _through(view, optimizer, trained)
            except (AttributeError, TypeError, ValueError):
                pass
        paths = _tree.some((path for path, _ in _tree.named_leaves(trained)), separator=", ")
        error.add_note(f"The optimizer's masks and labels must fit the parameters that are trained: {paths}.")
        raise
    return optimizer


def with_lasting_dtypes(optimizer: optax.GradientTransformation, params: PyTree, opt_state: PyTree) -> PyTree:
    """Casts a first state to the dtypes that an update gives it. For weights in half precision, those may be wider."""
    if all(jnp.result_type(leaf).itemsize >= 4 for leaf in jax.tree.leaves(params)):
        return opt_state
    update = functools.partial(optax.with_extra_args_support(optimizer).update, value=jnp.zeros(()))
    try:
        _, later = jax.eval_shape(update, params, opt_state, params)
    except (TypeError, ValueError):  # It takes other arguments.
        return opt_state
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), opt_state, later)


def _through(view: _View, optimizer: optax.GradientTransformation, params: PyTree) -> optax.GradientTransformation:
    inner = optax.with_extra_args_support(optimizer)
    inner_state = jax.eval_shape(lambda params: inner.init(view(params)), params)

    def init(params: PyTree) -> PyTree:
        return _plain(inner.init(view(params)))

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree) -> tuple[PyTree, PyTree]:
        updates, new_state = inner.update(view(grads), _shaped_like(inner_state, state), view(params), **extra)
        return _shaped_like(grads, updates), _shaped_like(state, new_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _shaped_like(like: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def _plain(state: PyTree) -> PyTree:
    """Turns NNX's containers into dicts, so that the state's paths end in those of the parameters."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return state

    def is_state(node: PyTree) -> bool:
        return isinstance(node, nnx.State)

    return jax.tree.map(lambda node: nnx.to_pure_dict(node) if is_state(node) else node, state, is_leaf=is_state)
