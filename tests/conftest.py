import logging

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def said(caplog):
    """Returns a function that lists the warnings so far that contain some text."""
    caplog.set_level(logging.WARNING, logger="absl")
    return lambda text="": [r.getMessage() for r in caplog.records if r.name == "absl" and text in r.getMessage()]
