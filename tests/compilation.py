"""Makes compiling cheap for a run of the tests, which otherwise spend most of their time on it.

The settings go into the environment, so that pytest's workers and the processes that tests start get them too.
"""

import importlib.metadata
import os

import jax

_CACHE_SETTINGS = {"jax_persistent_cache_min_compile_time_secs": 0, "jax_persistent_cache_min_entry_size_bytes": 0}
_CACHE_DIRECTORY = "jax_compilation_cache_dir"


def quick_flags():
    """Returns XLA flags that skip most work on machine code. The passes over the HLO graph still run."""
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    # Later versions lack this flag, and an unknown flag aborts the process.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return flags


def use_quick_flags():
    """Must be called before JAX starts a backend."""
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *quick_flags()]).strip()


def share_cache(directory):
    """Has all processes keep what they compile in `directory`.

    An entry that is half written, because its writer was killed or is still at work, fails to decompress. JAX then
    warns and compiles the program itself, so the warning is all that has to be silenced.
    """
    for name, value in {_CACHE_DIRECTORY: directory, **_CACHE_SETTINGS}.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:Error reading persistent compilation cache entry"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def without_cache(environment):
    ours = {name.upper() for name in (_CACHE_DIRECTORY, *_CACHE_SETTINGS)}
    return {name: value for name, value in environment.items() if name not in ours}


def with_defaults(environment):
    """Returns `environment` without the cache and the flags, as a user's process would have it."""
    kept = without_cache(environment)
    flags = [flag for flag in kept.get("XLA_FLAGS", "").split() if flag not in quick_flags()]
    return {**kept, "XLA_FLAGS": " ".join(flags)}
