"""Flax NNX modules. Their variables are kept as plain nested dicts, as Linen's are."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.core import meta

from jaxloop._jaxpr import _weight_uses
from jaxloop._util import _copies, _tree
from jaxloop.models import _flax_calls
from jaxloop.models._base import Model, Use, UserModel, Variables
from jaxloop.models._modes import InferenceLayers
from jaxloop.types import Context, PyTree

# One filter for each field of `Variables`.
_FILTERS = (nnx.Param, nnx.BatchStat, ...)
# A model may make these while it runs, and needs none of them in the next step.
_TRANSIENT = (nnx.Intermediate, nnx.Perturbation, nnx.RngState, nnx.Cache)

_ONLY_THE_OPTIMIZER = (
    "but only the optimizer can change a parameter. Keep such a value in an `nnx.Variable`, or constrain the weight "
    "with `models.Reparametrized`. To share a weight, assign the `nnx.Param` itself, in `__init__`."
)

_Path = tuple[Any, ...]
_FlatState = dict[_Path, Any]
"""An `nnx.Variable`, or a bare array, for each path."""


class NnxModel(Model):
    """`loss_fn` gets a new copy of the module for each trace, in train or eval mode."""

    def __init__(self, module: UserModel) -> None:
        self._graph, *states = nnx.split(module, *_FILTERS)
        # `split` shares its variables with the user's module; `tree.map` makes new ones.
        copies = jax.tree.map(lambda leaf: leaf, states)
        self._templates = Variables(*map(_flatten, copies))
        # What the model had sown in calls before it was given.
        self._leftovers = {path for path, each in self._templates.model_state.items() if _is_sown_tuple(each)}
        self._loose_weights = _loose_weights(module)
        self._inference_flags = {path: flags for path, layer in _layers(module) if (flags := _mode_flags(layer, True))}
        self._inference_layers = InferenceLayers(
            list(self._inference_flags),
            list(map(_name, self._templates.params)),
            others_train=any(_mode_flags(layer, False) for _, layer in _layers(module)),
            train_call="`model.train()`",
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "NnxModel":
        for templates in self._templates:
            _copies.copy_by_leaves(templates.values(), memo)
        return _copies.sharing_handles(self, memo)

    def init(self, ctx: Context, use: Use) -> Variables:
        if ctx.model_state is not None:
            raise TypeError("An NNX model holds its own state, so `model_state` has no use. Add an `nnx.Variable`.")
        if ctx.train and self._loose_weights:
            raise TypeError(
                f"The model holds {_tree.some(self._loose_weights, separator=', ')} beside its NNX modules, and NNX "
                "trains no bare array. Wrap each in `nnx.Param` to train it, or in `nnx.Variable` to keep it fixed."
            )
        variables = Variables(*map(_to_nested_dict, self._templates))
        return jax.tree.map(jnp.copy, variables)

    def apply(self, variables: Variables, ctx: Context, use: Use) -> tuple[Any, Variables]:
        module = self._build(variables, ctx)
        calls = _Calls()
        given_params = _params_by_id(module)  # It keeps the ids from being used again.
        given_values = {key: param.get_raw_value() for key, (_, param) in given_params.items()}
        num_penalties = len(ctx.penalties)
        with calls.listening():
            result = use(module, ctx)
        leftovers = {path for path, variable in self._templates.model_state.items() if calls.has_sown(path, variable)}
        if not leftovers <= self._leftovers:
            # Only now has it shown that values of an earlier call were added to. Nothing uses that trace.
            self._leftovers |= leftovers
            del ctx.penalties[num_penalties:]
            return self.apply(variables, ctx, use)
        after = Variables(*map(_flatten, nnx.state(module, *_FILTERS)))
        if ctx.train:
            self._check_no_new_variables(after, calls)
            _check_no_writes(given_values, _params_by_id(module), calls)
            if calls.has_updated_params and not self._leaves_params_alone(variables, ctx, use):
                raise ValueError(f"The model changes an `nnx.Param` with `nnx.update`, {_ONLY_THE_OPTIMIZER}")
        batch_stats = _updated(variables.batch_stats, self._templates.batch_stats, after.batch_stats)
        carried = {path: variable for path, variable in after.model_state.items() if path not in self._leftovers}
        model_state = _updated(variables.model_state, self._templates.model_state, carried)
        return result, Variables(variables.params, batch_stats, model_state)

    def bind(self, variables: Variables) -> UserModel:
        return self._build(variables, None)

    def merge_variables(self, variables: Variables) -> PyTree:
        flat = {}
        for templates, tree in zip(self._templates, variables, strict=True):
            kept = [path for path, template in templates.items() if not isinstance(template, _TRANSIENT)]
            flat.update({path: _lookup(tree, path) for path in kept})
        return traverse_util.unflatten_dict(flat)

    def native_params(self, params: PyTree) -> PyTree:
        def variable(path: _Path, template: Any) -> Any:
            value = _tree.unboxed(_lookup(params, path))
            return jax.tree.map(lambda _: value, template)

        return nnx.from_flat_state({path: variable(path, each) for path, each in self._templates.params.items()})

    def _leaves_params_alone(self, variables: Variables, ctx: Context, use: Use) -> bool:
        """`nnx.update` may well hand back what `nnx.split` gave, or write to a clone. Only a trace tells."""

        def params_after(params: PyTree) -> list[PyTree]:
            own_ctx = dataclasses.replace(ctx, penalties=[], added_losses=[])
            module = self._build(variables._replace(params=params), own_ctx)
            use(module, own_ctx)
            return list(map(_value_of, _flatten(nnx.state(module, nnx.Param)).values()))

        with jax.disable_jit(False):
            return _weight_uses.returns_its_arguments(jax.make_jaxpr(params_after)(variables.params))

    def _check_no_new_variables(self, after: Variables, calls: "_Calls") -> None:
        for templates, variables in zip(self._templates, after, strict=True):
            for path, variable in variables.items():
                is_state = isinstance(variable, nnx.Variable) and not isinstance(variable, _TRANSIENT)
                if is_state and path not in templates and not calls.has_sown(path, variable):
                    raise ValueError(
                        f"The model made the variable {_name(path)} while it ran, so that would start anew in every "
                        "step. Make it in `__init__`, or call the model once before you make the step."
                    )

    def _build(self, variables: Variables, ctx: Context | None) -> UserModel:
        flat = {}
        for templates, tree in zip(self._templates, _tree.unboxed(variables), strict=True):
            for index, (path, template) in enumerate(templates.items()):
                value = _lookup(tree, path)
                if ctx is not None and isinstance(template, nnx.RngKey):
                    value = _fresh_key(ctx.rngs.get(template.tag, ctx.key), index, value.shape)
                flat[path] = _with_value(template, value)
        model = nnx.merge(self._graph, nnx.from_flat_state(flat), copy=True)
        if self._leftovers:
            layers = dict(_layers(model))
            for path in self._leftovers:
                delattr(layers[_name(path[:-1])], path[-1])
        _set_mode(model, train=ctx is not None and ctx.train)
        if ctx is not None and ctx.train and self._inference_flags:
            layers = dict(_layers(model))
            for path in self._inference_layers.pinned(ctx.frozen_paths):
                for flag in self._inference_flags[path]:
                    setattr(layers[path], flag, True)
        return model


class _Calls:
    """What a model did in one call, as far as its variables do not show that."""

    def __init__(self) -> None:
        self.written_params: dict[int, nnx.Param] = {}
        self.has_updated_params = False
        self._sown: set[tuple[type, str]] = set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with (
            _flax_calls.intercepted(nnx.Module, "sow", self._sow),
            _flax_calls.intercepted(nnx.Variable, "set_value", self._set_value),
            _flax_calls.intercepted(nnx.Variable, "set_raw_value", self._replace_value),
            _flax_calls.intercepted(nnx.Variable, "update_from_state", self._replace_value),
            _flax_calls.intercepted(nnx.WeightNorm, "__call__", self._normalise),
            _flax_calls.intercepted(nnx.SpectralNorm, "__call__", self._normalise),
        ):
            yield

    def has_sown(self, path: _Path, variable: Any) -> bool:
        return (type(variable), path[-1]) in self._sown

    def _sow(
        self, sow: Callable[..., bool], module: nnx.Module, variable_type: Any, name: str, *rest: Any, **kw: Any
    ) -> bool:
        is_stored = sow(module, variable_type, name, *rest, **kw)
        self._sown.add((type(getattr(module, name, None)), name))
        return is_stored

    def _normalise(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """These layers write their weight anew in every call, so nothing depends on the write being kept."""
        written = dict(self.written_params)
        result = call(*arguments, **keywords)
        self.written_params = written
        return result

    def _set_value(self, set_value: Callable[..., None], variable: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(variable, nnx.Param):
            self.written_params[id(variable)] = variable
        set_value(variable, *arguments, **keywords)

    def _replace_value(self, replace: Callable[..., None], variable: Any, *arguments: Any, **keywords: Any) -> None:
        """NNX's transforms hand parameters back by the same methods as `nnx.update`."""
        if isinstance(variable, nnx.Param) and not self.has_updated_params:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
            self.has_updated_params = nnx.update.__code__ in callers
        replace(variable, *arguments, **keywords)


