"""Unpacks `.tar.gz` and `.zip` artifacts. Only plain files are written, and only inside the given folder."""

import lzma
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources.artifact import belongs

GIB = 2**30
# Weights hardly compress, so an archive that grows much more than this is no model.
MOST_GROWTH = 100
ALWAYS_ALLOWED_BYTES = GIB
MOST_ENTRIES = 100_000

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# torch and Keras save a model as a zip archive, which they read as it is.
_MODEL_MEMBERS = {"constants.pkl", "archive_format", "model.weights.h5"}
_LONGEST_LINK = 4096
_CORRUPT = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


class _Entry(NamedTuple):
    name: str
    size: int = 0
    open: Callable[[], IO[bytes] | None] | None = None  # a file's
    link: str | None = None  # a link's target, from the top of the archive


def archive_in(path: Path) -> Path | None:
    """The artifact if it is an archive, or the archive that is all that its folder holds."""
    if path.is_dir():
        path = _only_child(path) or path
    name = path.name.lower()
    if not path.is_file() or (name.endswith(_SUFFIXES) and _is_text(path)):
        return None
    if name.endswith(".zip"):
        return None if _is_saved_model(path) else path
    return path if name.endswith(_SUFFIXES) or (not path.suffix and _is_tar(path)) else None


def unpack(archive: Path, folder: Path) -> None:
    limit = max(ALWAYS_ALLOWED_BYTES, MOST_GROWTH * archive.stat().st_size)
    entries = _zip_entries(archive) if archive.suffix.lower() == ".zip" else _tar_entries(archive)
    links = {}
    size = 0
    try:
        for count, entry in enumerate(entries, start=1):
            size += entry.size
            _check_limits(count, size, limit)
            name = _inside(entry.name)
            if entry.link is not None:
                links[name] = posixpath.normpath(entry.link)
            elif entry.open and not name.startswith("__MACOSX/"):
                _write(entry.open(), folder / name)
    except (*_CORRUPT, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault; gzip's and bzip2's have no number
            raise
        raise LoadError(f"the archive is corrupt, or was cut short ({error})") from None
    for name in links:
        size += _link(folder, name, links)
        _check_limits(0, size, limit)  # a link takes no room, but is read again for the digest


def content_of(folder: Path) -> Path:
    """Where the model is, below the folders that only wrap it."""
    while (child := _only_child(folder)) and child.is_dir():
        folder = child
    return folder


def _only_child(folder: Path) -> Path | None:
    children = [child for child in folder.iterdir() if belongs(child.name)]
    return children[0] if len(children) == 1 else None


def _is_text(path: Path) -> bool:
    """Such as a login page or a Git LFS pointer, which `formats/unservable.py` will name."""
    with path.open("rb") as file:
        return not re.search(rb"[\x00-\x08]|^BZh", file.read(512))


def _is_saved_model(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(posixpath.basename(name) in _MODEL_MEMBERS for name in archive.namelist())


def _is_tar(path: Path) -> bool:
    """For a download whose address gives it no suffix. Any run of zeros would pass for an empty archive."""
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except _CORRUPT:
        return False


def _tar_entries(path: Path) -> Iterator[_Entry]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile():
                yield _Entry(member.name, member.size, partial(archive.extractfile, member))
            elif member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                yield _Entry(member.name, link=posixpath.join(start, member.linkname))
            elif member.isdir():
                yield _Entry(member.name)
            else:
                raise LoadError(f"{member.name!r} in the archive is neither a file, a folder nor a link")
        # tarfile stops at the first header that it cannot read, and before gzip's checksum.
        assert archive.fileobj
        rest = archive.fileobj.read(2**24)
        if not rest or any(rest):
            raise tarfile.ReadError("it does not end as a tar archive does")


def _zip_entries(path: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # as PowerShell writes them
            if member.flag_bits & 1:
                raise LoadError("the archive has a password; pack it without one")
            if name.endswith("/"):
                yield _Entry(name)
            elif stat.S_ISLNK(member.external_attr >> 16) and member.file_size <= _LONGEST_LINK:
                target = archive.read(member).decode(errors="replace")
                yield _Entry(name, link=posixpath.join(posixpath.dirname(name), target))
            else:  # zipfile reads no more than the size that a member declares
                yield _Entry(name, member.file_size, partial(archive.open, member))


def _check_limits(count: int, size: int, limit: int) -> None:
    if count > MOST_ENTRIES:
        raise LoadError(f"the archive has more than {MOST_ENTRIES:,} entries; unpack it yourself")
    if size > limit:
        raise LoadError(
            f"the archive unpacks to more than {limit / GIB:.1f} GiB, the limit for one of its size; "
            "unpack it yourself"
        )


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in name.split("/"):
        raise LoadError(f"{name!r} in the archive points outside it; pack it with relative paths")
    return posixpath.normpath(name)


def _write(source: IO[bytes] | None, to: Path) -> None:
    assert source is not None
    to.parent.mkdir(parents=True, exist_ok=True)
    with source, to.open("wb") as file:
        shutil.copyfileobj(source, file, 2**20)


def _link(folder: Path, name: str, links: dict[str, str]) -> int:
    """Makes a hard link, since a symbolic one could lead a reader elsewhere. Returns the file's size."""
    target = links[name]
    for _ in range(8):
        target = links.get(target, target)
    if target.startswith(("/", "../")) or not (folder / target).is_file():
        raise LoadError(
            f"{name!r} is a link to {links[name]!r}, which is no file of the archive; "
            "pack the files themselves, as `tar --dereference` does"
        )
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).hardlink_to(folder / target)
    return (folder / name).stat().st_size
