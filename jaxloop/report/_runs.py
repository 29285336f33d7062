"""Finds the logs of runs, and labels the runs."""

import os
from collections.abc import Mapping, Sequence

from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop._util import _tree

Runs = _paths.PathLike | Sequence[_paths.PathLike] | Mapping[str, _paths.PathLike]
_LOG_NAMES = ("metrics.jsonl", "metrics.csv")


def find_log(path: _paths.PathLike) -> epath.Path:
    """Returns the log in a run's directory, or `path` itself if it is a file."""
    given = _paths.resolve("path", path)
    if _files.is_dir(given):
        log = _log_in(given)
        if log is None:
            raise FileNotFoundError(f"{given} has no {' or '.join(_LOG_NAMES)}. {_describe_contents(given)}")
        return log
    if not _files.exists(given):
        nearest_parent = next((parent for parent in _parents(given) if _files.is_dir(parent)), given)
        raise FileNotFoundError(f"There is no {given}. {_describe_contents(nearest_parent)}")
    return given


def label_runs(runs: Runs) -> dict[str, epath.Path]:
    """Returns the runs' paths by label. Unless it is given, a label is as much of the path as is needed."""
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    if isinstance(runs, Mapping):
        labelled = {str(label): _paths.resolve("runs", path) for label, path in runs.items()}
    else:
        labelled = _label_by_suffix([_paths.resolve("runs", path) for path in runs])
    if not labelled:
        raise ValueError("`runs` is empty. Give the directory of at least one run.")
    return labelled


def _parents(path: epath.Path) -> list[epath.Path]:
    """Those of a path in a bucket end with the bucket."""
    return list(path.parents) if _paths.is_local(path) else list(path.parents)[:-2]


def _log_in(directory: epath.Path) -> epath.Path | None:
    for name in _LOG_NAMES:
        if _files.exists(directory / name):
            return directory / name
    return None


def _describe_contents(directory: epath.Path) -> str:
    names = _files.names(directory)
    runs = [name for name in names if _log_in(directory / name)]
    if runs:
        return f"{directory} has the runs: {_tree.some(runs, 20, ', ')}."
    return f"{directory} holds: {_tree.some(names, 20, ', ') or 'nothing'}."


def _label_by_suffix(paths: list[epath.Path]) -> dict[str, epath.Path]:
    """Labels the paths with their last components, as few as make the labels differ."""
    components = {path: _without_log_name(path).parts for path in paths}
    if len(set(components.values())) < len(components):  # Two logs of one directory differ only in their names.
        components = {path: path.parts for path in paths}
    depth = 1
    while len({parts[-depth:] for parts in components.values()}) < len(components):
        depth += 1
    return {"/".join(parts[-depth:]): path for path, parts in components.items()}


def _without_log_name(path: epath.Path) -> epath.Path:
    return path.parent if path.name in _LOG_NAMES else path
