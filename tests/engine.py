"""Ways to set what the engine would otherwise learn from sizes and from the machine's timing."""

import functools

from jaxloop._engine import CompiledExecutor, _executor, _pace
from jaxloop.loop import _loop


def tune(monkeypatch, **changes):
    """Changes the `Tuning` of the loops that are made from now on."""
    monkeypatch.setattr(_loop, "Tuning", functools.partial(_loop.Tuning, **changes))


def set_pace(monkeypatch, seconds):
    """Has loops see a quick loader, and a busy device whose steps take this long."""
    tune(monkeypatch, chunk_seconds=1e6)
    monkeypatch.setattr(_executor.Call, "is_done", lambda self: False)
    monkeypatch.setattr(_pace.Pace, "note", lambda self, *_: setattr(self, "seconds", seconds))


def count_calls(monkeypatch):
    """Returns a list to which each call of a compiled step adds its number of steps."""
    calls = []
    call = CompiledExecutor._call

    def counted(self, state, steps, *arguments, **options):
        calls.append(steps.length)
        return call(self, state, steps, *arguments, **options)

    monkeypatch.setattr(CompiledExecutor, "_call", counted)
    return calls


class Fixed(list):
    """Batches that may be read ahead of any action."""

    is_fixed = True
