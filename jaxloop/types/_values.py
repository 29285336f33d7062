"""The values that pass between jaxloop's parts."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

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
    """

    batch_stats: Any = struct.field(default_factory=dict)
    model_state: Any = struct.field(default_factory=dict)
    extras: dict[str, Any] = struct.field(default_factory=dict)

    @classmethod
    def create(cls, *, params: Any, apply_fn: Any = None, tx: Any = None, **fields: Any) -> Self:
        """Returns a state at step 0. Without `tx` it has no optimizer state."""
        opt_state: Any = None if tx is None else tx.init(params)
        step = jnp.zeros((), jnp.int32)
        return cls(step=step, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **fields)

    def apply_gradients(self, *, grads: Any, value: Any = None, **fields: Any) -> Self:
        """Returns the state one update later. `value` is the loss, for optimizers that read it."""
        if self.tx is None:
            raise ValueError("This state has no optimizer. Initialise it with a step that has one.")
        extra = {} if value is None else {"value": value}
        updates, opt_state = optax.with_extra_args_support(self.tx).update(grads, self.opt_state, self.params, **extra)
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)


@dataclasses.dataclass(kw_only=True)
class Context:
    """What a `loss_fn` gets besides the model and the batch.

    Attributes:
        key: A random key, new for every step and every evaluation batch.
        rngs: Such a key for each name in a dict `base_prng`; else for "params" and "dropout".
        train: Whether this is a train step. A Python bool.
        step: The number of updates made before this one.
        batch_index: The batch's place in an evaluation; 0 outside an `EvalLoop`.
        model_state: State that the model cannot hold itself: an Equinox `State`, or that of a plain pytree.
    """

    key: jax.Array
    rngs: dict[str, jax.Array]
    train: bool
    step: Any = 0
    batch_index: Any = 0
    model_state: Any = None
    _variables: Any = None
    _updated: bool = False
    _penalties: list[Any] = dataclasses.field(default_factory=list)

    @property
    def variables(self) -> Any:
        """A Linen model's variables, for a plain `module.apply` under `vmap`, `scan` or `checkpoint`."""
        if self._variables is None:
            raise ValueError(
                "`ctx.variables` exists only for a Linen model that has been initialised. A `loss_fn` that "
                "reads it needs `initialize_model(spec, init_fn=lambda key, batch: module.init(key, ...))`."
            )
        return self._variables

    def update(self, model_state: Any) -> None:
        """Replaces the model state; for Linen, the collections that `apply(..., mutable=...)` returned."""
        self.model_state, self._updated = model_state, True


class MetricType(enum.Enum):
    """How a writer should show a value."""

    SCALAR = "scalar"
    IMAGE = "image"
    HISTOGRAM = "histogram"
    TEXT = "text"
    AUDIO = "audio"
    VIDEO = "video"


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class MetricWithMetadata:
    """An output that is shown rather than averaged. `SummaryAction` writes the loop's last one.

    `metadata` holds `sample_rate` for audio, and may hold `num_buckets` for a histogram.
    """

    value: Any
    type: MetricType = MetricType.IMAGE
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", MetricType(self.type))

    def tree_flatten(self) -> tuple[list[Any], Any]:
        metadata = None if self.metadata is None else tuple(self.metadata.items())
        if isinstance(self.value, str):
            return [], (self.type, metadata, self.value)
        return [self.value], (self.type, metadata, None)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        kind, metadata, text = static
        return cls(leaves[0] if text is None else text, kind, None if metadata is None else dict(metadata))


LossFn = Callable[[Any, Batch, Context], Any]
