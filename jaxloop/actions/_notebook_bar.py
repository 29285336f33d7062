"""Draws a progress bar in a notebook. This module is imported only there."""

import html

from IPython import display


class NotebookBar:
    """A bar with a status beside it and lines of text below it, all in one output that is replaced."""

    def __init__(self) -> None:
        self._handle = display.display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, fraction: float | None, status: str, lines: list[str]) -> None:
        """Redraws everything. Without a `fraction`, the bar pulses."""
        text = "\n".join([status, *lines]).strip()
        value = "" if fraction is None else f' value="{fraction:.4f}"'
        markup = f'<progress{value} style="width: 24em"></progress><pre>{html.escape(text)}</pre>'
        self._handle.update({"text/plain": text, "text/html": markup}, raw=True)

    def close(self) -> None:
        pass
