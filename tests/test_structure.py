"""The rules of structure in docs/architecture.md, checked on the source."""

import ast
import functools
import importlib

import pytest

from tests import parts

PACKAGE = parts.ROOT / "jaxloop"
SHARED = {"_util", "_storage", "_state", "_adapt", "_jaxpr"}
# A part imports only from the layers before its own.
LAYERS = [
    {"_util"},
    {"_storage", "_state"},
    {"_adapt"},
    {"_jaxpr", "errors", "schedule", "metrics"},
    {"types"},
    {"distributed"},
    {"outputs"},
    {"data", "partition", "models", "checkpoint", "writers"},
    {"actions", "recovery", "trace"},
    {"step"},
    {"_engine"},
    {"loop"},
    {"train_loop", "eval_loop"},
    {"run"},
    {"outer_loop"},
    {"harvest", "stats"},
    {"nn", "optim", "debug", "plan", "report", "serving", "testing"},
    {"_cli"},
    {"__main__"},
]
NAMED_TUPLE_METHODS = {"_asdict", "_replace", "_fields", "_make"}


def trees_by_part():
    found = {}
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found.setdefault(part, {})[str(path.relative_to(parts.ROOT))] = ast.parse(path.read_text())
    return found


TREES = trees_by_part()
each_part = pytest.mark.parametrize("part", TREES)


def nodes(part, kind):
    for file, tree in TREES[part].items():
        for node in ast.walk(tree):
            if isinstance(node, kind):
                yield f"{file}:{node.lineno}", node


def imports(part):
    for place, node in nodes(part, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield place, (prefix + alias.name).split(".")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


@functools.cache
def defined_names(part):
    """The names that a part defines: functions, classes, variables, fields and attributes of `self`."""
    names = {node.name for _, node in nodes(part, ast.FunctionDef | ast.ClassDef)}
    names |= {node.id for _, node in nodes(part, ast.Name) if isinstance(node.ctx, ast.Store)}
    stored = [node for _, node in nodes(part, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    return names | {node.attr for node in stored if is_self(node.value)}


@each_part
def test_a_part_uses_only_what_the_others_export(part):
    """A package exports its public names, which `__all__` lists, and its internal ones, which that leaves out."""
    used = [(place, path[1:]) for place, path in imports(part) if path[0] == "jaxloop"]
    modules = {path[0] for _, path in used if len(path) == 1}
    for place, node in nodes(part, ast.Attribute):
        if isinstance(node.value, ast.Name) and node.value.id in modules and is_private(node.attr):
            used.append((place, [node.value.id, node.attr]))
    faults = []
    for place, (other, *names) in used:
        if other in SHARED | {part} or not names or part == "__main__":
            continue
        if len(names) > 1 or is_private(names[0]) or not hasattr(importlib.import_module(f"jaxloop.{other}"), names[0]):
            faults.append(f"{place}: {other}.{'.'.join(names)}")
    assert not faults


@each_part
def test_no_private_attribute_is_used_across_parts(part):
    own = defined_names(part) | NAMED_TUPLE_METHODS
    others = set().union(*(defined_names(other) for other in TREES if other != part))
    used = [(place, node.attr) for place, node in nodes(part, ast.Attribute)]
    for place, call in nodes(part, ast.Call):
        by_name = isinstance(call.func, ast.Name) and call.func.id in ("getattr", "hasattr", "setattr")
        if by_name and isinstance(call.args[1], ast.Constant):
            used.append((place, call.args[1].value))
    assert not [f"{place}: {name}" for place, name in used if is_private(name) and name in others - own]


@each_part
def test_no_object_assigns_the_attributes_of_another(part):
    """A function may still fill in an object that it has just made. `sys.excepthook` has no other setter."""
    faults = set()
    for place, function in nodes(part, ast.FunctionDef):
        inside = list(ast.walk(function))
        made = set()
        for node in inside:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                made |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        for node in inside:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                is_new = isinstance(node.value, ast.Name) and node.value.id in made
                if not (is_self(node.value) or is_new or ast.unparse(node) == "sys.excepthook"):
                    faults.add(f"{place}: {ast.unparse(node)}")
    assert not faults


@each_part
def test_a_layer_imports_only_from_those_before_it(part):
    depth = next(i for i, layer in enumerate(LAYERS) if part in layer)
    allowed = set().union({part}, *LAYERS[:depth])
    assert not [(place, path) for place, path in imports(part) if path[0] == "jaxloop" and path[1] not in allowed]
    assert not [place for place, path in imports(part) if "_src" in path or path[0] == "tensorflow"]


def test_the_root_has_few_private_modules():
    assert {part for part in TREES if is_private(part)} == SHARED | {"_engine", "_cli"}
