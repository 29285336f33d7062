"""How a snapshot is written under `run` in a checkpoint's manifest. The keys here are stored, so they never change."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxloop._util import _json
from jaxloop.checkpoint import Restored
from jaxloop.data import Position
from jaxloop.schedule import Clock
from jaxloop.types import Snapshot

_NO_PROGRESS: dict[str, Any] = {"loops": {}, "stop": None, "outputs": None, "unfinished": None, "uncommitted": False}


def encode_position(position: Position | None) -> Any:
    """Returns a JSON value, which the processes can exchange."""
    return None if position is None else _json.encode(position.to_dict(), "the dataset's state")


def encode(snapshot: Snapshot, positions: list[Any]) -> dict[str, Any]:
    """Returns all but the state. `positions` holds the encoded position of each process."""
    if snapshot.position is not None and snapshot.position.processes is not None:
        # Nothing was read since the restore, so the position is still that of the earlier job.
        positions = positions[:1] * snapshot.position.processes
    components = {name: _json.encode(saved, f"components[{name!r}]") for name, saved in snapshot.components.items()}
    return {
        **_NO_PROGRESS,
        **(snapshot.progress or {}),
        "clock": snapshot.clock.to_dict(),
        "data": positions,
        "components": components,
    }


def decode(restored: Restored) -> Snapshot:
    """Undoes `encode`. A checkpoint of a bare state gives only that state and its step."""
    run = restored.manifest.run if restored.manifest else None
    if not run or "clock" not in run:
        return Snapshot(restored.state, Clock(steps=restored.step))
    return Snapshot(
        state=restored.state,
        clock=Clock.from_dict(run["clock"]),
        position=_own_position(run["data"]),
        components=_components(run),
        progress={key: run.get(key, default) for key, default in _NO_PROGRESS.items()},
    )


def _own_position(positions: list[Any]) -> Position | None:
    if positions[0] is None:
        return None
    if len(positions) == jax.process_count():
        return Position.from_dict(_json.decode(positions[jax.process_index()]))
    return Position.from_dict(_json.decode(positions[0]), processes=len(positions))


def _components(run: Mapping[str, Any]) -> dict[str, Any]:
    if "components" in run:
        return {name: _json.decode(saved) for name, saved in run["components"].items()}
    # Without that key, the schedule of each evaluation is in its loop's entry.
    return {name: entry["turn"] for name, entry in run["loops"].items() if "turn" in entry}
