"""Metrics as TensorBoard's event files."""

import html
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from jaxloop._util import _extras, _paths
from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Named, Repeats, Writer


class TensorBoardWriter(BackgroundWriter):
    """Writes scalars, images, histograms, text, audio and hyperparameters to `directory`, in the background."""

    def __init__(self, directory: _paths.PathLike) -> None:
        super().__init__(_EventFiles(_paths.resolve("directory", directory)), queue_size=64)


class _EventFiles(Writer):
    """tensorboardX makes the events. Its own writer is not used, as its `flush` leaves some in a queue."""

    def __init__(self, directory: epath.Path) -> None:
        self._title = "TensorBoardWriter"
        self._summary, self._events, self._framing = (
            _extras.require(f"tensorboardX.{name}", "tensorboard", self._title)
            for name in ("summary", "proto.event_pb2", "record_writer")
        )
        _paths.make_directory(directory)
        self._directory, self._repeats = directory, Repeats()
        self._path: epath.Path | None = None

    def write_scalars(self, step: int, scalars: Named) -> None:
        self._write(step, {name: self._summary.Summary.Value(simple_value=x) for name, x in scalars.items()})

    def write_images(self, step: int, images: Named) -> None:
        pictures = {name: _media.picture(name, image) for name, image in images.items()}
        self._write(
            step, {name: self._summary.image("x", x, dataformats="HWC").value[0] for name, x in pictures.items()}
        )

    def write_audios(self, step: int, audios: Named, *, sample_rate: int) -> None:
        sounds = [item for name, audio in audios.items() for item in _media.sounds(name, audio).items()]
        self._write(step, {name: self._summary.audio("x", x, sample_rate).value[0] for name, x in sounds})

    def write_texts(self, step: int, texts: Named) -> None:
        # TensorBoard reads text as Markdown.
        shown = {name: f"<pre>{html.escape(str(text))}</pre>" for name, text in texts.items()}
        self._write(step, {name: self._summary.text("x", text).value[0] for name, text in shown.items()})

    def write_histograms(self, step: int, arrays: Named, num_buckets: Mapping[str, int] | None = None) -> None:
        for name, values in _media.finite(arrays).items():
            self._write(step, {name: self._summary.histogram("x", values, (num_buckets or {}).get(name, 30)).value[0]})

    def write_hparams(self, hparams: Named) -> None:
        # Without a description of the experiment, TensorBoard lists all the scalars that it finds beside them.
        self._append(summary=self._summary.hparams(dict(hparams), {})[1])

    def rewind(self, step: int) -> None:
        """TensorBoard drops the events from a session's start on."""
        held: list[tuple[str, Any]] = []
        for event in self._read():
            if event.HasField("session_log") and event.step <= step:
                held.clear()
            held.extend((value.tag, value) for value in event.summary.value if event.step == step)
        self._repeats = Repeats(step, held)
        self._start_session(step + 1)

    def _write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            value.tag = name
        if kept := self._repeats.left_out_of(step, values):
            self._append(step=step, summary=self._summary.Summary(value=kept.values()))

    def _start_session(self, step: int) -> None:
        self._append(step=step, session_log={"status": self._events.SessionLog.START})

    def _append(self, **fields: Any) -> None:
        if self._path is None:
            self._path = self._directory / "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
            self._append(file_version="brain.Event:2")
            self._start_session(2**62)  # TensorBoard takes no notice of a run's first start.
        data = self._events.Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(data)), data
        with self._path.open("ab") as file:
            file.write(b"".join(part + struct.pack("<I", self._framing.masked_crc32c(part)) for part in parts))

    def _read(self) -> Iterator[Any]:
        for path in sorted(path for path in self._directory.iterdir() if "tfevents" in path.name):
            with path.open("rb") as file:
                while len(head := file.read(12)) == 12:
                    size, checksum = struct.unpack("<QI", head)
                    if checksum != self._framing.masked_crc32c(head[:8]) or len(data := file.read(size + 4)) < size + 4:
                        break
                    yield self._events.Event.FromString(data[:size])
