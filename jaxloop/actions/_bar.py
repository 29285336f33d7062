"""Draws a progress bar with rich. This module is imported only when there is a terminal."""

import sys
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_STATUS_COLUMNS = 66


class Bar:
    """A bar with a status beside it and lines of text below it, all redrawn in place."""

    def __init__(self, console: Console) -> None:
        # Prints appear above the bar, unless standard output goes somewhere other than the screen.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()
        console.show_cursor(True)  # A process that is killed could not bring a hidden cursor back.

    @classmethod
    def open(cls, file: TextIO) -> "Bar | None":
        """Returns a bar on `file`, or None if that terminal cannot redraw."""
        console = Console(file=file)
        if not console.is_interactive:
            return None
        return cls(console)

    def draw(self, fraction: float | None, status: str, lines: list[str]) -> None:
        """Redraws everything. Without a `fraction`, the bar pulses."""
        free_columns = self._live.console.width - _STATUS_COLUMNS
        width = max(8, min(30, free_columns))
        if fraction is None:
            bar = ProgressBar(total=None, width=width)
        else:
            bar = ProgressBar(total=1, completed=fraction, width=width)
        row = Table.grid(padding=(0, 2))
        row.add_row(bar, Text(status))
        texts = [Text(line, style="cyan") for line in lines]
        self._live.update(Group(row, *texts), refresh=True)

    def close(self) -> None:
        self._live.stop()
