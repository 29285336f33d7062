import gc
import logging
import signal
import tempfile

import jax
import pytest

from tests import compilation, s3

jax.config.update("jax_num_cpu_devices", 8)

# These start processes, and hold the longest tests.
SLOW_FILES = ("test_jobs.py", "test_examples.py", "test_package.py", "test_processes.py")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="Compile with XLA's default settings, which is slower.")
    parser.addoption("--draws", default="16", help="The seeds of the differential tests: a count, or `first:end`.")


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        metafunc.parametrize("draw", range(*map(int, metafunc.config.getoption("draws").split(":"))))


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # A worker has inherited the environment.
    cache = tempfile.TemporaryDirectory(prefix="jaxloop-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    compilation.share_cache(cache.name)
    if not config.getoption("optimized"):
        compilation.use_quick_flags()


def pytest_collection_modifyitems(items):
    """Runs the long tests first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


def pytest_collection_finish():
    """Spares the garbage collector from searching all imported modules again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, which tests and their child processes would inherit."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def said(caplog):
    """Returns a function that lists the warnings so far that contain some text."""
    caplog.set_level(logging.WARNING, logger="absl")
    return lambda text="": [r.getMessage() for r in caplog.records if r.name == "absl" and text in r.getMessage()]


@pytest.fixture(scope="session")
def s3_server():
    with s3.serving() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    return s3_server.new_bucket()
