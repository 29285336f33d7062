"""Lists the public names with their signatures. `python -m tests.api` writes them to tests/api.txt.

A name is public if its module's `__all__` lists it. So are the members of a public class, apart from those whose
docstring begins with "Internal.".
"""

import dataclasses
import enum
import functools
import inspect
import pathlib

import jaxloop

PINNED = pathlib.Path(__file__).with_name("api.txt")
PROPERTY = property | functools.cached_property


class Unquoted(str):
    __repr__ = str.__str__


def exports():
    """Returns the value of each public name of each public module, by "module.name"."""
    modules = {name: getattr(jaxloop, name) for name in jaxloop.__all__ if name.islower()}
    return {f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__}


def public_names():
    """Yields every public name and member, with its signature."""
    yield from (name for name in jaxloop.__all__ if not name.islower())
    public = exports()
    classes = set(filter(inspect.isclass, public.values()))
    for path, value in public.items():
        if not is_ours(value) or not path.endswith(f".{value.__name__}"):  # A constant or an alias.
            yield path
        elif inspect.isclass(value):
            has_own_init = is_ours(value.__init__) or dataclasses.is_dataclass(value)
            yield path + (signature(value.__init__) if has_own_init else "")
            yield from (f"{path}.{member}" for member in members(value, classes))
        else:
            yield path + signature(value)


def members(cls, public_classes):
    """Yields the public members of a class, with those that it inherits from a private base."""
    for base in cls.__mro__:
        if base is not cls and base in public_classes:
            return
        for name, definition in vars(base).items():
            is_private = name.startswith(("_", "tree_")) and name != "__call__"  # JAX calls `tree_flatten`.
            if is_private or not is_ours(base) or is_internal(cls, name):
                continue
            if isinstance(definition, PROPERTY):
                yield name
            elif inspect.isroutine(definition) and is_ours(getattr(cls, name, None)):
                yield name + signature(getattr(cls, name))


def is_ours(value):
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    return is_code and (getattr(value, "__module__", None) or "").startswith("jaxloop")


def is_internal(cls, name):
    """An override without a docstring is what it overrides."""
    for base in cls.__mro__:
        definition = vars(base).get(name)
        if (isinstance(definition, PROPERTY) or inspect.isroutine(definition)) and definition.__doc__:
            return definition.__doc__.lstrip().startswith("Internal.")
    return False


def signature(function):
    """Leaves out annotations and addresses, which differ between Python versions and between processes."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = Unquoted(default)
        elif default is not parameter.empty and (inspect.isclass(default) or inspect.isroutine(default)):
            default = Unquoted(default.__name__)
        if parameter.name != "self" and not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}\n" for name in sorted(set(public_names()))), encoding="utf-8")