def _params_by_id(model: UserModel) -> dict[int, tuple[str, nnx.Param]]:
    return {id(node): (_name(path), node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}


def _check_no_writes(before: dict[int, PyTree], after: dict[int, tuple[str, nnx.Param]], calls: _Calls) -> None:
    paths = [path for key, (path, _) in after.items() if key not in before or key in calls.written_params]
    # A transform such as `nnx.jit` writes to copies, and then gives all parameters new arrays. A clone gives none.
    has_new_arrays = any(param.get_raw_value() is not before.get(key) for key, (_, param) in after.items())
    if paths or (calls.written_params and has_new_arrays):
        written = _tree.some(paths, separator=", ") or "an `nnx.Param`"
        raise ValueError(f"The model writes to {written}, {_ONLY_THE_OPTIMIZER}")


def _is_sown_tuple(variable: Any) -> bool:
    return isinstance(variable, nnx.Intermediate) and isinstance(variable.get_raw_value(), tuple)


def _layers(model: UserModel) -> Iterator[tuple[str, nnx.Module]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module):
            yield _name(path), node


def _mode_flags(layer: nnx.Module, inference: bool) -> list[str]:
    is_dropout = isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention)
    if is_dropout and not getattr(layer, "dropout_rate", getattr(layer, "rate", None)):
        return []  # The mode changes nothing.
    return [flag for flag in ("deterministic", "use_running_average") if getattr(layer, flag, None) is inference]


