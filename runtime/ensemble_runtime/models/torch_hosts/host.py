"""Runs a function of torch tensors on arrays, on the CPU. `cuda.py` does so on a GPU."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import arrays, named
from ensemble_runtime.models.compiling import int8
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.torch_arrays import TORCH_DTYPES, to_array, to_tensor
from ensemble_runtime.models.torch_hosts.precision import Function
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Array, Tensors

log = logging.getLogger(__name__)

# For the datatypes that NumPy and torch do not both have.
_READERS: dict[str, Callable[[Array], Any]] = {"BF16": to_tensor, "BYTES": lambda array: array}


class Host:
    """On the CPU. It neither writes to its inputs nor keeps its outputs."""

    instances = 1

    def __init__(self, function: Function, setup: Setup, signature: Signature) -> None:
        self.function = function
        self.name = setup.model.name
        self.signature = signature
        self.compiles = setup.model.compile
        self.threads = setup.threads
        self.divides_passes = False  # into calls that run at once, each on one thread
        self._setup = setup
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
        if self._compiled:  # once, for all instances
            return
        if self._setup.model.precision == "int8":
            self._quantise(batches)
        elif self.compiles:
            self._compile(batches)

    @property
    def _owns_threads(self) -> bool:
        return self.threads <= self._setup.threads

    def _threads_of_call(self) -> int:
        return self.threads

    def _quantise(self, batches: list[Tensors]) -> None:
        try:
            from ensemble_runtime.models.compiling.quantised import Quantised

            thread_counts = {self.threads, 1} if self.divides_passes else {self.threads}
            quantised = Quantised(
                self.function, self.uncompiled, self.signature, batches[0], thread_counts, self._owns_threads
            )

            def run(inputs: Tensors) -> Tensors:
                return quantised.run(inputs, self._threads_of_call())

            int8.compare(self.name, self.signature, run, self.uncompiled, batches)
        except LoadError:
            raise
        except ModuleNotFoundError as error:
            raise LoadError(f"int8 needs a package that is missing: {_cause_of(error)}") from None
        except Exception as error:
            raise int8.refusal(_cause_of(error)) from error
        self._compiled = run
        self._setup.compiled.set()

    def _compile(self, batches: list[Tensors]) -> None:
        try:
            from ensemble_runtime.models.compiling.compiled import Compiled

            compiled = Compiled(self.function, self.signature, batches[0], self.threads, self._owns_threads)
            log.info("compiled, %s is %s", self.name, compiled.race(self.uncompiled, batches))
            self._compiled = compiled
            self._setup.compiled.set()
        except Exception as error:
            log.warning("%s runs uncompiled: %s", self.name, _cause_of(error))
            self.compiles = False


def _cause_of(error: Exception) -> str:
    cause = str(error.__cause__ or error).strip().partition("\n")[0][:500]
    if isinstance(error, ModuleNotFoundError):
        cause += "; run: pip install 'ensemble-serving[compile]'"
    return cause
