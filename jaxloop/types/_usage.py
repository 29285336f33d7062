"""Where a run's time went."""

import dataclasses

from jaxloop._util import _text

PURPOSES = {
    "steps": "steps",
    "input": "waiting for input",
    "compile": "compiling",
    "eval": "evaluation",
    "action": "actions",
    "save": "saving and restoring",
}
_ADVICE = {
    "input": "Make the loader faster, or give it more workers.",
    "compile": "Use fewer shapes, or `debug.use_compilation_cache`.",
    "eval": "Evaluate less often, or on less data.",
    "action": "Give them a longer interval.",
    "save": "Save less often.",
}
# Less than this for a batch is the cost of handling it, however fast the loader is.
_SECONDS_PER_BATCH = 100e-6


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one process has done in a run so far. Print it for a summary; add two for that of both.

    Attributes:
        seconds: By purpose, adding up to the wall time: "steps", "input", "compile", "eval", "action" and "save".
            Reading data counts as input only while the device has nothing to do.
        steps: The training steps.
        examples: The examples in those.
        flops: Their floating-point operations, as `stats.flop` counts them; 0 if unknown.
        peak_flops: The most FLOP/s of all the devices together, if the train loop was told.
    """

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(PURPOSES, 0.0))
    steps: int = 0
    examples: int = 0
    flops: float = 0
    peak_flops: float | None = None

    @property
    def wall_seconds(self) -> float:
        """The whole time."""
        return sum(self.seconds.values())

    @property
    def flops_per_sec(self) -> float:
        """FLOP/s over the time of the steps and of the wait for input."""
        return self.flops / max(self.seconds["steps"] + self.seconds["input"], 1e-9)

    @property
    def utilization(self) -> float | None:
        """`flops_per_sec` as a fraction of `peak_flops`."""
        return self.flops_per_sec / self.peak_flops if self.peak_flops else None

    @property
    def verdict(self) -> str | None:
        """Names what took 30% or more of the time, besides the steps, unless that was a moment in all."""
        floors = {**dict.fromkeys(_ADVICE, 5.0), "input": max(0.1, self.steps * _SECONDS_PER_BATCH), "compile": 30.0}
        due = [name for name, floor in floors.items() if self.seconds[name] >= max(floor, 0.3 * self.wall_seconds)]
        if not due:
            return None
        worst = max(due, key=self.seconds.__getitem__)
        return f"{self.seconds[worst] / self.wall_seconds:.0%} of the time went to {PURPOSES[worst]}. {_ADVICE[worst]}"

    def __add__(self, other: "Usage") -> "Usage":
        seconds = {name: self.seconds[name] + other.seconds[name] for name in PURPOSES}
        sums = (getattr(self, name) + getattr(other, name) for name in ("steps", "examples", "flops"))
        return dataclasses.replace(Usage(seconds, *sums), peak_flops=other.peak_flops or self.peak_flops)

    def __str__(self) -> str:
        head = f"{self.steps:,} steps and {self.examples:,} examples in {_text.duration(self.wall_seconds)}"
        if self.flops:
            head += f"; {_text.scaled(self.flops_per_sec)}FLOP/s"
            head += "" if self.utilization is None else f", {self.utilization:.1%} of the peak"
        names = {name: name if name == "input" else title.split()[0] for name, title in PURPOSES.items()}
        shares = ", ".join(f"{names[name]} {x / (self.wall_seconds or 1):.0%}" for name, x in self.seconds.items())
        return "\n".join(filter(None, [f"{head}.", f"Time: {shares}.", self.verdict]))
