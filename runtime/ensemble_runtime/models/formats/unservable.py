"""After a load has failed: what the artifact really is, and what to do with it.

A library's own error seldom says so. Nothing here is asked before a load, so nothing that works is refused.
"""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.interface import files_in
from ensemble_runtime.models.running.forward import describe

EXPORT = """\
    batch = torch.export.Dim("batch")
    program = torch.export.export(model.eval(), (example,), dynamic_shapes=({0: batch},))  # 2 rows or more
    torch.export.save(program, "model.pt2")"""

_REMOTE = "call its own server from a `remote` step"
_IN_PYTHON = (
    "add `code` with a class that opens it in __init__(self, path), and name the class in `entrypoint`"
)
_TF2ONNX = "Convert it to ONNX with `python -m tf2onnx.convert {} --output model.onnx`"
_FETCH_AGAIN = "Copy or download it again"

_SAVED_MODEL = f"is a TensorFlow SavedModel. {_TF2ONNX.format('--saved-model FOLDER')}, or {_IN_PYTHON}"
_TENSORRT = f"is a TensorRT engine. Serve the ONNX file that it was built from, or {_REMOTE}"
_CORE_ML = "is a Core ML model. Export the original model to pt2 or ONNX"
_STATE_DICT = (
    f"is a state_dict or a pickled module, which holds no program. Export the model:\n{EXPORT}\n"
    "or, for a state_dict, put the module's class in `code` and name it in `entrypoint`"
)

# By a file's first bytes: files that no code could make use of.
_NOT_THE_FILE = {
    rb"\Z": f"is empty. {_FETCH_AGAIN}",
    rb"PK\x03\x04": f"is corrupt, or was cut short. {_FETCH_AGAIN}",  # a zip archive without its end
    rb"version https://(git-lfs|hawser)": "is a Git LFS pointer, and not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": (
        "is a web page, such as a login or a preview. Use the address of the file itself: on Hugging Face "
        "it has /resolve/ in place of /blob/, and on GitHub /raw/"
    ),
    rb"<\?xml[^>]*>\s*<Error>": "is a storage server's error message. Check the address and the credentials",
}
# Likewise: files of other runtimes, which a Python model may well open.
_OTHER_KINDS = {
    rb"GGUF": f"is a GGUF model, for llama.cpp. Serve the original weights with hf://, or {_IN_PYTHON}",
    rb"(?s)....TFL3": f"is a TensorFlow Lite model. {_TF2ONNX.format('--tflite FILE')}, or {_IN_PYTHON}",
    rb"(?s)....ET\d\d": "is an ExecuTorch program. Save the same export with `torch.export.save`",
    rb"[fp]trt": _TENSORRT,
    rb"<\?xml[^>]*>\s*<net ": f"is an OpenVINO model. Serve the file that it came from, or {_IN_PYTHON}",
    rb"(?s)....\0\0\0\0\{\s*\"": (
        "holds weights in safetensors, but no program. Point `uri` at the folder that has its config.json, "
        "or put the module's class in `code` and name it in `entrypoint`"
    ),
    # LightGBM's JSON, and XGBoost's JSON and text.
    rb'\{\s*"name":\s*"tree"|\[\s*\{\s*"nodeid"|booster\[0\]:': (
        "is what `dump_model` writes, which its library cannot load again. Save the model with `save_model`"
    ),
    rb"\x93NUMPY": f"is a NumPy array, and no model. To use it as weights, {_IN_PYTHON}",
    rb"\x80\x02\x8a\x0al\xfc\x9c": _STATE_DICT,  # from before torch 1.6
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "is a 7z, RAR or Zstandard archive. Pack it as .tar.gz or .zip",
}
_BY_NAME = {
    r"saved_model\.pb(txt)?": _SAVED_MODEL,
    r".*\.(pb|graphdef)": "is a TensorFlow graph. "
    + _TF2ONNX.format("--graphdef FILE --inputs NAMES --outputs NAMES"),
    r".*\.(engine|plan|trt)": _TENSORRT,
    r".*\.(onnx|pt2?|keras|h5|json|ubj|txt|cbm)\.(gz|bz2|xz)": (
        "is compressed by itself. Decompress it, or pack it as .tar.gz or .zip"
    ),
    r".*\.mlmodel": _CORE_ML,
    r".*\.mar": "is a TorchServe archive. Unzip it, and serve its TorchScript or ONNX file",
    r".*\.weights\.h5": "holds a Keras model's weights, but not its layers. Save it with `model.save`",
    r"adapter_config\.json": "is that of a PEFT adapter. Save what the model's `merge_and_unload()` returns",
}
_MOST_FILES = 1000


@contextmanager
def explained(
    path: Path | None, suffixes: Sequence[str] | None = None, any_kind: bool = False
) -> Iterator[None]:
    """`suffixes` are those of the files that the format reads from a folder; None until it is known."""
    try:
        yield
    except Exception as error:
        files = _files(path) if path else []
        read = [file for file in files if file == path or suffixes is None or file.suffix in suffixes]
        # An empty file or a web page in a folder may well be meant.
        suspects = [f for f in files if f == path or (f.stat().st_size and f.suffix not in (".html", ".htm"))]
        if damage := _first(_damage, suspects):
            if path and path.is_file():
                raise LoadError(damage) from error
            cause = str(error) if isinstance(error, LoadError) else describe(error)
            raise LoadError(f"{damage}. The load failed with: {cause}") from error
        if not any_kind and (kind := _first(_other_kind, read)):
            raise LoadError(kind) from error
        raise


def _files(path: Path) -> list[Path]:
    """A SavedModel's own file comes before the other .pb files beside it."""
    files = [file for file in files_in(path, "") if file.is_file()] if path.is_dir() else [path]
    return sorted(files, key=lambda file: file.stem != "saved_model")[:_MOST_FILES]


def _first(judge: Callable[[Path], str | None], files: Sequence[Path]) -> str | None:
    for file in files:
        with suppress(OSError, zipfile.BadZipFile):
            if verdict := judge(file):
                return f"{file.name!r} {verdict}"
    return None


def _damage(file: Path) -> str | None:
    return None if zipfile.is_zipfile(file) else _by_content(file, _NOT_THE_FILE)


def _other_kind(file: Path) -> str | None:
    by_name = (text for name, text in _BY_NAME.items() if re.fullmatch(name, file.name))
    return _by_content(file, _OTHER_KINDS) or _kind_of_zip(file) or next(by_name, None)


def _by_content(file: Path, kinds: dict[bytes, str]) -> str | None:
    with file.open("rb") as opened:
        start = opened.read(512)
    return next((text for pattern, text in kinds.items() if re.match(pattern, start)), None)


def _kind_of_zip(file: Path) -> str | None:
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    members = {Path(name).name for name in names}
    if "data.pkl" in members and not members & {"constants.pkl", "archive_format"}:
        return _STATE_DICT
    if any("/aotinductor/" in name for name in names):
        return "is a package compiled by AOTInductor. Save the same export with `torch.export.save`"
    return None
