import subprocess
import sys

import pytest

from ensemble_runtime.errors import LoadError
from tests.models.sources import fetch, sha256


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def test_each_local_scheme_finds_the_file(tmp_path):
    write(tmp_path, {"pvc/claim/v1/m.pt2": b"weights"})
    config = {"base": str(tmp_path / "pvc"), "mounts": str(tmp_path)}
    for uri in ("claim/v1/m.pt2", f"file://{tmp_path}/pvc/claim/v1/m.pt2", "pvc://claim/v1/m.pt2"):
        artifact = fetch(uri, config, sha256=sha256(b"weights").upper())
        assert (artifact.path, artifact.digest) == (tmp_path / "pvc/claim/v1/m.pt2", sha256(b"weights"))


def test_a_folders_digest_is_what_the_documented_command_prints(tmp_path):
    write(
        tmp_path, {"b": b"1", "a/z": b"2", "a.b c": b"3", "B": b"", ".git/x": b"4", "a/__pycache__/z": b"5"}
    )
    command = (
        r"find -L * -name '.*' -prune -o -name __pycache__ -prune -o -type f -print0"
        " | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum"
    )
    printed = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert fetch(str(tmp_path)).digest == printed.split()[0]


def test_a_link_to_a_parent_folder_is_not_followed_for_ever(tmp_path):
    before = fetch(str(write(tmp_path, {"a/b": b"1"}))).digest
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert fetch(str(tmp_path)).digest == before


def test_a_configmap_volume_has_the_digest_of_its_keys_alone(tmp_path):
    keys = {"join.py": b"def predict(): ...", "table": b"1"}
    volume = tmp_path / "configmap/joiner"
    write(volume / "..2027_01_01", keys)
    (volume / "..data").symlink_to("..2027_01_01")
    for key in keys:
        (volume / key).symlink_to(f"..data/{key}")
    config = {"mounts": str(tmp_path)}
    assert fetch("configmap://joiner", config).digest == fetch(str(write(tmp_path / "plain", keys))).digest
    assert fetch("configmap://joiner/join.py", config).path == volume / "join.py"


@pytest.mark.parametrize(
    ("uri", "local", "message"),
    [
        ("pvc://claim/m.onx", False, "m.onx does not exist; .* holds 'm.onnx'"),
        ("pvc://claim/../claim/m.onnx", False, "cannot have `..`"),
        ("pvc://other/m.onnx", True, "only in a cluster; use a path"),
        ("configmap://other", True, "no ConfigMap 'other'; add it to the manifest's file, or use a path"),
        ("configmap://other", False, "nothing is mounted at .*configmap/other"),
        ("file:///dev/null", False, "neither a file nor a folder"),
    ],
)
def test_a_missing_artifact_says_what_to_do(tmp_path, uri, local, message):
    write(tmp_path, {"pvc/claim/m.onnx": b""})
    with pytest.raises(LoadError, match=message):
        fetch(uri, {"mounts": str(tmp_path), "local": local})


def test_a_wrong_digest_is_refused_with_both_digests(tmp_path):
    with pytest.raises(LoadError, match=f"{sha256(b'new')}, but `sha256` says {sha256(b'old')}"):
        fetch(str(write(tmp_path, {"m": b"new"}) / "m"), sha256=sha256(b"old"))


@pytest.mark.parametrize(
    ("uri", "module", "library", "extra"),
    [("s3://b/m", "bucket", "obstore", "cloud"), ("hf://a/b", "hub", "huggingface_hub", "huggingface")],
)
def test_a_missing_library_names_the_pip_command(monkeypatch, uri, module, library, extra):
    monkeypatch.delitem(sys.modules, f"ensemble_runtime.models.sources.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(LoadError, match=rf"pip install 'ensemble-serving\[{extra}\]'"):
        fetch(uri)
