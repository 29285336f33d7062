"""The trackers' real clients, offline. They are large and slow to start, so only `make test-trackers` runs this."""

import io
import json
import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

from jaxloop import errors, writers
from tests import parts
from tests.writers import loopback


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Turns off the clients' telemetry, and refuses what might be left of it."""
    settings = {
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "COMET_OFFLINE_DIRECTORY": str(tmp_path / "comet"),
        "HOME": str(tmp_path),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    # Where it may collect the environment, Comet's client asks cloud providers about this machine, even offline.
    monkeypatch.setattr("comet_ml.experiment.get_env_cloud_details", lambda: None)
    loopback.confine(monkeypatch)


def run_twice(directory, make, said):
    """The first launch logs to step 30, and leaves a checkpoint of step 20."""
    for total in (30, 50):
        with make() as writer:
            writer.write_hparams({"opt": {"lr": 0.5}})
            parts.logged_run(directory, writer, total)
            writer.write_images(total, {"image": np.ones((2, 4, 4, 1))})
            writer.write_texts(total, {"note": "hello"})
            writer.write_histograms(total, {"spread": np.arange(9.0)})
            writer.write_audios(total, {"sound": np.full((1, 80, 1), 0.5)}, sample_rate=8000)
        shutil.rmtree(directory / f"checkpoints/{total}")
    assert not said("failed")


def test_mlflow(tmp_path, said):
    import mlflow

    uri = f"sqlite:///{tmp_path}/store.db"
    run_twice(tmp_path, lambda: writers.MlflowWriter("test", tracking_uri=uri), said)
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert (run.data.params, run.info.status) == ({"opt.lr": "0.5"}, "FINISHED")
    history = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "train/loss"))
    assert history == [(step, step - 5.5) for step in range(10, 51, 10)]
    assert {x.path for x in client.list_artifacts(run.info.run_id)} == {"image", "note"}


def test_an_mlflow_store_that_fails_does_not_end_the_training(tmp_path, said):
    with writers.MlflowWriter(tracking_uri="nowhere://store") as writer:
        assert parts.logged_run(tmp_path, writer, 20).stop_reason == "completed"
    assert said("MlflowWriter failed")


def test_comet(tmp_path, said):
    run_twice(tmp_path, lambda: writers.CometWriter("test", online=False), said)
    keys = set()
    messages = []
    for path in (tmp_path / "comet").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            keys.add(json.loads(archive.read("experiment.json"))["offline_id"])
            messages += [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    metrics = [x["metric"] for x in messages if (x.get("metric") or {}).get("metricName") == "train/loss"]
    assert len(keys) == 1
    assert {(x["step"], x["metricValue"]) for x in metrics} == {(step, step - 5.5) for step in range(10, 51, 10)}
    assert {"visualization", "audio", "text-sample", "histogram3d"} <= {x.get("upload_type") for x in messages}
    assert "opt.lr" in str(messages)


def wandb_records(files):
    from wandb.proto import wandb_internal_pb2

    records = []
    for path in files:
        content = path.read_bytes()
        start = 7
        while start < len(content):  # A short run fits one block, in which a record is a 7-byte head and its data.
            size = int.from_bytes(content[start + 4 : start + 6], "little")
            records.append(wandb_internal_pb2.Record.FromString(content[start + 7 : start + 7 + size]))
            start += 7 + size
    return records


def test_wandb(tmp_path, said):
    run_twice(tmp_path, lambda: writers.WandbWriter("test", mode="offline", dir=tmp_path), said)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = wandb_records(files)
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item} for record in records]
    assert (len(files), len({path.name for path in files})) == (2, 1)
    assert {(row["step"], row["train/loss"]) for row in rows if "train/loss" in row} == {
        (step, step - 5.5) for step in range(10, 51, 10)
    }
    assert {"image", "note", "spread", "sound"} <= {name for row in rows for name in row}
    assert "opt.lr" in str(records)


ENDINGS = pytest.mark.parametrize("error", [ValueError, errors.Preempted])


def end_with(error, directory, writer):
    """The writer is closed apart from the error, as it is when the program exits."""

    def fail(state, outputs):
        raise error

    with pytest.raises(error):
        parts.logged_run(directory, writer, 20, fail)
    writer.close()


@ENDINGS
def test_mlflow_is_told_how_the_run_ended(tmp_path, error):
    import mlflow

    uri = f"sqlite:///{tmp_path}/store.db"
    end_with(error, tmp_path, writers.MlflowWriter(tracking_uri=uri))
    (run,) = mlflow.MlflowClient(uri).search_runs(["0"])
    assert run.info.status == ("FAILED" if error is ValueError else "KILLED")


