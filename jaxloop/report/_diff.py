"""Finds where two runs part, and why."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from etils import epath

from jaxloop import checkpoint
from jaxloop._adapt import _config
from jaxloop._storage import _files, _launches, _paths
from jaxloop._util import _text, _tree
from jaxloop.checkpoint import Checkpoint
from jaxloop.errors import CheckpointError
from jaxloop.trace import Setup, Trace, TraceFile

Cause = Literal["start", "data", "computation"]

_CAUSES = {
    "start": "They began with other weights",
    "data": "They got another batch",
    "computation": "The same batches gave other results; the cause may be the update of the step before",
}
_MOST_LEAVES = 5
_MOST_SETTINGS = 20


@dataclasses.dataclass(frozen=True)
class Difference:
    """Where two runs part. Printed, it also gives what differs in their records, and the leaves that differ most.

    Attributes:
        step: The first step that is seen to differ, counted from 1.
        cause: "start" for other first weights, "data" for another batch, or "computation" for another result on the
            same batches.
        directories: Those of the two runs' checkpoints.
    """

    step: int
    cause: Cause
    directories: tuple[epath.Path, epath.Path] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        lines = [f"The runs part at step {self.step}, in the {self.cause}. {_CAUSES[self.cause]}."]
        lines += _about_records(*self.directories)
        lines += _about_leaves(*self.directories, self.step)
        return "\n".join(map(_text.printable, lines))


def diff(a: _paths.PathLike, b: _paths.PathLike) -> Difference | None:
    """Compares the traces of two runs. Returns None if all the steps that both have made agree.

    An update shows only in the outputs of the step after it. The command `jaxloop diff` exits with 0 if the runs agree,
    with 1 if they do not, and with 2 if a trace is missing or damaged.

    Args:
        a: A run's checkpoint directory.
        b: That of another.

    Raises:
        FileNotFoundError: If one has no trace.
        CheckpointError: If they have no step in common, or agree only as far as a damaged trace goes.
    """
    directories = (_traced_directory("a", a), _traced_directory("b", b))
    traces = [TraceFile(directory, 0).read() for directory in directories]
    ours, theirs = traces
    if None not in (ours.start, theirs.start) and ours.start != theirs.start:
        return Difference(ours.first_step or 1, "start", directories)
    found = list(ours.steps.first_differences(theirs.steps).items())
    for process in itertools.count(1):
        one, other = (TraceFile(directory, process) for directory in directories)
        if not (one.exists() and other.exists()):
            break
        found += one.read().steps.first_differences(other.read().steps).items()
    cause, step = min(found, key=lambda each: (each[1], each[0] != "data"), default=(None, None))
    pairs = list(zip(directories, traces, strict=True))
    last_step = step or min(_last_step(*pair) for pair in pairs)
    for pair in pairs:
        _check_is_whole(*pair, last_step)
    if cause is not None and step is not None:
        return Difference(step, cause, directories)
    if not np.intersect1d(ours.steps.step, theirs.steps.step, assume_unique=True).size:
        raise CheckpointError(f"The traces in {directories[0]} and {directories[1]} have no step in common.")
    return None


def _traced_directory(name: str, path: _paths.PathLike) -> epath.Path:
    directory = _paths.resolve(name, path)
    if TraceFile(directory, 0).exists():
        return directory
    if not _files.is_dir(directory):
        raise FileNotFoundError(f"There is no directory {directory}.")
    for child in _files.names(directory):
        if TraceFile(directory / child, 0).exists():
            raise FileNotFoundError(f"{directory} has no trace. Did you mean {directory / child}?")
    raise FileNotFoundError(
        f"{directory} has no trace. A run keeps one if it has a `CheckpointSpec`; releases before 0.2.0 kept none."
    )


def _last_step(directory: epath.Path, trace: Trace) -> int:
    return int(max([*trace.steps.step[-1:], *checkpoint.steps(directory)[-1:]], default=0))


def _check_is_whole(directory: epath.Path, trace: Trace, last_step: int) -> None:
    """Raises if a step up to that one is missing, since the runs may have parted there."""
    steps = trace.steps.step
    if not steps.size:
        raise CheckpointError(f"The trace in {directory} holds no step: the run has made none, or it is damaged.")
    expected = np.arange(len(steps) + 1) + (trace.first_step or steps[0])
    first_missing = expected[np.argmax(np.append(steps, -1) != expected)]
    if first_missing <= last_step:
        raise CheckpointError(
            f"The trace in {directory} is damaged, or training went on without it: step {first_missing} is missing. "
            "The runs agree in the steps before that."
        )


def _about_records(a: epath.Path, b: epath.Path) -> Iterator[str]:
    records = [_record_of(a), _record_of(b)]
    lines = []
    if all(records):
        for name, (ours, theirs) in _config.differences(records).items():
            lines.append(f"{name} differs" if name.endswith("sha256") else f"{name}: {ours!r:.80} and {theirs!r:.80}")
    ours, theirs = _setup_of(a), _setup_of(b)
    if ours and theirs:
        lines += theirs.changes_since(ours)
    if lines:
        yield "What differs, from the first to the second:"
        yield from (f"  {line}" for line in lines[:_MOST_SETTINGS])
    else:
        yield "Their records show no difference." + ("" if all(records) else " A `RunInfoAction` would record more.")


def _record_of(directory: epath.Path) -> dict[str, Any]:
    """Returns the last launch that was recorded in the checkpoint directory, or in the one around it."""
    for candidate in (directory, directory.parent):
        if count := _launches.count(candidate):
            record = _launches.read(candidate, "run_info", count)
            git = record.get("git") or {}
            entries = {name: record.get(name) for name in ("config", "command", "source_sha256", "packages")}
            return _config.flat({**entries, "commit": git.get("commit"), "diff_sha256": git.get("diff_sha256")})
    return {}


def _setup_of(directory: epath.Path) -> Setup | None:
    try:
        return Setup.in_manifest(Checkpoint.find(directory).manifest)
    except (FileNotFoundError, CheckpointError):
        return None


def _about_leaves(a: epath.Path, b: epath.Path, step: int) -> Iterator[str]:
    common = sorted(set(checkpoint.steps(a)) & set(checkpoint.steps(b)))
    if not common:
        yield "They have no checkpoint of the same step, at which to compare the weights."
        return
    nearest = next((each for each in common if each >= step), common[-1])
    try:
        distances = _distances(Checkpoint(a / str(nearest)), Checkpoint(b / str(nearest)))
    except CheckpointError as error:
        yield f"The states cannot be compared. {error}"
        return
    if not distances:
        yield f"At step {nearest}, the leaves that both states have are equal."
        return
    # The optimizer's leaves mostly follow from the model's.
    paths = sorted(distances, key=lambda path: ("opt_state" in path.split("/"), -distances[path]))
    yield f"At step {nearest}, {len(paths)} leaves differ. These differ most, relative to their norm:"
    yield from (f"  {distances[path]:<10.3g}{path}" for path in paths[:_MOST_LEAVES])


def _distances(a: Checkpoint, b: Checkpoint) -> dict[str, float]:
    """Reads one pair of leaves at a time, and only those whose checksums differ."""
    distances = {}
    for path, ours in a.leaves.items():
        theirs = b.leaves.get(path)
        if theirs is None or ours.shape != theirs.shape or not (ours.keys and theirs.keys):
            continue
        if ours.checksum is not None and ours.checksum == theirs.checksum:
            continue
        one, other = (np.asarray(_tree.bits(each.read_leaf(path))) for each in (a, b))
        wide = np.complex128 if np.iscomplexobj(one) else np.float64
        one, other = np.nan_to_num(one.astype(wide).ravel()), np.nan_to_num(other.astype(wide).ravel())
        if distance := np.linalg.norm(one - other):
            distances[path] = float(distance / max(np.linalg.norm(one), np.linalg.norm(other)))
    return distances
