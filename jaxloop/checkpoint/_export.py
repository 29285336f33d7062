"""Weights as one safetensors file, for other tools."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed
from jaxloop._util import _extras, _paths, _tree
from jaxloop.checkpoint._manifest import unique_paths
from jaxloop.errors import CheckpointError, DamagedCheckpointError

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


def export_weights(path: _paths.PathLike, params: Any) -> None:
    """Writes the arrays of `params` to a safetensors file, under names such as `"Dense_0/kernel"`.

    Process 0 writes it. If the arrays are spread over several processes, all must call this.
    """
    safetensors = _extras.require("safetensors.numpy", "export", "Exporting weights")
    file = _paths.resolve("path", path)
    arrays = {
        name: np.array(distributed.to_host(_tree.bits(leaf)), order="C") for name, leaf in _arrays(params).items()
    }
    if not arrays:
        raise ValueError(f"`params` holds no arrays to export; it is a {type(params).__name__}.")
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a directory. Give the path of a file, such as weights.safetensors.")
    if jax.process_index() == 0:
        _paths.make_directory(file.parent)
        _paths.write_atomic(file, safetensors.save(arrays))


def import_weights(path: _paths.PathLike, like: Any) -> Any:
    """Reads a safetensors file into the structure and shardings of `like`. Names, shapes and dtypes must match."""
    safetensors = _extras.require("safetensors", "export", "Importing weights")
    file = _paths.resolve("path", path)
    try:
        stored = {name: _array(**view) for name, view in safetensors.deserialize(file.read_bytes())}
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(f"{file} is not a whole safetensors file: {error}.") from error
    targets = _arrays(like)
    bits = {name: jax.eval_shape(_tree.bits, x) if _tree.is_key(x) else x for name, x in targets.items()}
    problems = [f"{name} is in the file, but not in the model" for name in sorted(stored.keys() - bits.keys())]
    for name, leaf in bits.items():
        if name not in stored:
            problems.append(f"{name} is in the model, but not in the file")
        elif (found := _tree.describe(stored[name])) != _tree.describe(leaf):
            problems.append(f"{name} is {found} in the file, but {_tree.describe(leaf)} in the model")
    if problems:
        raise CheckpointError(f"{file} does not fit: {_tree.some(problems)}.")
    leaves = [_tree.placed_like(stored[name], x) if name in targets else x for name, x in unique_paths(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _arrays(tree: Any) -> dict[str, Any]:
    return {name: leaf for name, leaf in unique_paths(tree) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")}


def _array(dtype: str, shape: list[int], data: bytearray) -> np.ndarray:
    return np.frombuffer(data, jnp.dtype(_DTYPES.get(dtype) or _KINDS[dtype[0]] + dtype[1:])).reshape(shape)
