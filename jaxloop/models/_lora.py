"""Low-rank adapters."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from jaxloop._jaxpr import _low_rank, _weight_uses
from jaxloop._jaxpr._low_rank import LowRank
from jaxloop._jaxpr._types import ClosedJaxpr
from jaxloop._state import _select
from jaxloop._util import _checks, _settings, _tree
from jaxloop.models import _requirements
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._derived import Derived, map_outermost, mask_of
from jaxloop.models._module import parameter
from jaxloop.models._reparametrized import Reparametrized
from jaxloop.models._wrapper import matching_paths
from jaxloop.types import Context, PyTree

_Shape = tuple[int, ...]


class LoRA(Reparametrized):
    """Adds `alpha / rank * lora_a @ lora_b` to each chosen matrix, and freezes all other parameters.

    A step applies the two factors to the activations. `merge(state)` gives the sum in float32 at least, since half
    precision would round a small update away. `Step.bind` keeps the model's dtypes, and warns if that happens. A
    weight with more axes counts as the squarest matrix that it reshapes to.

    A weight of three or more axes needs `batch_axes`, unless it is seen to be one layer's: by its bias, or as the
    kernel of a convolution or of a projection such as attention's. `ctx.base_model` cannot be combined with
    `also_train` or BatchNorm.

    Args:
        model: Any model.
        rank: The inner size of the product.
        where: As for `Reparametrized`. Vectors that match are skipped, and so are stacks of vectors.
        alpha: Scales the product. By default, the rank.
        also_train: Parameters that are not frozen, such as a new head. The state holds them in float32 at least.
        batch_axes: How many leading axes are stacked layers, as under `scan` or `vmap`. Each layer then has factors
            of its own. None is like 0, but a train step refuses a weight that may be a stack.

    Example:
        >>> import flax.linen as nn, jax
        >>> import jaxloop as jl
        >>> model = jl.models.LoRA(nn.Dense(8), rank=2, where="kernel")
        >>> state = jl.Step(jax.random.key(0), model).initialize_model((1, 4))
        >>> state.params["kernel"].lora_a.shape, model.merge(state)["kernel"].shape
        ((4, 2), (4, 8))
    """

    trains_in_float32 = True

    def __new__(cls, *args: Any, **kwargs: Any) -> "LoRA":
        # It never becomes a `jaxloop.nn` module: inside another module, nothing would be frozen.
        return object.__new__(cls)

    def __init__(
        self,
        model: UserModel | Model,
        rank: int,
        where: _select.Where,
        *,
        alpha: float | None = None,
        also_train: _select.Where = None,
        batch_axes: int | None = None,
    ) -> None:
        self._rank = _checks.integer("rank", rank)
        self._scale = 1.0 if alpha is None else _checks.positive("alpha", alpha) / self._rank
        self._note = f"LoRA's `alpha` at {self._scale * self._rank:.6g}"
        self._also_train = also_train
        self._batch_axes = _checks.optional_integer("batch_axes", batch_axes, minimum=0)
        self._has_warned_of_rounding = False
        super().__init__(model, self._make_factors, where)

    def init(self, ctx: Context, use: Use) -> Variables:
        """Initialises the inner model, which is its own base model so far. See `Model.init`."""

        def use_as_both(model: UserModel, ctx: Context) -> Any:
            with_base = dataclasses.replace(ctx, make_base_model=lambda: model)
            result = use(model, with_base)
            if with_base.updated:
                ctx.update(with_base.model_state)
            return result

        return super().init(ctx, use_as_both)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        """Traces the inner model on the base weights, and runs the trace with the factors. See `Model.apply`."""
        ctx = dataclasses.replace(ctx, make_base_model=functools.partial(self._base_model, variables))
        if _settings.jit_is_off():  # Tracing would hide the values from a breakpoint.
            sums = self._map_derived(lambda weight: weight.summed(), variables.params)
            result, updated = self.inner.apply(variables._replace(params=sums), ctx, use)
        else:
            result, updated = self._apply_to_activations(variables, ctx, use)
        _requirements.declare(self, variables.params, ctx)
        return result, updated._replace(params=variables.params)

    def bind(self, variables: Variables) -> UserModel:
        """Binds the inner model to the sums, in the dtypes of the base weights. See `Model.bind`."""
        return self.inner.bind(variables._replace(params=self._map_derived(self._rounded, variables.params)))

    def inner_params(self, params: PyTree) -> PyTree:
        """Returns `params` with the update added to each chosen weight. See `Wrapper.inner_params`."""
        return self._map_derived(lambda weight: weight.base + weight.update(), params)

    def trainable_mask(self, params: PyTree) -> PyTree:
        """Returns a mask with True only for `lora_a`, `lora_b` and what `also_train` selects."""
        unfrozen = set() if self._also_train is None else matching_paths(self._also_train, params)
        mask = super().trainable_mask(params)
        mask = _tree.map_named(lambda path, is_trained: is_trained and path in unfrozen, mask)
        return map_outermost(lambda node: mask_of(node, node.base), mask)

    def _apply_to_activations(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        params = self._map_derived(lambda weight: weight, variables.params)
        weights, structure = jax.tree.flatten(params, lambda node: isinstance(node, LowRank))

        def forward(bases: list[jax.Array]) -> tuple[Any, Variables, list[jax.Array]]:
            # Penalties that are made under this trace can leave it only as results.
            inner_ctx = dataclasses.replace(ctx, penalties=[])
            inner_variables = variables._replace(params=jax.tree.unflatten(structure, bases))
            result, updated = self.inner.apply(inner_variables, inner_ctx, use)
            return result, updated._replace(params=None), inner_ctx.penalties

        bases = [weight.base if isinstance(weight, LowRank) else weight for weight in weights]
        traced, shapes = jax.make_jaxpr(forward, return_shape=True)(bases)
        if ctx.train and self._batch_axes is None:
            _check_no_stacks(traced, jax.tree.unflatten(structure, bases), weights)
        leaves = _low_rank.evaluate(traced, weights)
        result, updated, penalties = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        ctx.penalties.extend(penalties)
        return result, updated

    def _base_model(self, variables: Variables) -> UserModel:
        if self._also_train is not None:
            raise ValueError(
                "`ctx.base_model` would change during training, since it shares the weights that `also_train` trains. "
                "Drop `also_train`, or keep a frozen copy of the model as the reference."
            )
        if jax.tree.leaves(variables.batch_stats):
            raise ValueError(
                "`ctx.base_model` would change during training, since it shares the model's BatchNorm statistics. "
                "Keep a frozen copy of the model as the reference."
            )
        bases = self._replace_derived(lambda node: node.base, variables.params)
        return self.inner.bind(variables._replace(params=bases))

    def _rounded(self, weight: LowRank) -> jax.Array:
        summed = weight.summed()
        if summed.dtype.itemsize < 4 and not (self._has_warned_of_rounding or isinstance(summed, jax.core.Tracer)):
            update = weight.update()
            error = summed.astype(update.dtype) - weight.base - update
            if jnp.linalg.norm(error.ravel()) > jnp.linalg.norm(update.ravel()) / 2:
                self._has_warned_of_rounding = True
                logging.warning(
                    "In %s, the bound model loses over half of a LoRA update to rounding. `merge(state)` gives the "
                    "weights in float32.",
                    summed.dtype,
                )
        return summed

    def _map_derived(self, fn: Callable[[LowRank], PyTree], params: PyTree) -> PyTree:
        """Replaces each adapted weight with `fn` of its `LowRank`."""

        def replace(node: Derived) -> PyTree:
            # The base may be in a box that holds its sharding annotation.
            return jax.tree.map(lambda base: fn(self._as_low_rank(base, node)), node.base)

        return self._replace_derived(replace, params)

    def _as_low_rank(self, base: jax.Array, node: Derived) -> LowRank:
        stack, rows, columns = self._split_axes(base.shape)
        left = node.lora_a.reshape(*stack, *rows, *[1] * len(columns), -1)
        right = jnp.swapaxes(node.lora_b, -1, -2).reshape(*stack, *[1] * len(rows), *columns, -1)
        return LowRank(base, left, self._scale * right)

    def _make_factors(self, weight: jax.Array) -> jax.Array:
        stack, rows, columns = self._split_axes(weight.shape)
        initializer = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(stack))))
        parameter((*stack, math.prod(rows), self._rank), initializer, "lora_a")
        parameter((*stack, self._rank, math.prod(columns)), jax.nn.initializers.zeros, "lora_b")
        return weight

    def _split_axes(self, shape: _Shape) -> tuple[_Shape, _Shape, _Shape]:
        """Returns the sizes of the layers, the rows and the columns, split so as to need the smallest factors."""
        start = min(self._batch_axes or 0, len(shape) - 2)
        middle = min(range(start + 1, len(shape)), key=lambda i: math.prod(shape[start:i]) + math.prod(shape[i:]))
        return shape[:start], shape[start:middle], shape[middle:]

    def _chosen_paths(self, params: PyTree) -> set[str]:
        shapes = {path: leaf.shape for path, leaf in _tree.named_leaves(params)}
        matrices = [path for path, leaf in _tree.named_leaves(params) if leaf.ndim > 1 and _tree.is_inexact(leaf)]
        chosen = _select.select(self._where, matrices)
        axes = self._batch_axes
        if axes is None:
            return set(chosen)
        stacks = {shapes[path][:axes] for path in chosen if len(shapes[path]) > axes + 1}
        if not stacks:
            raise ValueError(
                f"`batch_axes={axes}` needs weights of {axes + 2} axes or more, but {chosen[0]} has the shape "
                f"{shapes[chosen[0]]}, and no other has more. Lower `batch_axes`, or leave it out."
            )
        # A stack of biases has the shape of a stack, and one axis more.
        return {path for path in chosen if shapes[path][:-1] not in stacks}


def _check_no_stacks(traced: ClosedJaxpr, bases: PyTree, weights: list[jax.Array | LowRank]) -> None:
    """Refuses an adapted weight unless its shape, its bias or its use in the trace shows that it is one layer's."""
    shapes = {path: jnp.shape(leaf) for path, leaf in _tree.named_leaves(bases)}
    paths = list(shapes)
    doubtful = [i for i, path in enumerate(paths) if isinstance(weights[i], LowRank) and _may_be_a_stack(path, shapes)]
    stacks = _weight_uses.may_be_stacks(traced, doubtful) if doubtful else []
    if stacks:
        found = _tree.some((f"{paths[i]} {shapes[paths[i]]}" for i in stacks), separator=", ")
        raise ValueError(
            f"LoRA cannot tell whether the first axis of {found} holds stacked layers or experts, which must not share "
            "a factor. If it does, pass `batch_axes=1`. If each is one matrix, or to resume a run that took it for "
            "one, pass `batch_axes=0`."
        )


def _may_be_a_stack(path: str, shapes: dict[str, _Shape]) -> bool:
    """Whether a weight has three axes or more, and no bias beside it shows that it is a single layer."""
    shape = shapes[path]
    if len(shape) < 3:
        return False
    parent, slash, _ = path.rpartition("/")
    bias = shapes.get(f"{parent}{slash}bias")
    if bias is None:
        return True
    # Stacked layers have stacked biases.
    return len(bias) > 1 and bias[0] == shape[0] and bias[-1] > 1
