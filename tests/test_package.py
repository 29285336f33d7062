"""The package as a whole: what it imports, what importing it does, and the code in its docstrings."""

import ast
import doctest

import pytest

from tests import parts

SOURCES = sorted((parts.ROOT / "jaxloop").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_neither_tensorflow_nor_a_librarys_private_source_is_imported():
    for path in SOURCES:
        assert not [name for name in imports(path) if "._src" in name or name.startswith("tensorflow")], path


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, flax.linen, optax
before = dict(jax.config.values)
import jaxloop
assert dict(jax.config.values) == before
assert not {"orbax.checkpoint", "equinox", "tensorflow", "rich.live"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""
    assert parts.python("-c", script, defaults=True).stdout == "3\n"


def docstring_examples():
    """Yields a doctest for each docstring that has examples. It starts with no names, as a reader's session does."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                continue
            docstring = ast.get_docstring(node, clean=False) or ""
            if ">>>" not in docstring:
                continue
            file = str(path.relative_to(parts.ROOT))
            name = file if isinstance(node, ast.Module) else f"{file}:{node.name}"
            first_line = node.body[0].lineno - 1
            yield doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, file, first_line)


@pytest.mark.parametrize("example", list(docstring_examples()), ids=lambda example: example.name)
def test_the_example_in_a_docstring_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(example, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("loop", ["outer", "own"])
def test_a_short_soak(loop):
    """With XLA's defaults, since results must be bit-equal in the machine code that users run."""
    printed = parts.python("benchmarks/soak.py", f"--loops={loop}", "--kills=4", "--seed=1", defaults=True).stdout
    assert f"{loop}: 4 of 4 interruptions" in printed


def test_the_accelerator_benchmark_runs_small_on_a_cpu():
    printed = parts.python("benchmarks/accelerator.py", "--small", "--rounds=1").stdout
    rows = [" ".join(row.split()) for row in printed.splitlines()]
    assert sum(row.endswith("yes yes") for row in rows) == 2
    parts_that_ran = [row.split()[0] for row in rows if row.startswith("(")]
    assert parts_that_ran == ["(gpt2,mixed,deterministic", "(small", "(stall", "(resume", "(memory"]


def test_a_short_soak_with_repairs():
    printed = parts.python("benchmarks/soak_repair.py", "--events=5", "--processes=1", defaults=True).stdout
    assert "ended equal to their twins" in printed
