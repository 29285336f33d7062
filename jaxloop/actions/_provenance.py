"""Collects what is needed to repeat a launch: its command, code, packages and devices."""

import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from typing import Any

import jax

from jaxloop._adapt import _config
from jaxloop._state import _states
from jaxloop._util import _tree
from jaxloop.types import Run, State

_MAX_TEXT_BYTES = 2**20
_GIT_TIMEOUT_SECONDS = 20
# The whole repository, except for files of environment variables, which often hold secrets.
_DIFF_PATHSPECS = (":/", ":(top,exclude,glob)**/*.env", ":(top,exclude,glob)**/.env*")


def describe_launch(run: Run) -> dict[str, Any]:
    """Returns the entries of `run_info.json`, other than the config."""
    script = _main_script()
    if script is None:
        source = None
        git = _git_info(".")
    else:
        source = _read_source(script)
        git = _git_info(os.path.dirname(script))
    return {
        "started": timestamp(),
        "step": run.clock.steps,
        "command": _config.command_line(sys.orig_argv),
        "script": script,
        "source": source,
        "git": git,
        "packages": _package_versions(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind} in {jax.process_count()} process(es)",
        "parameters": _parameter_table(run.state),
    }


def timestamp() -> str:
    return datetime.datetime.now().astimezone().isoformat(" ", "seconds")


def _main_script() -> str | None:
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path and os.path.isfile(path):
        return os.path.abspath(path)
    return None


def _read_source(script: str) -> str:
    with open(script, "rb") as file:
        return _to_safe_text(file.read(_MAX_TEXT_BYTES + 1))


def _package_versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        # Of two installed copies, Python imports the first.
        versions.setdefault(str(package.name), package.version)
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def _parameter_table(state: State) -> str:
    from clu import parameter_overview

    leaves = _tree.named_leaves(_states.params_of(state))
    arrays = {path: leaf for path, leaf in leaves if _tree.is_array(leaf)}
    return parameter_overview.get_parameter_overview(arrays, include_stats=False)


def _git_info(directory: str) -> dict[str, str] | None:
    commit = _run_git(directory, "rev-parse", "HEAD").strip()
    if not commit:
        return None
    remote = _run_git(directory, "config", "--get", "remote.origin.url").strip()
    return {
        "commit": commit,
        "remote": re.sub(r"[?#].*", "", remote),  # A query may hold a token.
        "diff": _run_git(directory, "diff", "--no-color", "--no-ext-diff", "HEAD", "--", *_DIFF_PATHSPECS),
    }


def _run_git(directory: str, *arguments: str) -> str:
    """Returns git's output, or "" if git is missing or fails."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        process = subprocess.run(command, cwd=directory, capture_output=True, timeout=_GIT_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    if process.returncode != 0:
        return ""
    return _to_safe_text(process.stdout)


def _to_safe_text(content: bytes) -> str:
    """Decodes `content`, limits its length, and hides the credentials in it."""
    text = _config.without_secrets(content[:_MAX_TEXT_BYTES].decode(errors="replace"))
    if len(content) > _MAX_TEXT_BYTES:
        text += "\n[cut short]"
    return text
