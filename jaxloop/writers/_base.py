"""The writer interface."""

import abc
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from absl import logging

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
        skipped = vars(self).setdefault("_skipped", set())
        if kind not in skipped:
            skipped.add(kind)
            logging.warning("%s cannot show %s, and skips %s.", type(self).__name__, kind, list(values))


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
