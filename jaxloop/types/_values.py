"""The values that pass between jaxloop's parts."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

PyTree = Any
"""Arrays in any nest of containers that JAX knows."""
Batch = Any
"""Any pytree of arrays."""
State = Any
"""A `TrainState`, or any pytree of arrays that your own step understands."""
Output = dict[str, Any]
"""What one step reports, by name."""


class TrainState(train_state.TrainState):
    """Flax's train state, with room for what is not trained.

    Attributes:
        batch_stats: BatchNorm statistics of a Linen or NNX model.
        model_state: Every other variable of the model that is not trained.
        extras: Anything else that should travel with the state. A `Step` keeps "ema" and "loss_scale" here.

    Example:
        >>> import optax
        >>> from jaxloop.types import TrainState
        >>> state = TrainState.create(params={"w": 1.0}, tx=optax.sgd(0.5))
        >>> state = state.apply_gradients(grads={"w": 4.0})
        >>> int(state.step), float(state.params["w"])
        (1, -1.0)
    """

    batch_stats: PyTree = struct.field(default_factory=dict)
    model_state: PyTree = struct.field(default_factory=dict)
    extras: dict[str, PyTree] = struct.field(default_factory=dict)

    @classmethod
    def create(
        cls,
        *,
        params: PyTree,
        apply_fn: Callable[..., Any] | None = None,
        tx: optax.GradientTransformation | None = None,
        **fields: PyTree,
    ) -> Self:
        """Returns a state at step 0.

        Args:
            params: The parameters.
            apply_fn: The model's function, for your own use. It is not saved.
            tx: The optimizer. Without one, the state has no optimizer state.
            **fields: Values for the other fields.
        """
        unchecked: dict[str, Any] = {"apply_fn": apply_fn, "tx": tx}  # Flax's annotations do not allow None.
        opt_state: PyTree = None if tx is None else tx.init(params)
        step = jnp.zeros((), jnp.int32)
        return cls(step=step, params=params, opt_state=opt_state, **unchecked, **fields)

    def apply_gradients(self, *, grads: PyTree, value: jax.typing.ArrayLike | None = None, **fields: PyTree) -> Self:
        """Returns the state one update later.

        Args:
            grads: The gradients, shaped like `params`.
            value: The loss, for optimizers that read it.
            **fields: New values for other fields.
        """
        if self.tx is None:
            raise ValueError("This state has no optimizer. Initialise it with a step that has one.")
        optimizer = optax.with_extra_args_support(self.tx)
        extra_args = {} if value is None else {"value": value}
        updates, opt_state = optimizer.update(grads, self.opt_state, self.params, **extra_args)
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)


@dataclasses.dataclass(kw_only=True)
class Context:
    """What a `loss_fn` gets besides the model and the batch.

    The attributes from `linen_variables` on pass between a step and a `models.Model`; a `loss_fn` does not need them.
    To change a context for an inner model, use `dataclasses.replace`, which keeps them.

    Attributes:
        key: A random key, new for every step and every evaluation batch.
        rngs: Such a key for each name in a dict `base_prng`; else for "params" and "dropout".
        train: Whether this is a train step. A Python bool.
        step: The number of updates made before this one.
        batch_index: The batch's index in an evaluation; 0 outside an `EvalLoop`.
        model_state: State that the model cannot hold itself: an Equinox `State`, or that of a plain pytree.
        models: Within a `MultiStep`, all its models by name, with their latest weights and no gradient.
        linen_variables: What `variables` returns. During initialisation, the result of `init_fn`, if there is one.
        updated: Whether `update` has been called.
        penalties: Scalars that a train step adds to what it differentiates. A model may append to them.
        requirements: What the wrappers that have run need from the step; see `models.check_requirements`.
        frozen_paths: The parameters that `models.Frozen` has named. Layers among them may stay in inference mode.
        added_losses: The name and the value of each call of `add_loss`.
        make_base_model: Returns `base_model`. `models.LoRA` sets it.
    """

    key: jax.Array
    rngs: dict[str, jax.Array]
    train: bool
    step: int | jax.Array = 0
    batch_index: int | jax.Array = 0
    model_state: PyTree = None
    models: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    linen_variables: PyTree = None
    updated: bool = False
    penalties: list[jax.Array] = dataclasses.field(default_factory=list)
    requirements: list[Any] = dataclasses.field(default_factory=list)
    frozen_paths: frozenset[str] = frozenset()
    added_losses: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    make_base_model: Callable[[], Any] | None = None

    @property
    def base_model(self) -> Any:
        """Under `models.LoRA`, the model without its adapters, as `Step.bind` gives one. It shares the weights."""
        if self.make_base_model is None:
            raise ValueError("`ctx.base_model` exists only if the step's model is wrapped in `models.LoRA`.")
        return self.make_base_model()

    def add_loss(self, name: str, value: Any) -> None:
        """Adds a loss to what a train step differentiates. It is reported under its name, and is not part of "loss".

        Call it from `loss_fn`, outside any `scan` or `vmap`. With microbatches, it is the whole batch's loss if it adds
        up over the rows, as sums and masked means do. Any other, such as a router's balancing loss, is taken for each
        microbatch.

        Args:
            name: Such as "z_loss". Losses of one name are added up.
            value: As for the main loss: a scalar, an array to average, a `metrics.Mean` or a `metrics.Sum`.
        """
        self.added_losses.append((name, value))

    @property
    def variables(self) -> PyTree:
        """A Linen model's variables, for a plain `module.apply` under `vmap`, `scan` or `checkpoint`."""
        if self.linen_variables is None:
            raise ValueError(
                "`ctx.variables` exists only for a Linen model that has been initialised. A `loss_fn` that "
                "reads it needs `initialize_model(spec, init_fn=lambda key, batch: module.init(key, ...))`."
            )
        return self.linen_variables

    def update(self, model_state: PyTree) -> None:
        """Replaces the model state. In an evaluation, that lasts for its remaining batches.

        Args:
            model_state: The new state. For Linen, the collections that `apply(..., mutable=...)` returned.
        """
        self.model_state = model_state
        self.updated = True


