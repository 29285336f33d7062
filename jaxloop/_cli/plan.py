"""`jaxloop plan`: a dry run of a step that a script builds."""

import argparse
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from typing import Any

from jaxloop import plan

HELP = "show how a step would be sharded over a mesh, without allocating its state"
# Under this name, the script's `if __name__ == "__main__"` block does not run.
_SCRIPT_MODULE = "jaxloop_plan"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="script.py:function", help="the function returns (step, batch spec)")
    parser.add_argument("--devices", type=int, help="how many to simulate; by default, use those of this machine")
    parser.add_argument("--memory", type=_size, help="that of one device, such as 16GB or 80GiB; says whether it fits")


def run(options: argparse.Namespace) -> int:
    script, name = _parse_target(options.target)

    def build() -> Any:
        # The script may start JAX, so it is loaded only once `dry_run` has set up the simulated devices.
        return _load_function(script, name)()

    try:
        print(plan.dry_run(build, options.devices, memory=options.memory))
    except Exception as error:
        location = _location_in(script, error)
        if isinstance(error, ValueError | OSError) and not location:
            raise
        raise ValueError(f"{location}{type(error).__name__}: {error}") from error
    return 0


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"give a size with its unit, such as 16GB or 80GiB; got {text!r}")
    number, prefix, is_binary = match.groups()
    return float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1)


def _parse_target(target: str) -> tuple[str, str]:
    """Returns the script's absolute path, and the function's name."""
    script, _, name = target.rpartition(":")
    if not script or not name.isidentifier():
        raise ValueError(f"Name a script and a function in it, as in train.py:build; got {target!r}.")
    script = os.path.abspath(os.path.expanduser(script))
    if not os.path.isfile(script):
        raise FileNotFoundError(f"There is no script {script}.")
    return script, name


def _load_function(script: str, name: str) -> Callable[[], Any]:
    sys.path.insert(0, os.path.dirname(script))  # As when Python runs it, the script can import its neighbours.
    namespace = runpy.run_path(script, run_name=_SCRIPT_MODULE)
    if not callable(namespace.get(name)):
        defined = [key for key, value in namespace.items() if _is_function_of_script(value)]
        raise ValueError(f"{script} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return namespace[name]


def _is_function_of_script(value: object) -> bool:
    return callable(value) and getattr(value, "__module__", "") == _SCRIPT_MODULE


def _location_in(script: str, error: Exception) -> str:
    """Returns a prefix such as "train.py, line 12: ", or "" if the error did not pass through the script."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
    if not frames:
        return ""
    return f"{os.path.basename(script)}, line {frames[-1].lineno}: "
