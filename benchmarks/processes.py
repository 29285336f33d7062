"""Calls a function of a benchmark in a process of its own, since peak memory and compiled kernels belong to one."""

import concurrent.futures
import importlib
import json
import os
import resource
import shutil
import subprocess
import sys

import jax
from absl import logging


def call(function, *arguments, gpu_share=None):
    """Returns what `module.function` returns. JSON must be able to hold that, and the arguments.

    The process takes a GPU's memory as it needs it, or at once the fraction `gpu_share`.
    """
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "true" if gpu_share else "false"}
    if gpu_share:
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(gpu_share)
    command = [sys.executable, __file__, function, json.dumps(arguments)]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def call_at_once(calls):
    """Returns the result of each `(function, *arguments)`. On a GPU they run side by side, and elsewhere in turn."""
    workers = len(calls) if shutil.which("nvidia-smi") else 1
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        return list(pool.map(lambda each: call(*each), calls))


def peak_bytes():
    """The most that this process has held on its first device; on a CPU, in all."""
    stats = jax.devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    module, name = sys.argv[1].split(".")
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))))
