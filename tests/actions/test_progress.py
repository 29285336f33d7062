import io
import itertools
import re
import time

import numpy as np

import jaxloop as jl
from tests import parts


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train(file, monkeypatch, loop_steps, name="train"):
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 10)
    loop = jl.TrainLoop(parts.adder(), end_actions=[jl.ProgressAction(file)], name=name)
    jl.OuterLoop(loop)(parts.counter(), itertools.repeat(np.ones(1)), 2000, loop_steps)
    return file.getvalue()


def test_the_bar_moves_within_a_loop_and_names_stay_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    text = train(Terminal(), monkeypatch, None, name="[red]a\x1b[2J")
    assert len(set(re.findall(r"step ([\d,]+)/2,000", text))) > 5
    assert all(piece in text for piece in ("━", "steps/s", "ends ", r"[red]a\x1b[2J/loss 1"))
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l")  # The cursor is back.


def test_a_log_file_gets_a_few_plain_lines(monkeypatch):
    lines = train(io.StringIO(), monkeypatch, 100).splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert 2 <= len(lines) < 10
    assert re.fullmatch(r"step 2,000/2,000 .* completed after .* train/loss 1", lines[-3])
    assert lines[-2].startswith("2,000 steps and 2,000 examples in ")
    assert lines[-1].startswith("Time: steps ")
