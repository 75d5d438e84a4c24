"""Runs a function of torch tensors on arrays: the device, `precision` and `compile` of every torch format."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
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
_LEAST_GAIN = 1.2  # on the warm-up's shapes; a smaller one has turned into a loss on real traffic


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory, as `to_array` does the tensor's. Neither library knows the other's BF16."""
    if array.dtype == _BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_BF16)
    return tensor.numpy(force=True)


def device_of(setup: Setup) -> torch.device:
    if setup.device == "cuda" and not torch.cuda.is_available():
        raise LoadError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build, or set device: cpu"
        )
    return torch.device(setup.device)


def placed(module: torch.nn.Module, setup: Setup) -> torch.nn.Module:
    module = module.eval().to(device_of(setup))
    return module.float() if setup.model.precision == "fp32" else module


def in_precision(function: Function, setup: Setup, signature: Signature) -> Function:
    """Half precision is autocast, which leaves alone the operations that need the range."""
    dtype = PRECISIONS.get(setup.model.precision)
    if dtype is None:
        return function
    floats = {tensor.name for tensor in signature.inputs if tensor.datatype in FLOATS}
    wanted = {t.name: TORCH_DTYPES[t.datatype] for t in signature.outputs if t.datatype in FLOATS}

    def cast(values: Mapping[str, Any]) -> Any:
        if dtype is torch.float32:
            result = function({name: v.float() if name in floats else v for name, v in values.items()})
        else:
            with torch.autocast(setup.device, dtype, cache_enabled=False):
                result = function(values)
        return {
            name: value.to(wanted[name]) if name in wanted and isinstance(value, torch.Tensor) else value
            for name, value in named(result, signature.outputs).items()
        }

    return cast


def tolerance_of(setup: Setup, weights: Iterable[torch.Tensor]) -> float:
    dtypes = {PRECISIONS.get(setup.model.precision), *(weight.dtype for weight in weights)}
    if torch.bfloat16 in dtypes:
        return 1e-1
    # By default a GPU convolves float32 with the ten bits of float16.
    return 2e-2 if torch.float16 in dtypes or setup.device == "cuda" else Loaded.tolerance


class Host:
    """On the CPU. It neither writes to its inputs nor keeps its outputs."""

    instances = 1

    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        self.function, self.name, self.signature = function, setup.model.name, signature
        self.compiles = setup.model.compile

    def __call__(self, inputs: Tensors) -> Tensors:
        values = {n: a.copy() if a.dtype.hasobject else to_tensor(a.copy()) for n, a in inputs.items()}
        with torch.inference_mode():
            result = named(self.function(values), self.signature.outputs)
        views = {name: to_array(v) if isinstance(v, torch.Tensor) else v for name, v in result.items()}
        return arrays(views, self.signature.outputs)

    def prepare(self, batches: list[Tensors]) -> None:
        """Given batches of each size that is worth preparing for, largest first."""
        if not self.compiles:
            return
        self.compiles = False  # once, for all instances
        eager, batches = self.function, [batches[0], batches[-1]]
        before = self._seconds(batches)
        from torch._inductor import config

        # Freezing folds the weights into the code, and lays them out for this processor.
        try:
            with config.patch(freezing=True):
                self.function = torch.compile(eager, dynamic=True)
                for batch in batches:
                    self(batch)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            log.warning(
                "%s runs uncompiled; compiling for the CPU needs g++, and failed: %s", self.name, cause
            )
            self.function = eager
            return
        # A shape that the compiled code does not cover runs as it is: no request waits for a compiler.
        self.function = torch._dynamo.run(eager)
        gain = before / self._seconds(batches)
        if slight := gain < _LEAST_GAIN:
            self.function = eager
        log.info("compiled, %s is %.1fx as fast%s", self.name, gain, ", so it runs uncompiled" * slight)

    def _seconds(self, batches: list[Tensors]) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times) < 0.2:
            started = time.perf_counter()
            for batch in batches:
                self(batch)
            times.append(time.perf_counter() - started)
        return min(times)


def host_of(function: Function, setup: Setup, signature: Signature) -> Host:
    if setup.device == "cpu":
        return Host(function, setup, signature)
    from ensemble_runtime.models.cuda_host import CudaHost

    return CudaHost(function, setup, signature)


def hosted(
    function: Function, setup: Setup, signature: Signature, weights: Iterable[torch.Tensor], **rest: Any
) -> Loaded:
    """The whole of a format whose model takes the request's tensors as they are."""
    host = host_of(in_precision(function, setup, signature), setup, signature)
    return Loaded(
        signature,
        host,
        isolated=True,
        instances=host.instances,
        tolerance=tolerance_of(setup, weights),
        prepare=host.prepare,
        **rest,
    )
