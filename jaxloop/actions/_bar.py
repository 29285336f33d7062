"""Draws a progress bar with rich, which is imported only when there is a terminal."""

import sys
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class Bar:
    def __init__(self, console: Console) -> None:
        # Prints are routed above the bar, unless standard output goes somewhere else than the screen.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()
        console.show_cursor(True)  # A process that is killed could not bring it back.

    @classmethod
    def open(cls, file: TextIO) -> "Bar | None":
        """Returns None on a terminal that cannot redraw."""
        console = Console(file=file)
        return cls(console) if console.is_interactive else None

    def draw(self, fraction: float | None, status: str, lines: list[str]) -> None:
        row = Table.grid(padding=(0, 2))
        width = max(8, min(30, self._live.console.width - 66))
        row.add_row(ProgressBar(None if fraction is None else 1, fraction or 0, width), Text(status))
        self._live.update(Group(row, *(Text(line, style="cyan") for line in lines)), refresh=True)

    def close(self) -> None:
        self._live.stop()
