"""`compile` on the CPU: the model is exported to ONNX, and onnxruntime takes the passes that it runs faster.

Whatever that could answer differently is left to torch, which stays loaded. `export.py` makes the
session, from the operations in `operations.py`.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.compiling.export import exported, flattened, onnx_of, session_of
from ensemble_runtime.models.compiling.rewrites import LARGEST
from ensemble_runtime.models.compiling.shape_guard import MOST_SHAPES, guard_of
from ensemble_runtime.models.compiling.timing import gain_of
from ensemble_runtime.models.compiling.unchanged import UnfitError, check_unchanged
from ensemble_runtime.signature import BATCH, Signature
from ensemble_runtime.tensors import Array, Tensors, size_of

_LEAST_GAIN = 1.1
_LASTING_GAIN = 1.25  # gains shrink as inputs grow, so less says nothing of sizes that were not timed
_LARGEST = np.float32(LARGEST)  # a plain float would be cast to a half-precision array's type


class Compiled:
    def __init__(
        self,
        function: Callable[[Mapping[str, Any]], Any],
        signature: Signature,
        example: Tensors,
        threads: int,
        spins: bool,
    ) -> None:
        self._signature = signature
        self._most_bytes = math.inf
        self._seen = [example[tensor.name].shape for tensor in signature.inputs]
        with warnings.catch_warnings(action="ignore"):
            program = exported(function, signature, example)
            self._guard = guard_of(program, list)
            self._session = session_of(onnx_of(flattened(program)), threads, spins)
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        self._takes = functools.lru_cache(MOST_SHAPES)(self._was_exported_for)
        self._names = [tensor.name for tensor in signature.outputs]

    def __call__(self, inputs: Tensors) -> Tensors | None:
        """None where torch is to answer."""
        if size_of(inputs) > self._most_bytes:
            return None
        given = [inputs[tensor.name] for tensor in self._signature.inputs]
        if not self._takes(tuple([array.shape for array in given])) or not _moderate(given):
            return None
        try:
            *found, trusted = self._session.run(self._outputs, dict(zip(self._inputs, given, strict=True)))
        except Exception:  # onnxruntime's errors have no other base
            return None
        # Whether an overflow ends as an infinity or a NaN depends on the order of the sums.
        return dict(zip(self._names, found, strict=True)) if trusted and _finite(found) else None

    def _was_exported_for(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        # An export assumes that free sizes are 2 or more, and does not check. `race` tries a lone row.
        for tensor, shape, seen in zip(self._signature.inputs, shapes, self._seen, strict=True):
            for dim, size, sample in zip(tensor.shape, shape, seen, strict=True):
                if size < 2 and size != sample and (dim, size) != (BATCH, 1):
                    return False
        try:
            self._guard(shapes)
        except InvalidError:
            return False
        return True

    def race(self, eager: Callable[[Tensors], Tensors], batches: list[Tensors]) -> str:
        """Check it against torch, and keep it for sizes up to the largest that it wins. Says what it won."""
        gains = {}
        for size, batch in sorted({size_of(batch): batch for batch in batches}.items()):
            if (ours := self(batch)) is not None:
                check_unchanged(self._signature, ours, eager(batch))
                gains[size] = gain_of(eager, self, batch)
        if not gains:
            raise UnfitError("every sample input gives it values that are left to torch, such as infinities")
        won = [size for size, gain in gains.items() if gain >= _LEAST_GAIN]
        if not won:
            raise UnfitError(f"compiled, it is at best {max(gains.values()):.2f} times as fast")
        said = f"{gains[won[-1]]:.2f} to {max(gains.values()):.2f} times as fast"
        if gains[max(gains)] >= _LASTING_GAIN:
            return said
        self._most_bytes = won[-1]
        return f"{said} for inputs of up to {won[-1]:,} bytes; larger ones run uncompiled"


def _moderate(arrays: list[Array]) -> bool:
    for array in arrays:
        if array.dtype.kind == "f" and np.count_nonzero(np.abs(array) < _LARGEST) < array.size:
            return False
    return True


def _finite(arrays: list[Array]) -> bool:
    for array in arrays:
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            return False
    return True
