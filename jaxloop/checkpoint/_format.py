"""The manifest: the record that jaxloop keeps beside a state.

The fields of `StoredLeaf` and `Manifest` are the keys of the stored JSON, so their names must not change.
"""

import collections
import dataclasses
import json
import math
import zlib

import jax.numpy as jnp

from jaxloop._util import _arrays, _json, _tree
from jaxloop._util._json import Json
from jaxloop._util._tree import Leaf
from jaxloop.errors import CheckpointError
from jaxloop.types import PyTree

FORMAT = 1
# A checkpoint has the lowest version that can hold it.
FORMAT_WITHOUT_FROZEN = 2
FORMAT_WITH_NOTES = 3

MILESTONE = "milestone"
MANUAL = "manual"
RESCUE = "rescue"
COMPLETED = "completed"

WIDER_DTYPES = {"int1": "int8", "uint1": "uint8", "uint2": "uint8", "uint4": "uint8", "float8_e4m3": "float16"}
"""What is stored, and has the checksum, in place of a dtype that Orbax cannot write."""


@dataclasses.dataclass(kw_only=True)
class StoredLeaf:
    """Describes one leaf of a stored state. `str()` gives, say, `float32[32, 64]`.

    Attributes:
        path: Its name for users, such as "params/Dense_0/kernel".
        keys: Where Orbax keeps it; None for an empty array, a string, or a frozen weight that was left out.
        kind: "jax", "numpy", "python" for a number, or "text".
        shape: Its shape.
        dtype: The name of its dtype.
        checksum: None for an empty array or a string, or if jaxloop did not write it.
        text: The value, if it is a string.
    """

    path: str
    keys: list[str] | None
    kind: str
    shape: list[int]
    dtype: str
    checksum: int | None = None
    text: str | None = None

    @property
    def is_key(self) -> bool:
        """Whether it is a typed random key."""
        return self.dtype.startswith("key")

    @property
    def is_left_out(self) -> bool:
        """Whether only its checksum is stored, so that the state which is restored into must hold it."""
        return self.keys is None and self.checksum is not None

    @property
    def nbytes(self) -> int:
        """The size of the array in bytes; 0 for a string."""
        if self.kind == "text":
            return 0
        itemsize = _arrays.KEY_BYTES if self.is_key else jnp.dtype(self.dtype).itemsize
        return math.prod(self.shape) * itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """What jaxloop records beside a state. A `Store` writes it, and `Checkpoint.manifest` gives it back.

    Attributes:
        step: The step of the checkpoint.
        leaves: The path, shape, dtype and checksum of each leaf of the state.
        metrics: The scalar metrics at this step.
        best: The "metric" and the "mode" by which the run ranks its checkpoints, if it does.
        run: What a run needs besides the state in order to resume, as JSON values, and what it keeps. It is None
            for a state that was saved by hand.
        notes: By a leaf's path, a setting of the model without which its value means something else.
    """

    step: int
    leaves: list[StoredLeaf]
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    best: dict[str, str] | None = None
    run: Json = None
    notes: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def saved_as(self) -> str | None:
        """The key of this name in `run`: "milestone" and "manual" are never deleted; "rescue" was saved on an error."""
        return self.run.get("saved_as") if isinstance(self.run, dict) else MANUAL

    @property
    def kept(self) -> dict[str, int]:
        """The key of this name in `run`: the steps that actions have asked to keep, by reason."""
        return self.run.get("kept", {}) if isinstance(self.run, dict) else {}

    @property
    def forked_from(self) -> str | None:
        """The key of this name in `run`: the checkpoint that the run started from, if it had a `start_from`."""
        return self.run.get("forked_from") if isinstance(self.run, dict) else None


def to_json(manifest: Manifest) -> dict[str, Json]:
    body = {
        "format": FORMAT_WITHOUT_FROZEN if any(leaf.is_left_out for leaf in manifest.leaves) else FORMAT,
        "step": manifest.step,
        "leaves": [vars(leaf) for leaf in manifest.leaves],
        "metrics": _json.encode(manifest.metrics, "metrics"),
        "best": manifest.best,
        "run": manifest.run,
    }
    if manifest.notes:
        body.update(format=FORMAT_WITH_NOTES, notes=manifest.notes)
    return {**body, "crc32": _crc(body)}


def from_json(stored: dict[str, Json]) -> Manifest:
    body = dict(stored)
    crc = body.pop("crc32")
    if crc != _crc(body):
        raise ValueError("its manifest does not match its checksum")
    version = body.pop("format")
    if version not in (FORMAT, FORMAT_WITHOUT_FROZEN, FORMAT_WITH_NOTES):
        raise CheckpointError(
            f"The checkpoint of step {body.get('step')} has format {version}, but this jaxloop reads only "
            f"formats {FORMAT} to {FORMAT_WITH_NOTES}. Upgrade jaxloop."
        )
    body["leaves"] = [StoredLeaf(**leaf) for leaf in body["leaves"]]
    body["metrics"] = _json.decode(body["metrics"])
    return Manifest(**body)


def _crc(body: dict[str, Json]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def unique_paths(tree: PyTree) -> list[tuple[str, Leaf]]:
    """Returns the leaves with their paths. A path that repeats, as in `{"a/b": 0, "a": {"b": 0}}`, gets a number."""
    counts: collections.Counter[str] = collections.Counter()
    named = []
    for path, leaf in _tree.named_leaves(tree):
        counts[path] += 1
        suffix = f"#{counts[path]}" if counts[path] > 1 else ""
        named.append((path + suffix, leaf))
    return named


def top_field(path: str) -> str:
    """Returns the field of the state that a leaf is in, such as "params"."""
    return path.partition("/")[0]


def is_static(leaf: Leaf) -> bool:
    """Functions, such as an Equinox model's activations, are not stored. They come from the target."""
    return callable(leaf) and not _tree.is_array(leaf)
