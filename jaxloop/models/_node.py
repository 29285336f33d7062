"""The weights of one `jaxloop.nn` module, as a run finds or makes them."""

from typing import NamedTuple

import jax

from jaxloop.models._params import Params
from jaxloop.types import PyTree


class Slot(NamedTuple):
    """Identifies a weight or a submodule within a module.

    Attributes:
        name: The name of the weight or of the submodule's function.
        number: How many calls of that name came before.
    """

    name: str
    number: int


_NO_SLOT = Slot("", 0)


class Node:
    """The weights of one module during a run.

    Attributes:
        source: The weights that the run was given for this module. None while they are being made.
        parent: The node of the module that called this one first.
        slot: This node's slot in `parent`.
        children: The weights and the nodes of the submodules that have been used so far.
        written: Entries that were made or replaced outside the slots: a Flax layer's, or a wrapper's.
    """

    def __init__(self, source: PyTree, parent: "Node | None" = None, slot: Slot = _NO_SLOT) -> None:
        self.source = source
        self.parent = parent
        self.slot = slot
        self.children: dict[Slot, Node | jax.Array] = {}
        self.written: dict[str, PyTree] = {}

    def name_of(self, slot: Slot) -> str:
        """Returns the key of a slot: "dense" if it is the only one of its name, else "dense0", "dense1" and so on."""
        if slot.number > 0 or self._is_repeated(slot.name):
            return f"{slot.name}{slot.number}"
        return slot.name

    def path(self) -> list[str]:
        """Returns the keys that lead from the outermost module's weights to these."""
        if self.parent is None or self.parent.parent is None:
            return []
        return [*self.parent.path(), self.parent.name_of(self.slot)]

    def owns(self, slot: Slot) -> bool:
        """Whether a slot's weights are kept here. A shared module has a slot in each caller, and lives in the first."""
        child = self.children[slot]
        if not isinstance(child, Node):
            return True
        return child.parent is self and child.slot == slot

    def write(self, params: Params) -> None:
        self.written.update(params._entries)

    def params(self) -> Params:
        """Returns the weights as they are now."""
        entries = {}
        if self.source is not None:
            entries = {name: self.source[name] for name in self.source}
        for name, slot in self._slots_by_name().items():
            child = self.children[slot]
            if not self.owns(slot):
                entries.pop(name, None)
            elif not isinstance(child, Node):
                entries[name] = child
            else:
                child_params = child.params()
                # A submodule without weights must not add a key to the tree that was given.
                if self.source is None or name in entries or jax.tree.leaves(child_params):
                    entries[name] = child_params
        return Params({**entries, **self.written})

    def params_with_shared(self, seen: set["Node"]) -> Params:
        """Like `params`, but with the weights that this module shares with others too, each once."""
        seen.add(self)
        entries = dict(self.params()._entries)
        for slot, child in self.children.items():
            if isinstance(child, Node):
                entries[self.name_of(slot)] = Params({}) if child in seen else child.params_with_shared(seen)
        return Params(entries)

    def _is_repeated(self, name: str) -> bool:
        if self.source is None:
            return Slot(name, 1) in self.children
        return f"{name}0" in self.source

    def _slots_by_name(self) -> dict[str, Slot]:
        slots = {self.name_of(slot): slot for slot in self.children}
        has_duplicates = len(slots) < len(self.children)
        # With both "w" and "w0", a later run would take "w0" for the first of several named "w".
        is_ambiguous = self.source is None and any(f"{name}0" in slots for name in slots)
        if has_duplicates or is_ambiguous:
            names = sorted({slot.name for slot in self.children})
            raise ValueError(f"The names {names} clash once numbered. Rename one.")
        return slots
