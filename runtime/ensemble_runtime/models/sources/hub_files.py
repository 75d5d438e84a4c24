"""Which files of a Hugging Face repository a model needs."""

import json
import mmap
import posixpath
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ensemble_runtime.errors import LoadError, listed

_ONE_FILE = {
    "onnx": (".onnx",),
    "pt2": (".pt2",),
    "keras": (".keras",),
    "torchscript": (".pt", ".pth", ".ts"),
}
# In transformers' order of preference. An index names the shards that hold the weights.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja", ".py")
# The copies of a transformers model that a repository keeps for other runtimes.
_COPIES = r"(onnx|openvino|coreml)/.*|(pytorch|tf|flax|rust)_model\b.*|model\.(onnx|tflite)"
# The folder of a sentence-transformers module, such as 2_Dense/ or 1_Router/query_0_Transformer/.
_MODULE = r"((\w+_)?\d+_\w+/)+"
# In an ONNX file's bytes: the key "location" of a tensor's external data, and the length of its value.
_LOCATION = rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])"


def choose(names: list[str], path: str, format: str, fetch: Callable[[str], Path]) -> tuple[list[str], str]:
    """The files to take from this path, and the one that is the artifact, unless they all are.

    The weights come last, so that offline their presence shows that the rest arrived.
    """
    if path in names:
        needed, entry = [path], path
    else:
        folder = f"{path}/" if path else ""
        inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        if path and not inside:
            raise LoadError(f"there is no file or folder {path!r} among {listed(names)}")
        needed, entry = _in_folder(inside, format, lambda name: fetch(folder + name))
        needed = [folder + name for name in needed]
        entry = entry and folder + entry
    if entry.endswith(".onnx"):
        needed += sorted(_external_data(fetch(entry), entry).intersection(names).difference(needed))
    return needed, entry


def _in_folder(names: list[str], format: str, fetch: Callable[[str], Path]) -> tuple[list[str], str]:
    rest = [name for name in names if not re.fullmatch(_COPIES, name)]
    weights = _weights(names, "", fetch) if format not in _ONE_FILE else []
    if format not in ("", "huggingface", *_ONE_FILE):  # such as Python code, which may read anything
        return ([name for name in rest if name not in weights] + weights if weights else names), ""
    has_modules = "modules.json" in names
    modules = {match[0] for name in names if has_modules and (match := re.match(_MODULE, name))}
    weights = [name for folder in sorted(modules) for name in _weights(names, folder, fetch)] + weights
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
        raise LoadError(f"there is no {what} among {listed(names)}; add a file or folder to the `uri`")
    if len(found) > 1:
        raise LoadError(
            f"it could be any of {listed(found)}; add one to the `uri`, as in hf://org/name/{found[0]}"
        )
    # A large ONNX graph keeps its weights beside it, as model.onnx_data or model.onnx.data.
    return [name for name in names if re.fullmatch(rf"{re.escape(found[0])}([._]data.*)?", name)], found[0]


def _weights(names: list[str], folder: str, fetch: Callable[[str], Path]) -> list[str]:
    """One form of the weights in this folder."""
    name = next((folder + form for form in _WEIGHTS if folder + form in names), None)
    if name is None or not name.endswith(".index.json"):
        return [name] if name else []
    try:
        shards = sorted(
            {folder + shard for shard in json.loads(fetch(name).read_bytes())["weight_map"].values()}
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(f"{name} is not JSON with a `weight_map`") from None
    if missing := [shard for shard in shards if shard not in names]:
        raise LoadError(f"{name} names {listed(missing)}, which the repository does not have")
    return [name, *shards]


def _external_data(graph: Path, name: str) -> set[str]:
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
