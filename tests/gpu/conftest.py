import os

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Some tests start processes that need the GPU too.


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip(f"This needs a GPU, and JAX runs on a {jax.default_backend().upper()} here.")
