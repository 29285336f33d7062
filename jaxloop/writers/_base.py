"""The writer interface."""

import abc
import collections
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from absl import logging

from jaxloop._util import _config

Named = Mapping[str, Any]


class Writer(abc.ABC):
    """A base for writers. What a subclass cannot show, it skips with one warning.

    `SummaryAction` does not need this class: any object with the methods that a run uses will do.
    """

    @abc.abstractmethod
    def write_scalars(self, step: int, scalars: Named) -> None:
        """Writes numbers."""

    def write_images(self, step: int, images: Named) -> None:
        """Writes images shaped HWC or NHWC."""
        self._skip("images", images)

    def write_videos(self, step: int, videos: Named) -> None:
        """Writes videos shaped THWC or NTHWC."""
        self._skip("videos", videos)

    def write_audios(self, step: int, audios: Named, *, sample_rate: int) -> None:
        """Writes sounds shaped NTC."""
        self._skip("audio", audios)

    def write_texts(self, step: int, texts: Named) -> None:
        """Writes strings."""
        self._skip("text", texts)

    def write_histograms(self, step: int, arrays: Named, num_buckets: Mapping[str, int] | None = None) -> None:
        """Writes the distribution of each array."""
        self._skip("histograms", arrays)

    def write_summaries(self, step: int, values: Named, metadata: Named | None = None) -> None:
        """Writes arrays of any shape."""
        self._skip("arrays", values)

    def write_hparams(self, hparams: Named) -> None:
        """Writes the run's hyperparameters."""
        self._skip("hyperparameters", hparams)

    def get_state(self) -> Any:
        """Returns the plain data by which a resumed run goes on with this one's log."""
        return None

    def set_state(self, saved: Any) -> None:  # noqa: B027
        """Undoes `get_state`."""

    def rewind(self, step: int) -> None:  # noqa: B027
        """Is told the step from which a run with checkpoints starts, so that later ones are not logged twice."""

    def flush(self) -> None:  # noqa: B027
        """Returns once all that was written has left this process."""

    def close(self) -> None:
        """Flushes, and releases what the writer holds."""
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _skip(self, kind: str, values: Named) -> None:
        self._say_once(
            kind, f"{vars(self).get('_title', type(self).__name__)} cannot show {kind}, and skips {list(values)}."
        )

    def _say_once(self, topic: Any, message: str) -> None:
        said = vars(self).setdefault("_said", set())
        if topic not in said:
            said.add(topic)
            logging.warning("%s", message)


class Forwarding(Writer):
    """Hands every write to `_forward`, with only the options that were given."""

    @abc.abstractmethod
    def _forward(self, method: str, *arguments: Any, **options: Any) -> None: ...

    def write_scalars(self, step: int, scalars: Named) -> None:
        self._forward("write_scalars", step, as_numbers(scalars))

    def write_images(self, step: int, images: Named) -> None:
        self._forward("write_images", step, images)

    def write_videos(self, step: int, videos: Named) -> None:
        self._forward("write_videos", step, videos)

    def write_audios(self, step: int, audios: Named, *, sample_rate: int) -> None:
        self._forward("write_audios", step, audios, sample_rate=sample_rate)

    def write_texts(self, step: int, texts: Named) -> None:
        self._forward("write_texts", step, texts)

    def write_histograms(self, step: int, arrays: Named, num_buckets: Mapping[str, int] | None = None) -> None:
        self._forward("write_histograms", step, arrays, **({"num_buckets": num_buckets} if num_buckets else {}))

    def write_summaries(self, step: int, values: Named, metadata: Named | None = None) -> None:
        self._forward("write_summaries", step, values, **({"metadata": metadata} if metadata else {}))

    def write_hparams(self, hparams: Named) -> None:
        self._forward("write_hparams", _config.flat(hparams))


class Repeats:
    """What a log holds for the step that it was cut back to. A resumed run may write some of that again."""

    def __init__(self, step: int = -1, held: Iterable[tuple[str, Any]] = ()) -> None:
        self._step, self._held = step, collections.Counter(map(_entry, held))

    def left_out_of(self, step: int, values: Named) -> Named:
        if step != self._step:
            return values
        self._held.subtract(map(_entry, values.items()))
        return {name: value for name, value in values.items() if self._held[_entry((name, value))] < 0}


def _entry(named: tuple[str, Any]) -> tuple[str, str]:
    return named[0], repr(float(named[1]) if isinstance(named[1], int) else named[1])


def check_writer(who: str, writer: Any) -> None:
    if isinstance(writer, type) or not any(hasattr(writer, name) for name in vars(Writer) if name.startswith("write_")):
        raise TypeError(
            f"`{who}` needs a writer, with a method such as `write_scalars`; got {writer!r}. "
            "For a directory, use `writers.JsonlWriter(directory)`."
        )


def check_names(values: Named) -> None:
    if "step" in values:
        raise ValueError('A metric cannot be named "step", which holds the step in the log. Rename it.')


def as_numbers(scalars: Named) -> dict[str, int | float]:
    """Returns Python numbers, whatever kind of scalar came in."""
    return {str(name): _as_number(name, value) for name, value in scalars.items()}


def _as_number(name: str, value: Any) -> int | float:
    if type(value) in (int, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biufV":
        raise TypeError(f"The scalar {name!r} must be one real number; got {array.dtype}{list(array.shape)}.")
    return int(array.item()) if array.dtype.kind in "biu" else float(array.item())
