"""The trackers' real clients, offline. They are large and slow to start, so only `make test-trackers` runs this."""

import json
import shutil
import socket
import zipfile

import numpy as np
import pytest

from jaxloop import errors, writers
from tests import parts


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Turns off the clients' telemetry, and refuses what might be left of it."""
    settings = {
        "COMET_AUTO_LOG_ENV_DETAILS": "false",
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "COMET_OFFLINE_DIRECTORY": str(tmp_path / "comet"),
        "HOME": str(tmp_path),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def guarded(call, host_of):
        def checked(*arguments, **options):
            if host_of(*arguments) not in ("127.0.0.1", "::1", "localhost"):
                raise ConnectionRefusedError("Tests reach only loopback.")
            return call(*arguments, **options)

        return checked

    connect = guarded(socket.socket.connect, lambda _, to: to[0] if isinstance(to, tuple) else "localhost")
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))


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


def test_comet(tmp_path, said, monkeypatch):
    # Even offline, the client would ask cloud providers about this machine, and it has no setting against that.
    monkeypatch.setattr("comet_ml.experiment.get_env_cloud_details", lambda: None)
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
def test_comet_is_told_how_the_run_ended(tmp_path, monkeypatch, error):
    monkeypatch.setattr("comet_ml.experiment.get_env_cloud_details", lambda: None)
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
