"""Puts together the outputs of a request that was cut into slices."""

from collections.abc import Sequence

import numpy as np

from ensemble_runtime.batching.rows import take
from ensemble_runtime.errors import ModelError
from ensemble_runtime.signature import BATCH, TensorType
from ensemble_runtime.tensors import Tensors


class Assembly:
    """Each slice is copied in as it comes, so no long copy holds up the loop."""

    def __init__(self, types: Sequence[TensorType], count: int) -> None:
        self.outputs: Tensors = {}
        self.missing = count  # rows
        self._types = types
        self._count = count
        self._starts: set[int] = set()  # a slice comes twice if its batch is retried

    def add(self, outputs: Tensors, start: int, count: int) -> None:
        for tensor in self._types:
            if tensor.name in outputs and tensor.name not in self.outputs:
                array = outputs[tensor.name]
                shape = [
                    self._count if d == BATCH else n for d, n in zip(tensor.shape, array.shape, strict=True)
                ]
                self.outputs[tensor.name] = np.empty(shape, array.dtype)
        for name, place in take(self._types, self.outputs, start, start + count).items():
            if outputs[name].shape != place.shape:
                raise ModelError(
                    f"the outputs for different slices of the rows do not fit together: {name!r} is "
                    f"{list(outputs[name].shape)}, where {list(place.shape)} was expected"
                )
            place[...] = outputs[name]
        if start not in self._starts:
            self._starts.add(start)
            self.missing -= count
