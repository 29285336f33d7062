"""The trace on disk: lines of JSON that are only ever appended.

A line with a "start" begins the run anew. A line with an "after" takes the place of all steps after that one, so a
resume or a rollback rewrites nothing. A line that a kill has cut short, or that is damaged, is passed over.
"""

import base64
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging
from etils import epath

from jaxloop._storage import _files, _log_file, _retry
from jaxloop._storage._log_file import LogFile
from jaxloop.errors import CheckpointError
from jaxloop.trace._fingerprints import Fingerprints

_FORMAT = 1
_WORD = np.dtype("<u4")


class Trace(NamedTuple):
    """What one process has noted of a run.

    Attributes:
        start: The fingerprint of the first weights; None if the run began before it had a trace.
        first_step: The step that those were given to.
        steps: Those of the steps that are part of the result.
    """

    start: int | None
    first_step: int | None
    steps: Fingerprints


class TraceFile:
    """The file of one process. Steps are gathered until `flush`."""

    def __init__(self, directory: epath.Path, process: int | None = None) -> None:
        process = jax.process_index() if process is None else process
        self.path = directory / ("trace.jsonl" if process == 0 else f"trace.{process}.jsonl")
        self._log = LogFile(self.path)
        self._lines: list[bytes] = []
        self._steps: list[Fingerprints] = []
        self._may_end_mid_line = True
        self._has_warned = False

    def exists(self) -> bool:
        return _files.exists(self.path)

    def read(self) -> Trace:
        start = None
        first_step = None
        parts: list[Fingerprints] = []
        for entry in self._entries():
            if "start" in entry:
                start = entry["start"]
                first_step = entry["first_step"]
                parts = []
                continue
            after = entry["after"]
            while parts and parts[-1].step[0] > after:
                parts.pop()
            if parts and parts[-1].step[-1] > after:
                parts[-1] = parts[-1].between(-1, after)
            if entry["steps"]:
                parts.append(_decoded(entry))
        return Trace(start, first_step, Fingerprints.joined(parts))

    def begin_anew(self, start: int | None, first_step: int | None) -> None:
        self._add_line({"start": start, "first_step": first_step})

    def cut_after(self, step: int) -> None:
        self._add_line({"after": step, "steps": ""})

    def add(self, steps: Fingerprints) -> None:
        self._steps.append(steps)

    def flush(self) -> None:
        """A trace is not worth a run, so what cannot be written waits for the next time."""
        self._encode_steps()
        if not self._lines:
            return
        try:
            self._log.append(b"\n" * self._may_end_mid_line + b"".join(self._lines))
        except OSError as error:
            self._may_end_mid_line = True
            self._warn(error)
        else:
            self._may_end_mid_line = False
            self._lines = []

    def close(self) -> None:
        self.flush()
        try:
            self._log.merge()
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.warning("%s was not written, and is tried again later: %s.", self.path, _retry.reason_of(error))

    def _encode_steps(self) -> None:
        if not self._steps:
            return
        steps = self._steps[0] if len(self._steps) == 1 else Fingerprints.joined(self._steps)
        self._steps = []
        is_break = (np.diff(steps.step) != 1) | (steps.names[1:] != steps.names[:-1])
        is_break |= steps.processes[1:] != steps.processes[:-1]
        ends = [*(np.flatnonzero(is_break) + 1), len(steps.step)]
        for start, stop in zip([0, *ends], ends, strict=False):
            if stop > start:
                self._add_line(_encoded(steps.at(slice(start, stop))))

    def _add_line(self, entry: dict[str, Any]) -> None:
        text = json.dumps([_FORMAT, entry], separators=(",", ":")).encode()
        self._lines.append(b"[%d,%b]\n" % (zlib.crc32(text), text))

    def _entries(self) -> Iterator[dict[str, Any]]:
        if not self.exists():
            return
        with _log_file.opened(self.path) as file:
            for line in file:
                checksum, _, text = line.strip()[1:-1].partition(b",")
                if not text or checksum != b"%d" % zlib.crc32(text):
                    continue
                version, entry = json.loads(text)
                if version > _FORMAT:
                    raise CheckpointError(f"{self.path} has format {version}, which is too new. Upgrade jaxloop.")
                yield entry


def _encoded(steps: Fingerprints) -> dict[str, Any]:
    words = np.stack([steps.batch, steps.loss, steps.others], 1).astype(_WORD)
    return {
        "after": int(steps.step[0]) - 1,
        "names": int(steps.names[0]),
        "processes": int(steps.processes[0]),
        "steps": base64.b64encode(words.tobytes()).decode(),
    }


def _decoded(entry: dict[str, Any]) -> Fingerprints:
    batch, loss, others = np.frombuffer(base64.b64decode(entry["steps"]), _WORD).reshape(-1, 3).T
    count = len(batch)
    return Fingerprints(
        np.arange(count) + entry["after"] + 1,
        batch,
        loss,
        others,
        np.full(count, entry["names"], np.uint32),
        np.full(count, entry["processes"], np.uint32),
    )
