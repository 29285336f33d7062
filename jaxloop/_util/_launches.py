"""The files in which `RunInfoAction` records each launch of a run, and from which a report reads them."""

import itertools
import json
from typing import Any

from absl import logging
from etils import epath

from jaxloop._util import _paths


def path_of(directory: epath.Path, kind: str, launch: int) -> epath.Path:
    """`kind` is "run_info" or "usage". Launches count from 1."""
    return directory / (f"{kind}.json" if launch == 1 else f"{kind}.{launch}.json")


def count(directory: epath.Path) -> int:
    return next(n for n in itertools.count() if not path_of(directory, "run_info", n + 1).exists())


def write(directory: epath.Path, kind: str, launch: int, content: dict[str, Any]) -> None:
    _paths.write_atomic(path_of(directory, kind, launch), json.dumps({"format": 1, **content}, indent=1).encode())


def read(directory: epath.Path, kind: str, launch: int) -> dict[str, Any]:
    """Returns nothing for a file that is missing or damaged."""
    path = path_of(directory, kind, launch)
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        logging.warning("%s cannot be read, and is passed over: %s.", path, error)
        return {}
