import io
import os
import stat
import tarfile
import zipfile

import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources import archives
from tests.models.sources import contents, empty_cache, fetch, sha256  # noqa: F401

FILES = {"model.onnx": b"graph", "data/weights é.bin": os.urandom(20_000)}


def tar(path, files, mode="w:gz"):
    """A file's value is its bytes, or a member's type and the target of its link."""
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            else:
                member.type, member.linkname = data
                archive.addfile(member)
    return str(path)


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            if isinstance(data, bytes):
                archive.writestr(name, data)
            else:
                member = zipfile.ZipInfo(name)
                member.external_attr = stat.S_IFLNK << 16
                archive.writestr(member, data[1])
    return str(path)


@pytest.fixture(params=["model.tar.gz", "model.zip"])
def packed(request, tmp_path):
    return lambda files: (zipped if "zip" in request.param else tar)(tmp_path / request.param, files)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("m.tar", "w"), ("m.tgz", "w:gz"), ("M.TAR.XZ", "w:xz"), ("m.tar.bz2", "w:bz2"), ("download", "w:gz")],
)
def test_each_kind_of_tar_is_unpacked_and_keeps_its_own_digest(tmp_path, name, mode):
    uri = tar(tmp_path / name, FILES, mode)
    digest = sha256((tmp_path / name).read_bytes())
    artifact = fetch(uri, sha256=digest)
    assert (contents(artifact.path), artifact.digest) == (FILES, digest)


@pytest.mark.parametrize("prefix", ["", "./", "export/", "export/1/"])
def test_wrapping_folders_and_what_macos_adds_are_left_behind(packed, prefix):
    files = {prefix + name: data for name, data in FILES.items()}
    assert contents(fetch(packed(files | {"__MACOSX/._model.onnx": b"fork"})).path) == FILES


def test_a_zip_from_powershell_has_its_folders(tmp_path):
    uri = zipped(tmp_path / "m.zip", {name.replace("/", "\\"): data for name, data in FILES.items()})
    assert contents(fetch(uri).path) == FILES


def test_a_volume_that_holds_only_an_archive_is_unpacked(tmp_path):
    (tmp_path / "configmap/net").mkdir(parents=True)
    tar(tmp_path / "configmap/net/model.tar.gz", FILES)
    assert contents(fetch("configmap://net", {"mounts": str(tmp_path)}).path) == FILES


def test_a_model_with_code_and_a_torch_archive_named_zip_are_left_packed(tmp_path):
    uri = zipped(tmp_path / "agent.zip", FILES)
    assert fetch(uri, code="x = 1").path == tmp_path / "agent.zip"
    uri = zipped(tmp_path / "traced.zip", {"traced/data.pkl": b"", "traced/constants.pkl": b""})
    assert fetch(uri).path == tmp_path / "traced.zip"


def test_an_unpacked_copy_is_reused_until_it_is_damaged(packed):
    uri = packed(FILES)
    first = fetch(uri).path / "model.onnx"
    written = first.stat().st_mtime_ns
    assert (fetch(uri).path / "model.onnx").stat().st_mtime_ns == written
    first.write_bytes(b"damaged")
    assert contents(fetch(uri).path) == FILES


def test_a_link_inside_the_archive_becomes_a_file(packed):
    path = fetch(packed({"snapshot/model.onnx": (tarfile.SYMTYPE, "../blob"), "blob": b"graph"})).path
    assert contents(path) == {"blob": b"graph", "snapshot/model.onnx": b"graph"}
    assert not (path / "snapshot/model.onnx").is_symlink()


def test_nothing_is_read_or_written_outside_the_folder(packed, tmp_path):
    secret = tmp_path / "secret"
    secret.write_bytes(b"kept")
    climb = "../" * 20 + str(secret)[1:]
    for files in (
        {climb: b"lost"},
        {str(secret): b"lost"},
        {"model.onnx": (tarfile.SYMTYPE, str(secret))},
        {"model.onnx": (tarfile.LNKTYPE, climb)},
        {"up": (tarfile.SYMTYPE, str(tmp_path)), "up/secret": b"lost"},
        {"a": (tarfile.SYMTYPE, "b"), "b": (tarfile.SYMTYPE, "a")},
    ):
        with pytest.raises(LoadError, match=r"points outside it|is no file of the archive"):
            fetch(packed(files))
        assert (secret.read_bytes(), secret.stat().st_nlink) == (b"kept", 1)


def test_a_pipe_is_refused(tmp_path):
    with pytest.raises(LoadError, match="neither a file, a folder nor a link"):
        fetch(tar(tmp_path / "m.tgz", {"model.onnx": (tarfile.FIFOTYPE, "")}))


def test_an_archive_past_a_limit_is_refused_and_leaves_nothing(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 2**20)
    monkeypatch.setattr(archives, "MOST_ENTRIES", 10)
    assert len(contents(fetch(packed({"a": bytes(2**20)})).path)["a"]) == 2**20
    for files, limit in [
        ({"large": bytes(2**20), "b": b"1"}, "unpacks to more than"),
        ({"large": bytes(2**20), "b": (tarfile.SYMTYPE, "large")}, "unpacks to more than"),
        ({f"large{index}": b"" for index in range(11)}, "more than 10 entries"),
    ]:
        with pytest.raises(LoadError, match=limit):
            fetch(packed(files))
    assert not list((tmp_path / "cache").rglob("large*"))


@pytest.mark.parametrize("name", ["m.tar", "m.tar.gz", "m.zip"])
def test_a_cut_or_changed_archive_is_refused(tmp_path, name):
    path = tmp_path / name
    zipped(path, FILES) if "zip" in name else tar(path, FILES, "w:gz" if "gz" in name else "w")
    whole = path.read_bytes()
    flipped = whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]
    for data in [whole[:1024], whole[:9000], *([flipped] if name != "m.tar" else [])]:
        path.write_bytes(data)
        with pytest.raises(LoadError, match="corrupt, or was cut short"):
            fetch(str(path))


def test_a_pointer_in_place_of_an_archive_is_left_for_the_format_to_name(tmp_path):
    (tmp_path / "m.tar.gz").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert fetch(str(tmp_path / "m.tar.gz")).path == tmp_path / "m.tar.gz"
