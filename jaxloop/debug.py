"""Tools for finding out why a run compiles so much, or went wrong."""

import functools
import inspect
import time
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxloop._jaxpr import _recompile
from jaxloop._util import _paths, _settings
from jaxloop.step import BaseStep
from jaxloop.types import Batch, Output, State

__all__ = ["jit", "replay", "use_compilation_cache"]


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` for functions and methods, which logs each compilation with its time and the argument that changed.

    A method's `self` is a constant unless it is a pytree, so later changes to its attributes are not seen.
    """
    return functools.partial(jit, **options) if fn is None else _Logged(fn, options)


def replay(
    step: BaseStep, directory: _paths.PathLike, *, like: tuple[State, Batch] | None = None
) -> tuple[State, Output | None]:
    """Runs the step that raised `NonFiniteError` again, eagerly, and returns its state and outputs.

    Args:
        step: The train step, as the run made it. Put prints or a breakpoint in its code.
        directory: The run's checkpoint directory.
        like: An example state and batch. It is needed only for classes of your own that this step has not yet seen.
    """
    if not isinstance(step, BaseStep):
        raise TypeError(f"`step` must be the run's `Step` or `FunctionStep`; got {step!r:.80}.")
    program = step.program()
    state, batch = program.load_inputs(directory, like)
    with jax.disable_jit(), program.context():
        return step.run(state, batch)


def use_compilation_cache(directory: _paths.PathLike = "~/.cache/jaxloop") -> None:
    """Has JAX keep all that it compiles in `directory`, for the next launch. JAX runs what it finds there."""
    _paths.make_directory(path := _paths.resolve("directory", directory))
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for a cache only at its first compilation.


class _Logged:
    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        @functools.wraps(fn, updated=())
        def counted(*arguments: Any, **keywords: Any) -> Any:
            self._traces += 1
            return fn(*arguments, **keywords)

        self._jitted, self._traces = jax.jit(counted, **options), 0
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._names = [x.name for x in inspect.signature(fn).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._compilations = _recompile.Compilations(getattr(fn, "__qualname__", type(fn).__name__))
        self._seen: set[Any] = set()
        names, numbers = (options.get(name) for name in ("static_argnames", "static_argnums"))
        self._static_names = {names} if isinstance(names, str) else set(names or ())
        self._static_numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_jitted"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        names = [*self._names, *(f"argument {i}" for i in range(len(self._names), len(arguments)))]
        static = self._static_names | {names[i] for i in self._static_numbers if i < len(names)}
        if arguments and names[0] in {"self", "cls"} - static and jax.tree_util.all_leaves(arguments[:1]):
            return self._with_constant_self(_Constant(arguments[0]), *arguments[1:], **keywords)
        with _settings.as_asked():
            started, traces = time.perf_counter(), self._traces
            result = self._jitted(*arguments, **keywords)
            if not _settings.jit_is_off():
                given = {**dict(zip(names, arguments, strict=False)), **keywords}
                self._note(given, static, self._traces != traces, time.perf_counter() - started)
        return result

    def _note(self, given: dict[str, Any], static: set[str], was_traced: bool, seconds: float) -> None:
        """A new sharding is compiled without a new trace."""
        traced, constants = ({k: x for k, x in given.items() if (k in static) == wanted} for wanted in (False, True))
        key = frozenset(_recompile.signature(traced).items()), frozenset(constants.items())
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(traced))
        if was_traced or not (is_nested or key in self._seen):
            self._seen.add(key)
            self._compilations.begin(_recompile.signature(traced, constants))
            self._compilations.log(seconds)

    @functools.cached_property
    def _with_constant_self(self) -> "_Logged":
        method = functools.wraps(self._fn)(lambda own, *rest, **keywords: self._fn(own.value, *rest, **keywords))
        static = {self._names[0], *self._static_names, *(self._names[i] for i in self._static_numbers)}
        return _Logged(method, {**self._options, "static_argnums": None, "static_argnames": static})


class _Constant:
    """An object as a static argument, even if it cannot be hashed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and other.value is self.value

    def __repr__(self) -> str:
        return object.__repr__(self.value)
