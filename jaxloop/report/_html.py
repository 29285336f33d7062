"""Builds HTML in which all text is escaped."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Text that is HTML already, and so is not escaped again."""


def tag(name: str, *children: object) -> Markup:
    content = "".join(_escape(child) for child in children)
    return Markup(f"<{name}>{content}</{name}>")


def table(rows: Iterable[Iterable[object]], header: Sequence[object] = ()) -> Markup:
    lines = [_row("td", cells) for cells in rows]
    if header:
        lines.insert(0, _row("th", header))
    return tag("table", *lines)


def collapsed(title: str, content: Markup) -> Markup:
    """Returns a section that opens on a click."""
    return tag("details", tag("summary", title), content)


def _row(cell_tag: str, cells: Iterable[object]) -> Markup:
    return tag("tr", *(tag(cell_tag, cell) for cell in cells))


def _escape(child: object) -> str:
    if isinstance(child, Markup):
        return child
    return html.escape(str(child))