@ENDINGS
def test_comet_is_told_how_the_run_ended(tmp_path, error):
    end_with(error, tmp_path, writers.CometWriter("test", online=False))
    with zipfile.ZipFile(next((tmp_path / "comet").glob("*.zip"))) as archive:
        messages = [json.loads(line) for line in archive.read("messages.json").splitlines()]
    others = {each["payload"]["key"]: each["payload"]["value"] for each in messages if each["type"] == "log_other"}
    assert others["outcome"] == ("failed" if error is ValueError else "preempted")


@ENDINGS
def test_wandb_is_told_how_the_run_ended(tmp_path, error):
    end_with(error, tmp_path, writers.WandbWriter("test", mode="offline", dir=tmp_path))
    records = wandb_records(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]
    assert any(record.HasField("preempting") for record in records) == (error is errors.Preempted)


SCRIPT = """
from unittest import mock
import pytest
from tests.writers import loopback
loopback.confine(pytest.MonkeyPatch())
import pathlib
from jaxloop import errors, writers
from tests import parts
writers._background._SECONDS_TO_FLUSH = 300
PASSWORD = "made-up-in-source"
{setup}
writer = writers.{writer}

def talk(state, outputs):
    writer.flush()  # The client has started by then.
    print("made-up-in-" + "console", flush=True)
    if outputs.step == 20:
        raise {error}

parts.logged_run(pathlib.Path("../run"), writer, 30, talk)
"""
COMET_SETUP = 'import comet_ml; mock.patch("comet_ml.experiment.get_env_cloud_details", lambda: None).start()'
PLACES = {"flag", "source", "diff", "remote", "environment", "console", "error"}


def launch(tmp_path, monkeypatch, writer, error='ValueError("made-up-in-" + "error")'):
    """Runs a script in a repository, with a secret in each of `PLACES`. It does not close its writer."""
    project = tmp_path / "project"
    project.mkdir()
    script = SCRIPT.format(setup=COMET_SETUP if "Comet" in writer else "", writer=writer, error=error)
    (project / "train.py").write_text(script)
    (project / "config.yaml").write_text("rate: 1\n")
    for command in (
        "init",
        "add .",
        "-c user.name=a -c user.email=a@localhost commit -m first",
        "remote add origin http://made-up-in-remote@127.0.0.1:9/made-up-in-remote.git",
    ):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
    (project / "config.yaml").write_text("rate: made-up-in-diff\n")
    monkeypatch.setenv("DATABASE", "made-up-in-environment")
    return parts.python("train.py", "--database", "made-up-in-flag", cwd=project, check=False)


def unpacked(content):
    """Returns the bytes, and those of all that is zipped in them."""
    if not content.startswith(b"PK\x03\x04"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return content + b"".join(unpacked(archive.read(name)) for name in archive.namelist())


def written(tmp_path):
    """All that has been written, also to the home directory."""
    project = tmp_path / "project"
    ours = [project / name for name in ("train.py", "config.yaml", ".git")]
    files = [path for path in tmp_path.rglob("*") if path.is_file() and not any(map(path.is_relative_to, ours))]
    return b"".join(unpacked(path.read_bytes()) for path in files)


@pytest.mark.parametrize(
    ("writer", "sent"),
    [
        ('WandbWriter("test", mode="offline")', set()),
        ('WandbWriter("test", mode="offline", settings={"quiet": True})', set()),
        ('WandbWriter("test", mode="offline", save_code=True)', {"source"}),
        ('WandbWriter("test", mode="offline", settings={"console": "auto"})', {"console", "error"}),
        ('WandbWriter("test", mode="offline", settings={"x_disable_meta": False})', {"flag"}),
        ('CometWriter("test", online=False)', set()),
        ('CometWriter("test", online=False, experiment_config=comet_ml.ExperimentConfig(name="a"))', set()),
        ('CometWriter("test", online=False, experiment_config=comet_ml.ExperimentConfig(parse_args=True))', {"flag"}),
        ('MlflowWriter("test", tracking_uri="sqlite:///../store.db")', set()),
    ],
)
def test_a_client_collects_only_what_it_is_asked_to(tmp_path, monkeypatch, writer, sent):
    done = launch(tmp_path, monkeypatch, writer)
    assert "ValueError: made-up-in-error" in done.stderr and "Writer failed" not in done.stderr
    shutil.rmtree(tmp_path / "run")
    content = written(tmp_path)
    assert b"train/loss" in content
    assert {place for place in PLACES if f"made-up-in-{place}".encode() in content} == sent


def test_an_unclosed_wandb_writer_is_marked_as_preempted(tmp_path, monkeypatch):
    done = launch(tmp_path, monkeypatch, 'WandbWriter("test", mode="offline")', "errors.Preempted")
    assert done.returncode == 143 and "Writer failed" not in done.stderr
    records = wandb_records(tmp_path.glob("project/wandb/offline-run-*/*.wandb"))
    assert any(record.HasField("preempting") for record in records)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]


