"""Decides what becomes of an earlier save of the step that is about to be saved."""

import dataclasses
import json

from absl import logging
from etils import epath

from jaxloop._storage import _files
from jaxloop.checkpoint import _format, _listing, _orbax
from jaxloop.checkpoint._folders import Folders
from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.errors import CheckpointError, DamagedCheckpointError


def make_room(folders: Folders, path: epath.Path, new: Manifest) -> Manifest | None:
    """Frees `path` and returns the manifest to write there; or returns None, if what is there stays."""
    if not _listing.is_step(path):
        folders.vacate(new.step)
        return new
    try:
        old = Checkpoint(path).manifest
    except DamagedCheckpointError:
        old = None
    is_same = old is not None and _contents(old) == _contents(new)
    if new.saved_as == _format.MANUAL and not is_same:
        raise CheckpointError(f"{path} already holds another state. Use another step or directory.")
    is_link = _files.is_link(path)
    if is_same and is_link:
        return None
    if old is None or is_link or (old.saved_as == _format.MANUAL and not is_same):
        new_path = folders.move_aside(new.step, "superseded")
        logging.warning("Step %d is saved anew. What was there was moved to %s.", new.step, new_path)
        return new
    if is_same:  # The metrics and the run may still be newer.
        content = json.dumps(_format.to_json(_updated(old, new)))
        _files.write(_orbax.manifest_file(path), content.encode())
        return None
    if new.saved_as == _format.RESCUE and old.saved_as != _format.RESCUE:
        return None  # A save on an error replaces no other kind.
    folders.hold_back(new.step)
    return _tagged(new, _format.MILESTONE) if old.saved_as == _format.MILESTONE else new


def _updated(old: Manifest, new: Manifest) -> Manifest:
    """Returns the manifest of a state that is saved again. It keeps its metrics, and its standing."""
    if new.saved_as == _format.MANUAL:
        return _tagged(old, _format.MANUAL)
    was_ranked = old.best is not None and old.best["metric"] in old.metrics
    # A restart saves the step of a rescue again, which makes that state no healthier, unless the run completes there.
    is_cleared = old.saved_as == _format.RESCUE and new.saved_as == _format.COMPLETED
    is_promoted = new.saved_as == _format.MILESTONE and old.saved_as != _format.MANUAL
    saved_as = new.saved_as if is_cleared or is_promoted else old.saved_as
    updated = dataclasses.replace(
        new, metrics={**old.metrics, **new.metrics}, best=old.best if was_ranked else new.best
    )
    return _tagged(updated, saved_as)


def _tagged(manifest: Manifest, saved_as: str | None) -> Manifest:
    if manifest.saved_as == saved_as:
        return manifest
    return dataclasses.replace(manifest, run={**(manifest.run or {}), "saved_as": saved_as})


def _contents(manifest: Manifest) -> list[_format.StoredLeaf]:
    """A value is the same whether JAX, NumPy or Python held it."""
    return [dataclasses.replace(leaf, kind="", keys=None) for leaf in manifest.leaves]
