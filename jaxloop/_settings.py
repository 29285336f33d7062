"""JAX settings that change how steps are run."""

from typing import Any

import jax

_config: Any = jax.config  # Its options are attributes that are added at run time.


def jit_is_off() -> bool:
    return bool(_config.jax_disable_jit)


def is_debugging() -> bool:
    """Whether the user wants to see each step by itself."""
    return bool(jit_is_off() or _config.jax_debug_nans or _config.jax_debug_infs)
