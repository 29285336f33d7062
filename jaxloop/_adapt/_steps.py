"""What a user's subclass of a step overrides."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class StepOverrides:
    """For each of a step's methods, whether a subclass, or the instance itself, replaces it."""

    run: bool
    call: bool
    begin: bool
    end: bool
    preprocess_batch: bool
    count_examples: bool

    @classmethod
    def of(cls, step: Any, base: Any, built_in_run: object) -> Self:
        """Looks at a step.

        Args:
            step: The step.
            base: The class whose hooks do nothing.
            built_in_run: The function that is the step's `run` unless that is the user's; None if there is none.
        """
        return cls(
            run=built_in_run is None or _differs(step.run, built_in_run),
            call=_differs(step.__call__, base.__call__),
            begin=_differs(step.begin, base.begin),
            end=_differs(step.end, base.end),
            preprocess_batch=_differs(step.preprocess_batch, base.preprocess_batch),
            count_examples=_differs(step.count_examples, base.count_examples),
        )

    @property
    def has_host_hooks(self) -> bool:
        """Whether the user's code on the host sees the state around each step."""
        return self.call or self.begin or self.end


def _differs(method: object, function: object) -> bool:
    return getattr(method, "__func__", None) is not function
