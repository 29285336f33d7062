"""A step's options, and the update that follows from them."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxloop._util import _checks, _tree
from jaxloop.outputs import Skipped
from jaxloop.step._gradients import Gradients
from jaxloop.types import Output, TrainState

_FIRST_SCALE, _LARGEST_SCALE, _STEPS_TO_DOUBLE = 2.0**15, 2.0**24, 2000


class Trained:
    """Takes the parameters that are trained out of their tree, and puts them back. The others become None."""

    def __init__(self, flags: Any) -> None:
        self._flags, self._structure = jax.tree.flatten(flags)

    def of(self, params: Any) -> Any:
        kept = [leaf if flag else None for leaf, flag in zip(jax.tree.leaves(params), self._flags, strict=True)]
        return jax.tree.unflatten(self._structure, kept)

    def into(self, params: Any, trained: Any) -> Any:
        new = iter(jax.tree.leaves(trained))
        leaves = [next(new) if flag else leaf for leaf, flag in zip(jax.tree.leaves(params), self._flags, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `Step`, and whether its model needs its loss scaled."""

    train: bool
    microbatches: int
    skip_nonfinite: bool
    ema_decay: float | None
    use_ema: bool
    log_norms: bool
    scales_loss: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "microbatches", _checks.integer("microbatches", self.microbatches))
        for name in ("skip_nonfinite", "use_ema", "log_norms"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False; got {getattr(self, name)!r}.")
        decay = self.ema_decay
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= decay < 1):
            raise ValueError(f"`ema_decay` must be at least 0 and less than 1, such as 0.999; got {decay!r}.")
        if self.train and self.use_ema and decay is None:
            raise ValueError("`use_ema=True` on a train step needs `ema_decay`.")
        if not self.train and (self.skip_nonfinite or self.log_norms or (decay is not None and not self.use_ema)):
            raise ValueError(
                "`skip_nonfinite`, `log_norms` and `ema_decay` are for a step with `train=True`. To evaluate the "
                "averaged weights, pass `use_ema=True`."
            )

    def given(self) -> list[str]:
        """Returns the options that only `Step.run` acts on."""
        found = {"microbatches": self.microbatches > 1, "ema_decay": self.ema_decay is not None}
        found |= {name: getattr(self, name) for name in ("skip_nonfinite", "use_ema", "log_norms")}
        return [f"`{name}`" for name, is_given in found.items() if is_given]

    def extras(self, trained: Any) -> dict[str, Any]:
        """Returns the first `TrainState.extras`."""
        extras = {}
        if self.ema_decay is not None or self.use_ema:
            # In bfloat16, the small steps of an average would be rounded away.
            extras["ema"] = jax.tree.map(lambda x: jnp.array(x, jnp.promote_types(x.dtype, "float32")), trained)
        if self.scales_loss and self.train:
            extras["loss_scale"] = {"scale": jnp.float32(_FIRST_SCALE), "good_steps": jnp.int32(0)}
        return extras

    def scale(self, state: TrainState) -> Any:
        return _extra(state, "loss_scale", "a float16 model")["scale"] if self.scales_loss else None

    def update(self, state: TrainState, tx: Any, trained: Trained, found: Gradients) -> tuple[TrainState, Output]:
        """Returns the state one step later, and the outputs that the options add."""
        seen: dict[str, Any] = {}

        def noting(*arguments: Any, **keywords: Any) -> Any:
            seen["updates"], opt_state = optax.with_extra_args_support(tx).update(*arguments, **keywords)
            return seen["updates"], opt_state

        old = state.replace(params=trained.of(state.params), tx=optax.GradientTransformationExtraArgs(tx.init, noting))
        if self.ema_decay is not None:
            old = old.replace(extras={**old.extras, "ema": averaged(state, old.params)})
        new = old.apply_gradients(grads=found.grads, value=found.value, **found.carried)
        outputs = _learning_rates(new.opt_state)
        if self.ema_decay is not None:
            ema = optax.incremental_update(
                optax.tree.cast_like(new.params, old.extras["ema"]), old.extras["ema"], 1 - self.ema_decay
            )
            new = new.replace(extras={**new.extras, "ema": ema})
        if self.log_norms:
            outputs.update(grad_norm=_norm(found.grads), update_norm=_norm(seen["updates"]))
        if self.skip_nonfinite or self.scales_loss:
            checked = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found.grads))
            is_good = functools.reduce(jnp.logical_and, checked, jnp.isfinite(found.value))
            kept = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_good, a, b), new, old)
            new, outputs["skipped"] = kept.replace(step=new.step), Skipped(~is_good)
        if self.scales_loss:
            outputs["loss_scale"] = self.scale(state)
            new = new.replace(extras={**new.extras, "loss_scale": _rescaled(is_good, **state.extras["loss_scale"])})
        return new.replace(params=trained.into(state.params, new.params), tx=state.tx), outputs


def averaged(state: TrainState, trained: Any) -> Any:
    """Returns the EMA. It starts from the weights that training starts from, which may have been loaded later."""
    ema = _extra(state, "ema", "`ema_decay`")
    return jax.tree.map(lambda mean, now: jnp.where(state.step == 0, now.astype(mean.dtype), mean), ema, trained)


def _extra(state: TrainState, name: str, source: str) -> Any:
    if name not in state.extras:
        raise ValueError(f"The state has no `extras[{name!r}]`. Initialise it with a train step that has {source}.")
    return state.extras[name]


def _rescaled(is_good: jax.Array, scale: jax.Array, good_steps: jax.Array) -> dict[str, jax.Array]:
    good_steps = jnp.where(is_good, good_steps + 1, 0)
    factor = jnp.where(is_good, jnp.where(good_steps == _STEPS_TO_DOUBLE, 2, 1), 0.5).astype(scale.dtype)
    return {
        "scale": jnp.clip(scale * factor, 1 / _LARGEST_SCALE, _LARGEST_SCALE),
        "good_steps": good_steps % _STEPS_TO_DOUBLE,
    }


def _norm(tree: Any) -> jax.Array:
    return optax.tree.norm(jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, "float32")), tree))


def _learning_rates(opt_state: Any) -> Output:
    """Finds what `optax.inject_hyperparams` used in the last update. Several are told apart by their paths."""
    nodes = _tree.named_leaves(opt_state, lambda node: isinstance(node, tuple) and hasattr(node, "hyperparams"))
    rates = {
        path: node.hyperparams["learning_rate"]
        for path, node in nodes
        if "learning_rate" in getattr(node, "hyperparams", ())
    }
    return {"learning_rate" if len(rates) == 1 else f"learning_rate/{path}": rate for path, rate in rates.items()}
