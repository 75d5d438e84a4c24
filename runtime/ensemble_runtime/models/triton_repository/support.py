"""Which backend a Triton model needs, and why it cannot run here if it cannot."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ensemble_runtime.models.triton_repository.folder import Config


class Backend(NamedTuple):
    format: str
    file: str  # the model's usual name


class Unsupported(NamedTuple):
    cause: str
    can_be_remote: bool  # a `remote` step sends only tensors, and takes one response

    def __str__(self) -> str:
        advice = "Leave it on Triton and call it with a `remote` step"
        if not self.can_be_remote:
            advice = "Leave it on Triton; a `remote` step could call it only if it did without that"
        return f"{self.cause}, which is not supported. {advice}"


BACKENDS = {
    "onnxruntime": Backend("onnx", "model.onnx"),
    "pytorch": Backend("torchscript", "model.pt"),
    "python": Backend("triton", "model.py"),
}
OTHER_MODELS = Unsupported("it calls other models (business logic scripting)", can_be_remote=True)
DECOUPLED = Unsupported("it is decoupled, or answers through a response sender", can_be_remote=False)
SEQUENCES = Unsupported("it is a sequence model (sequence_batching)", can_be_remote=False)
PARAMETERS = Unsupported("it reads a request's parameters", can_be_remote=False)

_USUAL_FILES = {
    **{backend.file: name for name, backend in BACKENDS.items()},
    "model.plan": "tensorrt",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
}
_BRANDS = {"tensorrt": "TensorRT", "tensorrtllm": "TensorRT-LLM"}


def backend_of(config: Config, version: Path) -> str:
    """As the configuration says, or else as the version's files show. Empty if nothing does."""
    shown = (backend for file, backend in _USUAL_FILES.items() if (version / file).exists())
    return str(config.backend or config.platform.partition("_")[0] or next(shown, ""))


def model_file(config: Config, version: Path) -> Path:
    """Of a backend that runs here."""
    return version / str(config.default_model_filename or BACKENDS[backend_of(config, version)].file)


def unsupported(config: Config, version: Path) -> Unsupported | None:
    if config.HasField("sequence_batching"):
        return SEQUENCES
    if config.model_transaction_policy.decoupled:
        return DECOUPLED
    backend = backend_of(config, version)
    if backend not in BACKENDS:
        needs = (
            f"the {_BRANDS.get(backend, backend)} backend" if backend else "a backend that it does not name"
        )
        return Unsupported(f"it needs {needs}", can_be_remote=True)
    file = model_file(config, version)
    if backend == "python":
        return _unsupported_call(file)
    if backend == "pytorch" and (
        file.suffix == ".py" or (not file.exists() and (version / "model.py").exists())
    ):
        return Unsupported("it needs the Python runtime of the pytorch backend", can_be_remote=True)
    return None


def _unsupported_call(file: Path) -> Unsupported | None:
    """What the source shows. A call that this misses fails its request with the same message."""
    calls = [node for node in _nodes(file, file.parent, set()) if isinstance(node, ast.Call)]
    names = {_name_of(call) for call in calls}
    if "get_response_sender" in names and "using_decoupled_model_transaction_policy" not in names:
        return DECOUPLED
    # A torch module has parameters() too, but only a request's are JSON.
    if any(_name_of(call) == "loads" and "parameters" in map(_name_of, call.args) for call in calls):
        return PARAMETERS
    if "InferenceRequest" in names and names & {"exec", "async_exec"}:
        return OTHER_MODELS
    return None


def _name_of(node: ast.AST) -> str | None:
    """Of the function or method, if this is a call."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return None


def _nodes(file: Path, root: Path, seen: set[Path]) -> Iterator[ast.AST]:
    """The syntax of a file, and of the model's other files that it imports."""
    if file in seen:
        return
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # it is an installed package, or loading it will say why
        return
    for node in ast.walk(tree):
        yield node
        for module in _imported(node, file, root):
            for source in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                yield from _nodes(source, root, seen)


def _imported(node: ast.AST, file: Path, root: Path) -> list[Path]:
    """Where the modules would be, less their suffix."""
    match node:
        case ast.Import(names=aliases):
            return [root.joinpath(*alias.name.split(".")) for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level) if level < len(file.parents):
            package = (file.parents[level - 1] if level else root).joinpath(*(module or "").split("."))
            return [package, *(package / alias.name for alias in aliases)]
    return []
