import io
import itertools
import re

import numpy as np
import pytest

import jaxloop as jl
from jaxloop.actions import _progress
from tests import parts

# With the real time replaced, a busy machine cannot add a verdict to what is printed.
pytestmark = pytest.mark.usefixtures("stopwatch")


class Terminal(io.StringIO):
    def isatty(self):
        return True


class TimeFromSteps(jl.Action):
    """Stands in for the `time` module, on a machine that does exactly 100 steps a second."""

    seconds = 0.0

    def monotonic(self):
        return self.seconds

    def on_progress(self, clock):
        self.seconds = clock.steps / 100

    def __call__(self, state, outputs):
        pass


def train(file, monkeypatch, loop_steps, name="train"):
    time = TimeFromSteps()
    monkeypatch.setattr(_progress, "time", time)
    loop = jl.TrainLoop(parts.adder(), end_actions=[time, jl.ProgressAction(file)], name=name)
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
