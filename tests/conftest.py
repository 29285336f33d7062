import gc
import logging
import signal
import tempfile

import jax
import pytest

from tests import compilation, s3, tiers

jax.config.update("jax_num_cpu_devices", 8)

# These start processes, and hold the longest tests.
SLOW_FILES = ("test_jobs.py", "test_examples.py", "test_manual.py", "test_package.py", "test_processes.py")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="Compile with XLA's default settings, which is slower.")
    parser.addoption("--draws", default="16", help="The seeds of the differential tests: a count, or `first:end`.")
    parser.addoption("--tier", choices=["quick", "full"], help="Run one of the tiers in tests/tiers.py.")
    parser.addoption("--most-cases", type=int, help="Run a sample of that many cases of each test function.")
    parser.addoption("--seed", default="0", help="Any text, which draws the samples; or `all`, for every case.")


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


def pytest_collection_modifyitems(config, items):
    options = (config.getoption(name) for name in ("tier", "seed", "most_cases"))
    selected = tiers.select([item.nodeid for item in items], *options)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in selected])
    items[:] = [item for item in items if item.nodeid in selected]
    # The long tests come first, so that no worker is left alone with one at the end.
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


@pytest.fixture(scope="session")
def drawn(pytestconfig):
    """Returns a function that samples some of a test's own cases in a tier, and gives all of them otherwise."""
    seed = pytestconfig.getoption("seed") if pytestconfig.getoption("tier") else "all"
    return lambda cases, count: tiers.draw(cases, count, seed)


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
