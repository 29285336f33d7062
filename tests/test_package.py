"""The package as a whole: its layers, what importing it does, and its docs and examples."""

import ast
import re

import pytest

from tests import parts

VALUES = {"types", "metrics", "outputs", "schedule", "errors", "distributed"}
VALUES |= {"_util", "_jaxpr", "_compat"}
PARTS = {"partition", "models", "data", "checkpoint", "writers"}
LOOPS = {"loop", "train_loop", "eval_loop", "outer_loop", "_engine", "_outer"}
TOOLS = {"_cli", "__main__", "debug", "harvest", "nn", "stats", "plan", "report", "testing"}
MAY_IMPORT = {
    **dict.fromkeys(TOOLS, VALUES | PARTS | LOOPS | TOOLS | {"actions", "step"}),
    **dict.fromkeys(VALUES | PARTS, VALUES),
    "actions": VALUES | {"checkpoint", "writers"},
    "step": VALUES | PARTS | {"actions"},
    **dict.fromkeys(LOOPS, VALUES | PARTS | LOOPS | {"actions", "step"}),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers_import_only_downwards():
    package = parts.ROOT / "jaxloop"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        names = list(imports(path))
        assert {name.split(".")[1] for name in names if name.startswith("jaxloop.")} <= MAY_IMPORT[own] | {own}, path
        assert not [name for name in names if "._src" in name or name.startswith("tensorflow")], path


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
    assert parts.python("-c", script).stdout == "3\n"


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [page for page in (parts.ROOT / "README.md", *sorted(parts.ROOT.glob("docs/*.md"))) if code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    assert "Traceback" not in parts.python("-c", code_of(page), cwd=tmp_path).stderr


def test_a_short_soak():
    assert "4 of 4 interruptions" in parts.python("benchmarks/soak.py", "--kills=4", "--seed=1").stdout
