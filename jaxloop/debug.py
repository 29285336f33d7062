"""Tools for finding out why a run compiles so much, or went wrong.

Two environment variables help too. `JAXLOOP_DISABLE_JIT=1` runs steps, `debug.jit` and `nn` modules eagerly, but not
your other code. `JAXLOOP_LOG_COMPILES=1` has steps log every compilation.
"""

import functools
import inspect
import time
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxloop._jaxpr import _recompile
from jaxloop._storage import _files, _paths
from jaxloop._util import _settings
from jaxloop.step import BaseStep
from jaxloop.types import Batch, Output, State

__all__ = ["jit", "replay", "use_compilation_cache"]


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` for functions and methods, which logs each compilation with its time and the argument that changed.

    A method's `self` is a constant unless it is a pytree, so later changes to its attributes are not seen.

    Args:
        fn: The function. Without it, the result is a decorator.
        **options: Those of `jax.jit`.

    Example:
        >>> import jaxloop as jl
        >>> import numpy as np
        >>> @jl.debug.jit(static_argnames="factor")
        ... def scale(x, factor):
        ...     return factor * x
        >>> scale(np.ones(2), factor=3).tolist()
        [3.0, 3.0]
    """
    if fn is None:
        return functools.partial(jit, **options)
    return _LoggedJit(fn, options)


def replay(
    step: BaseStep, directory: _paths.PathLike, *, like: tuple[State, Batch] | None = None
) -> tuple[State, Output | None]:
    """Runs the step that raised `NonFiniteError` again, eagerly.

    Args:
        step: The train step, as the run made it. Put prints or a breakpoint in its code.
        directory: The run's checkpoint directory.
        like: An example state and batch. It is needed only for classes of your own that this step has not yet seen.

    Returns:
        The state after that step, and its outputs.
    """
    if not isinstance(step, BaseStep):
        raise TypeError(f"`step` must be the run's `Step` or `FunctionStep`; got {step!r:.80}.")
    program = step.program()
    state, batch = program.load_inputs(directory, like)
    with jax.disable_jit(), program.context():
        return step.run(state, batch)


def use_compilation_cache(directory: _paths.PathLike = "~/.cache/jaxloop") -> None:
    """Has JAX keep all that it compiles, for the next launch.

    Args:
        directory: Where. JAX runs what it finds there, so only you should be able to write to it.
    """
    path = _paths.resolve("directory", directory)
    _files.make_directory(path)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for a cache only at its first compilation.


class _LoggedJit:
    """A jitted function that logs its compilations. It has the attributes of `jax.jit`'s result, such as `lower`."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        @functools.wraps(fn, updated=())
        def counted(*arguments: Any, **keywords: Any) -> Any:
            self._traces += 1
            return fn(*arguments, **keywords)

        self._jitted = jax.jit(counted, **options)
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._options = options
        self._traces = 0
        self._positional_names = _positional_names(fn)
        self._static_names = _as_set(options.get("static_argnames"))
        self._static_positions = _as_set(options.get("static_argnums"))
        self._compilations = _recompile.Compilations(getattr(fn, "__qualname__", type(fn).__name__))
        self._signatures_seen: set[Hashable] = set()

    def __getattr__(self, name: str) -> Any:
        # `self._jitted` would recurse while the object is being copied, and has no attributes yet.
        return getattr(vars(self).get("_jitted"), name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        unnamed = range(len(self._positional_names), len(arguments))
        names = [*self._positional_names, *(f"argument {position}" for position in unnamed)]
        static = self._static_names | {names[position] for position in self._static_positions if position < len(names)}
        is_method = bool(arguments) and names[0] in {"self", "cls"} - static
        if is_method and jax.tree_util.all_leaves(arguments[:1]):
            return self._with_constant_self(_Constant(arguments[0]), *arguments[1:], **keywords)
        with _settings.as_asked():
            traces = self._traces
            started = time.perf_counter()
            result = self._jitted(*arguments, **keywords)
            seconds = time.perf_counter() - started
            if not _settings.jit_is_off():
                by_name = dict(zip(names, arguments, strict=False)) | keywords
                self._log_if_compiled(by_name, static, self._traces != traces, seconds)
        return result

    def _log_if_compiled(self, arguments: dict[str, Any], static: set[str], was_traced: bool, seconds: float) -> None:
        traced = {name: value for name, value in arguments.items() if name not in static}
        constants = {name: value for name, value in arguments.items() if name in static}
        signature = (frozenset(_recompile.signature(traced).items()), frozenset(constants.items()))
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(traced))
        # A new sharding is compiled without a new trace.
        has_new_signature = not is_nested and signature not in self._signatures_seen
        if was_traced or has_new_signature:
            self._signatures_seen.add(signature)
            self._compilations.begin(_recompile.signature(traced, constants))
            self._compilations.log(seconds)

    @functools.cached_property
    def _with_constant_self(self) -> "_LoggedJit":
        """The same method, for a `self` that is no pytree and comes wrapped in a `_Constant`."""

        @functools.wraps(self._fn)
        def method(constant: _Constant, *arguments: Any, **keywords: Any) -> Any:
            return self._fn(constant.value, *arguments, **keywords)

        positions = {0} | self._static_positions
        static = self._static_names | {self._positional_names[position] for position in positions}
        return _LoggedJit(method, {**self._options, "static_argnums": None, "static_argnames": static})


class _Constant:
    """An object as a static argument, even if it cannot be hashed. It equals only itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return object.__hash__(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and other.value is self.value

    def __repr__(self) -> str:
        return object.__repr__(self.value)


def _positional_names(fn: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _as_set(option: Any) -> set[Any]:
    """Reads `static_argnames` or `static_argnums`: one value, several, or None."""
    if isinstance(option, str | int):
        return {option}
    return set(option or ())
