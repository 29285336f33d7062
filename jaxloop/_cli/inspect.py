"""`jaxloop inspect`: what a checkpoint directory holds."""

import argparse

from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop._util import _text
from jaxloop.checkpoint import Checkpoint, Store, reasons_to_keep, steps
from jaxloop.errors import CheckpointError, DamagedCheckpointError

HELP = "list the checkpoints in a directory, and the shapes in one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory")
    parser.add_argument("--step", type=int, help="whose shapes to show; by default, the latest that is not damaged")
    parser.add_argument("--verify", action="store_true", help="read every array and check its checksum")


def run(options: argparse.Namespace) -> int:
    """Returns 1 if a checkpoint is damaged, or cannot be read."""
    directory = _paths.resolve("directory", options.directory)
    paths = _checkpoint_paths(directory)
    reasons = reasons_to_keep(directory)
    valid = []
    for path in paths:
        try:
            checkpoint = Checkpoint(path)
            if options.verify:
                checkpoint.verify()
        except DamagedCheckpointError as error:
            _print(f"step {path.name:<9} DAMAGED  {error}")
            continue
        except CheckpointError as error:
            _print(f"step {path.name:<9} NOT READ  {error}")
            continue
        valid.append(checkpoint)
        summary = _summary(checkpoint, _reasons_for(checkpoint, directory, reasons), options.verify)
        _print(f"step {path.name:<9} {summary}")
    _print_status(directory)
    if valid and valid[-1].manifest and valid[-1].manifest.forked_from:
        _print(f"The run is a fork of {valid[-1].manifest.forked_from}.")
    if valid:
        shown = valid[-1] if options.step is None else Checkpoint.find(directory, options.step)
        _print_shapes(shown)
    return 0 if len(valid) == len(paths) else 1


def _checkpoint_paths(directory: epath.Path) -> list[epath.Path]:
    paths = [directory / str(step) for step in steps(directory)]
    # Without steps, the directory may itself be a checkpoint. If it is not, `find` raises the error.
    return paths or [Checkpoint.find(directory).path]


def _reasons_for(checkpoint: Checkpoint, directory: epath.Path, reasons: dict[int, list[str]]) -> list[str]:
    if checkpoint.path == directory:
        return []
    if _files.is_link(checkpoint.path):
        return ["a link, never deleted"]
    return reasons.get(int(checkpoint.path.name)) or ["to be deleted"]


def _summary(checkpoint: Checkpoint, reasons: list[str], is_verified: bool) -> str:
    total_bytes = sum(leaf.nbytes for leaf in checkpoint.leaves.values() if not leaf.is_left_out)
    size = f"{_text.size(total_bytes):>9}"
    manifest = checkpoint.manifest
    if manifest is None:
        return f"{size}  plain Orbax, without checksums  (never deleted)"
    parts = [size]
    if is_verified:
        parts.append("verified")
    if manifest.metrics:
        parts.append(_text.pairs(manifest.metrics))
    if reasons:
        parts.append(f"({', '.join(reasons)})")
    return "  ".join(parts)


def _print_status(directory: epath.Path) -> None:
    stop_reason = Store.read_stopped(directory)
    if stop_reason is not None:
        _print(f"The run has ended: {stop_reason}.")
    for folder in ("damaged", "superseded"):
        if names := _files.names(directory / folder):
            _print(f"Set aside in {folder}/: {', '.join(names)}.")


def _print_shapes(checkpoint: Checkpoint) -> None:
    print()
    _print(f"Step {checkpoint.path.name}:")
    width = max((len(path) for path in checkpoint.leaves), default=0)
    for path, leaf in checkpoint.leaves.items():
        _print(f"  {path:<{width}}  {leaf!s:<24}{'left out' if leaf.is_left_out else _text.size(leaf.nbytes):>9}")


def _print(line: str) -> None:
    print(_text.printable(line))
