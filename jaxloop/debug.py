"""Tools for finding out why a run compiles so much, or went wrong."""

import functools
import inspect
import time
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxloop import _paths, _recompile, _settings
from jaxloop._engine import evidence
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
    state, batch = evidence.load(_paths.resolve("directory", directory), step, like)
    with jax.disable_jit(), step._context():
        return step.run(state, batch)


def use_compilation_cache(directory: _paths.PathLike = "~/.cache/jaxloop") -> None:
    """Has JAX keep all that it compiles in `directory`, for the next launch. JAX runs what it finds there."""
    _paths.make_directory(path := _paths.resolve("directory", directory))
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for a cache only at its first compilation.


class _Logged:
    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        self._jitted = jax.jit(fn, **options)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._signature = fn, options, inspect.signature(fn)
        self._compilations = _recompile.Compilations(getattr(fn, "__qualname__", type(fn).__name__))
        self._seen: set[Any] = set()
        names, numbers = (options.get(name) for name in ("static_argnames", "static_argnums"))
        self._static_names = {names} if isinstance(names, str) else set(names or ())
        self._static_numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._with_constant_self: _Logged | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_jitted"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        is_static = 0 in self._static_numbers or "self" in self._static_names
        if is_static or not jax.tree_util.all_leaves([instance]):
            return types.MethodType(self, instance)
        if self._with_constant_self is None:
            method = functools.wraps(self._fn)(lambda own, *rest, **keywords: self._fn(own.value, *rest, **keywords))
            first, *others = self._signature.parameters
            static = {first, *self._static_names, *(others[i - 1 if i > 0 else i] for i in self._static_numbers)}
            self._with_constant_self = _Logged(
                method, {**self._options, "static_argnums": None, "static_argnames": static}
            )
        return types.MethodType(self._with_constant_self, _Constant(instance))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with _settings.as_asked():
            started, is_eager = time.perf_counter(), _settings.jit_is_off()
            now = None if is_eager else self._described(arguments, keywords)
            result = self._jitted(*arguments, **keywords)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result))
        if now is not None and not is_traced and (key := frozenset(now.items())) not in self._seen:
            self._seen.add(key)
            self._compilations.begin(now)
            self._compilations.log(time.perf_counter() - started)
        return result

    def _described(self, arguments: Any, keywords: Any) -> _recompile.Signature | None:
        named = [x.name for x in self._signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        names = [*named, *(f"argument {i}" for i in range(len(named), len(arguments)))]
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        static = self._static_names | {names[i] for i in self._static_numbers if i < len(names)}
        try:
            traced = {name: x for name, x in given.items() if name not in static}
            return _recompile.signature(traced, {name: x for name, x in given.items() if name in static})
        except TypeError:  # JAX has the better message for an argument that is not an array.
            return None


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
