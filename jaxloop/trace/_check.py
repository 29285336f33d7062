"""Compares the steps that a resume makes again with the trace of the attempt before it."""

from collections.abc import Callable, Sequence

from absl import logging

from jaxloop import distributed
from jaxloop.trace._fingerprints import Fingerprints
from jaxloop.types import Finding, History

_MAKE_DATA_EXACT = (
    "That is fine for fresh random data. To make it exact, make it a class that seeds by the epoch in a "
    "`set_epoch(n)`, or that has `get_state` and `set_state`"
)


class ResumeCheck:
    """Comes to a verdict on one resume, and says what is worth saying, once.

    Args:
        expected: The fingerprints of the steps that had been made after the checkpoint.
        changes: What is known to have changed since then.
        findings: The data's, which may grow.
        repeats: Whether the devices give the same bits for the same step.
        has_trace: Whether the run had a trace at all.
        read_history: Returns the run's history, with this attempt.
    """

    def __init__(
        self,
        expected: Fingerprints,
        changes: Sequence[str],
        findings: Sequence[Finding],
        *,
        repeats: bool,
        has_trace: bool,
        read_history: Callable[[], History],
    ) -> None:
        self._expected = expected
        self._changes = changes
        self._findings = findings
        self._repeats = repeats
        self._has_trace = has_trace
        self._read_history = read_history
        self._num_compared = 0
        self._is_rounded = False
        self._difference: Finding | None = None
        self._last_step = expected.step[-1] if len(expected.step) else 0

    def see(self, steps: Fingerprints) -> None:
        if steps.step[0] > self._last_step or self._difference is not None:
            return
        expected = self._expected.between(steps.step[0] - 1, steps.step[-1])
        differences = steps.first_differences(expected)
        if not differences:
            self._num_compared += len(expected.step)
            return
        step = min(differences.values())
        if differences.get("data") == step:
            self._difference = self._of_other_batch(step)
        elif self._repeats or self._changes or not self._is_same_launch():
            self._difference = self._of_other_outputs(step)
        elif "data" in differences:
            self._difference = self._of_other_batch(differences["data"])
        else:  # The batches can still be compared.
            self._num_compared += len(expected.step)
            self._is_rounded = True

    def verdict(self) -> Finding:
        known = [*self._findings, *filter(None, [self._difference])]
        changes = [*self._changes, *(finding.reason for finding in self._findings if finding.status == "changed")]
        if changes:
            return Finding("changed", "; ".join(changes))
        if known:
            return known[0]
        if self._is_rounded:
            reason = f"the batches of {self._num_compared:,} step(s) were the same, but this device does not repeat"
            return Finding("unverified", f"{reason} its results without `deterministic=True`")
        if self._num_compared:
            return Finding("verified", f"{self._num_compared:,} step(s) were made again, with the same results")
        return Finding("unverified", "no step was made again" if self._has_trace else "the run had no trace")

    def _of_other_batch(self, step: int) -> Finding:
        reason = f"the batch of step {step} is not what it was before the restart"
        if self._changes or self._findings:
            return Finding("unverified", reason)  # They have been said, and explain it.
        if not self._is_same_launch():
            _say(f"The script or its command has changed, and {reason}.")
        else:
            _say(f"This resume is not exact: {reason}. {_MAKE_DATA_EXACT}.")
        return Finding("unverified", reason)

    def _of_other_outputs(self, step: int) -> Finding:
        reason = f"step {step} gives other results on the same batch than before the restart"
        if self._changes or self._findings:
            return Finding("changed", reason)
        if not self._is_same_launch():
            _say(f"The script or its command has changed, and {reason}.")
            return Finding("changed", f"the script or its command has changed, and {reason}")
        _say(
            f"This resume is not exact: {reason}. The likely causes are a key made from the time, or an action or a "
            "hook that keeps something without `get_state`. `testing.check_resume` reproduces such a fault."
        )
        return Finding("changed", reason)

    def _is_same_launch(self) -> bool:
        *_, before, now = [None, *self._read_history().attempts]
        if before is None or now is None:
            return True
        has_same_step = not now.programs or not before.programs or not set(now.programs).isdisjoint(before.programs)
        return has_same_step and before.setup == now.setup


def _say(message: str) -> None:
    if distributed.is_main():
        logging.warning("%s", message)
