"""Turns a matplotlib figure into the bytes of an image file."""

import io
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render(figure: "Figure", file_format: str = "png") -> bytes:
    with warnings.catch_warnings(), io.BytesIO() as file:
        # A character that the font lacks is drawn as a box, which is warning enough.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=file_format, dpi=130)
        return file.getvalue()
