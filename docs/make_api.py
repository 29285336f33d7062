"""Writes the API reference from the docstrings: python docs/make_api.py"""

import dataclasses
import enum
import inspect
import pathlib
import re

import jaxloop

PAGE = pathlib.Path(__file__).with_name("api.md")


class _Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Leaves out the annotations, which Python versions print differently."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and isinstance(default, type | enum.Enum):
            default = _Shown(getattr(default, "__name__", default))
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(x) for x in parameters if x.name != "self" and x.name[0] != "_"]))


def _is_ours(value):
    return (inspect.isclass(value) or inspect.isroutine(value)) and value.__module__.startswith("jaxloop")


def _members(cls, public):
    """Yields the public methods and properties, with those that come from a private base."""
    seen = set()
    for base in cls.__mro__:
        if base is not cls and base in public:
            break
        if not _is_ours(base):
            continue
        for name, member in vars(base).items():
            if name in seen or name.startswith("tree_") or (name[0] == "_" and name != "__call__"):
                continue
            seen.add(name)
            if isinstance(member, property):
                yield name, member.__doc__
            elif inspect.isroutine(member) and getattr(getattr(cls, name), "__module__", "").startswith("jaxloop"):
                yield name + signature(getattr(cls, name)), getattr(cls, name).__doc__


def entries():
    """Yields `(module, name with its signature, docstring, members)` for every public name."""
    modules = {name: module for name in jaxloop.__all__ if inspect.ismodule(module := getattr(jaxloop, name))}
    values = [(own, name, getattr(module, name)) for own, module in modules.items() for name in module.__all__]
    public = [value for _, _, value in values]
    for module, name, value in values:
        if not _is_ours(value) or value.__name__ != name:
            yield module, name, None, []
        elif not inspect.isclass(value):
            yield module, name + signature(value), value.__doc__, []
        else:
            is_made = _is_ours(value.__init__) if inspect.isfunction(value.__init__) else False
            head = name + (signature(value.__init__) if is_made or dataclasses.is_dataclass(value) else "")
            yield module, head, value.__doc__, list(_members(value, public))


def _markdown(docstring):
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring or ""))
    text = re.sub(r"(?m)^ {4}([*\w]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Attributes|Returns):\n *", r"\1:\n\n", text)


def page():
    lines, last = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."], None
    for module, head, docstring, members in entries():
        if module != last:
            lines += [f"## jaxloop.{module}", _markdown(getattr(jaxloop, last := module).__doc__)]
        name = head.partition("(")[0]
        lines += [f"### {module}.{name}", f"`{head}`" if head != name else "", _markdown(docstring)]
        lines += [f"**`{name}.{member}`**: {_markdown(text)}" for member, text in members if text]
    return "\n\n".join(filter(None, lines)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
