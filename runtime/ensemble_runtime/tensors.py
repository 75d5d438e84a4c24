"""Named tensors, their protocol datatypes, and their layout as raw bytes."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ensemble_runtime.errors import InvalidError, TooLargeError, listed
from ensemble_runtime.limits import ELEMENTS, LONG_ELEMENTS, RANK, STRINGS
from ensemble_runtime.scalars import Scalar, fits

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tensors: TypeAlias = dict[str, Array]
Buffer: TypeAlias = bytes | bytearray | memoryview

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),  # each element is a `bytes`
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = frozenset({"FP16", "FP32", "FP64", "BF16"})

_LENGTH = struct.Struct("<I")
_STRING_COST = 64  # a string is written by Python code, and so takes as long as many numbers


def strings(values: Iterable[str | bytes], shape: Sequence[int]) -> Array:
    """A BYTES tensor from a flat run of values. Text is stored as UTF-8."""
    flat = [value.encode() if isinstance(value, str) else value for value in values]
    return np.array(flat, dtype=object).reshape(shape)


def scalar(name: str, datatype: str, value: Scalar) -> Array:
    """A tensor of no dimensions, from a parameter or a manifest."""
    if not fits(datatype, value):
        raise InvalidError(f"input {name!r}: expected a {datatype} value, but got {value!r:.80}")
    return strings([value], ()) if isinstance(value, str) else np.array(value, DTYPES[datatype])


def check_header(name: str, datatype: str, shape: Sequence[int]) -> None:
    """Refuse a declared datatype or shape that no tensor can have, before anything is allocated for it."""
    if datatype not in DTYPES:
        raise InvalidError(
            f"tensor {name!r:.80}: unknown datatype {datatype!r:.80}; use one of {listed(DTYPES)}"
        )
    if len(shape) > RANK:
        raise InvalidError(f"tensor {name!r:.80}: {len(shape)} dimensions are more than the limit of {RANK}")
    count = 1
    for size in shape:
        # Zeros are skipped: [0, 2**62] holds nothing, yet the steps after it would size things by it.
        count *= size or 1
        if size < 0 or count > ELEMENTS:
            raise InvalidError(
                f"tensor {name!r:.80}: expected sizes of 0 or more, and at most {ELEMENTS:,} elements, "
                f"but the shape is {list(shape)}"
            )


def count_strings(before: int, shape: Sequence[int]) -> int:
    """The BYTES elements of a message so far, with one more tensor of them."""
    count = before + math.prod(shape)
    if count > STRINGS:
        raise TooLargeError(f"{count:,} BYTES elements are more than the limit of {STRINGS:,} in one message")
    return count


def is_long(tensors: Tensors) -> bool:
    """Whether writing them on the event loop would hold up other callers, probes and heartbeats."""
    cost = 0
    for array in tensors.values():
        cost += array.size * _STRING_COST if array.dtype.hasobject else array.size
    return cost > LONG_ELEMENTS


def to_bytes(array: Array) -> Buffer:
    """The protocol's raw form: row-major, and a length before each string. Copies only where it must."""
    if array.dtype == object:
        return b"".join(_LENGTH.pack(len(value)) + value for value in array.flat)
    return array.ravel().view(np.uint8).data


def from_bytes(name: str, datatype: str, shape: Sequence[int], data: Buffer) -> Array:
    """The inverse of `to_bytes`. A numeric result is a view of `data`."""
    dtype, count = DTYPES[datatype], math.prod(shape)
    if datatype == "BYTES":
        return strings(_split_strings(name, count, memoryview(data)), shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidError(
            f"tensor {name!r:.80}: {datatype} {list(shape)} takes {count * dtype.itemsize} bytes, "
            f"but {len(data)} came"
        )
    array: Array = np.ndarray(shape, dtype, data)
    if datatype == "BOOL" and count and array.view(np.uint8).max() > 1:
        raise InvalidError(f"tensor {name!r:.80}: each BOOL is a byte of 0 or 1, but a larger one came")
    return array


def _split_strings(name: str, count: int, data: memoryview) -> list[bytes]:
    values: list[bytes] = []
    at = 0
    while len(values) < count and at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        values.append(bytes(data[start:at]))
    if len(values) != count or at != len(data):
        raise InvalidError(
            f"tensor {name!r:.80}: expected {count} BYTES elements, each a 4-byte length and that many "
            f"bytes, but the {len(data)} bytes that came do not divide so"
        )
    return values


def size_of(inputs: Tensors) -> int:
    """The bytes of the inputs, from which we estimate the memory that a pass needs."""
    size = 0
    for array in inputs.values():
        size += sum(map(len, array.flat)) + array.nbytes if array.dtype.hasobject else array.nbytes
    return size
