"""What a launch was given, as far as a resume can compare it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax
import jax
import optax

from jaxloop._util import _tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """Checkpoints hold these fields under their names.

    Attributes:
        platform: The libraries and the devices. Where they differ, so may the last bits of any result.
        step: The train step's `settings`: lists of words, by what they describe.
        frozen: The checksum of the paths of the frozen weights, and that of the values which the script gave them.
    """

    platform: Mapping[str, str]
    step: Mapping[str, list[str]]
    frozen: list[int] | None = None

    @classmethod
    def of_this_launch(cls, step: Mapping[str, list[str]], frozen: list[int] | None) -> Self:
        versions = {library.__name__: library.__version__ for library in (jax, flax, optax)}
        devices = f"{jax.device_count()} x {jax.devices()[0].device_kind} in {jax.process_count()} process(es)"
        return cls(platform={**versions, "the devices": devices}, step=step, frozen=frozen)

    @classmethod
    def in_manifest(cls, manifest: Any) -> Self | None:
        saved = manifest.run.get("setup") if manifest and isinstance(manifest.run, dict) else None
        return cls(**saved) if saved else None

    def changes_since(self, old: "Setup") -> list[str]:
        """Returns a phrase for each."""
        changes = []
        for name, value in self.platform.items():
            if old.platform.get(name, value) != value:
                changes.append(f"{name} from {old.platform[name]} to {value}")
        for name, parts in self.step.items():
            old_parts = old.step.get(name, parts)
            is_other_optax = name.endswith("optimizer") and old.platform["optax"] != self.platform["optax"]
            if old_parts != parts and not is_other_optax:  # Another release may name the same things otherwise.
                changes.append(f"{name} from {_without(old_parts, parts)} to {_without(parts, old_parts)}")
        return changes

    def has_other_frozen_weights(self, old: "Setup") -> bool:
        """On another platform, a key may give other bits, so a difference there proves nothing."""
        if self.frozen is None or old.frozen is None or self.platform != old.platform:
            return False
        return self.frozen[0] == old.frozen[0] and self.frozen[1] != old.frozen[1]


def _without(parts: list[str], others: list[str]) -> str:
    return _tree.some([part for part in parts if part not in others] or parts, 4, ", ")
