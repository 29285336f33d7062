"""Images, sounds and histograms in the one form that every service takes."""

from typing import Any

import numpy as np
from absl import logging


def picture(name: str, images: Any) -> np.ndarray:
    """Returns one RGB or RGBA image of bytes; a batch becomes a grid. Floats are clipped to between 0 and 1."""
    given = np.asarray(images)
    array = given[None, ..., None] if given.ndim == 2 else given[None] if given.ndim == 3 else given
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise ValueError(f"The image {name!r} must be HWC or NHWC with 1, 3 or 4 channels; its shape is {given.shape}.")
    scaled = array if array.dtype.kind in "iu" else np.rint(np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255)
    array = np.clip(scaled, 0, 255).astype(np.uint8).repeat(3 if array.shape[-1] == 1 else 1, -1)
    columns = min(len(array), 8)
    array = np.concatenate([array, np.zeros((-len(array) % columns, *array.shape[1:]), np.uint8)])
    return np.vstack([np.hstack(row) for row in array.reshape(-1, columns, *array.shape[1:])])


def sounds(name: str, audio: Any) -> dict[str, np.ndarray]:
    """Returns each sound of a batch by a name of its own, shaped TC and clipped to between -1 and 1."""
    given = np.nan_to_num(np.asarray(audio, np.float32)).clip(-1, 1)
    array = given[None, :, None] if given.ndim == 1 else given[None] if given.ndim == 2 else given
    if array.ndim != 3 or array.shape[-1] > 2 or not array.size:
        raise ValueError(f"The audio {name!r} must be NTC with 1 or 2 channels; its shape is {given.shape}.")
    return {name if len(array) == 1 else f"{name}/{i}": sound for i, sound in enumerate(array)}


def finite(arrays: Any) -> dict[str, np.ndarray]:
    """Returns the values that a histogram can show."""
    found = {}
    for name, array in arrays.items():
        values = np.asarray(array, np.float64).ravel()
        if not (kept := np.isfinite(values)).all():
            logging.log_first_n(logging.WARNING, "The histogram %r leaves out values that are not finite.", 3, name)
        if kept.any():
            found[name] = values[kept]
    return found
