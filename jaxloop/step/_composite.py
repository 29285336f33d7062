"""What the steps that are made of other steps share."""

from jaxloop.step._program import StepProgram


def check_part(holder: str, subject: str, program: StepProgram) -> None:
    """Refuses a step that cannot run inside another one's trace."""
    if program.has_host_hooks or program.jit_options:
        raise ValueError(f"{subject} cannot run inside a `{holder}`: {program.unfused_reason}.")
    if program.begin_actions.actions or program.end_actions.actions:
        raise ValueError(f"{subject} has actions, which would never be called. Give them to the `{holder}`.")
