"""Models as plain functions."""

import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._util import _copies, _settings, _tree
from jaxloop.models import _params, _tracing
from jaxloop.models._params import Params
from jaxloop.models._tracing import ModuleRun
from jaxloop.types import PyTree, TrainState

Reuse = Mapping["Module", PyTree]
"""Weights, or a `TrainState`, for each of some modules."""
Selector = Callable[[PyTree], PyTree]
"""Takes the weights of a submodule out of those of a module."""
Initializer = Callable[[jax.Array, tuple[int, ...]], jax.typing.ArrayLike]


class Module:
    """A function with weights. Inside another module, call it like a function.

    The same object used twice shares its weights. `nn.parametrized` makes one as a decorator.

    Args:
        fn: The function. It may call `parameter`, `random_key`, other modules and plain functions.
        name: The key of its weights within those of a calling module. By default, the function's name.

    Example:
        >>> import jax
        >>> from jaxloop import nn
        >>> scale = nn.Module(lambda x: x * nn.parameter((), jax.nn.initializers.ones, "gain"))
        >>> params = scale.init_parameters(3.0, key=jax.random.key(0))
        >>> params
        Params(gain=float32[])
        >>> float(scale.apply(params, 3.0))
        3.0
    """

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"A module is made from a function; got {fn!r:.80}.")
        name = name or getattr(fn, "__name__", "")
        self.__doc__ = fn.__doc__
        self._fn = fn
        self._name = name if name.isidentifier() else "function"
        self._jitted_apply: Callable[..., Any] | None = None
        # These two are as of the last run. Until there has been one, it may use transformations.
        self._uses_transformations = True
        self._selectors: MutableMapping[Module, Selector] = _copies.WeakCache()

    __getstate__ = _copies.resetting(_jitted_apply=None, _uses_transformations=True)

    def __repr__(self) -> str:
        return f"<module {self._name}>"

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Calls the function with its weights. Works only inside another module, or in a step's `loss_fn`."""
        run = _tracing.current_run(f"Calling the module {self._name}")
        with run.calling(self, self._name):
            return self._fn(*inputs, **keywords)

    def init_parameters(self, *inputs: Any, key: jax.Array, reuse: Reuse | None = None) -> Params:
        """Returns new weights, named after the functions that made them.

        Args:
            *inputs: Examples of the module's arguments.
            key: A random key.
            reuse: Weights to take over for some modules, and for those within them.
        """
        _check_key(key)
        reuse = reuse or {}
        run = ModuleRun(key=key, reuse=_with_submodules(reuse), initializing=True)
        _, params = self._run(run, None, lambda: self(*inputs))
        used = {*run.nodes, *self._selectors}
        for module in reuse:
            if used.isdisjoint({module._owner(), *module._selectors}):
                raise ValueError(f"`reuse` has weights for {module}, which shares nothing with {self}.")
        return params

    def apply(
        self, params: PyTree, *inputs: Any, key: jax.Array | None = None, jit: bool = False, train: bool | None = None
    ) -> Any:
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
        return self._dispatch(params, {}, inputs, key, jit, train)

    def apply_from(
        self, reuse: Reuse, *inputs: Any, key: jax.Array | None = None, jit: bool = False, train: bool | None = None
    ) -> Any:
        """Like `apply`, with the weights of modules that this one is a part of, or is made of.

        Args:
            reuse: The weights or the `TrainState` of each such module. It must have been run in this process.
            *inputs: The module's arguments.
            key: As for `apply`.
            jit: As for `apply`.
            train: As for `apply`.
        """
        return self._dispatch(None, reuse, inputs, key, jit, train)

    def _dispatch(
        self, params: PyTree, reuse: Reuse, inputs: Sequence[Any], key: jax.Array | None, jit: bool, train: bool | None
    ) -> Any:
        if key is not None:
            _check_key(key)
        if train is None:
            train = key is not None
        apply: Callable[..., Any] = self._apply
        if jit and not _settings.is_set("JAXLOOP_DISABLE_JIT"):
            if self._jitted_apply is None:
                self._jitted_apply = jax.jit(self._apply, static_argnames=("modules", "train"))
            apply = self._jitted_apply
        # Modules cannot be sorted, so a dict with them as keys is no pytree.
        modules = tuple(reuse)
        their_params = [_as_params(given) for given in reuse.values()]
        return apply(_as_params(params), modules, their_params, inputs, key, train)

    def _apply(
        self,
        params: PyTree,
        modules: tuple["Module", ...],
        their_params: list[PyTree],
        inputs: Sequence[Any],
        key: jax.Array | None,
        train: bool,
    ) -> Any:
        reuse = dict(zip(modules, their_params, strict=True))
        run = ModuleRun(key=key, train=train, reuse=_with_submodules(reuse))
        result, _ = self._run(run, params, lambda: self(*inputs))
        is_scalar = isinstance(result, float) or (_tree.is_array(result) and result.ndim == 0)
        if is_scalar:
            return sum(run.penalties.values(), result)
        return result

    def _run(self, run: ModuleRun, params: PyTree, body: Callable[[], Any]) -> tuple[Any, Params]:
        """Calls `body`, which calls this module. Returns its result, and the weights as it left them."""
        with run.activate(self._name, params, bypass_cache=self._uses_transformations) as root:
            result = body()
        own_node = run.nodes.get(self._owner())
        outermost_modules = [slot for slot in root.children if root.owns(slot)]
        if own_node is None or len(outermost_modules) > 1:
            raise ValueError(f"`loss_fn` must call the model, {self}, before any other module, and none outside it.")
        self._uses_transformations = run.saw_transformation
        for module, node in run.nodes.items():
            if node is not own_node:
                self._remember_submodule(module, node.path(), run)
        return result, own_node.params()

    def _remember_submodule(self, module: "Module", path: list[str], run: ModuleRun) -> None:
        """Notes where a submodule's weights are, for `reuse` and `apply_from`."""
        select = functools.partial(_subtree, path)
        self._selectors[module] = select
        # The modules inside a reparametrisation have a run of their own, which only the wrapper has seen.
        for inner, select_inner in module._selectors.items():
            if inner not in run.nodes:
                self._selectors[inner] = chain_selectors(select, select_inner)

    def _owner(self) -> "Module":
        """Returns the module that owns the weights. A wrapper may have none of its own."""
        return self

    def _merge_params(self, params: PyTree) -> PyTree:
        """Returns the weights of the module inside all wrappers."""
        return params


