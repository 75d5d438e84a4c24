"""Runs a function of torch tensors on arrays: the device, `precision` and `compile` of every torch format."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import arrays, named
from ensemble_runtime.models.format import Loaded, Setup
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors

log = logging.getLogger(__name__)

Function: TypeAlias = Callable[[Mapping[str, Any]], Any]

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TORCH_DTYPES = {name: getattr(torch, dtype.name) for name, dtype in DTYPES.items() if name != "BYTES"}
DATATYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_BF16 = DTYPES["BF16"]
# By torch's names, on x86 and on Arm. oneDNN's own test also says yes where it only emulates bfloat16.
_INSTRUCTIONS = {
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
}


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory, as `to_array` does the tensor's. Neither library knows the other's BF16."""
    if array.dtype == _BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_BF16)
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # forcing is slower, and needed only for such things as a weight
        return tensor.numpy(force=True)


# For the datatypes that NumPy and torch do not both have.
_READERS: dict[str, Callable[[Array], Any]] = {"BF16": to_tensor, "BYTES": lambda array: array}


def device_of(setup: Setup) -> torch.device:
    if setup.device == "cuda" and not torch.cuda.is_available():
        raise LoadError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build, or set device: cpu"
        )
    return torch.device(setup.device)


def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a half-precision type, and this torch can use them."""
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in _INSTRUCTIONS[dtype])
    return has_instructions and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def becomes_fp32(dtype: torch.dtype, setup: Setup) -> bool:
    """By default, half precision is widened where it would be emulated, which is several times slower."""
    if setup.model.precision == "native":
        return setup.device == "cpu" and dtype in _INSTRUCTIONS and not is_native(dtype)
    return setup.model.precision == "fp32" and dtype.is_floating_point and dtype is not torch.float32


def widen(weights: Iterable[torch.Tensor], setup: Setup) -> set[torch.dtype]:
    """Convert in place the weights that become float32. Returns the types that the weights were saved in."""
    saved = set()
    for weight in weights:
        saved.add(weight.dtype)
        if becomes_fp32(weight.dtype, setup):
            weight.data = weight.data.float()
    for name, dtype in PRECISIONS.items():
        if setup.model.precision == "native" and dtype in saved and becomes_fp32(dtype, setup):
            log.info(
                "%s computes in fp32, because this CPU has no native %s; to keep its weights as saved, "
                "set `precision: %s`",
                *(setup.model.name, name, name),
            )
    return saved


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def in_precision(
    function: Function, setup: Setup, signature: Signature, saved: Collection[torch.dtype]
) -> Function:
    """Half precision is autocast, which leaves alone the operations that need the range."""
    converted = any(becomes_fp32(dtype, setup) for dtype in saved)
    dtype = torch.float32 if converted else PRECISIONS.get(setup.model.precision)
    if dtype is None:
        return function
    floats = [tensor for tensor in signature.inputs if tensor.datatype in FLOATS]
    widened = {t.name for t in floats if becomes_fp32(TORCH_DTYPES[t.datatype], setup)}
    wanted = {t.name: TORCH_DTYPES[t.datatype] for t in signature.outputs if t.datatype in FLOATS}

    def autocast() -> contextlib.AbstractContextManager[Any]:
        if dtype is not torch.float32:
            return torch.autocast(setup.device, dtype, cache_enabled=False)
        if converted and not torch.compiler.is_exporting():  # an export would record it as half precision
            return _autocast_to_fp32(setup.device)
        return contextlib.nullcontext()

    def cast(values: Mapping[str, Any]) -> Any:
        with autocast():
            result = function({name: v.float() if name in widened else v for name, v in values.items()})
        return {
            name: value.to(wanted[name]) if name in wanted and isinstance(value, torch.Tensor) else value
            for name, value in named(result, signature.outputs).items()
        }

    return cast


@contextlib.contextmanager
def _autocast_to_fp32(device: str) -> Iterator[None]:
    """For a model that casts its activations to the type that its weights had before they were widened."""
    # On a CPU, `torch.autocast` accepts only the half-precision types, but it restores whichever is set.
    with torch.autocast(device, torch.float16, cache_enabled=False):
        torch.set_autocast_dtype(device, torch.float32)
        yield


def tolerance_of(setup: Setup, saved: Collection[torch.dtype]) -> float:
    dtypes = {PRECISIONS.get(setup.model.precision), *saved}
    if torch.bfloat16 in dtypes:
        return 1e-1
    # By default a GPU convolves float32 with the ten bits of float16.
    return 2e-2 if torch.float16 in dtypes or setup.device == "cuda" else Loaded.tolerance


class Host:
    """On the CPU. It neither writes to its inputs nor keeps its outputs."""

    instances = 1

    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        self.function, self.name, self.signature = function, setup.model.name, signature
        self.compiles, self.threads = setup.model.compile, setup.threads
        self._compiled: Callable[[Tensors], Tensors | None] | None = None
        self._readers: dict[str, Any] = {
            t.name: _READERS.get(t.datatype, torch.from_numpy) for t in signature.inputs
        }
        self._plain = {
            t.name: TORCH_DTYPES[t.datatype] for t in signature.outputs if t.datatype not in _READERS
        }

    def __call__(self, inputs: Tensors) -> Tensors:
        return (self._compiled and self._compiled(inputs)) or self.uncompiled(inputs)

    def uncompiled(self, inputs: Tensors) -> Tensors:
        values = {}
        for name, array in inputs.items():
            values[name] = self._readers[name](array.copy())
        with torch._C._InferenceMode(True):  # the public wrapper costs as much as a small layer
            result = named(self.function(values), self.signature.outputs)
        outputs = {}
        for name, value in result.items():
            if type(value) is not torch.Tensor or value.dtype is not self._plain.get(name):
                return arrays(result, self.signature.outputs)
            outputs[name] = to_array(value).copy()
        return outputs

    def prepare(self, batches: list[Tensors]) -> None:
        """Given batches of each size that is worth preparing for, largest first."""
        if not self.compiles or self._compiled:  # once, for all instances
            return
        try:
            from ensemble_runtime.models.compiled import Compiled

            compiled = Compiled(self.function, self.signature, batches[0], self.threads)
            log.info("compiled, %s is %s", self.name, compiled.race(self.uncompiled, batches))
            self._compiled = compiled
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:500]
            if isinstance(error, ModuleNotFoundError):
                cause += "; run: pip install 'ensemble-serving[compile]'"
            log.warning("%s runs uncompiled: %s", self.name, cause)
            self.compiles = False


def host_of(function: Function, setup: Setup, signature: Signature) -> Host:
    if setup.device == "cpu":
        return Host(function, setup, signature)
    from ensemble_runtime.models.cuda_host import CudaHost

    return CudaHost(function, setup, signature)


def hosted(
    function: Function, setup: Setup, signature: Signature, saved: Collection[torch.dtype], **rest: Any
) -> Loaded:
    """The whole of a format whose model takes a request's tensors as they are. `saved` is from `widen`."""
    host = host_of(in_precision(function, setup, signature, saved), setup, signature)
    return Loaded(
        signature,
        host,
        isolated=True,
        instances=host.instances,
        tolerance=tolerance_of(setup, saved),
        prepare=host.prepare,
        **rest,
    )
