"""The parts that make a loop of your own into a run that can be saved, stopped and resumed."""

from jaxloop.run._checkpointer import Checkpointer
from jaxloop.run._context import RunContext
from jaxloop.run._group import MonitorGroup
from jaxloop.run._journal import Journal
from jaxloop.run._lifecycle import ActionLifecycle
from jaxloop.run._loops import LoopComponent, LoopProgress
from jaxloop.run._monitor import Monitor, Request
from jaxloop.run._ownership import Ownership
from jaxloop.run._signals import SignalHandler
from jaxloop.run._snapshot import Snapshot
from jaxloop.run._timer import Timer

__all__ = [
    "ActionLifecycle",
    "Checkpointer",
    "Journal",
    "LoopComponent",
    "LoopProgress",
    "Monitor",
    "MonitorGroup",
    "Ownership",
    "Request",
    "RunContext",
    "SignalHandler",
    "Snapshot",
    "Timer",
]