def comet_points(directory):
    """Returns the steps of each metric, by the experiment's key."""
    points = {}
    for path in directory.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
            metrics = [x["metric"] for x in messages if x.get("metric")]
            key = json.loads(archive.read("experiment.json"))["offline_id"]
            points[key] = sorted((x["metricName"], x["step"]) for x in metrics)
    return points


def write_in_turns(first, second):
    with first, second:
        for step in range(3):
            for name, writer in ("a", first), ("b", second):
                writer.write_scalars(step, {name: 1.0})
                writer.flush()


def test_two_comet_writers(tmp_path, monkeypatch):
    monkeypatch.setenv("COMET_EXPERIMENT_KEY", "a" * 32)
    write_in_turns(writers.CometWriter("one", online=False), writers.CometWriter("two", online=False))
    points = comet_points(tmp_path / "comet")
    assert points.pop("a" * 32) == [("a", step) for step in range(3)]
    assert list(points.values()) == [[("b", step) for step in range(3)]]


def wandb_runs(directory):
    """Returns each launch's last record of its run, and its logged names."""
    runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = wandb_records([path])
        names = [x.key or x.nested_key[0] for record in records for x in record.history.item]
        runs.append(([record.run for record in records if record.HasField("run")][-1], names))
    return runs


def test_wandb_takes_the_run_that_the_environment_names(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "named")
    write_in_turns(*(writers.WandbWriter("test", mode="offline", dir=tmp_path) for _ in range(2)))
    counts = {run.run_id: (names.count("a"), names.count("b")) for run, names in wandb_runs(tmp_path)}
    assert counts.pop("named") == (3, 0) and list(counts.values()) == [(0, 3)]


@pytest.mark.parametrize("given_as", ["argument", "setting", "variable"])
@pytest.mark.parametrize("name", ["fork_from", "resume_from"])
def test_wandb_branches_once_and_then_resumes(tmp_path, monkeypatch, said, name, given_as):
    import wandb

    moment = "parent?_step=5"
    for total in (20, 40):
        options = {"argument": {name: moment}, "setting": {"settings": wandb.Settings(**{name: moment})}}
        if given_as == "variable":
            monkeypatch.setenv(f"WANDB_{name.upper()}", moment)
        with writers.WandbWriter("test", mode="offline", dir=tmp_path, **options.get(given_as, {})) as writer:
            parts.logged_run(tmp_path, writer, total)
    (first, first_names), (second, second_names) = wandb_runs(tmp_path)
    assert not said("failed") and first_names.count("train/loss") == second_names.count("train/loss") == 2
    assert first.run_id == second.run_id and (first.run_id == "parent") == (name == "resume_from")
    assert (first.branch_point.run, second.branch_point.run) == ("parent", "")


def test_mlflow_keeps_all_names_apart(tmp_path, said):
    import mlflow

    uri = f"sqlite:///{tmp_path}/store.db"
    names = ["a[0]", "a(0)", "a_0_", "x" * 250, "x" * 251, "x" * 252, "../up", "a//b", "plain"]
    values = {name: float(i) for i, name in enumerate(names)}
    with writers.MlflowWriter(tracking_uri=uri) as writer:
        writer.write_scalars(1, values)
        for rate in (1, 1, 2, 2, 1):
            writer.write_hparams({**values, "lr": rate, "long": "y" * 7000})
    (run,) = mlflow.MlflowClient(uri).search_runs(["0"])
    params = run.data.params
    assert [params.pop(name) for name in ("lr", "lr v2", "lr v3", "long")] == ["1", "2", "1", "y" * 6000]
    assert {name: float(text) for name, text in params.items()} == run.data.metrics
    assert sorted(run.data.metrics.values()) == list(values.values())
    assert run.data.metrics.keys() >= {"a_0_", "x" * 250, "plain"} and not said()
