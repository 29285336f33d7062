"""Installs the package as users do, outside the checkout. It is slow, so only `make test-install` runs this."""

import configparser
import os
import shutil
import subprocess
import sys

import pytest

from tests import parts

CONFIG = configparser.ConfigParser()
CONFIG.read(parts.ROOT / "setup.cfg")
USES = {
    "comet": "jl.writers.CometWriter()",
    "export": "jl.ExportAction('out')",
    "mlflow": "jl.writers.MlflowWriter()",
    "plot": "jl.writers.CsvWriter('out').write_scalars(1, {'a': 1}); jl.report.plot('out')",
    "s3": "jl.CheckpointSpec('s3://bucket/run')",
    "tensorboard": "jl.writers.TensorBoardWriter('out')",
    "wandb": "jl.writers.WandbWriter()",
}
TELEMETRY_OFF = {
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def run(*command, cwd, check=True):
    environment = {**os.environ, **TELEMETRY_OFF, "PYTHONPATH": ""}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run("git", "clone", parts.ROOT, "clone", cwd=directory)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=directory)
    return next(directory.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    def into_a_new_environment(requirement):
        run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
        run("env/bin/pip", "install", "--no-compile", requirement, cwd=tmp_path)

    yield into_a_new_environment
    shutil.rmtree(tmp_path / "env")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_digits_and_the_command(source, wheel, install, tmp_path):
    url = parts.ROOT.as_uri().replace("file://", "git+file://localhost")  # An older pip needs the host.
    install(f"{wheel}[examples]" if source == "wheel" else f"jaxloop[examples] @ {url}")
    shutil.copy(parts.ROOT / "examples/digits.py", tmp_path)
    assert run("env/bin/python", "digits.py", cwd=tmp_path).stdout.startswith("test accuracy 0.9")
    assert "verified" in run("env/bin/jaxloop", "inspect", "runs/digits/checkpoints", "--verify", cwd=tmp_path).stdout
    assert "Wrote" in run("env/bin/jaxloop", "report", "runs/digits", cwd=tmp_path).stdout
    assert list(tmp_path.glob("env/lib/*/site-packages/jaxloop/py.typed"))


def test_without_extras_the_core_runs_and_each_is_named(wheel, install, tmp_path):
    install(wheel)
    readme = (parts.ROOT / "README.md").read_text().split("```python")[1].split("```")[0]
    assert "accuracy" in run("env/bin/python", "-c", readme, cwd=tmp_path).stdout
    for extra, use in USES.items():
        assert (
            f'".[{extra}]"'
            in run("env/bin/python", "-c", f"import jaxloop as jl; {use}", cwd=tmp_path, check=False).stderr
        )


@pytest.mark.parametrize("extra", sorted(set(CONFIG["options.extras_require"]) - {"dev", "examples"}))
def test_each_extra(extra, wheel, install, tmp_path):
    install(f"{wheel}[{extra}]")
    run("env/bin/python", "-c", f"import jaxloop as jl; {USES.get(extra, '')}", cwd=tmp_path)
    assert "No broken requirements" in run("env/bin/pip", "check", cwd=tmp_path).stdout
