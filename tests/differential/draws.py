"""Draws a run from a seed. Nothing here imports jaxloop."""

import dataclasses
import random

from tests.differential import zoo

# A value that is listed more often is drawn more often. The costly ones are rare.
FEATURES = {
    "model": list(zoo.MODELS),
    "microbatches": [1] * 12 + [2, 2, 2, 5],
    "mask": [None, None, "ratio", "Mean"],
    "sweep": [False] * 4 + [True],
    "skip": [False] * 3 + [True],
    "precision": [None] * 9 + ["bfloat16", "float16"],
    "lora": [False] * 4 + [True],
    "frozen": [False] * 3 + [True],
    "l2": [False] * 3 + [True],
    "ema": [None, None, "constant", "schedule"],
    "partitioner": ["one device"] * 6 + ["data", "fsdp", "model", "explicit data", "explicit fsdp"],
    "steps_per_call": ["auto", "auto", 1, 2],
    "interruption": [None, None, "limit", "signal", "error"],
    "mix": [None] * 6 + ["fixed", "scheduled", "adaptive"],
    "ramp": [False] * 7 + [True],
    "gradient_fn": [False] * 6 + [True],
    "private": [False] * 6 + [True],
    "rollouts": [False] * 4 + [True],
    "prefetch": [False] * 3 + [True],
}
# Pairs of features that jaxloop refuses by design, with what it must say.
REFUSED = {
    (("sweep", True), ("partitioner", "fsdp")): "splits its members, not their weights",
    (("sweep", True), ("partitioner", "explicit fsdp")): "splits its members, not their weights",
    (("sweep", True), ("partitioner", "model")): "splits its members, not their weights",
    (("gradient_fn", True), ("model", "linen fp8")): "FP8 layers update their scales by the gradient",
    **{
        (("private", True), ("model", name)): "BatchNorm mixes the examples"
        for name, model in zoo.MODELS.items()
        if model.has_batch_norm
    },
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Draw:
    """A run. With `rollouts`, a loop is the steps on one rollout. The `interruption` comes at step `cut`."""

    model: str
    optimizer: str
    loader: str
    steps: int
    loop_steps: int
    cut: int
    microbatches: int = 1
    mask: str | None = None
    sweep: bool = False
    skip: bool = False
    precision: str | None = None
    lora: bool = False
    frozen: bool = False
    l2: bool = False
    ema: str | None = None
    partitioner: str = "one device"
    steps_per_call: int | str = "auto"
    interruption: str | None = None
    mix: str | None = None
    ramp: bool = False
    gradient_fn: bool = False
    private: bool = False
    rollouts: bool = False
    prefetch: bool = False
    batch_size: int = 12
    log_interval: int = 1
    donate: bool | str = "auto"
    from_function: bool = False

    @classmethod
    def of(cls, seed, loaders):
        """Mixes and ramps are made of the loader "arrays", so they are drawn only if `loaders` has it."""
        generator = random.Random(seed)
        draw = cls._drawn(generator.choice, loaders)
        if draw.refusals():  # These compare no numbers, so let them be rare.
            return generator.choice(
                [draw, cls._drawn(generator.choice, loaders), cls._drawn(generator.choice, loaders)]
            )
        return draw

    @classmethod
    def _drawn(cls, choose, loaders):
        features = {name: choose(values) for name, values in FEATURES.items()}
        if "arrays" not in loaders:
            features.update(mix=None, ramp=False)
        model = zoo.MODELS[features["model"]]
        is_linear = features["precision"] or model.is_narrow or model.is_complex
        optimizer = choose(list(zoo.LINEAR_OPTIMIZERS if is_linear else zoo.OPTIMIZERS))

        steps = choose(range(4, 20))
        loop_steps = choose([1, 3, 4, 7, 50])
        cut = choose(range(1, steps))
        if features["rollouts"]:
            loop_steps = choose([2, 3])
            steps = loop_steps * choose(range(3, 7))
            stride = loop_steps if features["interruption"] == "limit" else 1
            cut = choose(range(stride, steps - loop_steps + 1, stride))  # A signal may wait for the next commit.

        batch_size = choose([8] + [12] * 5)
        if model.has_batch_norm and features["microbatches"] > 1:  # Over two rows, it would magnify rounding errors.
            batch_size = {2: 12, 5: 20}[features["microbatches"]]
            features["ramp"] &= features["microbatches"] == 2
        return cls(
            **features,
            optimizer="dpsgd" if features["private"] else optimizer,
            loader="arrays" if features["mix"] or features["ramp"] else choose(list(loaders)),
            steps=steps,
            loop_steps=loop_steps,
            cut=cut,
            batch_size=batch_size,
            log_interval=choose([1, 2, 3]),
            donate=choose(["auto", True, False]),
            from_function=choose([False, True]),
        )

    def features(self):
        return [(name, getattr(self, name)) for name in FEATURES]

    def refusals(self):
        """Returns what jaxloop may say when it refuses this run. If that is nothing, it must run."""
        return [message for pair, message in REFUSED.items() if set(pair) <= set(self.features())]
