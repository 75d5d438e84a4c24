"""Sample inputs for a signature: rows that differ in sign, size and length, as real ones do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from ensemble_runtime.signature import ANY, BATCH, Signature, TensorType
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, scalar, strings

# Floats are between 0 and 1; or of about that size and of both signs; or of all sizes up to the highest;
# or between 0 and 1 but for a NaN in one row.
Floats: TypeAlias = Literal["unit", "signed", "wide", "missing"]

_WORDS = (
    *("the", "film", "was", "good", "and", "not", "too", "long", "Paris", "delivery", "arrived", "late"),
    *("in", "March", "we", "paid", "42", "dollars", "for", "a", "broken", "charger", "thanks", "again"),
)
_TEXT_LENGTHS = (
    1,
    8,
    15,
    22,
    3,
    40,
    5,
    12,
)  # in words, so that a tokenizer that pads to the longest shows it
_SMALLEST = 0.01  # of the rows' scales, for floats
_FEW = 30  # and for integers


@dataclass(frozen=True)
class Samples:
    signature: Signature
    sizes: Mapping[str, int]  # of named dimensions
    free: int  # the size of every other free dimension
    highest: Mapping[str, int] = field(default_factory=dict)  # by input; 1 unless it is known to take more

    def shape(self, tensor: TensorType, rows: int) -> list[int]:
        sizes = {**self.sizes, BATCH: rows}
        return [
            sizes.get(dim, self.free) if isinstance(dim, str) else self.free if dim == ANY else dim
            for dim in tensor.shape
        ]

    def elements(self, rows: int) -> int:
        return sum(math.prod(self.shape(tensor, rows)) for tensor in self.signature.inputs)

    def make(self, rows: int, floats: Floats = "unit", seed: int = 0) -> Tensors:
        source = np.random.default_rng(seed)
        return {t.name: self._array(t, self.shape(t, rows), floats, source) for t in self.signature.inputs}

    def _array(
        self, tensor: TensorType, shape: list[int], floats: Floats, source: "np.random.Generator"
    ) -> Array:
        dtype = DTYPES[tensor.datatype]
        if tensor.default is not None and not shape:
            return scalar(tensor.name, tensor.datatype, tensor.default)
        if tensor.datatype == "BYTES":
            lengths = np.resize(_TEXT_LENGTHS, math.prod(shape))
            return strings((" ".join(source.choice(_WORDS, length)) for length in lengths), shape)
        if not shape:
            return np.array(1, dtype)
        if is_mask(tensor) and (tensor.pad_value is not None or "mask" in tensor.name.lower()):
            return np.full(shape, tensor.pad_value != 1, dtype)  # nothing is masked out
        highest = self.highest.get(tensor.name, 1)
        if tensor.datatype in FLOATS:
            if tensor.pad_value is not None and tensor is not _padded_data(self.signature):
                floats = "unit"  # it may be a mask by another name, or weights
            return _floats(shape, tensor.batch_axis or 0, floats, highest, source).astype(dtype)
        axis = tensor.batch_axis or 0
        highests = source.permutation(
            np.geomspace(highest or 1, min(highest, _FEW) or 1, shape[axis]).round()
        )
        by_row = np.minimum(_along(highests, axis, shape), highest).astype(np.int64)
        values = source.integers(1 if highest > 1 else 0, by_row, shape, endpoint=True)
        if tensor.pad_value is not None and highest:  # or padding would seem to change nothing
            values[values == tensor.pad_value] = highest - (tensor.pad_value == highest)
        return values.astype(dtype)


def is_mask(tensor: TensorType) -> bool:
    return tensor.datatype == "BOOL" or "mask" in tensor.name.lower()


def _padded_data(signature: Signature) -> TensorType:
    padded = [tensor for tensor in signature.inputs if tensor.pad_value is not None and not is_mask(tensor)]
    return max(padded, key=lambda tensor: len(tensor.shape))


def largest(tensor: TensorType) -> float:
    info = ml_dtypes.finfo if tensor.datatype in FLOATS else ml_dtypes.iinfo
    return float(info(DTYPES[tensor.datatype]).max)


def _floats(
    shape: list[int], axis: int, floats: Floats, highest: int, source: "np.random.Generator"
) -> Array:
    rows = shape[axis]
    # Rows differ in scale, or long ones would all have the same mean and maximum as the batch.
    if floats == "wide":
        scales = source.permutation(np.geomspace(highest, _SMALLEST, rows))
        scales[rows // 2] *= rows < 8  # a row of zeros
    else:
        scales = np.linspace(0.9, 0.3, rows)
    # In turn a row of both signs, a positive one and a negative one, since zeros change a maximum only there.
    shifts = np.resize([0] if floats in ("unit", "missing") else [0.5, 0, 1], rows)
    values: Array = source.random(shape, np.float32)
    values -= _along(shifts, axis, shape)
    values *= _along(scales, axis, shape)
    if floats == "missing":
        values.flat[:1] = np.nan
    return values


def _along(values: Array, axis: int, shape: list[int]) -> Array:
    return values.reshape([size if other == axis else 1 for other, size in enumerate(shape)])
