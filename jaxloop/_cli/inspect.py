"""`jaxloop inspect`: what a checkpoint directory holds."""

import argparse
from typing import Any

from jaxloop._util import _paths, _text
from jaxloop.checkpoint import _reading
from jaxloop.checkpoint._store import STOPPED
from jaxloop.errors import DamagedCheckpointError


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="list the checkpoints in a directory, and the shapes in one")
    parser.add_argument("directory")
    parser.add_argument("--step", type=int, help="whose shapes to show; by default, the latest that is whole")
    parser.add_argument("--verify", action="store_true", help="read every array and check its checksum")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Returns 1 if a checkpoint is damaged."""
    directory = _paths.resolve("directory", options.directory)
    paths = [directory / str(step) for step in _reading.list_steps(directory)]
    paths = paths or [_reading.locate(directory, None).path]
    best, whole = _reading.best_step(directory), []
    for path in paths:
        try:
            checkpoint = _reading.Checkpoint(path)
            if options.verify:
                checkpoint.verify()
        except DamagedCheckpointError as error:
            _print(f"step {path.name:<9} DAMAGED  {error}")
            continue
        whole.append(checkpoint)
        _print(f"step {path.name:<9} {_summary(checkpoint, path.name == str(best), options.verify)}")
    if (directory / STOPPED).exists():
        _print(f"The run has ended: {(directory / STOPPED).read_text().strip()}.")
    if (directory / "damaged").exists():
        _print(f"Set aside in damaged/: {', '.join(sorted(path.name for path in (directory / 'damaged').iterdir()))}.")
    if whole:
        _print_shapes(whole[-1] if options.step is None else _reading.locate(directory, options.step))
    return int(len(whole) < len(paths))


def _summary(checkpoint: _reading.Checkpoint, is_best: bool, verified: bool) -> str:
    manifest = checkpoint.manifest
    parts = [f"{_text.size(sum(map(_reading.bytes_of, checkpoint.leaves.values()))):>9}"]
    if manifest is None:
        return "  ".join([*parts, "plain Orbax, without checksums"])
    parts += ["verified"] * verified + [_text.pairs(manifest.metrics)] * bool(manifest.metrics)
    if is_best and manifest.best:
        parts.append(f"(best {manifest.best['metric']})")
    return "  ".join(parts)


def _print_shapes(checkpoint: _reading.Checkpoint) -> None:
    print()
    _print(f"Step {checkpoint.path.name}:")
    width = max(map(len, checkpoint.leaves), default=0)
    for path, leaf in checkpoint.leaves.items():
        _print(f"  {path:<{width}}  {leaf!s:<24}{_text.size(_reading.bytes_of(leaf)):>9}")


def _print(line: str) -> None:
    print(_text.printable(line))
