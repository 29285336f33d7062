"""Plain data as strict JSON and back, with the types that JSON lacks. Nothing in it can run code."""

import base64
import importlib
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _tree


def encode(value: Any, where: str) -> Any:
    """Returns a copy of `value` that `json` can write. A tag, such as `{"$": "tuple"}`, marks what it cannot."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if isinstance(value, Mapping):
        if all(type(key) is str and key != "$" for key in value):
            return {key: encode(item, f"{where}/{key}") for key, item in value.items()}
        return {"$": "dict", "value": [[encode(k, where), encode(x, f"{where}/{k}")] for k, x in value.items()]}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{where}/{i}") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"$": "set" if isinstance(value, set) else "tuple", "value": items}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if _tree.is_key(value):
        return {"$": "key", "impl": str(jax.random.key_impl(value)), "value": encode(jax.random.key_data(value), where)}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"$": "torch", "value": encode(value.cpu().numpy(), where)}
    if _tree.is_array(value) and value.dtype != object:
        array = np.asarray(jax.device_get(value))
        dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return {"$": tag, "dtype": dtype, "shape": list(array.shape), "value": encode(array.tobytes(), where)}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers, strings, bytes, "
        "arrays, None, and lists, tuples, sets and dicts of those."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item) for key, item in value.items()}
    tag, inner = value["$"], decode(value["value"])
    if tag in ("array", "scalar"):
        array = np.frombuffer(inner, jnp.dtype(value["dtype"])).reshape(value["shape"]).copy()
        return array[()] if tag == "scalar" else array
    if tag == "key":
        return jax.random.wrap_key_data(inner, impl=value["impl"])
    if tag == "torch":
        return importlib.import_module("torch").from_numpy(inner)
    readers: dict[str, Any] = {"float": float, "dict": dict, "tuple": tuple, "set": set, "bytes": base64.b64decode}
    return readers[tag](inner)
