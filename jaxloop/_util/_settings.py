"""JAX settings and environment variables that change how steps are run."""

import contextlib
import os
import sys
from typing import Any

import jax

_config: Any = jax.config  # Its options are attributes that are added at run time.
_NOTHING = contextlib.nullcontext()


def is_set(variable: str) -> bool:
    """Whether an environment variable is set to something that means yes."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def as_asked() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that turns jit off if `JAXLOOP_DISABLE_JIT` is set. Use it wherever user code is compiled."""
    if is_set("JAXLOOP_DISABLE_JIT"):
        return jax.disable_jit()
    return contextlib.nullcontext()


def allowing(guard: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that lifts one of JAX's transfer guards. Entering JAX's own costs a tenth of a small step."""
    return _NOTHING if guard.value is None else guard("allow")


def jit_is_off() -> bool:
    """Whether `jax.disable_jit` is in force."""
    return bool(_config.jax_disable_jit)


def is_debugging() -> bool:
    """Whether the user wants to see each step by itself."""
    return bool(jit_is_off() or _config.jax_debug_nans or _config.jax_debug_infs or is_set("JAXLOOP_DISABLE_JIT"))


def of_this_thread() -> list[contextlib.AbstractContextManager[Any]]:
    """Returns contexts that give another thread this one's settings for making arrays and random numbers."""
    settings: list[Any] = [
        jax.enable_x64,
        jax.default_device,
        jax.default_matmul_precision,
        jax.default_prng_impl,
        jax.threefry_partitionable,
    ]
    return [setting(setting.value) for setting in settings]


def is_in_notebook() -> bool:
    """Whether the code runs in a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
