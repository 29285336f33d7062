"""Reads the code in the manual's pages, and what they say that it prints.

The Python blocks of a page make one script. A block whose first line is a file's name, such as `# predict.py`, begins
another. A `text` block right after a Python block is what that block prints; without one, it must print nothing.
"""

import dataclasses
import itertools
import math
import re

_BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.DOTALL)
_FILE_NAME = re.compile(r"# (\w+\.py)\n")
_TIME = re.compile(r"[\d.,]+(?: s\b|%| \w?FLOP/s)")
_FLOAT = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")


@dataclasses.dataclass(frozen=True)
class Block:
    code: str
    shown: str


def scripts(page):
    """Returns the blocks of each script, by the name of its file."""
    found, name = {}, "script.py"
    for code, shown in _BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := _FILE_NAME.match(code):
            name = named[1]
        found.setdefault(name, []).append(Block(code, shown))
    return found


def agrees(shown, printed):
    """Floats may differ by 2%, or by one in their last digit. Times do not count, and a last line `...` is any rest."""
    shown_lines, printed_lines = shown.splitlines(), printed.splitlines()
    if shown_lines[-1:] == ["..."]:
        shown_lines.pop()
        del printed_lines[len(shown_lines) :]
    return all(_line_agrees(*pair) for pair in itertools.zip_longest(shown_lines, printed_lines, fillvalue="(none)"))


def _line_agrees(shown, printed):
    ours, theirs = (_FLOAT.split(" ".join(_TIME.sub("(time)", line).split())) for line in (shown, printed))
    return ours[::2] == theirs[::2] and all(map(_float_agrees, ours[1::2], theirs[1::2]))


def _float_agrees(shown, printed):
    digits, _, exponent = shown.partition(".")[2].partition("e")
    last_digit = 10.0 ** (int(exponent or 0) - max(len(digits), 2))
    return math.isclose(float(shown), float(printed), rel_tol=0.02, abs_tol=1.5 * last_digit)
