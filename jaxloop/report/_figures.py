"""Turns a matplotlib figure into the bytes of an image file."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def allowing_missing_glyphs() -> Iterator[None]:
    """A character that the font lacks is drawn as a box, which is warning enough."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(figure: "Figure", file_format: str = "png") -> bytes:
    with allowing_missing_glyphs(), io.BytesIO() as file:
        figure.savefig(file, format=file_format, dpi=130)
        return file.getvalue()