class MetricType(enum.Enum):
    """How a writer should show a value."""

    SCALAR = "scalar"
    IMAGE = "image"
    HISTOGRAM = "histogram"
    TEXT = "text"
    AUDIO = "audio"
    VIDEO = "video"
    OTHER = "other"


_StaticPart = tuple[MetricType, tuple[tuple[str, Any], ...] | None, str | None]
"""The type, the items of the metadata, and the value if it is a text, which cannot be a leaf."""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class MetricWithMetadata:
    """An output that is shown rather than averaged. `SummaryAction` writes the loop's last one.

    Args:
        value: An array, or a string for a text.
        type: How to show it: a `MetricType`, or its value, such as "histogram". A single number is no image, so by
            default it is a scalar. "other" goes to the writer's `write_summaries`.
        metadata: Holds `sample_rate` for audio, and may hold `num_buckets` for a histogram.
    """

    value: Any
    type: MetricType = MetricType.IMAGE
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        is_number = isinstance(self.value, int | float) or getattr(self.value, "shape", None) == ()
        metric_type = MetricType(self.type)
        object.__setattr__(
            self, "type", MetricType.SCALAR if is_number and metric_type is MetricType.IMAGE else metric_type
        )

    def tree_flatten(self) -> tuple[list[PyTree], _StaticPart]:
        items = None if self.metadata is None else tuple(self.metadata.items())
        if isinstance(self.value, str):
            return [], (self.type, items, self.value)
        return [self.value], (self.type, items, None)

    @classmethod
    def tree_unflatten(cls, static: _StaticPart, leaves: Sequence[PyTree]) -> Self:
        metric_type, items, text = static
        value = leaves[0] if text is None else text
        metadata = None if items is None else dict(items)
        result = object.__new__(cls)  # The leaf may be a stand-in, which must not decide the type.
        vars(result).update(value=value, type=metric_type, metadata=metadata)
        return result


LossFn = Callable[[Any, Batch, Context], Any]
"""`(model, batch, ctx) -> loss` or `(loss, metrics)`."""
