"""Converts images, audio and histograms to the form that every service accepts."""

import numpy as np
from absl import logging
from jax.typing import ArrayLike

from jaxloop.writers._base import Arrays, BucketCounts

_MAX_GRID_COLUMNS = 8
_DEFAULT_BUCKETS = 30


def to_image(name: str, images: ArrayLike) -> np.ndarray:
    """Returns one RGB or RGBA image of bytes. A batch becomes a grid, and floats are clipped to between 0 and 1."""
    given = np.asarray(images)
    batch = given
    if batch.ndim == 2:
        batch = batch[..., np.newaxis]
    if batch.ndim == 3:
        batch = batch[np.newaxis]
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3, 4) or batch.size == 0:
        raise ValueError(f"The image {name!r} must be HWC or NHWC with 1, 3 or 4 channels; its shape is {given.shape}.")
    if batch.dtype.kind not in "iu":
        intensities = np.nan_to_num(batch.astype(np.float32)).clip(0, 1)
        batch = np.rint(intensities * 255)
    batch = np.clip(batch, 0, 255).astype(np.uint8)
    if batch.shape[-1] == 1:
        batch = batch.repeat(3, axis=-1)
    return _tile(batch)


def _tile(batch: np.ndarray) -> np.ndarray:
    """Lays a batch of images out as a grid, whose last row is filled up with black ones."""
    image_shape = batch.shape[1:]
    columns = min(len(batch), _MAX_GRID_COLUMNS)
    padding = np.zeros((-len(batch) % columns, *image_shape), batch.dtype)
    rows = np.concatenate([batch, padding]).reshape(-1, columns, *image_shape)
    return np.vstack([np.hstack(row) for row in rows])


def to_clips(audios: Arrays) -> dict[str, np.ndarray]:
    """Returns single clips, shaped TC and limited to between -1 and 1. Those of a batch are named `name/0` and on."""
    clips = {}
    for name, audio in audios.items():
        batch = _to_audio_batch(name, audio)
        if len(batch) == 1:
            clips[name] = batch[0]
        else:
            clips.update({f"{name}/{index}": clip for index, clip in enumerate(batch)})
    return clips


def _to_audio_batch(name: str, audio: ArrayLike) -> np.ndarray:
    given = np.asarray(audio, np.float32)
    batch = np.nan_to_num(given).clip(-1, 1)
    if batch.ndim == 1:
        batch = batch[:, np.newaxis]
    if batch.ndim == 2:
        batch = batch[np.newaxis]
    if batch.ndim != 3 or batch.shape[-1] > 2 or batch.size == 0:
        raise ValueError(f"The audio {name!r} must be NTC with 1 or 2 channels; its shape is {given.shape}.")
    return batch


def finite_values(arrays: Arrays) -> dict[str, np.ndarray]:
    """Returns the values that a histogram can show. An array that has none is left out."""
    finite = {}
    for name, array in arrays.items():
        values = np.asarray(array, np.float64).ravel()
        is_finite = np.isfinite(values)
        if not is_finite.all():
            logging.log_first_n(logging.WARNING, "The histogram %r leaves out values that are not finite.", 3, name)
        if is_finite.any():
            finite[name] = values[is_finite]
    return finite


def bucket_count(name: str, num_buckets: BucketCounts | None) -> int:
    return (num_buckets or {}).get(name, _DEFAULT_BUCKETS)
