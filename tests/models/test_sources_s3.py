"""`s3://` against SeaweedFS, a real S3 server. `gs://` and `az://` run the same code."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack

import psutil
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources import bucket as reader
from tests.models.sources import contents, empty_cache, fetch, sha256  # noqa: F401
from tests.tools import program


def port_flags():
    flags = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as held:
        return {f: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for f in flags}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("s3"), port_flags()
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *(
            program("weed"),
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ),
        *(
            "-master.peers=none",
            "-master.volumeSizeLimitMB=16",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
        ),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log) as weed,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['-s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        try:
            store = S3Store("models", client_options={"allow_http": True}, retry_config={"max_retries": 0})
            while True:
                try:
                    store.put("ready", b"1")  # an administrator's first write makes the bucket
                    break
                except (BaseError, FileNotFoundError):
                    with pytest.raises(subprocess.TimeoutExpired):
                        weed.wait(0.1)
            assert {c.laddr.ip for c in psutil.Process(weed.pid).net_connections()} == {"127.0.0.1"}
            yield store
        finally:
            weed.kill()


def put(bucket, prefix, files):
    for name, data in files.items():
        bucket.put(prefix + name, data)


def test_an_object_is_downloaded_once_and_again_when_it_changes(bucket):
    weights = os.urandom(3_000_000)
    bucket.put("one/model.pt2", weights)
    first = fetch("s3://models/one/model.pt2")
    assert (first.path.name, first.path.read_bytes(), first.digest) == ("model.pt2", weights, sha256(weights))

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(reader, "save")
        assert fetch("s3://models/one/model.pt2") == first

    bucket.put("one/model.pt2", weights[::-1])
    assert fetch("s3://models/one/model.pt2").path.read_bytes() == weights[::-1]


@pytest.mark.parametrize("uri", ["s3://models/bert", "s3://models/bert/"])
def test_a_prefix_becomes_a_folder_with_the_digest_of_a_local_copy(bucket, uri):
    files = {"config.json": b"{}", "sub folder/vocab+1.txt": b"a", "__init__.py": b""}
    put(bucket, "bert/", {**files, ".git/config": b"hidden"})
    bucket.put("bert-large/config.json", b"another model")
    artifact = fetch(uri)
    assert contents(artifact.path) == files
    assert artifact.digest == fetch(str(artifact.path)).digest


def test_a_deleted_object_leaves_the_folder(bucket):
    put(bucket, "shrinks/", {"a": b"1", "b": b"2"})
    fetch("s3://models/shrinks")
    bucket.delete("shrinks/b")
    assert contents(fetch("s3://models/shrinks").path) == {"a": b"1"}


def test_a_prefix_that_is_replaced_during_the_download_is_not_mixed(bucket, monkeypatch):
    put(bucket, "moving/", {"a": b"old", "b": b"old"})
    save = reader.save

    def save_then_replace(*arguments):
        save(*arguments)
        put(bucket, "moving/", {"a": b"new", "b": b"new"})

    monkeypatch.setattr(reader, "save", save_then_replace)
    assert contents(fetch("s3://models/moving").path) == {"a": b"new", "b": b"new"}


def test_a_missing_object_or_bucket_is_named(bucket):
    with pytest.raises(LoadError, match=r"s3://models/absent\.pt2: the object is missing"):
        fetch("s3://models/absent.pt2")
    with pytest.raises(LoadError, match=r"s3://absent/model\.pt2: .*NoSuchBucket"):
        fetch("s3://absent/model.pt2")


def test_a_wrong_key_points_to_the_credentials_without_showing_them(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    with pytest.raises(LoadError, match="check the pod's credentials") as refused:
        fetch("s3://models/ready")
    assert "mistaken" not in str(refused.value)
