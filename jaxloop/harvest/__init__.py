"""Tag values inside a function, then collect or replace them from outside."""

from jaxloop.harvest._sow import sow, sow_grad
from jaxloop.harvest._transforms import call_and_reap, plant, reap

__all__ = ["call_and_reap", "plant", "reap", "sow", "sow_grad"]
