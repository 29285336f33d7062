"""Plain data as strict JSON and back, with the types that JSON lacks. Nothing in it can run code.

Checkpoints hold this encoding, so its tags and keys must not change.
"""

import base64
import collections
import importlib
import io
import math
import sys
from collections.abc import Callable, Mapping, MutableSequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _tree
from jaxloop._util._tree import PyTree

Json = Any
"""What the module `json` reads and writes: None, numbers, strings, and lists and dicts of those."""

_CONSTRUCTORS: dict[str, Callable[[Json], object]] = {
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "bytes": base64.b64decode,
    "frozenset": frozenset,
    "bytearray": bytearray,
    "complex": lambda parts: complex(*parts),
    "range": lambda arguments: range(*arguments),
    "deque": lambda arguments: collections.deque(*arguments),
    "OrderedDict": collections.OrderedDict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
    "npy": lambda content: np.load(io.BytesIO(content), allow_pickle=False),
    "record": lambda array: array[()],
}

# For the types whose tag is their name: what their constructor is given.
_ARGUMENTS: dict[type, Callable[[Any], object]] = {
    frozenset: list,
    bytearray: bytes,
    complex: lambda number: [number.real, number.imag],
    range: lambda numbers: [numbers.start, numbers.stop, numbers.step],
    collections.deque: lambda items: [list(items), items.maxlen],
    collections.OrderedDict: lambda mapping: list(map(list, mapping.items())),
    collections.Counter: lambda counts: list(map(list, counts.items())),
}


def encode(value: PyTree, where: str) -> Json:
    """Returns a copy of `value` that `json` can write. A tag, such as `{"$": "tuple"}`, marks what JSON lacks.

    Args:
        value: Numbers, strings, bytes, arrays, None, and lists, tuples, sets and dicts of those.
        where: What to call `value` in an error.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if type(value) in _ARGUMENTS:
        return {"$": type(value).__name__, "value": encode(_ARGUMENTS[type(value)](value), where)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {**encode(tuple(value), where), "fields": list(value._fields)}
    if isinstance(value, Mapping):
        return _encode_mapping(value, where)
    if isinstance(value, MutableSequence | tuple | set):
        items = [encode(item, f"{where}/{index}") for index, item in enumerate(value)]
        if isinstance(value, MutableSequence):
            return items
        return {"$": "set" if isinstance(value, set) else "tuple", "value": items}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, jax.Array) and _tree.is_key(value):
        bits = encode(jax.random.key_data(value), where)
        return {"$": "key", "impl": str(jax.random.key_impl(value)), "value": bits}
    torch = sys.modules.get("torch")  # If it was never imported, there can be no tensor.
    if torch is not None and isinstance(value, torch.Tensor):
        return _encode_tensor(torch, value.detach().cpu(), where)
    if _tree.is_array(value) and not value.dtype.hasobject:
        return _encode_array(value, where)
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers, strings, bytes, "
        "arrays, None, and lists, tuples, sets and dicts of those."
    )


def _encode_mapping(mapping: Mapping[object, PyTree], where: str) -> Json:
    if all(type(key) is str and key != "$" for key in mapping):
        return {key: encode(item, f"{where}/{key}") for key, item in mapping.items()}
    pairs = [[encode(key, where), encode(item, f"{where}/{key}")] for key, item in mapping.items()]
    return {"$": "dict", "value": pairs}


def _encode_tensor(torch: ModuleType, tensor: Any, where: str) -> Json:
    if not tensor.is_floating_point() or tensor.dtype in (torch.float16, torch.float32, torch.float64):
        return {"$": "torch", "value": encode(tensor.resolve_conj().numpy(), where)}
    # NumPy lacks this dtype, but float32 holds all of its values.
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"$": "torch", "dtype": dtype, "value": encode(tensor.float().numpy(), where)}


def _encode_array(value: jax.Array | np.ndarray | np.generic, where: str) -> Json:
    array = np.asarray(jax.device_get(value))
    if array.dtype.names:
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        stored = {"$": "npy", "value": encode(file.getvalue(), where)}
        return {"$": "record", "value": stored} if isinstance(value, np.generic) else stored
    # The code of a dtype keeps its byte order, but for bfloat16 and the like it says only "void".
    dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
    tag = "scalar" if isinstance(value, np.generic) else "array"
    return {"$": tag, "dtype": dtype, "shape": list(array.shape), "value": encode(array.tobytes(), where)}


def decode(value: Json) -> PyTree:
    """Undoes `encode`. JAX arrays, other than keys, come back as NumPy arrays."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item) for key, item in value.items()}
    tag = value["$"]
    content = decode(value["value"])
    if tag in ("array", "scalar"):
        array = np.frombuffer(content, jnp.dtype(value["dtype"])).reshape(value["shape"]).copy()
        return array[()] if tag == "scalar" else array
    if tag == "key":
        return jax.random.wrap_key_data(content, impl=value["impl"])
    if tag == "torch":
        torch = importlib.import_module("torch")
        tensor = torch.from_numpy(content)
        return tensor.to(getattr(torch, value["dtype"])) if "dtype" in value else tensor
    if "fields" in value:  # Its class is not imported, but its attributes work.
        return collections.namedtuple("Restored", value["fields"], rename=True)(*content)
    return _CONSTRUCTORS[tag](content)
