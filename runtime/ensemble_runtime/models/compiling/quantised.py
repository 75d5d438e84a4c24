"""A torch model in int8. Unlike a compiled one it leaves no pass to torch, whose answers would differ."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.compiling.export import exported, flattened, onnx_of, session_of
from ensemble_runtime.models.compiling.int8 import Pass
from ensemble_runtime.models.compiling.quantising import quantise
from ensemble_runtime.models.compiling.shape_guard import guard_of
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors


class Quantised:
    """onnxruntime fixes a session's threads, so there is a session for each number that a call may use."""

    def __init__(
        self,
        function: Callable[[Mapping[str, Any]], Any],
        original: Pass,
        signature: Signature,
        example: Tensors,
        thread_counts: Collection[int],
        spins: bool,
    ) -> None:
        self._original = original
        self._signature = signature
        with warnings.catch_warnings(action="ignore"):
            program = exported(function, signature, example)
            self._guard = guard_of(program, list)
            model = onnx_of(flattened(program), exact=False)
        quantise(model)
        self._sessions = {threads: session_of(model, threads, spins) for threads in thread_counts}
        self._inputs = [tensor.name for tensor in self._sessions[max(thread_counts)].get_inputs()]
        self._names = [tensor.name for tensor in signature.outputs]

    def run(self, inputs: Tensors, threads: int) -> Tensors:
        given = [inputs[tensor.name] for tensor in self._signature.inputs]
        try:
            self._guard(tuple([array.shape for array in given]))
            *found, is_valid = self._sessions[threads].run(None, dict(zip(self._inputs, given, strict=True)))
            if not is_valid:
                raise InvalidError("an index is negative")
        except Exception:  # onnxruntime's errors have no other base
            self._original(inputs)  # so that inputs which torch refuses too get torch's error
            raise
        return dict(zip(self._names, found, strict=True))
