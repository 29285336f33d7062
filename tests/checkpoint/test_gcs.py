"""What gcsfs does, by its source: its own errors, raised from stand-ins. No `gs://` path is opened."""

import errno
import json
import sys

import aiohttp
import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs import retry
from google.api_core import exceptions
from google.auth import exceptions as auth

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._storage import _files, _retry
from jaxloop.checkpoint import _orbax
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from tests.checkpoint.test_buckets import killed_at
from tests.checkpoint.test_faults import fit, steps

DENIAL = "a@b.invalid does not have storage.objects.get access to the Google Cloud Storage object"


def answer(status, message="Try again"):
    """Returns the error that gcsfs makes of a response."""
    try:
        retry.validate_response(status, json.dumps({"error": {"message": message}}), "b/bucket/o/" + "long" * 99)
    except Exception as error:
        return error


PASSING = {
    **{str(status): lambda status=status: answer(status) for status in (408, 429, 500, 502, 503)},
    "bad request": lambda: answer(400, "The upload is invalid"),
    "checksum": retry.ChecksumError,
    "disconnected": aiohttp.ServerDisconnectedError,
    "folders": lambda: exceptions.ServiceUnavailable("Try again"),
    "token": lambda: auth.TransportError("Try again"),
}
DENIED = {
    "401": lambda: answer(401, DENIAL),
    "403": lambda: answer(403, DENIAL),
    "folders": lambda: exceptions.PermissionDenied(DENIAL),
    "no credentials": lambda: auth.DefaultCredentialsError(DENIAL),
}


class Hierarchical(MemoryFileSystem):
    """A write makes the folders above it. They stay until `rmdir`, and `find` lists them only if it is asked to."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("az://"))

    def _open(self, path, mode="rb", **options):
        if "r" not in mode:
            parents = epath.Path(self._strip_protocol(path)).parents
            self.pseudo_dirs.extend({str(parent) for parent in parents} - {"/", *self.pseudo_dirs})
        return super()._open(path, mode, **options)

    def ls(self, path, detail=True, **options):
        found = [{**each, "name": each["name"].lstrip("/")} for each in super().ls(path, True)]
        return found if detail else [each["name"] for each in found]

    def find(self, path, withdirs=False, detail=False):
        keys = [*self.store, *(self.pseudo_dirs if withdirs else ())]
        found = {key[1:]: self.info(key) for key in keys if key.startswith(self._strip_protocol(path) + "/")}
        return found if detail else list(found)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(_retry, "SECONDS_FOR_A_DISK", 0.2)
    monkeypatch.setattr(_retry, "SECONDS_FOR_A_BUCKET", 0.2)


@pytest.fixture
def folders(monkeypatch):
    """A directory in that bucket, under a scheme that Orbax does not take for GCS."""
    monkeypatch.setattr(Hierarchical, "store", {})
    monkeypatch.setattr(Hierarchical, "pseudo_dirs", [""])
    filesystem = fsspec.filesystem
    monkeypatch.setattr(fsspec, "filesystem", lambda kind, **_: Hierarchical() if kind == "az" else filesystem(kind))
    return epath.Path("az://bucket/run")


def fail(patch, owner, name, make_error, times):
    """Returns the list of the failures so far."""
    function, failures = getattr(owner, name), []

    def flaky(*arguments, **options):
        if len(failures) < times:
            failures.append(make_error())
            raise failures[-1]
        return function(*arguments, **options)

    patch.setattr(owner, name, flaky)
    return failures


def test_folders_go_with_their_step(folders):
    for step in (1, 2):
        with checkpoint.Store(folders, keep=1) as store:
            store.save(step, {"w": step})
    assert _files.names(folders) == ["2"]


@pytest.mark.parametrize("changes", [3, 6, 9])
def test_a_step_whose_save_was_killed_is_saved_again(folders, monkeypatch, changes):
    with checkpoint.Store(folders) as store, killed_at(changes):
        store.save(1, {"w": 1})
        store.wait()
    assert _files.is_dir(folders / "1") and not checkpoint.steps(folders)
    start = _orbax.Saver.start

    def start_as_on_gcs(self, path, *arguments):
        assert not _files.exists(folders / path.name), "Orbax refuses a directory that exists."
        start(self, path, *arguments)

    monkeypatch.setattr(_orbax.Saver, "start", start_as_on_gcs)
    checkpoint.save(folders, {"w": 2}, 1)
    assert checkpoint.restore(folders, {"w": 0}) == {"w": 2} and _files.names(folders) == ["1"]


@pytest.mark.parametrize("name", ["1", "7.replaced"])
def test_folders_without_files_are_not_in_the_way(folders, name):
    _files.write(folders / name / "jaxloop/metadata", b"")
    _files.remove(folders / name / "jaxloop/metadata")
    checkpoint.save(folders, {"w": 2}, 1)
    assert checkpoint.restore(folders, {"w": 0}) == {"w": 2} and _files.names(folders) == ["1"]


def test_a_zonal_bucket_is_refused(folders, monkeypatch):
    failures = fail(monkeypatch, Hierarchical, "cp_file", lambda: NotImplementedError("Zonal objects"), 99)
    with pytest.raises(CheckpointError, match=r"cannot copy files, such as a zonal one.*regional"):
        checkpoint.Store(folders)
    assert len(failures) == 1 and not _files.names(folders)


@pytest.mark.parametrize("kind", PASSING)
def test_what_may_pass_is_tried_again_within_orbax(tmp_path, monkeypatch, kind):
    fit(tmp_path, 2)
    reads = fail(monkeypatch, _orbax, "read", PASSING[kind], 2)
    saves = fail(monkeypatch, _orbax.Saver, "start", PASSING[kind], 1)
    monkeypatch.setattr(_retry, "SECONDS_FOR_A_DISK", 5)
    assert fit(tmp_path, 3)["total"] == 3
    assert (len(reads), len(saves)) == (2, 1)
    assert steps(tmp_path) == [1, 2, 3] and not (tmp_path / "ck/damaged").exists()


@pytest.mark.parametrize("kind", DENIED)
def test_a_denial_within_orbax_is_raised_at_once(tmp_path, kind):
    fit(tmp_path, 2)
    for owner, name in (_orbax, "read"), (_orbax.Saver, "start"):
        with pytest.MonkeyPatch.context() as patch:
            failures = fail(patch, owner, name, DENIED[kind], 1)
            with pytest.raises(CheckpointError, match=DENIAL) as caught:
                fit(tmp_path, 3)
        assert failures and not isinstance(caught.value, DamagedCheckpointError)
    assert steps(tmp_path)[:2] == [1, 2] and not (tmp_path / "ck/damaged").exists()


@pytest.mark.parametrize("kind", DENIED)
def test_a_denial_names_the_permission_before_the_first_step(folders, monkeypatch, kind):
    failures = fail(monkeypatch, Hierarchical, "put_file", DENIED[kind], 99)
    with pytest.raises(PermissionError, match=f"cannot be written.*{DENIAL}"):
        checkpoint.Store(folders)
    assert len(failures) == 1


def test_a_missing_folder_is_no_failure():
    assert _retry.code_of(exceptions.NotFound("No folder")) == _retry.code_of(answer(404)) == errno.ENOENT


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"\[gcs\]"):
        jl.CheckpointSpec("gs://bucket/run")
