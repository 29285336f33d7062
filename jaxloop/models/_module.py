"""Models as plain functions."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._util import _settings, _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._params import Params
from jaxloop.models._tracing import Run
from jaxloop.types import TrainState

Reuse = Mapping["Module", Any]


class Module:
    """A function with weights. Inside another module, call it like a function.

    The same object used twice shares its weights.
    """

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"A module is made from a function; got {fn!r:.80}.")
        name = name or getattr(fn, "__name__", "")
        self._fn, self._name = fn, name if name.isidentifier() else "function"
        self.__doc__ = fn.__doc__
        self._is_flat = False
        self._jitted: Any = None
        # How to get from this module's weights to those of each module within it, as of its last run.
        self._places: weakref.WeakKeyDictionary[Module, Callable[[Any], Any]] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"<module {self._name}>"

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        with _tracing.current(f"Calling the module {self._name}").calling(self, self._name):
            return self._fn(*inputs, **keywords)

    def init_parameters(self, *inputs: Any, key: jax.Array, reuse: Reuse | None = None) -> Params:
        """Returns new weights, named after the functions that made them.

        Args:
            *inputs: Examples of the module's arguments.
            key: A random key.
            reuse: Weights to take over for some modules, and for those within them.
        """
        run = Run(key=_checked(key), reuse=_expanded(reuse or {}), creates=True)
        params = self._run(run, None, lambda: self(*inputs))[1]
        used = {*run.nodes, *self._places}
        for module in reuse or ():
            if not used & {module._core(), *module._places}:
                raise ValueError(f"`reuse` has weights for {module}, which shares nothing with {self}.")
        return params

    def apply(self, params: Any, *inputs: Any, key: Any = None, jit: bool = False, train: bool | None = None) -> Any:
        """Returns the module's result, plus all penalties if that is a scalar.

        Args:
            params: As `init_parameters` returns them, or a `TrainState`.
            *inputs: The module's arguments.
            key: For `random_key` and dropout.
            jit: Compile the call. Otherwise the functions see concrete values.
            train: Whether dropout is on, and BatchNorm uses the batch's statistics; by default, if there is a key.
        """
        if not isinstance(params, Params | Mapping | TrainState):
            raise TypeError(
                f"`apply` takes the weights first, as `init_parameters` returns them; got {_tree.describe(params)}."
            )
        return self._evaluate({None: params}, inputs, key, jit, train)

    def apply_from(
        self, reuse: Reuse, *inputs: Any, key: Any = None, jit: bool = False, train: bool | None = None
    ) -> Any:
        """Like `apply`, with the weights or the `TrainState` of modules that this one is a part of, or is made of."""
        return self._evaluate(reuse, inputs, key, jit, train)

    def _evaluate(self, given: Mapping[Any, Any], inputs: Sequence[Any], key: Any, jit: bool, train: Any) -> Any:
        key, train = None if key is None else _checked(key), key is not None if train is None else train
        jit = jit and not _settings.is_set("JAXLOOP_DISABLE_JIT")
        if jit and self._jitted is None:
            self._jitted = jax.jit(self._apply, static_argnums=(0, 4))
        return (self._jitted if jit else self._apply)(
            tuple(given), list(map(_weights, given.values())), inputs, key, train
        )

    def merge_params(self, params: Any) -> Any:
        return params

    def _core(self) -> "Module":
        """The module that owns the weights."""
        return self

    def _apply(self, owners: Any, trees: list[Any], inputs: Sequence[Any], key: Any, train: bool) -> Any:
        reuse = dict(zip(owners, trees, strict=True))
        params = reuse.pop(None, None)
        run = Run(key=key, train=train, reuse=_expanded(reuse))
        result = self._run(run, params, lambda: self(*inputs))[0]
        is_scalar = isinstance(result, float) or (_tree.is_array(result) and result.ndim == 0)
        return sum(run.penalties.values(), result) if is_scalar else result

    def _run(self, run: Run, params: Any, body: Callable[[], Any]) -> tuple[Any, Params]:
        """Calls `body`, which calls this module. Returns its result, and the weights as it left them."""
        with run.active(self._name, params, isolated=not self._is_flat) as top:
            result = body()
        own = run.nodes.get(self._core())
        if own is None or sum(map(top.owns, top.children)) > 1:
            raise ValueError(f"`loss_fn` must call the model, {self}, before any other module, and none outside it.")
        self._is_flat = not run.is_nested
        for module, node in run.nodes.items():
            if node is not own:
                self._places[module] = find = functools.partial(_at, node.path())
                for inner, find_inner in module._places.items():
                    if inner not in run.nodes:
                        self._places[inner] = functools.partial(_then, find, find_inner)
        return result, own.tree()


def parametrized(fn: Callable[..., Any]) -> Module:
    """Turns a function into a module. Inside it, call `parameter`, other modules and plain functions."""
    return Module(fn)


def parameter(shape: Sequence[int], init: Callable[..., Any], name: str = "parameter") -> jax.Array:
    """Returns a weight of the module that is running. `init(key, shape)` makes its first value."""
    if not (isinstance(name, str) and name.isidentifier() and name[0] != "_" and name != _params.STATISTICS):
        raise ValueError(f"A weight's name must be an identifier with no leading underscore; got {name!r}.")
    if not callable(init):
        raise TypeError(
            f"`init` must be a function of a key and a shape, such as `jax.nn.initializers.zeros`; got {init!r:.80}."
        )
    run, shape = _tracing.current("`parameter`"), (shape,) if isinstance(shape, int) else tuple(shape)
    value = run.weight(name, lambda key: jnp.asarray(init(key, shape)))
    if jnp.shape(value) != shape:
        path = "/".join([*run.calls[-1].node.path(), name])
        raise ValueError(f"The weight {path} is {_tree.describe(value)}, but the module needs the shape {shape}.")
    return value


def random_key() -> jax.Array:
    """Returns a new key, which follows from the `key` of `apply`, or from the step's."""
    run = _tracing.current("`random_key`")
    if run.key is None:
        raise ValueError("The module draws random numbers. Pass `key=` to `apply`.")
    if not run.is_outermost():
        raise ValueError("Under `scan`, `vmap` or `jit`, every trip would get the same key. Draw outside, and split.")
    return run.next_key()


def _checked(key: Any) -> Any:
    if not _tree.is_array(key):
        raise TypeError(f"`key` must be a JAX key, such as `jax.random.key(0)`; got {key!r}.")
    return key


def _weights(given: Any) -> Any:
    return _params.joined(given.params, given.batch_stats) if isinstance(given, TrainState) else _params.frozen(given)


def _expanded(reuse: Reuse) -> dict[Module, Any]:
    found = {}
    for module, params in reuse.items():
        if not isinstance(module, Module):
            raise TypeError(f"Weights to reuse are given by module, as in `{{net: params}}`; got the key {module!r}.")
        found.update({inner: find(_weights(params)) for inner, find in module._places.items()})
    return {**found, **{module._core(): _weights(params) for module, params in reuse.items()}}


def _at(path: list[str], params: Any) -> Any:
    for name in path:
        params = params[name] if name in params else Params({})
    return params


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any], params: Any) -> Any:
    return second(first(params))
