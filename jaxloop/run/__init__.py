"""The parts that make a loop of your own into a run that can be saved, stopped and resumed."""

from jaxloop.run._checkpointer import Checkpointer
from jaxloop.run._context import RunContext
from jaxloop.run._monitor import Monitor, MonitorHooks, RunView
from jaxloop.run._signals import SignalHandler
from jaxloop.types import Request, Snapshot

__all__ = ["Checkpointer", "Monitor", "MonitorHooks", "Request", "RunContext", "RunView", "SignalHandler", "Snapshot"]
