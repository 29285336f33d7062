"""Paths as users give them. `_files` reads and writes them."""

import os
import re
import urllib.parse
import urllib.request

from etils import epath

from jaxloop._util import _extras

PathLike = str | os.PathLike[str]

_BUCKET_SCHEMES = ("gs", "s3", "az", "hf")
_CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
_URL = re.compile(r"([A-Za-z][\w+.-]*)://")


def scheme(path: PathLike) -> str | None:
    """Returns, say, "gs" for `gs://bucket`; None for a path in the file system."""
    match = _URL.match(os.fspath(path))
    return match[1] if match else None


def is_local(path: PathLike) -> bool:
    """Whether the path is in the file system, rather than in a bucket."""
    return scheme(path) is None


def resolve(name: str, path: PathLike) -> epath.Path:
    """Returns the argument `name` as an absolute path, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"`{name}` must be a path; got {path!r}.")
    text = os.fspath(path)
    kind = scheme(text)
    if re.match("(gs|s3):/[^/]", text):
        raise ValueError(f"`{name}` is {text}: `pathlib` drops a slash from a URL. Pass a string, or an `epath.Path`.")
    if kind is None:
        return _local(text)
    if kind == "file":
        url = urllib.parse.urlsplit(text, allow_fragments=False)
        if url.netloc not in ("", "localhost"):
            raise ValueError(f"`{name}` is {text}, a file on the host {url.netloc!r}. A local one has three slashes.")
        return _local(urllib.request.url2pathname(url.path))
    if kind not in _BUCKET_SCHEMES:
        raise ValueError(f"`{name}` is {text}, but jaxloop cannot use {kind}://. Give a local path, gs:// or s3://.")
    if not text.partition("://")[2].strip("/"):
        raise ValueError(f"`{name}` is {text}, which names no bucket.")
    if kind in _CLIENTS:
        package, extra = _CLIENTS[kind]
        _extras.require(package, extra, f"The path {text}")
    return epath.Path(text)


def _local(text: str) -> epath.Path:
    absolute = os.path.abspath(os.path.expanduser(text))
    path = epath.Path(absolute)
    # epath takes `/gs/x` for `gs://x`. To the system, `//gs/x` is the same file.
    return path if is_local(path) else epath.Path(f"/{absolute}")
