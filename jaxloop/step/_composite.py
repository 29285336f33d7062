"""What the steps that are made of other steps share."""

from jaxloop._adapt import _overrides
from jaxloop.step._base import BaseStep
from jaxloop.step._step import Step


def check_part(holder: str, subject: str, step: object) -> None:
    """Refuses a step that cannot run inside another one's trace."""
    if not isinstance(step, Step):
        raise TypeError(
            f"{subject} is a {type(step).__name__}, but a `{holder}` takes `Step`s. For an update of your own, "
            "subclass `Step` and override `run`."
        )
    program = step.program()
    if _overrides.overrides(step, BaseStep, "__call__", "begin", "end") or program.jit_options:
        raise ValueError(f"{subject} cannot run inside a `{holder}`: {program.unfused_reason}.")
    if program.begin_actions.actions or program.end_actions.actions:
        raise ValueError(f"{subject} has actions, which would never be called. Give them to the `{holder}`.")
