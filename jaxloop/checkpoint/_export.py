"""Weights as safetensors files, to and from other tools."""

import collections
import json
import re
from collections.abc import Callable, Mapping

import jax
import numpy as np
from etils import epath

from jaxloop import distributed
from jaxloop._state import _select
from jaxloop._storage import _files, _paths
from jaxloop._util import _checks, _extras, _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint import _renaming, _safetensors
from jaxloop.checkpoint._format import unique_paths
from jaxloop.checkpoint._renaming import Rename
from jaxloop.errors import CheckpointError
from jaxloop.types import PyTree

Transform = Callable[[str, np.ndarray], np.ndarray]

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def export_weights(
    path: _paths.PathLike,
    params: PyTree,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes arrays as safetensors, under names such as `"Dense_0/kernel"`. It needs the extra "export".

    Process 0 writes them. If the arrays are spread over several processes, all must call this.

    For the file of `Step.eval_weights` or an `ExportAction`, the `like` of `import_weights` is:

    - Linen: the result of `init`, or its `"params"` if it has nothing else;
    - NNX: `nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))`;
    - Equinox: the model, or the pair from `make_with_state`;
    - a plain pytree: the tree, or with a model state, `{"params": tree, "model_state": state}`.

    Args:
        path: The file; with shards, a directory. An earlier export there is replaced.
        params: A pytree. Leaves that are not arrays are left out.
        rename: From the paths in `params` to the names in the file, as for `warm_start`.
        transform: `transform(name, array)` gets the new name and a NumPy array, and returns what to write.
        max_shard_bytes: Write shards of at most this size and an index, as Hugging Face does. A larger array gets a
            shard of its own.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.export_weights("weights.safetensors", {"w": np.ones(2)})
        >>> checkpoint.import_weights("weights.safetensors", like={"w": np.zeros(2)})
        {'w': array([1., 1.])}
    """
    _extras.require("safetensors", "export", "Exporting weights")
    target = _paths.resolve("path", path)
    most_bytes = _checks.optional_integer("max_shard_bytes", max_shard_bytes)
    arrays = _named_arrays(params)
    leaves = {new: arrays[old] for old, new in _renaming.new_names(rename, arrays, "`params`").items()}
    if not leaves:
        raise ValueError(f"`params` holds no arrays to export; it is a {type(params).__name__}.")

    def fetch(name: str) -> np.ndarray:
        return _transformed(transform, name, np.asarray(distributed.to_host(_tree.bits(leaves[name]))))

    if most_bytes is None:
        if _files.is_dir(target):
            raise IsADirectoryError(f"{target} is a directory. Give the path of a file, or pass `max_shard_bytes`.")
        _write(target, {name: fetch(name) for name in leaves})
        return
    if target.suffix == ".safetensors":
        raise ValueError(f"With `max_shard_bytes`, `path` is the directory of the shards; got {target}.")
    # A transform may change a size, and the shards' names hold their number.
    sizes = {name: fetch(name).nbytes if transform else _tree.bits(leaf).nbytes for name, leaf in leaves.items()}
    _write_shards(target, sizes, most_bytes, fetch)


def import_weights(
    path: _paths.PathLike,
    like: PyTree,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    cast: bool = False,
    where: _select.Where = None,
) -> PyTree:
    """Reads safetensors, one tensor at a time, straight into the sharding of each leaf. It needs the extra "export".

    A tensor that is missing, unused or of another shape or dtype is an error that names it.

    To load without initialising first, take `like` from `step.partitioner.abstract_state(*step.initializer(spec))`.

    Args:
        path: A file, an index of shards, or a directory that holds either.
        like: A pytree of arrays or `ShapeDtypeStruct`s, which gives the structure and the shardings.
        rename: From the names in the files to the paths in `like`, as for `warm_start`. None drops a tensor.
        transform: `transform(path, array)` gets the new path and a NumPy array, and returns the value, say transposed.
        cast: Convert each tensor to the dtype of its leaf.
        where: Read only these paths of `like`. The other leaves stay as they are, and other tensors are ignored.

    Returns:
        `like`, with the stored arrays in place of its own.
    """
    source = _paths.resolve("path", path)
    files = _safetensors.files_by_tensor(source)
    arrays = _named_arrays(like)
    targets = {name: arrays[name] for name in _select.select(where, arrays)} if arrays else {}
    paths = _renaming.new_names(rename, files, str(source))
    problems = _unmatched(paths, targets, ignores_unused=where is not None)
    names_by_file = collections.defaultdict(list)
    for name in paths:
        if paths[name] in targets:
            names_by_file[files[name]].append(name)

    loaded = {}
    # With names that do not match, one file shows whether the shapes are wrong too.
    for file in list(names_by_file)[: 1 if problems else None]:
        with _safetensors.opened(file) as tensors:
            for name in names_by_file[file]:
                if name not in tensors:
                    raise CheckpointError(f"The index of {source} puts {name} in {file.name}, which lacks it.")
                array = _transformed(transform, paths[name], tensors[name].read())
                problems += _misfit(paths[name], array, targets[paths[name]], cast)
                if not problems:
                    loaded[paths[name]] = _placed(array, targets[paths[name]])
    if problems:
        raise CheckpointError(f"{source} does not fit: {_tree.some(problems, 8)}.")
    leaves = [loaded.get(name, leaf) for name, leaf in unique_paths(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def weight_shapes(path: _paths.PathLike, dtype: jax.typing.DTypeLike | None = None) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shape of each tensor in safetensors files, by name. It is a `like` that takes them as they are.

    Args:
        path: As for `import_weights`.
        dtype: For the floating-point tensors, in place of their own.
    """
    shapes = {}
    for file in dict.fromkeys(_safetensors.files_by_tensor(_paths.resolve("path", path)).values()):
        with _safetensors.opened(file) as tensors:
            for name, tensor in tensors.items():
                is_replaced = dtype is not None and "float" in tensor.dtype
                shapes[name] = jax.ShapeDtypeStruct(tensor.shape, dtype if is_replaced else tensor.dtype)
    return shapes


def _write(file: epath.Path, arrays: Mapping[str, np.ndarray]) -> None:
    if distributed.is_main():
        _safetensors.write(file, arrays)


def _write_shards(
    directory: epath.Path, sizes: dict[str, int], most_bytes: int, fetch: Callable[[str], np.ndarray]
) -> None:
    """The index goes first and comes last, so that it never lists the shards of two exports."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not shards:
            shards.append([])
            room = most_bytes
        shards[-1].append(name)
        room -= size
    if _files.exists(directory / _safetensors.SINGLE_FILE):
        raise FileExistsError(
            f"{directory} holds {_safetensors.SINGLE_FILE}, which other tools would load in place of the shards. "
            "Remove it, or choose another directory."
        )
    if distributed.is_main():
        _files.remove(directory / _safetensors.INDEX)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = directory / f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write(file, {name: fetch(name) for name in names})
        weight_map.update(dict.fromkeys(names, file.name))
    if distributed.is_main():
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _files.write(directory / _safetensors.INDEX, json.dumps(index, indent=2).encode())
        for stale in set(filter(_SHARD.fullmatch, _files.names(directory))) - set(weight_map.values()):
            _files.remove(directory / stale)


def _transformed(transform: Transform | None, name: str, array: np.ndarray) -> np.ndarray:
    if transform is None:
        return array
    result = transform(name, array)
    if not _tree.is_array(result):
        raise TypeError(f"`transform` must return an array for every tensor; for {name} it returned {result!r:.60}.")
    return np.asarray(result)


def _unmatched(paths: dict[str, str], targets: dict[str, Leaf], ignores_unused: bool) -> list[str]:
    unused = [] if ignores_unused else [name for name, path in paths.items() if path not in targets]
    missing = sorted(targets.keys() - set(paths.values()))
    problems = []
    if unused:
        shown = [name if paths[name] == name else f"{name} (renamed to {paths[name]})" for name in sorted(unused)]
        verb = "is" if len(unused) == 1 else "are"
        problems.append(f"{_tree.some(shown, separator=', ')} {verb} in the file, but not in the model (see `rename`)")
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        problems.append(f"{_tree.some(missing, separator=', ')} {verb} in the model, but not in the file (see `where`)")
    return problems


def _misfit(path: str, array: np.ndarray, target: Leaf, cast: bool) -> list[str]:
    if _tree.is_key(target):
        target = jax.eval_shape(_tree.bits, target)
    if array.shape != target.shape:
        hint = " (transpose it in `transform`)" if array.shape == target.shape[::-1] else ""
    elif array.dtype != target.dtype and not cast:
        hint = " (pass `cast=True`)"
    else:
        return []
    return [f"{path} is {_tree.describe(array)} in the file, but {_tree.describe(target)} in the model{hint}"]


def _placed(array: np.ndarray, target: Leaf) -> Leaf:
    if not _tree.is_key(target):
        array = array.astype(target.dtype, copy=False)
    # Otherwise the transfers would queue up, each with its array on the host.
    return jax.block_until_ready(_tree.placed_like(array, target))


def _named_arrays(tree: PyTree) -> dict[str, Leaf]:
    return {name: leaf for name, leaf in unique_paths(tree) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")}
