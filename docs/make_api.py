"""Writes the API reference from the docstrings: python docs/make_api.py

A name is public if its module's `__all__` lists it. So are the members of a public class, apart from those whose
docstring begins with "Internal.". With `--pin`, this also rewrites the list of public names that the tests check.
"""

import argparse
import dataclasses
import enum
import functools
import inspect
import pathlib
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jaxloop

PAGE = pathlib.Path(__file__).with_name("api.md")
PINNED = PAGE.parent.parent / "tests/api.txt"

_LIST_SECTIONS = ("Args", "Attributes", "Raises")
_TEXT_SECTIONS = ("Returns", "Yields", "Note", "Example", "Examples")
# A title on a line of its own, and the indented lines below it.
_SECTION = re.compile(rf"^({'|'.join(_LIST_SECTIONS + _TEXT_SECTIONS)}):\n((?: {{4}}.*\n|\n)+)", re.MULTILINE)
# A prompt, and the lines after it up to a blank one, as often as that repeats.
_DOCTEST = re.compile(r"^>>> .*(?:\n.+|\n+>>> .*)*", re.MULTILINE)


class Member(NamedTuple):
    """A method with its signature, or the name of a property or of a protocol's attribute."""

    head: str
    docstring: str | None


class Entry(NamedTuple):
    """A public name. `head` is the name, with its signature if it has one."""

    module: str
    head: str
    docstring: str | None
    members: list[Member]


class _Verbatim(str):
    """A default value that a signature shows without quotes."""

    __repr__ = str.__str__


def entries() -> Iterator[Entry]:
    """Yields every name in the `__all__` of a public module."""
    modules = {name: getattr(jaxloop, name) for name in jaxloop.__all__}
    modules = {name: module for name, module in modules.items() if inspect.ismodule(module)}
    public = [getattr(module, name) for module in modules.values() for name in module.__all__]
    public_classes = {value for value in public if inspect.isclass(value)}
    for module_name, module in modules.items():
        for name in module.__all__:
            value = getattr(module, name)
            if not _is_ours(value) or value.__name__ != name:  # A constant or an alias.
                yield Entry(module_name, name, None, [])
            elif inspect.isclass(value):
                members = list(_members(value, public_classes))
                yield Entry(module_name, name + _constructor_signature(value), value.__doc__, members)
            else:
                yield Entry(module_name, name + signature(value), value.__doc__, [])


def public_names() -> Iterator[str]:
    """Yields every public name and member, with its signature."""
    yield from (name for name in jaxloop.__all__ if name[0].isupper())
    for module, head, _, members in entries():
        yield f"{module}.{head}"
        yield from (f"{module}.{head.partition('(')[0]}.{member}" for member, _ in members)


def is_internal(cls: type, name: str) -> bool:
    """Whether a member is marked as internal. An override without a docstring is what it overrides."""
    for base in cls.__mro__:
        definition = vars(base).get(name)
        is_documented = isinstance(definition, property | functools.cached_property) or inspect.isroutine(definition)
        if is_documented and definition.__doc__:
            return definition.__doc__.lstrip().startswith("Internal.")
    return False


def signature(function: Callable) -> str:
    """Leaves out the annotations, which Python versions print differently."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        default = _shown_default(parameter.default)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _shown_default(default: object) -> object:
    if default is inspect.Parameter.empty:
        return default
    if isinstance(default, enum.Enum):
        return _Verbatim(default)
    if inspect.isclass(default) or inspect.isroutine(default):  # A function's repr holds its address.
        return _Verbatim(default.__name__)
    return default


def _constructor_signature(cls: type) -> str:
    has_own_init = inspect.isfunction(cls.__init__) and _is_ours(cls.__init__)
    if has_own_init or dataclasses.is_dataclass(cls):
        return signature(cls.__init__)
    return ""


def _is_ours(value: object) -> bool:
    if not inspect.isclass(value) and not inspect.isroutine(value):
        return False
    return (getattr(value, "__module__", None) or "").startswith("jaxloop")


def _is_protocol(cls: type) -> bool:
    return bool(vars(cls).get("_is_protocol"))  # `typing.is_protocol` needs Python 3.13.


def _members(cls: type, public_classes: set[type]) -> Iterator[Member]:
    """Yields the public members of a class, with those that it inherits from a private base."""
    definitions = {}
    for base in cls.__mro__:
        if base is not cls and base in public_classes:
            break
        if _is_ours(base):
            for name, definition in vars(base).items():
                definitions.setdefault(name, definition)
    if _is_protocol(cls):
        for name in inspect.get_annotations(cls):
            yield Member(name, None)
    for name, definition in definitions.items():
        if not _is_listed(name, cls):
            continue
        if isinstance(definition, property | functools.cached_property):
            yield Member(name, definition.__doc__)
        elif inspect.isroutine(definition) and _is_ours(getattr(cls, name, None)):
            method = getattr(cls, name)
            yield Member(name + signature(method), method.__doc__)


def _is_listed(name: str, cls: type) -> bool:
    if name.startswith("tree_"):  # The pytree protocol is for JAX to call.
        return False
    if is_internal(cls, name):
        return False
    if _is_protocol(cls) and name in ("__iter__", "__next__", "__len__", "__getitem__", "__enter__", "__exit__"):
        return True
    return name == "__call__" or not name.startswith("_")


def markdown(docstring: str | None) -> str:
    """Converts a docstring with Google-style sections."""
    text = inspect.cleandoc(docstring or "") + "\n"
    text = _SECTION.sub(_section, text)
    # Not `python`: the tests run those blocks of each page, and they run these as doctests already.
    return _DOCTEST.sub(r"```pycon\n\g<0>\n```", text).strip()


def _section(match: re.Match) -> str:
    title, body = match.groups()
    body = textwrap.dedent(body).strip()
    if title in _LIST_SECTIONS:
        body = re.sub(r"\n +", " ", body)  # An item continues on indented lines.
        body = re.sub(r"(?m)^`?([*\w.]+(?:, [*\w.]+)*)`?: ", r"- `\1`: ", body)
    return f"{title}:\n\n{body}\n\n"


def _blocks(entry: Entry) -> Iterator[str]:
    name = entry.head.partition("(")[0]
    yield f"### {entry.module}.{name}"
    if entry.head != name:
        yield f"`{entry.head}`"
    if entry.docstring:
        yield markdown(entry.docstring)
    value = getattr(getattr(jaxloop, entry.module), name)
    for member in entry.members:
        if member.docstring:
            yield f"**`{name}.{member.head}`**: {markdown(member.docstring)}"
        elif _is_protocol(value):  # Elsewhere, a member without a docstring overrides one that has it.
            yield f"**`{name}.{member.head}`**"


def page() -> str:
    """Returns the reference, as Markdown."""
    blocks = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."]
    current_module = None
    for entry in entries():
        if entry.module != current_module:
            current_module = entry.module
            blocks.append(f"## jaxloop.{entry.module}")
            blocks.append(markdown(getattr(jaxloop, entry.module).__doc__))
        blocks.extend(_blocks(entry))
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pin", action="store_true", help="Also rewrite tests/api.txt.")
    arguments = parser.parse_args()
    PAGE.write_text(page(), encoding="utf-8")
    if arguments.pin:
        PINNED.write_text("".join(f"{name}\n" for name in sorted(set(public_names()))), encoding="utf-8")