def parameter(shape: int | Sequence[int], init: Initializer, name: str = "parameter") -> jax.Array:
    """Returns a weight of the module that is running.

    Args:
        shape: The weight's shape.
        init: `init(key, shape)` makes its first value.
        name: Its key among the module's weights. Several of one name are numbered.
    """
    is_identifier = isinstance(name, str) and name.isidentifier()
    if not is_identifier or name.startswith("_") or name == _params.BATCH_STATS:
        raise ValueError(f"A weight's name must be an identifier with no leading underscore; got {name!r}.")
    if not callable(init):
        raise TypeError(
            f"`init` must be a function of a key and a shape, such as `jax.nn.initializers.zeros`; got {init!r:.80}."
        )
    run = _tracing.current_run("`parameter`")
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    value = run.weight(name, lambda key: jnp.asarray(init(key, sizes)))
    if jnp.shape(value) != sizes:
        path = "/".join([*run.current_node.path(), name])
        raise ValueError(f"The weight {path} is {_tree.describe(value)}, but the module needs the shape {sizes}.")
    return value


def random_key() -> jax.Array:
    """Returns a new key inside a module. It follows from the `key` of `apply`, or from the step's."""
    run = _tracing.current_run("`random_key`")
    if run.key is None:
        raise ValueError("The module draws random numbers. Pass `key=` to `apply`.")
    if run.is_under_transformation():
        raise ValueError("Under `scan`, `vmap` or `jit`, every trip would get the same key. Draw outside, and split.")
    return run.next_key()


def chain_selectors(outer: Selector, inner: Selector) -> Selector:
    return lambda params: inner(outer(params))


def _subtree(path: list[str], params: PyTree) -> PyTree:
    for name in path:
        params = params[name] if name in params else Params({})
    return params


def _check_key(key: object) -> None:
    if not _tree.is_array(key):
        raise TypeError(f"`key` must be a JAX key, such as `jax.random.key(0)`; got {key!r}.")


def _as_params(given: TrainState | PyTree) -> PyTree:
    if isinstance(given, TrainState):
        return _params.join_stats(given.params, given.batch_stats)
    return _params.from_dicts(given)


def _with_submodules(reuse: Reuse) -> dict[Module, PyTree]:
    """Returns the weights of the given modules and of all inside them. Those that are given directly win."""
    direct = {}
    indirect = {}
    for module, given in reuse.items():
        if not isinstance(module, Module):
            raise TypeError(f"Weights to reuse are given by module, as in `{{net: params}}`; got the key {module!r}.")
        params = _as_params(given)
        direct[module._owner()] = params
        for submodule, select in module._selectors.items():
            indirect[submodule] = select(params)
    return {**indirect, **direct}
