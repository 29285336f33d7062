"""Records what was run, and where its time went."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from absl import logging

from jaxloop import distributed
from jaxloop._adapt import _config
from jaxloop._storage import _files, _launches, _paths
from jaxloop._util import _copies, _text, _tree
from jaxloop.actions import _provenance
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock
from jaxloop.types import Run, State, Usage

_SECONDS_PER_UPDATE = 10.0
_QUOTED_ENTRIES = ("config", "devices", "packages")


class RunInfoAction(Action):
    """Writes `run_info.json`: the config, the command, the code's hashes, the packages, devices and parameters.

    A later launch adds `run_info.2.json` and so on, and warns about what differs from the launch before it.
    `usage.json`, numbered in the same way, says where the time has gone so far. Whatever may be a secret is hidden.

    The environment is never recorded. In the record, the report and every writer's hyperparameters, `<hidden>`
    replaces:

    - a value with a word such as `key`, `token`, `password`, `auth` or `headers` in its name or a parent's name, except
      for counts, existing paths, and names such as `pad_token`, `label_key` and `tokenizer`;
    - text after a flag of one letter, and the rest of a text after `password=` or `Bearer`;
    - the user and the query of a URL;
    - anything that looks like a random key, and the value of any environment variable named like `HF_TOKEN`.

    Args:
        directory: The run's directory.
        config: The hyperparameters, as a dict, a dataclass, a `ConfigDict` or absl's `FLAGS`.
        full_text: Also record the script and the uncommitted diff as they are, with any secret in them. The report
            never shows those.
    """

    keeps_state = False

    def __init__(self, directory: _paths.PathLike, config: object = None, *, full_text: bool = False) -> None:
        super().__init__()
        self._full_text = full_text
        self._directory = _paths.resolve("directory", directory)
        self._config = _config.flat(config)
        _files.prepare(self._directory)
        self._launch = 0  # Launches count from 1, so 0 means that none is recorded yet.
        self._earlier_usage = Usage()  # The total of the finished runs of this launch.
        self._read_usage: Callable[[], Usage] | None = None  # Set only during a run, and only in process 0.
        self._next_update_time = 0.0

    __getstate__ = _copies.resetting(_read_usage=None)

    def on_run_begin(self, run: Run) -> None:
        """Writes the record. All the runs that this object sees count as one launch."""
        if not distributed.is_main():
            return
        self._read_usage = run.usage
        if not self._launch:
            self._record_launch(run)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        pass

    def on_progress(self, clock: Clock) -> None:
        """Updates the usage file, every ten seconds."""
        if self._read_usage and time.monotonic() >= self._next_update_time:
            self._write_usage(self._read_usage())

    def flush(self) -> None:
        """Updates the usage file, so that it matches the checkpoint that is about to be saved."""
        if self._read_usage:
            self._write_usage(self._read_usage())

    def on_run_end(self, run: Run) -> None:
        """Writes the final usage, and why the run ended."""
        if self._read_usage:
            usage = run.usage()
            self._write_usage(usage, stop_reason=run.stop_reason or "interrupted")
            self._earlier_usage += usage
            self._read_usage = None

    def _record_launch(self, run: Run) -> None:
        record = {"config": self._config, **_provenance.describe_launch(run, self._full_text)}
        self._launch = _launches.count(self._directory) + 1
        if self._launch > 1:
            previous = _launches.read(self._directory, "run_info", self._launch - 1)
            _warn_of_changes(previous, record)
        _launches.write(self._directory, "run_info", self._launch, record)

    def _write_usage(self, usage: Usage, stop_reason: str | None = None) -> None:
        self._next_update_time = time.monotonic() + _SECONDS_PER_UPDATE
        total = self._earlier_usage + usage
        record = {"written": _provenance.timestamp(), "ending": stop_reason, "usage": dataclasses.asdict(total)}
        _launches.write(self._directory, "usage", self._launch, record)


def _warn_of_changes(previous: dict[str, Any], current: dict[str, Any]) -> None:
    if not previous:  # Its file could not be read.
        return
    changes = []
    for name, (old, new) in _config.differences([_quoted(previous), _quoted(current)]).items():
        changes.append(f"{name} was {old!r:.60} and is {new!r:.60}")
    old_hashes = _hashes(previous)
    for name, value in _hashes(current).items():
        if old_hashes.get(name, value) != value:
            changes.append(f"{name} has changed")
    if changes:
        logging.warning("This launch differs from the last: %s.", _text.printable(_tree.some(changes, 12)))


def _quoted(record: dict[str, Any]) -> dict[str, Any]:
    git = record.get("git") or {}
    return _config.flat({"commit": git.get("commit"), **{name: record.get(name) for name in _QUOTED_ENTRIES}})


def _hashes(record: dict[str, Any]) -> dict[str, Any]:
    entries = {**record, **(record.get("git") or {})}
    titles = {"source_sha256": "the script", "diff_sha256": "the uncommitted diff"}
    return {title: entries[key] for key, title in titles.items() if key in entries}
