"""An onnxruntime session that takes and gives the protocol's tensors. Sequences and maps are JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.json_values import decode_values
from ensemble_runtime.models.compiling.session_options import SLOW_FUSIONS, options_for
from ensemble_runtime.models.formats.onnx.file import OnnxFile, dims_of
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.signature import ANY, Dim, TensorType
from ensemble_runtime.tensors import DTYPES, Array

_DATATYPES = {
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bool": "BOOL",
    "string": "BYTES",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def open_session(file: OnnxFile, setup: Setup) -> Any:
    provider = f"{setup.device.upper()}ExecutionProvider"
    no_gpu = LoadError(
        "onnxruntime cannot use the GPU; install onnxruntime-gpu in its place, or set device: cpu"
    )
    if setup.device == "cuda":
        onnxruntime.preload_dlls()  # pip puts CUDA's libraries where the loader does not look
    if provider not in onnxruntime.get_available_providers():
        raise no_gpu
    options = options_for(setup.threads)
    if file.is_edited:
        folder = str(file.path.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    source = file.model.SerializeToString() if file.is_edited else file.path
    disabled = SLOW_FUSIONS if setup.device == "cpu" else []
    session = onnxruntime.InferenceSession(
        source, options, [provider], enable_fallback=False, disabled_optimizers=disabled
    )
    if provider not in session.get_providers():
        raise no_gpu
    return session


def type_of(value: Any, annotated: Mapping[str, tuple[Dim, ...] | None]) -> TensorType:
    """`value` is one of a session's inputs or outputs, and `annotated` has the file's shapes for them."""
    kind, inner = _split(value.type)
    if kind in ("seq", "map", "optional"):
        default = "null" if kind == "optional" else None
        return TensorType(value.name, "JSON", (ANY,) if kind == "seq" else (), default=default)
    if kind != "tensor" or inner not in _DATATYPES:
        raise LoadError(
            f"{value.name!r} is a {value.type}, which onnxruntime cannot exchange with Python; add a Cast "
            "to the graph, or if it is an output, list only the others under `outputs`"
        )
    if not value.shape and annotated.get(value.name, ()) != ():  # onnxruntime reports it as a scalar
        return TensorType(value.name, _DATATYPES[inner], (ANY,), lenient="rank")
    return TensorType(value.name, _DATATYPES[inner], dims_of(value.shape))


def decoded(name: str, onnx_type: str, array: Array) -> Any:
    """What onnxruntime takes for an input that came as BYTES or JSON."""
    try:
        if onnx_type == "tensor(string)":
            return np.array([value.decode() for value in array.flat], object).reshape(array.shape)
        return _from_json(onnx_type, decode_values(name, array).tolist())
    except UnicodeDecodeError:
        raise InvalidError(f"input {name!r} is not UTF-8 text") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidError(f"input {name!r} cannot be read as a {onnx_type}: {error}") from None


def _from_json(onnx_type: str, value: Any) -> Any:
    kind, inner = _split(onnx_type)
    if kind == "optional":
        return None if value is None else _from_json(inner, value)
    if kind == "seq":
        return [_from_json(inner, element) for element in value]
    if kind == "map":
        key_type, _, value_type = inner.partition(",")
        key = str if key_type == "string" else int
        return {key(name): _from_json(value_type, element).item() for name, element in value.items()}
    array = np.array(value, DTYPES[_DATATYPES[inner]])
    if array.dtype.kind in "iub" and not np.array_equal(array, value):
        raise ValueError(f"a value is not a {inner}")
    return array


def _split(onnx_type: str) -> tuple[str, str]:
    """From `seq(tensor(float))` to `seq` and `tensor(float)`."""
    kind, _, rest = onnx_type.partition("(")
    return kind, rest.removesuffix(")")
