"""What a model.py gets from `import triton_python_backend_utils`. The names and arguments are Triton's."""

import enum
import logging
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from ensemble_runtime.errors import LoadError, ModelError
from ensemble_runtime.models.formats.triton.custom_metrics import MetricFamily as MetricFamily
from ensemble_runtime.models.formats.triton.model_config import ModelConfig as ModelConfig
from ensemble_runtime.models.triton_repository import support
from ensemble_runtime.models.triton_repository.folder import DATA_TYPES
from ensemble_runtime.tensors import DTYPES, Array, strings

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITON_STRING_TO_NUMPY = {f"TYPE_{name}".replace("BYTES", "STRING"): d.type for name, d in DTYPES.items()}

current = threading.local()  # each instance has its own thread, and sets `model_dir` there

_log = logging.getLogger(__name__)
_DLPACK_CPU = (1, 0)  # the type and number of the device


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message = str(message)
        self._code = code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class Tensor:
    """Always in the host's memory."""

    def __init__(self, name: str, numpy_array: Any) -> None:
        array = np.asarray(numpy_array)
        if array.dtype.kind in "OSU":  # Triton sends any other object as its text
            array = strings(
                (item if isinstance(item, bytes) else str(item) for item in array.flat), array.shape
            )
        self._name = name
        self._array = array

    @staticmethod
    def from_dlpack(name: str, dlpack: Any) -> "Tensor":
        """Takes a capsule, or an object with `__dlpack__`."""
        try:
            return Tensor(name, np.from_dlpack(dlpack if hasattr(dlpack, "__dlpack__") else _Capsule(dlpack)))
        except (RuntimeError, BufferError):  # NumPy reads neither a GPU's memory nor BF16
            from ensemble_runtime.models.torch_arrays import array_from_dlpack

            return Tensor(name, array_from_dlpack(dlpack))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **keywords: Any) -> Any:
        if self._array.dtype == DTYPES["BF16"]:
            from ensemble_runtime.models.torch_arrays import to_tensor

            return to_tensor(self._array).__dlpack__(**keywords)
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class _Capsule:
    """NumPy takes a bare capsule only from an object like this."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class InferenceRequest:
    def __init__(self, *, inputs: Iterable[Tensor], requested_output_names: Iterable[str], **_: Any) -> None:
        self._inputs = list(inputs)
        self._output_names = requested_output_names

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        """All of them, since other steps of the graph may read what the caller does not."""
        return set(self._output_names)

    def request_id(self) -> str:
        """The caller's id stays in the router."""
        return ""

    def correlation_id(self) -> int:
        return 0

    def flags(self) -> int:
        return 0

    def is_cancelled(self) -> bool:
        return False

    def parameters(self) -> NoReturn:
        raise ModelError(support.PARAMETERS)

    def get_response_sender(self) -> NoReturn:
        raise ModelError(support.DECOUPLED)

    def exec(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(support.OTHER_MODELS)

    async_exec = exec


class InferenceResponse:
    def __init__(self, output_tensors: Iterable[Tensor] = (), error: TritonError | str | None = None) -> None:
        self._tensors = list(output_tensors)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        if not all(isinstance(tensor, Tensor) for tensor in self._tensors):
            raise TypeError("output_tensors must be a list of Tensor objects")

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class Logger:
    class LogLevel(enum.IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request.inputs() if tensor.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((tensor for tensor in model_config.get("input", ()) if tensor["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((tensor for tensor in model_config.get("output", ()) if tensor["name"] == name), None)


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    """By its number in the configuration's schema. Triton gives None for anything else."""
    known = DATA_TYPES.get(data_type)
    return TRITON_STRING_TO_NUMPY.get(known.name) if known else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    wanted = np.object_ if data_type == np.bytes_ else data_type
    return next((number for number in DATA_TYPES if number and wanted == triton_to_numpy_type(number)), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    """The version's folder."""
    return str(current.model_dir)


def is_model_ready(*_: Any, **__: Any) -> NoReturn:
    raise LoadError(support.OTHER_MODELS)


load_model = unload_model = PreferredMemory = is_model_ready
