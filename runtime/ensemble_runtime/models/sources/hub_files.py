"""Which files of a Hugging Face repository a model needs."""

import mmap
import posixpath
import re
from pathlib import Path, PurePosixPath

from ensemble_runtime.errors import LoadError, listed

_ONE_FILE = {
    "onnx": (".onnx",),
    "pt2": (".pt2",),
    "keras": (".keras",),
    "torchscript": (".pt", ".pth", ".ts"),
}
_WEIGHTS = (
    r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
)
_SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja", ".py")
# The copies of a transformers model that a repository keeps for other runtimes.
_COPIES = r"(onnx|openvino|coreml)/.*|(pytorch|tf|flax|rust)_model\b.*|model\.(onnx|tflite)"
# The folder of a sentence-transformers module, such as 2_Dense/ or 1_Router/query_0_Transformer/.
_MODULE = r"((\w+_)?\d+_\w+/)+"
# In an ONNX file's bytes: the key "location" of a tensor's external data, and the length of its value.
_LOCATION = rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])"


def choose(names: list[str], format: str) -> tuple[list[str], str]:
    """The files to take, and the one that is the artifact, unless they all are.

    The weights come last, so that offline their presence shows that the rest arrived.
    """
    rest = [name for name in names if not re.fullmatch(_COPIES, name)]
    weights = _weights(names, "")
    if format == "python":  # code may read anything
        return ([name for name in rest if name not in weights] + weights if weights else names), ""
    has_modules = "modules.json" in names
    modules = {match[0] for name in names if has_modules and (match := re.match(_MODULE, name))}
    weights = [name for folder in sorted(modules) for name in _weights(names, folder)] + weights
    if format in ("", "huggingface") and weights and (has_modules or "config.json" in names):
        return [name for name in rest if name.endswith(_SETTINGS) and name not in weights] + weights, ""
    if format == "huggingface":
        raise LoadError(f"there is no config.json with weights for transformers among {listed(names)}")

    suffixes = _ONE_FILE[format] if format else (".onnx", ".pt2", ".keras")
    found = [name for name in names if name.endswith(suffixes)]
    if len(found) > 1:
        found = [name for name in found if PurePosixPath(name).stem == "model"] or found
    if not found:
        what = f"{format} file" if format else "model in a known format"
        raise LoadError(f"there is no {what} among {listed(names)}")
    if len(found) > 1:
        raise LoadError(
            f"it could be any of {listed(found)}; set `format`, or give one file's https:// address"
        )
    # A large ONNX graph keeps its weights beside it, as model.onnx_data or model.onnx.data.
    return [name for name in names if re.fullmatch(rf"{re.escape(found[0])}([._]data.*)?", name)], found[0]


def _weights(names: list[str], folder: str) -> list[str]:
    """One form of the weights in this folder."""
    forms = ([name for name in names if re.fullmatch(re.escape(folder) + form, name)] for form in _WEIGHTS)
    return next(filter(None, forms), [])


def external_data(graph: Path, name: str) -> set[str]:
    """The files that an ONNX graph names as holding its weights, by their paths in the repository.

    It searches the bytes, since onnxruntime cannot be asked, and parsing would take the weights into memory.
    """
    found: set[str] = set()
    if not graph.stat().st_size:  # it cannot be mapped, and the format will refuse it
        return found
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for match in re.finditer(_LOCATION, content):
            length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
            location = content[match.end() : match.end() + length].decode(errors="replace")
            found.add(posixpath.normpath(posixpath.join(posixpath.dirname(name), location)))
    return found
