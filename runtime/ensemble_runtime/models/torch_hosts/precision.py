"""A model's `precision`: the types of its weights and its arithmetic."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ensemble_runtime.models.calling import named
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.torch_arrays import TORCH_DTYPES
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import FLOATS

log = logging.getLogger(__name__)


Function: TypeAlias = Callable[[Mapping[str, Any]], Any]

# The type that torch computes in. An int8 model is made from the float32 one.
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.float32}

# By torch's names, on x86 and on Arm. oneDNN's own test also says yes where it only emulates bfloat16.
_INSTRUCTIONS = {
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
}


def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a half-precision type, and this torch can use them."""
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in _INSTRUCTIONS[dtype])
    return has_instructions and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def becomes_fp32(dtype: torch.dtype, setup: Setup) -> bool:
    """By default, half precision is widened where it would be emulated, which is several times slower."""
    if setup.model.precision == "native":
        return setup.device == "cpu" and dtype in _INSTRUCTIONS and not is_native(dtype)
    is_wanted = PRECISIONS[setup.model.precision] is torch.float32
    return is_wanted and dtype.is_floating_point and dtype is not torch.float32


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
