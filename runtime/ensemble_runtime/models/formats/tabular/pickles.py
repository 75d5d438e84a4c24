"""Opens a pickled estimator, or says why it cannot: a class that is missing, or another library version."""

import bz2
import contextlib
import gzip
import logging
import lzma
import re
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.sibling_imports import importing_from
from ensemble_runtime.models.formats.tabular.files import is_skops
from ensemble_runtime.models.running.forward import describe

log = logging.getLogger(__name__)

_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x78": zlib.decompress,
    b"\x1f": gzip.decompress,
    b"B": bz2.decompress,
    b"\xfd": lzma.decompress,
    b"\x5d": lzma.decompress,
}
# LightGBM and CatBoost pickle their own file formats, which every version reads.
_SKLEARN_VERSION = re.compile(rb"_sklearn_version.{1,160}?(?<!\d)(\d+)\.(\d+)\.(\d+)", re.DOTALL)
_XGBOOST_VERSION = re.compile(rb"version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)


def open_estimator(file: Path, code: str | None, allow_other_version: bool) -> Any:
    # Read from the bytes, because loading often fails before scikit-learn comes to check the version.
    check_versions(_saved_versions(file), allow_other_version)
    try:
        with importing_from(file.parent), _defined_in_main(code), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Trying to unpickle estimator")
            return _load(file)
    except ModuleNotFoundError as error:
        raise LoadError(
            f"the file refers to the module {error.name!r}. If that is a library, add it to `requirements`. "
            "If it is your own, put it beside the file, and point `uri` at their folder"
        ) from error
    except Exception as error:
        if isinstance(error, AttributeError) and "'__main__'" in str(error):
            name = re.findall(r"attribute '([^']*)'", str(error))[0]
            raise LoadError(
                f"the file refers to {name!r}, which its training script defined; "
                "copy that definition into `code`, and set `format: sklearn`"
            ) from error
        versions = "".join(f". {_both_versions(*each)}" for each in _other_versions(_saved_versions(file)))
        raise LoadError(f"it cannot be unpickled ({describe(error)}){versions}") from error


def check_versions(saved: dict[str, str], allow_other_version: bool) -> None:
    """A pickle is an object's private state. Across scikit-learn's releases it has given wrong answers."""
    for module, theirs, ours in _other_versions(saved):
        message = _both_versions(module, theirs, ours)
        if module == "sklearn" and theirs.split(".")[:2] != ours.split(".")[:2] and not allow_other_version:
            raise LoadError(
                f"{message}, or save the model again. To load it as it is, which may give wrong answers, "
                "set `options: {allowOtherVersion: true}`"
            )
        log.warning("%s", message)


def _other_versions(saved: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    for module, theirs in saved.items():
        with contextlib.suppress(ModuleNotFoundError):  # which loading will report
            if theirs != (ours := import_module(module).__version__):
                yield module, theirs, ours


def _both_versions(module: str, theirs: str, ours: str) -> str:
    package = {"sklearn": "scikit-learn", "xgboost": "xgboost-cpu"}[module]
    return (
        f"the model was pickled by {package.removesuffix('-cpu')} {theirs}, but {ours} is installed; "
        f"use the same version, with `requirements: [{package}=={theirs}]`"
    )


def _saved_versions(file: Path) -> dict[str, str]:
    if is_skops(file):
        data = zipfile.Path(file, "schema.json").read_bytes()
    else:
        data = file.read_bytes()
        with contextlib.suppress(Exception):  # loading will say what is wrong with it
            data = _DECOMPRESSORS.get(data[:1], bytes)(data)
    versions = {}
    if found := _SKLEARN_VERSION.search(data):
        versions["sklearn"] = b".".join(found.groups()).decode()
    if found := _XGBOOST_VERSION.search(data):
        versions["xgboost"] = ".".join(str(ord(number)) for number in found.groups())
    return versions


def _load(file: Path) -> Any:
    if not is_skops(file):
        return joblib.load(file)  # which reads plain pickles too
    import skops.io

    return skops.io.load(file, trusted=skops.io.get_untrusted_types(file=file))


@contextlib.contextmanager
def _defined_in_main(code: str | None) -> Iterator[None]:
    """A pickle looks for its training script's classes in `__main__`, which is now the server."""
    main = vars(sys.modules["__main__"])
    defined: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(code or "", "code", "exec", dont_inherit=True), defined)
    before = dict(main)
    main.update(defined)
    try:
        yield
    finally:
        for name in defined.keys() - before.keys():
            del main[name]
        main.update(before)
