"""The files in which `RunInfoAction` records each launch of a run, and from which a report reads them.

A launch has a file of each `kind`, "run_info" and "usage". Launches count from 1.
"""

import json

from absl import logging
from etils import epath

from jaxloop._storage import _files
from jaxloop._util._json import Json

_FORMAT = 1


def path_of(directory: epath.Path, kind: str, launch: int) -> epath.Path:
    """Returns, say, `usage.json` for the first launch and `usage.2.json` for the second."""
    name = f"{kind}.json" if launch == 1 else f"{kind}.{launch}.json"
    return directory / name


def count(directory: epath.Path) -> int:
    """Returns the number of launches that are recorded."""
    names = set(_files.names(directory))
    launches = 0
    while path_of(directory, "run_info", launches + 1).name in names:
        launches += 1
    return launches


def write(directory: epath.Path, kind: str, launch: int, content: dict[str, Json]) -> None:
    """Writes or replaces a file, atomically."""
    text = json.dumps({"format": _FORMAT, **content}, indent=1)
    _files.write(path_of(directory, kind, launch), text.encode())


def read(directory: epath.Path, kind: str, launch: int) -> dict[str, Json]:
    """Returns a file's content; an empty dict if it is missing or damaged."""
    path = path_of(directory, kind, launch)
    if not _files.exists(path):
        return {}
    try:
        return dict(json.loads(_files.read(path)))
    except (ValueError, TypeError) as error:
        logging.warning("%s cannot be read, and is passed over: %s.", path, error)
        return {}
