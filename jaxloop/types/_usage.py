"""Where a run's time went."""

import dataclasses

from jaxloop._util import _text

# The keys are stored in usage.json.
PURPOSES = {
    "steps": "steps",
    "input": "waiting for input",
    "compile": "compiling",
    "eval": "evaluation",
    "action": "actions",
    "save": "saving and restoring",
}
_SHORT_LABELS = {**PURPOSES, "input": "input", "save": "saving"}
_ADVICE = {
    "input": "Make the loader faster, or give it more workers.",
    "compile": "Use fewer shapes, or `debug.use_compilation_cache`.",
    "eval": "Evaluate less often, or on less data.",
    "action": "Give them a longer interval.",
    "save": "Save less often.",
}
_MIN_FRACTION_FOR_ADVICE = 0.3
# Handling a batch takes about this long, however fast the loader is.
_OVERHEAD_SECONDS_PER_BATCH = 100e-6


@dataclasses.dataclass(frozen=True)
class Usage:
    """The time that one process has spent in a run so far, and the work that it has done.

    Print it for a summary. Add two to get their total.

    Args:
        seconds: The time by purpose: "steps", "input", "compile", "eval", "action" and "save". The parts add up to
            the wall time. Reading data counts as input only while the device is idle.
        steps: The number of training steps.
        examples: The number of examples in those steps.
        flops: Their floating-point operations, as `stats.flop` counts them; 0 if unknown.
        peak_flops: The peak FLOP/s of all devices together, if they are known or the train loop was given it.
            None also if `flops` lacks some of the steps' work.
        tokens: The number of tokens in those steps, if the step counts them.
        recomputed_flops: The part of `flops` that `jax.checkpoint` repeats.

    Example:
        >>> from jaxloop.types import Usage
        >>> seconds = {**Usage().seconds, "steps": 4.0, "input": 6.0}
        >>> print(Usage(seconds, steps=200, examples=1600))
        200 steps and 1,600 examples in 10.0 s.
        Time: steps 40%, input 60%, compiling 0%, evaluation 0%, actions 0%, saving 0%.
        60% of the time went to waiting for input. Make the loader faster, or give it more workers.
    """

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(PURPOSES, 0.0))
    steps: int = 0
    examples: int = 0
    flops: float = 0
    peak_flops: float | None = None
    tokens: int = 0
    recomputed_flops: float = 0

    @property
    def wall_seconds(self) -> float:
        """The total time."""
        return sum(self.seconds.values())

    @property
    def flops_per_sec(self) -> float:
        """FLOP/s, over the time spent on steps and on waiting for input."""
        training_seconds = self.seconds["steps"] + self.seconds["input"]
        return self.flops / max(training_seconds, 1e-9)

    @property
    def utilization(self) -> float | None:
        """`flops_per_sec` as a fraction of `peak_flops`; None if the peak is unknown."""
        if not self.peak_flops:
            return None
        return self.flops_per_sec / self.peak_flops

    @property
    def mfu(self) -> float | None:
        """The model FLOPs utilisation: `utilization` without recomputation."""
        if self.utilization is None or not self.flops:
            return None
        return self.utilization * (1 - self.recomputed_flops / self.flops)

    @property
    def verdict(self) -> str | None:
        """Advice on the largest overhead, if that took 30% or more of the time and is long enough to matter."""
        overheads = [purpose for purpose in _ADVICE if self._deserves_advice(purpose)]
        if not overheads:
            return None
        worst = max(overheads, key=lambda purpose: self.seconds[purpose])
        return f"{self._fraction(worst):.0%} of the time went to {self.describe(worst)}. {_ADVICE[worst]}"

    @staticmethod
    def describe(purpose: str) -> str:
        """Returns a label for people to read, such as "waiting for input".

        Args:
            purpose: A key of `seconds`, such as "input".
        """
        return PURPOSES[purpose]

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            seconds={purpose: self.seconds[purpose] + other.seconds[purpose] for purpose in PURPOSES},
            steps=self.steps + other.steps,
            examples=self.examples + other.examples,
            flops=self.flops + other.flops,
            peak_flops=other.peak_flops or self.peak_flops,
            tokens=self.tokens + other.tokens,
            recomputed_flops=self.recomputed_flops + other.recomputed_flops,
        )

    def __str__(self) -> str:
        amount = f"{self.tokens:,} tokens" if self.tokens else f"{self.examples:,} examples"
        work = f"{self.steps:,} steps and {amount} in {_text.duration(self.wall_seconds)}"
        if self.flops:
            work += f"; {_text.scaled(self.flops_per_sec)}FLOP/s"
            if self.utilization is not None:
                work += f", {self.utilization:.1%} of the peak"
            if self.mfu is not None and self.recomputed_flops:
                work += f", or an MFU of {self.mfu:.1%} without recomputation"
        fractions = ", ".join(f"{_SHORT_LABELS[purpose]} {self._fraction(purpose):.0%}" for purpose in self.seconds)
        lines = [f"{work}.", f"Time: {fractions}."]
        if self.verdict:
            lines.append(self.verdict)
        return "\n".join(lines)

    def _fraction(self, purpose: str) -> float:
        return self.seconds[purpose] / (self.wall_seconds or 1)

    def _deserves_advice(self, purpose: str) -> bool:
        if purpose == "input":
            min_seconds = max(0.1, self.steps * _OVERHEAD_SECONDS_PER_BATCH)
        elif purpose == "compile":
            min_seconds = 30.0
        else:
            min_seconds = 5.0
        return self.seconds[purpose] >= max(min_seconds, _MIN_FRACTION_FOR_ADVICE * self.wall_seconds)
