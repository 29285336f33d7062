"""The files of a model in the safetensors format: one, or shards with an index."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jaxloop._storage import _files, _paths
from jaxloop._util import _extras
from jaxloop.checkpoint._staging import Staging
from jaxloop.errors import CheckpointError, DamagedCheckpointError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# Most of safetensors' dtypes are a letter and a width, such as "F32".
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
_OTHER_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def files_by_tensor(path: epath.Path) -> dict[str, epath.Path]:
    """Returns the file of each tensor, given a file, an index, or a directory that holds either."""
    if _files.is_dir(path):
        path = _entry_point(path)
    if path.suffix != ".json":
        with opened(path) as tensors:
            return dict.fromkeys(tensors, path)
    try:
        files = {name: path.parent / file for name, file in json.loads(_files.read(path))["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(f'{path} is not an index of shards, with a "weight_map": {error!r}.') from error
    missing = sorted(file.name for file in set(files.values()) if not _files.exists(file))
    if missing:
        raise FileNotFoundError(f"{path} lists shards that are not there: {', '.join(missing)}.")
    return files


def _entry_point(directory: epath.Path) -> epath.Path:
    names = _files.names(directory)
    # As `transformers` does, this prefers the single file: shards are never written beside one.
    for wanted in (SINGLE_FILE, INDEX, ".safetensors.index.json", ".safetensors"):
        found = [name for name in names if name == wanted or (wanted.startswith(".") and name.endswith(wanted))]
        if len(found) > 1:
            raise ValueError(f"{directory} holds {', '.join(found)}, but no {INDEX}. Give the path of one file.")
        if found:
            return directory / found[0]
    raise FileNotFoundError(f"{directory} holds no safetensors file.")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


@contextlib.contextmanager
def opened(file: epath.Path) -> Iterator[Mapping[str, Tensor]]:
    """Gives the tensors of a file by name. They are read only on demand."""
    safetensors = _extras.require("safetensors", "export", "Importing weights")
    with contextlib.ExitStack() as stack:
        local = file
        if not _paths.is_local(file):
            staging = Staging()
            stack.callback(staging.remove)
            local = staging.path / file.name
            _files.copy(file, local)
        try:
            handle = stack.enter_context(safetensors.safe_open(str(local), "numpy"))
        except safetensors.SafetensorError as error:
            raise DamagedCheckpointError(f"{file} is not a whole safetensors file: {error}.") from error

        @functools.cache
        def all_bytes() -> dict[str, dict[str, Any]]:
            return dict(safetensors.deserialize(_files.read(local)))

        def tensor(name: str) -> Tensor:
            view = handle.get_slice(name)
            shape = tuple(view.get_shape())
            code = view.get_dtype()
            if code == "F4" or code.startswith("F6_"):
                raise CheckpointError(f"{name} in {file} is of the packed type {code}, which NumPy cannot hold.")
            dtype = _OTHER_DTYPES.get(code) or _KINDS[code[0]] + code[1:]
            if dtype.startswith("float8"):  # The NumPy reader lacks these.
                return Tensor(shape, dtype, lambda: np.frombuffer(all_bytes()[name]["data"], dtype).reshape(shape))
            return Tensor(shape, dtype, lambda: handle.get_tensor(name))

        names = handle.keys()
        yield {name: tensor(name) for name in names}


def write(file: epath.Path, arrays: Mapping[str, np.ndarray]) -> None:
    safetensors = _extras.require("safetensors.numpy", "export", "Exporting weights")
    # safetensors writes the buffer as it lies in memory, which scrambles a transposed array.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _files.make_directory(file.parent)
    # Some versions of `transformers` refuse a file without this note.
    _files.write(file, safetensors.save(contiguous, metadata={"format": "pt"}))
