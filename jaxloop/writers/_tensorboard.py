"""Metrics as TensorBoard's event files."""

import html
import math
import re
import struct
import time
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop._storage._log_file import LogFile
from jaxloop._util import _extras
from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Scalars, Texts, Writer
from jaxloop.writers._duplicates import DuplicateFilter

# A record in an event file is the data's length, a checksum of the length, the data, and a checksum of the data.
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
# tensorboardX rewrites some characters of a tag, so it gets this one, and `_write` puts in the real name.
_PLACEHOLDER_TAG = "x"
_SECONDS_PER_UPLOAD = 30
_NO_STEP = 2**62
# The name of a file in a bucket ends with the steps that it bears on, so that a resume need not download the others.
_STEPS_IN_NAME = re.compile(r"\.steps_(-?\d+)_(-?\d+|inf)$")

Message = Any
"""A protocol buffer. Their classes belong to tensorboardX, which is optional."""


class TensorBoardWriter(BackgroundWriter):
    """Writes scalars, images, histograms, text, audio and hyperparameters for TensorBoard, in a background thread.

    It needs the extra `tensorboard`, and does not use TensorFlow.

    In a bucket, it starts a new event file at each save, and otherwise at most every 30 seconds.

    Args:
        directory: Where the event files go. It is created if need be.
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        super().__init__(_EventFiles(_paths.resolve("directory", directory)), queue_size=64)


class _EventFiles(Writer):
    """Writes the events that tensorboardX builds. Its own writer is not used, as its `flush` leaves some queued."""

    _display_name = "TensorBoardWriter"

    def __init__(self, directory: epath.Path) -> None:
        self._summaries = _extras.require("tensorboardX.summary", "tensorboard", self._display_name)
        self._events = _extras.require("tensorboardX.proto.event_pb2", "tensorboard", self._display_name)
        self._records = _extras.require("tensorboardX.record_writer", "tensorboard", self._display_name)
        _files.prepare(directory)
        self._directory = directory
        self._duplicates = DuplicateFilter()
        self._path: epath.Path | None = None
        self._waiting: list[bytes] = []
        self._waiting_steps: set[float] = set()
        self._opened_at = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        """A copy begins a file of its own."""
        return _EventFiles, (self._directory,)

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        make_value = self._summaries.Summary.Value
        self._write(step, {name: make_value(simple_value=number) for name, number in scalars.items()})

    def write_images(self, step: int, images: Arrays) -> None:
        values = {}
        for name, image in images.items():
            summary = self._summaries.image(_PLACEHOLDER_TAG, _media.to_image(name, image), dataformats="HWC")
            values[name] = summary.value[0]
        self._write(step, values)

    def write_audios(self, step: int, audios: Arrays, *, sample_rate: int) -> None:
        values = {}
        for name, clip in _media.to_clips(audios).items():
            summary = self._summaries.audio(_PLACEHOLDER_TAG, clip, sample_rate)
            values[name] = summary.value[0]
        self._write(step, values)

    def write_texts(self, step: int, texts: Texts) -> None:
        values = {}
        for name, text in texts.items():
            verbatim = f"<pre>{html.escape(str(text))}</pre>"  # TensorBoard would read the text as Markdown.
            summary = self._summaries.text(_PLACEHOLDER_TAG, verbatim)
            values[name] = summary.value[0]
        self._write(step, values)

    def write_histograms(self, step: int, arrays: Arrays, num_buckets: BucketCounts | None = None) -> None:
        for name, values in _media.finite_values(arrays).items():
            summary = self._summaries.histogram(_PLACEHOLDER_TAG, values, _media.bucket_count(name, num_buckets))
            self._write(step, {name: summary.value[0]})

    def write_hparams(self, hparams: Hparams) -> None:
        # Without a description of the experiment, TensorBoard lists all the scalars that it finds beside them.
        _experiment, session_start, _session_end = self._summaries.hparams(dict(hparams), {})
        self._append_event(summary=session_start)

    def last_step(self, prefix: str) -> int | None:
        shown_until = _NO_STEP  # Later rewinds have hidden the rest.
        for name in self._newest_first():
            last = None
            shown_in_file = shown_until
            for event in self._read_events(name):
                if event.HasField("session_log"):
                    shown_until = min(shown_until, event.step - 1)
                    if last is not None:
                        last = min(last, event.step - 1)
                elif any(value.tag.startswith(prefix) for value in event.summary.value):
                    last = event.step
            if last is not None:
                return min(last, shown_in_file)
        return None

    def skip_logged(self, step: int) -> None:
        self._duplicates = DuplicateFilter(step, self._logged_at(step))

    def rewind(self, step: int) -> None:
        """Starts a new session after `step`. TensorBoard then hides the older events from that point on."""
        self.skip_logged(step)
        self._start_session(step + 1)
        self._note_steps(step + 1, math.inf)

    def flush(self) -> None:
        """A file in a bucket cannot grow, so the events since the last flush become a file of their own."""
        if self._path is not None and self._waiting:
            steps = self._waiting_steps or {0}
            path = self._path.with_name(f"{self._path.name}.steps_{min(steps)}_{max(steps)}")
            _files.write(path, b"".join(self._waiting))
            self._waiting = []
            self._waiting_steps = set()
            self._path = None

    def _logged_at(self, step: int) -> list[tuple[str, Message]]:
        logged: list[tuple[str, Message]] = []
        for name in self._newest_first():
            if not _may_bear_on(name, step):
                continue
            in_file: list[tuple[str, Message]] = []
            hides_earlier_ones = False
            for event in self._read_events(name):
                if event.HasField("session_log") and event.step <= step:
                    in_file.clear()
                    hides_earlier_ones = True
                if event.step == step:
                    in_file.extend((value.tag, value) for value in event.summary.value)
            logged += in_file
            if hides_earlier_ones:
                break
        return logged

    def _note_steps(self, *steps: float) -> None:
        if not _paths.is_local(self._directory):
            self._waiting_steps.update(steps)

    def _write(self, step: int, values: dict[str, Message]) -> None:
        tagged = {name: self._with_tag(value, name) for name, value in values.items()}
        new_values = self._duplicates.drop_logged(step, tagged)
        if new_values:
            self._append_event(step=step, summary=self._summaries.Summary(value=new_values.values()))
            self._note_steps(step)
            if time.monotonic() - self._opened_at >= _SECONDS_PER_UPLOAD:
                self.flush()

    def _with_tag(self, value: Message, tag: str) -> Message:
        copy = self._summaries.Summary.Value()
        copy.CopyFrom(value)
        copy.tag = tag
        return copy

    def _start_session(self, step: int) -> None:
        self._append_event(step=step, session_log={"status": self._events.SessionLog.START})

    def _append_event(self, **fields: object) -> None:
        if self._path is None:
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            self._path = self._directory / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
            self._opened_at = time.monotonic()
            self._append_event(file_version="brain.Event:2")
            # TensorBoard ignores the first session start of a run, so spend it on a step that hides nothing.
            self._start_session(_NO_STEP)
        data = self._events.Event(wall_time=time.time(), **fields).SerializeToString()
        length = _LENGTH.pack(len(data))
        record = length + self._checksum(length) + data + self._checksum(data)
        if _paths.is_local(self._path):
            LogFile(self._path).append(record)
        else:
            self._waiting.append(record)

    def _newest_first(self) -> list[str]:
        self.flush()
        return [name for name in reversed(_files.names(self._directory)) if "tfevents" in name]

    def _read_events(self, name: str) -> Iterator[Message]:
        with _files.opened(self._directory / name) as file:
            for data in self._read_records(file):
                yield self._events.Event.FromString(data)

    def _read_records(self, file: IO[bytes]) -> Iterator[bytes]:
        """Yields each record's data, up to the end of the file or to a record that a kill left incomplete."""
        while True:
            length = file.read(_LENGTH.size)
            if file.read(_CHECKSUM.size) != self._checksum(length):
                return
            (size,) = _LENGTH.unpack(length)
            data = file.read(size)
            if len(file.read(_CHECKSUM.size)) < _CHECKSUM.size:
                return
            yield data

    def _checksum(self, data: bytes) -> bytes:
        return _CHECKSUM.pack(self._records.masked_crc32c(data))


def _may_bear_on(name: str, step: int) -> bool:
    match = _STEPS_IN_NAME.search(name)
    return match is None or int(match[1]) <= step <= float(match[2])
