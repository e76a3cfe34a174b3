"""The storage layer on a disk that fails, and on a real S3 server behind a proxy that does."""

import errno
import json
import os
import subprocess

import pytest
import s3fs
from flaky_store import EXPIRED, UNAVAILABLE, flaky_store
from support import DATA, WAM

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.launchers.cli import main

CALLS = {
    "exists": lambda url: storage.exists(f"{url}/a"),
    "list": lambda url: storage.list_names(url) == ["a"],
    "read": lambda url: storage.read_bytes(f"{url}/a") == b"old",
    "write": lambda url: storage.write_bytes(f"{url}/a", b"new") or storage.read_bytes(f"{url}/a") == b"new",
    "remove": lambda url: storage.remove(url) or not storage.exists(f"{url}/a"),
}


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    storage.write_bytes(f"{s3}/a", b"old")
    with flaky_store(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own few tries would hide whether ours work
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES])
def test_a_failed_stat_is_never_taken_for_absence(number, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("WAM_STORE_PATIENCE", "0")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"cannot look at {tmp_path}"):
        patch.setattr(os, "stat", fail)
        storage.exists(str(tmp_path))
    assert storage.exists(str(tmp_path)) and not storage.exists(str(tmp_path / "no"))


@pytest.mark.parametrize("call", CALLS)
def test_every_kind_of_call_waits_out_a_short_outage(call, s3, proxy):
    refusals = [UNAVAILABLE] * 3
    proxy.refuse = lambda _: refusals and refusals.pop()
    assert CALLS[call](s3) and not refusals


def test_a_store_that_stays_away_is_waited_for_once_and_gives_the_status_that_requeues(s3, proxy, monkeypatch, capsys):
    monkeypatch.setenv("WAM_STORE_PATIENCE", "0.3")
    requests = []
    proxy.refuse = lambda request: requests.append(request) or UNAVAILABLE
    assert main(["inspect", s3]) == 75
    assert "HTTP 503" in capsys.readouterr().err
    monkeypatch.setenv("WAM_STORE_PATIENCE", "300")
    requests.clear()
    with pytest.raises(OSError, match="run the same command again"):
        storage.exists(s3)
    assert len(requests) == 2
    proxy.refuse = lambda _: None
    assert storage.exists(s3)


def test_a_refusal_is_not_waited_for(s3, proxy, capsys):
    requests = []
    proxy.refuse = lambda request: requests.append(request.command) or (403, "AccessDenied")
    assert main(["inspect", s3]) == 1
    assert f"{s3}" in capsys.readouterr().err
    # s3fs asks for the object, and then whether it is a folder. Neither request is made again.
    assert requests == ["HEAD", "GET"]


@pytest.mark.parametrize("kind", ["file", "process"])
def test_keys_that_expire_are_renewed(kind, s3, proxy, tmp_path, monkeypatch):
    def give_keys(name):
        keys = {"Version": 1, "AccessKeyId": name, "SecretAccessKey": "test", "Expiration": "2099-01-01T00:00:00Z"}
        (tmp_path / "keys.json").write_text(json.dumps(keys))
        stored = f"aws_access_key_id = {name}\naws_secret_access_key = test"
        line = stored if kind == "file" else f"credential_process = cat {tmp_path / 'keys.json'}"
        (tmp_path / "credentials").write_text(f"[default]\n{line}\n")

    def refuse(request):
        if "Credential=old/" in request.headers["Authorization"]:
            give_keys("test")
            return EXPIRED
        return None

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    proxy.refuse = refuse
    for call in ("exists", "write"):
        give_keys("old")
        s3fs.S3FileSystem.clear_instance_cache()
        assert CALLS[call](s3)


def test_uploads_carry_no_checksum_that_other_providers_refuse(s3, proxy):
    names = []
    proxy.refuse = lambda request: names.extend(name.lower() for name in request.headers)
    assert CALLS["write"](s3)
    assert "authorization" in names and not [name for name in names if "checksum" in name or "trailer" in name]


@pytest.mark.parametrize("place", ["disk", "s3", "disk without hard links"])
def test_of_two_exclusive_writes_the_first_stays(place, request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    url = f"{request.getfixturevalue('s3') if place == 's3' else tmp_path}/out/file"
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)
    if place == "disk without hard links":
        monkeypatch.setattr(os, "link", refuse)
    storage.move_in(tmp_path / "first", url, exclusive=True)
    if place != "disk without hard links":
        answers, exists = [False], storage.exists  # as if both had looked before either wrote
        monkeypatch.setattr(storage, "exists", lambda url: answers.pop() if answers else exists(url))
    with pytest.raises(FileExistsError):
        storage.move_in(tmp_path / "second", url, exclusive=True)
    assert storage.read_bytes(url) == b"first"


def test_json_that_is_nested_too_deeply_is_named(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(UserError, match=r"deep\.json is not valid JSON"):
        storage.read_json(str(tmp_path / "deep.json"))


def test_a_reader_that_leaves_early_gets_no_complaint():
    command = [*WAM, "inspect", DATA / "shards_v1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_folder_that_cannot_be_looked_at_is_an_outage_and_not_a_file_in_the_way(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        storage.make_folder(tmp_path / "file")
    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(os, "stat", fail)
        storage.make_folder(tmp_path)
    assert raised.value.errno == errno.EIO