def _loose_weights(model: UserModel) -> list[str]:
    """Returns the floating-point arrays that a container holds outside its modules."""
    named = _tree.named_leaves(model, lambda node: isinstance(node, nnx.Module | nnx.Variable | nnx.Rngs))
    return [
        path
        for path, leaf in named
        if _tree.is_array(leaf) and not isinstance(leaf, nnx.Variable) and _tree.is_inexact(leaf)
    ]


def _name(path: _Path) -> str:
    return "/".join(map(str, path))


def _set_mode(model: UserModel, train: bool) -> None:
    """The model is one module, or a container of several."""
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if not isinstance(node, nnx.Module):
            continue
        if train:
            node.train()
        else:
            node.eval()


def _flatten(state: PyTree) -> _FlatState:
    return dict(nnx.to_flat_state(state))


def _value_of(variable: Any) -> PyTree:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _with_value(template: Any, value: PyTree) -> Any:
    """Returns a variable of the template's type and metadata that holds `value`."""
    if not isinstance(template, nnx.Variable):
        return value
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(value))


def _to_nested_dict(flat: _FlatState) -> PyTree:
    return traverse_util.unflatten_dict({path: _boxed(variable) for path, variable in flat.items()})


def _boxed(variable: Any) -> PyTree:
    """Returns a variable's value, in Linen's kind of box if it has a sharding annotation."""
    if not isinstance(variable, nnx.Variable):
        return variable
    metadata = variable.get_metadata()
    sharding = metadata.get("out_sharding")
    axis_names = getattr(sharding, "spec", sharding) or ()
    rules = dict(metadata.get("sharding_rules") or ())
    mesh_axes = tuple(rules.get(name, name) for name in axis_names)
    value = variable.get_raw_value()
    return meta.Partitioned(value, mesh_axes) if mesh_axes else value


def _lookup(tree: PyTree, path: _Path) -> PyTree:
    try:
        for key in path:
            tree = tree[key]
    except KeyError:
        raise ValueError(f"The state has no {_name(path)}, which the model needs. Is it another model's?") from None
    return tree


def _updated(old: PyTree, templates: _FlatState, new: _FlatState) -> PyTree:
    """Returns `old` with the values of `new`. Random streams stay as they were: each step reseeds them."""
    flat = {}
    for path, template in templates.items():
        previous = _lookup(old, path)
        if isinstance(template, nnx.RngState) or path not in new:
            flat[path] = previous
        elif _tree.is_box(previous):
            flat[path] = previous.replace_boxed(_value_of(new[path]))
        else:
            flat[path] = _value_of(new[path])
    return traverse_util.unflatten_dict(flat)


def _fresh_key(key: jax.Array, index: int, shape: tuple[int, ...]) -> jax.Array:
    # Two folds keep these apart from the keys that `loss_fn` gets by splitting `ctx.key`.
    key = jax.random.fold_in(jax.random.fold_in(key, 2**31), index)
    if not shape:
        return key
    return jax.random.split(key, math.prod(shape)).reshape(shape)
