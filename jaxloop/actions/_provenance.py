"""Collects what is needed to repeat a launch: its command, code, packages and devices."""

import datetime
import hashlib
import importlib.metadata
import os
import pathlib
import platform
import subprocess
import sys
from typing import Any

import jax

from jaxloop._adapt import _secrets
from jaxloop._state import _states
from jaxloop._util import _tree
from jaxloop.types import Run, State

_MAX_TEXT_BYTES = 2**20
_GIT_TIMEOUT_SECONDS = 20
# The whole repository, except for files of environment variables, which often hold secrets.
_DIFF_PATHSPECS = (":/", ":(top,exclude,glob)**/*.env", ":(top,exclude,glob)**/.env*")


def describe_launch(run: Run, full_text: bool) -> dict[str, Any]:
    """Returns the entries of `run_info.json`, other than the config."""
    script = _main_script()
    return {
        "started": timestamp(),
        "step": run.clock.steps,
        "command": _secrets.command_line(sys.orig_argv),
        "script": script,
        **_describe_text("source", pathlib.Path(script).read_bytes() if script else b"", full_text),
        "git": _git_info(os.path.dirname(script) if script else ".", full_text),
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


def _describe_text(name: str, content: bytes, full_text: bool) -> dict[str, Any]:
    """Code may hold a secret anywhere, so by default only its hash is kept."""
    entries: dict[str, Any] = {f"{name}_sha256": None, f"{name}_lines": len(content.splitlines())}
    if content:
        entries[f"{name}_sha256"] = hashlib.sha256(content).hexdigest()
    if full_text:
        entries[name] = content[:_MAX_TEXT_BYTES].decode(errors="replace")
        if len(content) > _MAX_TEXT_BYTES:
            entries[name] += "\n[cut short]"
    return entries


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


def _git_info(directory: str, full_text: bool) -> dict[str, Any] | None:
    commit = _run_git(directory, "rev-parse", "HEAD").decode().strip()
    if not commit:
        return None
    remote = _run_git(directory, "config", "--get", "remote.origin.url").decode(errors="replace")
    diff = ("diff", "--no-color", "--no-ext-diff", "HEAD")
    changes = _run_git(directory, *diff, "--stat=120", "--stat-count=200", "--", *_DIFF_PATHSPECS)
    return {
        "commit": commit,
        "remote": _secrets.hidden_in(remote.strip()),
        "changes": changes.decode(errors="replace"),
        **_describe_text("diff", _run_git(directory, *diff, "--", *_DIFF_PATHSPECS), full_text),
    }


def _run_git(directory: str, *arguments: str) -> bytes:
    """Returns git's output, or nothing if git is missing or fails."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        process = subprocess.run(command, cwd=directory, capture_output=True, timeout=_GIT_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return process.stdout if process.returncode == 0 else b""
