"""Opens one checkpoint, and reads it strictly."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from etils import epath

from jaxloop._state import _eval_weights, _states
from jaxloop._storage import _files, _paths
from jaxloop._util import _checks, _repr, _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint import (
    _checksum,
    _damage,
    _folders,
    _format,
    _leaves,
    _listing,
    _orbax,
    _packed,
    _retention,
    _staging,
)
from jaxloop.checkpoint._format import Manifest, StoredLeaf
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from jaxloop.types import State, TrainState

_VERIFY_GROUP_BYTES = 2**30
_GROUPS = 16
_LEAST_GROUP_BYTES = 16 * 2**20
_BIG_ARRAY_BYTES = 2**16
_COUNT = re.compile(r"(.*/)?opt_state/(.*/)?(count|gradient_step)")


class Checkpoint:
    """One saved step, opened for reading. Opening reads only its metadata.

    Files that are missing, malformed or unlike their checksums raise `DamagedCheckpointError`. If storage fails, the
    read is retried, and then raises a plain `CheckpointError`.

    Args:
        path: The directory of the step. `Checkpoint.find` looks one up.
        shared: All processes open and read it together, and damage that one of them finds is raised by all.

    Attributes:
        path: The directory of the step.
        manifest: What was saved beside the state; None if plain Orbax wrote it.
        leaves: For each path in the state, a description with `shape`, `dtype` and `nbytes`.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.save("inspected", {"w": np.ones((2, 3), np.float32)}, step=7)
        >>> latest = checkpoint.Checkpoint.find("inspected")
        >>> latest.manifest.step, str(latest.leaves["w"]), latest.leaves["w"].nbytes
        (7, 'float32[2, 3]', 24)
        >>> latest.verify()
    """

    def __init__(self, path: _paths.PathLike, shared: bool = False) -> None:
        self.path = _paths.resolve("path", path)
        self._shared = shared
        self.manifest, leaves = _damage.reading(self.path, self._read_metadata, shared)
        self.leaves = {leaf.path: leaf for leaf in leaves}

    def __repr__(self) -> str:
        return _repr.of(self, path=self.path)

    @staticmethod
    def find(directory: _paths.PathLike, step: int | str | None = None, *, item: str | None = None) -> "Checkpoint":
        """Opens a step of a directory.

        Args:
            directory: A directory of steps, or one checkpoint.
            step: A step, "best", or None for the latest.
            item: Of another trainer's Orbax checkpoint, the item to read, such as "state".

        Raises:
            FileNotFoundError: If there is no such step.
        """
        path = _paths.resolve("directory", directory)
        if not _files.is_dir(path):
            raise FileNotFoundError(f"There is no checkpoint directory {path}.")
        if step is not None or not is_one_checkpoint(path):
            path /= str(_choose_step(path, step))
        return Checkpoint(_listing.folder_of_item(path, item))

    def restore(
        self,
        like: State,
        for_evaluation: bool = False,
        *,
        donate: bool = False,
        any_schedule: bool = False,
        any_notes: bool = False,
    ) -> State:
        """Returns the stored state, with its checksums verified.

        Args:
            like: A state that gives the structure and the shardings, as for `checkpoint.restore`.
            for_evaluation: Keep the `opt_state` of `like`, and ignore stored `extras` that it lacks. This is implied
                if its `opt_state` is None.
            donate: Free the big arrays of `like` first, so that the two states need not fit into memory together.
                Those that equal the stored ones stay valid: they are frozen weights, which others may be using.
            any_schedule: Allow an optimizer that has a schedule where the stored one had a constant, or the reverse.
                A new schedule's count starts at the number of updates so far.
            any_notes: Allow a model that makes something else of the same weights, as with another `alpha` of LoRA.
        """
        named = _format.unique_paths(like)
        targets = {self._stored_path(path): leaf for path, leaf in named if not _format.is_static(leaf)}
        optional: set[str] = set()
        to_compute: dict[str, _eval_weights.Stored] = {}
        for prefix in _evaluated_states(like, for_evaluation):
            optional.update(
                path for path in self.leaves if f"{path}/".startswith((f"{prefix}opt_state/", f"{prefix}extras/"))
            )
            stored = _eval_weights.stored_in(self.leaves, prefix)
            needed = {path for pair in stored.values() for path in pair if path}
            if not needed <= targets.keys():  # The state has no place for them, so its parameters become the result.
                to_compute.update(stored)
                needed = set()
            unread = {path for path in targets if f"{path}/".startswith(f"{prefix}opt_state/")} - needed
            targets = {path: leaf for path, leaf in targets.items() if path not in unread}
        values: dict[str, Leaf] = {}
        if any_schedule:
            optional.update(filter(_COUNT.fullmatch, self.leaves))
            for path in [path for path in targets if _COUNT.fullmatch(path) and path not in self.leaves]:
                values[path] = _tree.placed_like(self._number_of_updates(path), targets.pop(path))
        self._check_fit(targets, optional)
        if not any_notes:
            self.check_notes(_tree.notes_of(like))
        values.update(self._taken_from(targets))
        targets = {path: leaf for path, leaf in targets.items() if path not in values}
        if donate:
            self._free_replaced(targets)
        # What passes through the host is held twice for a moment, so it is read in parts.
        total_bytes = sum(self.leaves[path].nbytes for path in targets)
        for group in self._in_groups(targets, max(_LEAST_GROUP_BYTES, total_bytes // _GROUPS)):
            values.update(self._read({path: targets[path] for path in group}))
        if to_compute and (self.manifest is None or self.manifest.step):
            values.update(self._for_evaluation(values, to_compute))
        leaves = [values.get(self._stored_path(path), leaf) for path, leaf in named]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def check_notes(self, notes: Mapping[str, str]) -> None:
        """Raises if the weights at these paths were trained under other settings than those that a model notes."""
        stored = self.manifest.notes if self.manifest else {}
        for path, note in notes.items():
            if stored.get(path, note) != note:
                raise CheckpointError(
                    f"In the checkpoint {self.path}, {path} was trained with {stored[path]}, but the model has {note}, "
                    "so its outputs would be others. Give the model the setting that it was trained with; or, to "
                    'train on with the new one, pass `CheckpointSpec(allow_changes=["model"])`.'
                )

    def read_leaf(self, path: str) -> Leaf:
        """Reads one leaf to the host, and verifies it."""
        return self._read({path: None})[path]

    def verify(self) -> None:
        """Reads every leaf, about a gigabyte at a time, and checks its checksum."""
        stored = [path for path, leaf in self.leaves.items() if not leaf.is_left_out]
        for group in self._in_groups(stored, _VERIFY_GROUP_BYTES):
            self._read(dict.fromkeys(group))

    def _for_evaluation(
        self, values: Mapping[str, Leaf], stored: Mapping[str, _eval_weights.Stored]
    ) -> dict[str, Leaf]:
        """Returns the parameters that the stored optimizer would have an evaluation use."""
        factors = self._read({each.b1: None for each in stored.values() if each.b1})
        results = {}
        for group in self._in_groups(filter(values.__contains__, stored), _VERIFY_GROUP_BYTES):
            targets = {}
            for path in group:
                leaf = self.leaves[stored[path].weight]
                sharding = getattr(values[path], "sharding", None)
                targets[leaf.path] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            weights = self._read(targets)
            for path in group:
                weight, b1 = stored[path]
                results[path] = _eval_weights.from_stored(values[path], weights[weight], factors[b1] if b1 else None)
        return results

    def _taken_from(self, targets: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """Returns the targets that stand in for the weights that were left out, if they are those weights."""
        given = {path: leaf for path, leaf in targets.items() if self.leaves[path].is_left_out}
        if not given:
            return {}
        found = _packed.checksums(list(given.values()))
        problem = None
        if len(found) < len(given):
            problem = "the state has only their shapes. Pass one that holds them, and keep `save_frozen=False`"
        elif differing := [
            path for path, checksum in zip(given, found.values(), strict=True) if checksum != self.leaves[path].checksum
        ]:
            names = _tree.some(differing, separator=", ")
            problem = f"the state has other values for {names}. Load the weights that the run began with into it"
        if problem:
            raise CheckpointError(f"The checkpoint {self.path} leaves out the frozen weights, and {problem}.")
        return given

    def _read_metadata(self) -> tuple[Manifest | None, list[StoredLeaf]]:
        if not _orbax.had_manifest(self.path):
            _listing.check_recognised(self.path)
            return None, _plain_orbax_leaves(self._tree_path())
        manifest = _format.from_json(json.loads(_files.read(_orbax.manifest_file(self.path))))
        return manifest, manifest.leaves

    def _tree_path(self) -> epath.Path:
        """Where Orbax can read the arrays."""
        path = self._download.path if _staging.is_needed(self.path) else self.path
        return path if _orbax.is_tree(path) else path / _orbax.STATE_ITEM

    @functools.cached_property
    def _download(self) -> _staging.Staging:
        staging = _staging.Staging()
        _folders.copy_step(self.path, staging.path)
        return staging

    def _number_of_updates(self, path: str) -> np.ndarray:
        """Returns the stored count that is nearest to `path` in the optimizer's state; without any, the step."""
        counts = [stored for stored in self.leaves if _COUNT.fullmatch(stored)]
        if not counts:
            return np.array(self.manifest.step if self.manifest else _listing.step_in_name(self.path))
        nearest = max(counts, key=lambda stored: len(os.path.commonpath([stored, path])))
        return np.asarray(self._read({nearest: None})[nearest])

    def _in_groups(self, paths: Iterable[str], most_bytes: int) -> Iterator[list[str]]:
        group: list[str] = []
        group_bytes = 0
        for path in paths:
            if group and group_bytes + self.leaves[path].nbytes > most_bytes:
                yield group
                group = []
                group_bytes = 0
            group.append(path)
            group_bytes += self.leaves[path].nbytes
        yield group

    def _free_replaced(self, targets: Mapping[str, Leaf]) -> None:
        arrays = {
            path: target
            for path, target in targets.items()
            if isinstance(target, jax.Array)
            and self.leaves[path].nbytes >= _BIG_ARRAY_BYTES
            and not target.is_deleted()
        }
        checksums = _checksum.start(list(arrays.values()))()
        for (path, array), (checksum, _) in zip(arrays.items(), checksums, strict=True):
            if self.leaves[path].checksum not in (None, checksum):
                array.delete()

    def _stored_path(self, path: str) -> str:
        """Plain Orbax names a leaf with the box that holds its sharding annotation."""
        boxed = f"{path}/value"
        return boxed if path not in self.leaves and boxed in self.leaves else path

    def _check_fit(self, targets: Mapping[str, Leaf], optional: set[str]) -> None:
        """Raises unless the stored leaves and the targets match one to one, in shape and dtype too."""
        problems = []
        for path, target in targets.items():
            stored = self.leaves.get(path)
            if stored is None:
                problems.append(f"{path} is in the state, but not in the checkpoint")
            elif not _leaves.fits(stored, target):
                problems.append(f"{path} is {stored} in the checkpoint, but {_tree.describe(target)} in the state")
        for path in self.leaves:
            if path not in targets and path not in optional:
                problems.append(f"{path} is in the checkpoint, but not in the state")
        if problems:
            # Only the first few are shown, and the optimizer's problems mostly repeat those of the parameters.
            problems.sort(key=lambda problem: not problem.startswith("params"))
            raise CheckpointError(
                f"The checkpoint {self.path} is of another model or optimizer: {_tree.some(problems)}. "
                + _advice(problems, stored=self.leaves, wanted=targets)
            )

    def _read(self, targets: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """Reads and verifies the leaves at these paths. Each is placed like its target, which may be None."""
        paths = []
        shardings = {}
        for path, target in targets.items():
            stored = self.leaves[path]
            if stored.keys:
                paths.append(path)
                shardings[tuple(stored.keys)] = _leaves.read_sharding(stored, target)
        spans_processes = any(to is not None and not to.is_fully_addressable for to in shardings.values())
        shared = self._shared or spans_processes

        def read() -> dict[str, Leaf]:
            return dict(zip(paths, _orbax.read(self._tree_path(), shardings).values(), strict=True)) if paths else {}

        with jax.transfer_guard("allow"):
            # All processes know of a failed read before any enters the checksums' collectives.
            arrays = _damage.reading(self.path, read, shared)
            for mismatched in Coordinator(shared).gather("verifying a checkpoint", self._mismatched(arrays)):
                if mismatched:
                    raise _damage.damaged(self.path, f"the checksum does not match for {mismatched}")
        return {path: _leaves.place(self.leaves[path], arrays.get(path), target) for path, target in targets.items()}

    def _mismatched(self, arrays: Mapping[str, Leaf]) -> str:
        """Names the arrays that are not as the manifest says."""
        paths = [path for path in arrays if self.leaves[path].checksum is not None]
        wait_for_checksums = _checksum.start([arrays[path] for path in paths])
        mismatched = []
        for path, (checksum, _) in zip(paths, wait_for_checksums(), strict=True):
            stored = self.leaves[path]
            if checksum != stored.checksum or not _leaves.is_as_described(stored, arrays[path]):
                mismatched.append(path)
        return _tree.some(mismatched, separator=", ")


def _evaluated_states(like: State, for_evaluation: bool) -> list[str]:
    """Returns the prefixes of the states whose optimizer is not read: the whole, or entries of a dict of states."""
    states = {"": like}
    if isinstance(like, Mapping):
        states.update({f"{name}/": entry for name, entry in like.items() if isinstance(entry, TrainState)})
    return [
        prefix for prefix, state in states.items() if for_evaluation or _states.field(state, "opt_state", ()) is None
    ]


def is_one_checkpoint(path: epath.Path) -> bool:
    """Whether it is a step's directory, rather than a directory of steps."""
    return _orbax.is_tree(path) or _orbax.is_tree(path / _orbax.STATE_ITEM) or _orbax.has_step_metadata(path)


def readable_manifests(directory: epath.Path) -> dict[int, Manifest]:
    """Returns the manifest of each step that has an undamaged one."""
    return dict(_manifests(directory, _listing.list_steps(directory)))


def newest_records(directory: epath.Path) -> dict[int, _retention.Record]:
    """Returns the records of the latest steps, back to the first that a run saved."""
    records = {}
    for step, manifest in _manifests(directory, reversed(_listing.list_steps(directory))):
        records[step] = _retention.Record.of(manifest)
        if _retention.newest_of_a_run(records):
            break
    return records


def _manifests(directory: epath.Path, steps: Iterable[int]) -> Iterator[tuple[int, Manifest]]:
    for step in steps:
        path = directory / str(step)
        if _listing.foreign_items(path):
            continue
        try:
            manifest = Checkpoint(path).manifest
        except DamagedCheckpointError:
            continue
        if manifest is not None:
            yield step, manifest


def best_step(directory: epath.Path) -> int | None:
    """Returns the best step, by the metric of the latest checkpoint that names one."""
    manifests = readable_manifests(directory)
    rankings = [manifest.best for manifest in manifests.values() if manifest.best]
    records = {step: _retention.Record.of(manifest) for step, manifest in manifests.items()}
    if not rankings:  # An early stopper may have chosen one.
        chosen = set(_retention.kept_steps(records).values())
        return chosen.pop() if len(chosen) == 1 else None
    return _retention.best_of(records, rankings[-1])


def _choose_step(directory: epath.Path, step: int | str | None) -> int:
    steps = _listing.list_steps(directory)
    if not steps:
        _listing.check_no_foreign_steps(directory)
        raise FileNotFoundError(f"There is no checkpoint in {directory}.{_listing.hint(directory)}")
    if step is None:
        return steps[-1]
    if isinstance(step, str):
        _checks.one_of("step", step, ["best"])
        step = best_step(directory)
        if step is None:
            raise FileNotFoundError(f"No checkpoint in {directory} is ranked. Train with `CheckpointSpec(best=...)`.")
    if _tree.is_array(step):  # Such as `state.step`.
        step = np.asarray(jax.device_get(step)).item()
    step = _checks.integer("step", step, minimum=0)
    if step not in steps:
        raise FileNotFoundError(f"There is no checkpoint of step {step} in {directory}; it holds {steps}.")
    return step


def _plain_orbax_leaves(tree_path: epath.Path) -> list[StoredLeaf]:
    """Describes the leaves of a checkpoint that has no manifest."""
    leaves = []
    for keys, metadata in _orbax.leaf_metadata(tree_path).items():
        if _orbax.is_python_scalar(metadata):
            kind = "python"
        elif hasattr(metadata, "shape"):
            kind = "jax"
        else:
            kind = "text"
        shape = list(getattr(metadata, "shape", ()))
        dtype = str(getattr(metadata, "dtype", "str"))
        leaves.append(StoredLeaf(path="/".join(keys), keys=list(keys), kind=kind, shape=shape, dtype=dtype))
    return leaves


def _advice(problems: list[str], stored: Iterable[str], wanted: Iterable[str]) -> str:
    """Returns what to do about a checkpoint whose paths or shapes are not those of the state."""
    has_params, wants_params = (any(path.startswith("params") for path in paths) for paths in (stored, wanted))
    if has_params and not wants_params:
        return (
            "It holds a whole state. To load a model, give that to a `Step`, and call "
            "`step.bind(step.restore_model(step.initialize_model(batch), directory))`."
        )
    advice = "Use another directory, or load the parameters that fit with `checkpoint.warm_start`."
    if all(problem.startswith("opt_state") and "count" in problem for problem in problems):
        return f"{advice} To go on with a schedule in place of a constant rate, fork the run with `start_from=`."
    return advice
