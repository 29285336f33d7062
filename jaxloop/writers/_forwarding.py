"""The base of writers that wrap other writers."""

import abc
from collections.abc import Mapping
from typing import Any

from jaxloop._adapt import _config
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Scalars, Texts, Writer
from jaxloop.writers._scalars import to_numbers


class ForwardingWriter(Writer):
    """Passes every write to `_forward`.

    An optional argument is passed only if it was given, since a user's writer may not accept it.
    """

    @abc.abstractmethod
    def _forward(self, method: str, *arguments: Any, **options: Any) -> None:
        """Has the wrapped writers run `method`. The last of `arguments` is the mapping from names to values."""

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        self._forward("write_scalars", step, to_numbers(scalars))

    def write_images(self, step: int, images: Arrays) -> None:
        self._forward("write_images", step, images)

    def write_videos(self, step: int, videos: Arrays) -> None:
        self._forward("write_videos", step, videos)

    def write_audios(self, step: int, audios: Arrays, *, sample_rate: int) -> None:
        self._forward("write_audios", step, audios, sample_rate=sample_rate)

    def write_texts(self, step: int, texts: Texts) -> None:
        self._forward("write_texts", step, texts)

    def write_histograms(self, step: int, arrays: Arrays, num_buckets: BucketCounts | None = None) -> None:
        options = {"num_buckets": num_buckets} if num_buckets else {}
        self._forward("write_histograms", step, arrays, **options)

    def write_summaries(self, step: int, values: Arrays, metadata: Mapping[str, Any] | None = None) -> None:
        options = {"metadata": metadata} if metadata else {}
        self._forward("write_summaries", step, values, **options)

    def write_hparams(self, hparams: Hparams) -> None:
        self._forward("write_hparams", _config.flat(hparams))
