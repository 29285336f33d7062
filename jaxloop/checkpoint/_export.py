"""Weights as one safetensors file, for other tools."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed
from jaxloop._util import _extras, _paths, _storage, _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint._format import unique_paths
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from jaxloop.types import PyTree

# Most of safetensors' dtypes are a letter and a width, such as "F32".
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
_OTHER_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def export_weights(path: _paths.PathLike, params: PyTree) -> None:
    """Writes arrays to a safetensors file, under names such as `"Dense_0/kernel"`. It needs the extra "export".

    Process 0 writes it. If the arrays are spread over several processes, all must call this.

    Args:
        path: The file. It is replaced if it exists.
        params: A pytree. Leaves that are not arrays are left out.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.export_weights("weights.safetensors", {"w": np.ones(2)})
        >>> checkpoint.import_weights("weights.safetensors", like={"w": np.zeros(2)})
        {'w': array([1., 1.])}
    """
    safetensors = _extras.require("safetensors.numpy", "export", "Exporting weights")
    file = _paths.resolve("path", path)
    arrays = {}
    for name, leaf in _named_arrays(params).items():
        # safetensors writes the buffer as it lies in memory, which scrambles a transposed array.
        arrays[name] = np.array(distributed.to_host(_tree.bits(leaf)), order="C")
    if not arrays:
        raise ValueError(f"`params` holds no arrays to export; it is a {type(params).__name__}.")
    if _storage.is_dir(file):
        raise IsADirectoryError(f"{file} is a directory. Give the path of a file, such as weights.safetensors.")
    if jax.process_index() == 0:
        _storage.make_directory(file.parent)
        _storage.write(file, safetensors.save(arrays))


def import_weights(path: _paths.PathLike, like: PyTree) -> PyTree:
    """Reads a safetensors file. It needs the extra "export".

    Args:
        path: The file.
        like: A pytree that gives the structure and the shardings. Its names, shapes and dtypes must be the file's.

    Returns:
        `like`, with the file's arrays in place of its own.
    """
    safetensors = _extras.require("safetensors", "export", "Importing weights")
    file = _paths.resolve("path", path)
    try:
        stored = {name: _as_array(**view) for name, view in safetensors.deserialize(_storage.read(file))}
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(f"{file} is not a whole safetensors file: {error}.") from error
    targets = _named_arrays(like)
    problems = _mismatches(stored, targets)
    if problems:
        raise CheckpointError(f"{file} does not fit: {_tree.some(problems)}.")
    loaded = {name: _tree.placed_like(stored[name], target) for name, target in targets.items()}
    leaves = [loaded.get(name, leaf) for name, leaf in unique_paths(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _mismatches(stored: dict[str, np.ndarray], targets: dict[str, Leaf]) -> list[str]:
    problems = [f"{name} is in the file, but not in the model" for name in sorted(stored.keys() - targets.keys())]
    for name, target in targets.items():
        if name not in stored:
            problems.append(f"{name} is in the model, but not in the file")
            continue
        if _tree.is_key(target):
            target = jax.eval_shape(_tree.bits, target)
        found = _tree.describe(stored[name])
        expected = _tree.describe(target)
        if found != expected:
            problems.append(f"{name} is {found} in the file, but {expected} in the model")
    return problems


def _named_arrays(tree: PyTree) -> dict[str, Leaf]:
    return {name: leaf for name, leaf in unique_paths(tree) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")}


def _as_array(dtype: str, shape: list[int], data: bytearray) -> np.ndarray:
    dtype_name = _OTHER_DTYPES.get(dtype) or _KINDS[dtype[0]] + dtype[1:]
    return np.frombuffer(data, jnp.dtype(dtype_name)).reshape(shape)
