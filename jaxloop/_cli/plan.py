"""`jaxloop plan`: a dry run of a step that a script builds."""

import argparse
import os
import runpy
import sys
import traceback
from typing import Any

from jaxloop import plan


def add_to(commands: Any) -> None:
    parser = commands.add_parser("plan", help="show how a step would lie on a mesh, without allocating its state")
    parser.add_argument("target", metavar="script.py:function", help="the function returns (step, batch spec)")
    parser.add_argument("--devices", type=int, help="how many to simulate; by default, use those of this machine")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    script, _, name = options.target.rpartition(":")
    if not script or not name.isidentifier():
        raise ValueError(f"Name a script and a function in it, as in train.py:build; got {options.target!r}.")
    if not os.path.isfile(script := os.path.abspath(os.path.expanduser(script))):
        raise FileNotFoundError(f"There is no script {script}.")

    def build() -> Any:
        sys.path.insert(0, os.path.dirname(script))
        found = runpy.run_path(script, run_name="jaxloop_plan")
        if not callable(found.get(name)):
            own = [key for key, x in found.items() if callable(x) and getattr(x, "__module__", "") == "jaxloop_plan"]
            raise ValueError(f"{script} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
        return found[name]()

    try:
        print(plan.dry_run(build, options.devices))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
        if isinstance(error, ValueError | OSError) and not lines:
            raise
        where = f"{os.path.basename(script)}, line {lines[-1]}: " if lines else ""
        raise ValueError(f"{where}{type(error).__name__}: {error}") from error
    return 0
