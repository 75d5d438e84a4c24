"""Tells tabular models apart by how their files begin, since `.json`, `.txt` and `.bin` say nothing."""

import re
import zipfile
from pathlib import Path

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.interface import Setup, files_in

FORMATS = ("sklearn", "xgboost", "lightgbm", "catboost", "mlflow")

_BOM = rb"(?:\xef\xbb\xbf)?"
_BEGINNINGS = {
    # JSON, UBJSON, and the binary form that XGBoost no longer reads.
    "xgboost": _BOM + rb'\s*\{\s*"(?:learner"|version"\s*:\s*\[)|\{L\0{7}\x07learner|binf',
    "lightgbm": _BOM + rb"tree\r?\nversion=",
    "catboost": b"CBM1|" + _BOM + rb'\s*\{\s*"(?:ctr_data|features_info|model_info)"',
    "sklearn": rb"\x80[\x02-\x05]",  # a pickle
}
_SKLEARN_SUFFIXES = {".joblib", ".pkl", ".pickle", ".skops"}
# What joblib compresses with: zlib, gzip, bzip2, xz, lzma and lz4.
_COMPRESSED = rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x5d\0\0|\x04\x22\x4d\x18"


def found_in(path: Path) -> dict[Path, str]:
    """The format of this file, or of each tabular model in this folder. An MLflow model is a folder."""
    if not path.is_dir():
        name = _format_of(path, is_alone=True)
        return {path: name} if name else {}
    if folders := [file.parent for file in files_in(path, "MLmodel")]:
        return dict.fromkeys(folders, "mlflow")
    files = [file for file in files_in(path, "") if file.is_file()]
    return {file: name for file in files if (name := _format_of(file, is_alone=len(files) == 1))}


def artifact(setup: Setup, name: str) -> Path:
    """The file at `uri`, or the only model of this format in its folder."""
    assert setup.path is not None
    if not setup.path.is_dir():
        return setup.path
    found = [path for path, its in found_in(setup.path).items() if its == name]
    if len(found) != 1:
        names = listed(path.relative_to(setup.path) for path in found)
        raise LoadError(f"expected one {name} model, but found {names}; point `uri` at it")
    return found[0]


def is_skops(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return "schema.json" in archive.namelist()


def _format_of(file: Path, is_alone: bool) -> str | None:
    with file.open("rb") as stream:
        start = stream.read(256)
    for name, pattern in _BEGINNINGS.items():
        if re.match(pattern, start):
            return name
    if _SKLEARN_SUFFIXES.intersection(file.suffixes) or is_skops(file):
        return "sklearn"
    # Among other files, a compressed one is more likely to be data.
    return "sklearn" if is_alone and re.match(_COMPRESSED, start) else None
