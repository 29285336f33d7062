"""Keeps the files of an earlier run from being overwritten."""

import itertools

from absl import logging
from etils import epath

from jaxloop._storage import _files, _paths


def set_aside(file: epath.Path) -> None:
    """Moves a file into `superseded/` beside it, under a name that is free there."""
    folder = file.parent / "superseded"
    taken = set(_files.names(folder))
    numbered = (f"{file.stem}.{number}{file.suffix}" for number in itertools.count(1))
    target = folder / next(name for name in itertools.chain([file.name], numbered) if name not in taken)
    _files.make_directory(folder)
    if _paths.is_local(file):
        _files.rename(file, target)
    else:
        _files.copy(file, target)
        _files.remove(file)
    logging.warning("%s is not of this run, and was moved to %s.", file, target)
