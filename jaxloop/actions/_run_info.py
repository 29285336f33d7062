"""Records what was run, and where its time went."""

import dataclasses
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from typing import Any

import jax
from absl import logging

from jaxloop import distributed
from jaxloop._util import _config, _launches, _paths, _states, _text, _tree
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock
from jaxloop.types import Run, State, Usage

_MOST_TEXT_BYTES = 2**20
_SECONDS_PER_UPDATE = 10.0


class RunInfoAction(Action):
    """Writes `run_info.json`: the config, command, script, git commit and diff, packages, devices and parameters.

    A later launch adds `run_info.2.json` and so on, and warns of what differs. Beside each, `usage.json` says where
    the time has gone so far. Environment variables are never recorded, nor credentials in URLs.

    Args:
        directory: The run's directory.
        config: A dict, a dataclass, a `ConfigDict` or absl's `FLAGS`.
    """

    def __init__(self, directory: _paths.PathLike, config: Any = None) -> None:
        super().__init__()
        self._directory = _paths.resolve("directory", directory)
        self._config = _config.flat(config)
        _paths.make_directory(self._directory)
        self._launch, self._earlier, self._next_time = 0, Usage(), 0.0
        self._run: Run | None = None

    def on_run_begin(self, run: Run) -> None:
        """Writes the record, once for all the runs that this object sees."""
        if not distributed.is_main():
            return
        self._run = dataclasses.replace(run, state=None)
        if not self._launch:
            record = {"config": self._config, **_described(run)}
            self._launch = _launches.count(self._directory) + 1
            if self._launch > 1:
                _warn_of_changes(_launches.read(self._directory, "run_info", self._launch - 1), record)
            _launches.write(self._directory, "run_info", self._launch, record)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        pass

    def on_progress(self, clock: Clock) -> None:
        """Brings the usage up to date, every ten seconds."""
        if self._run and time.monotonic() >= self._next_time:
            self._write_usage(self._run, None)

    def flush(self) -> None:
        """Brings the usage up to the checkpoint that is about to be saved."""
        if self._run:
            self._write_usage(self._run, None)

    def on_run_end(self, run: Run) -> None:
        """Writes the last usage."""
        if self._run:
            self._run, self._earlier = None, self._write_usage(run, run.stop_reason or "interrupted")

    def _write_usage(self, run: Run, ending: str | None) -> Usage:
        usage, self._next_time = self._earlier + run.usage(), time.monotonic() + _SECONDS_PER_UPDATE
        _launches.write(
            self._directory, "usage", self._launch, {"written": _now(), "ending": ending, "usage": vars(usage)}
        )
        return usage


def _described(run: Run) -> dict[str, Any]:
    from clu import parameter_overview

    script = getattr(sys.modules["__main__"], "__file__", None)
    script = os.path.abspath(script) if script and os.path.isfile(script) else None
    params = {path: x for path, x in _tree.named_leaves(_states.params_of(run.state)) if _tree.is_array(x)}
    packages = {str(found.name): found.version for found in reversed(list(importlib.metadata.distributions()))}
    return {
        "started": _now(),
        "step": run.clock.steps,
        "command": _config.command_line(sys.orig_argv),
        "script": script,
        "source": _source(script) if script else None,
        "git": _git(os.path.dirname(script) if script else "."),
        "packages": {"python": platform.python_version(), **dict(sorted(packages.items()))},
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind} in {jax.process_count()} process(es)",
        "parameters": parameter_overview.get_parameter_overview(params, include_stats=False),
    }


def _now() -> str:
    return datetime.datetime.now().astimezone().isoformat(" ", "seconds")


def _source(script: str) -> str:
    with open(script, "rb") as file:
        return _as_text(file.read(_MOST_TEXT_BYTES + 1))


def _as_text(content: bytes) -> str:
    ending = "\n[cut short]" if len(content) > _MOST_TEXT_BYTES else ""
    return _config.without_secrets(content[:_MOST_TEXT_BYTES].decode(errors="replace")) + ending


def _git(directory: str) -> dict[str, str] | None:
    def ask(*arguments: str) -> str:
        try:
            done = subprocess.run(
                ["git", "--no-optional-locks", *arguments], cwd=directory, capture_output=True, timeout=20
            )
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return "" if done.returncode else _as_text(done.stdout)

    if not (commit := ask("rev-parse", "HEAD").strip()):
        return None
    without_environment = ":/", ":(top,exclude,glob)**/*.env", ":(top,exclude,glob)**/.env*"
    return {
        "commit": commit,
        "remote": re.sub(r"[?#].*", "", ask("config", "--get", "remote.origin.url").strip()),
        "diff": ask("diff", "--no-color", "--no-ext-diff", "HEAD", "--", *without_environment),
    }


def _warn_of_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    def compared(record: dict[str, Any]) -> dict[str, Any]:
        return _config.flat({key: record.get(key) for key in ("config", "devices", "source", "git", "packages")})

    changes = [
        f"{name} has changed" if name in ("source", "git.diff") else f"{name} was {was!r:.60} and is {now!r:.60}"
        for name, (was, now) in _config.differences([compared(old), compared(new)]).items()
    ]
    if old and changes:
        logging.warning("This launch differs from the last: %s.", _text.printable(_tree.some(changes, 12)))
