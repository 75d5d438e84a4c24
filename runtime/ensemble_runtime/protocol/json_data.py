"""A tensor's `data` in JSON. Nothing is converted silently, in either direction."""

import functools
import itertools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.limits import RANK
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, strings

# struct packs a list several times faster than NumPy does, and checks each value's range as it goes.
_CODES = {
    "BOOL": "?", "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q",
    "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FP16": "e", "FP32": "f", "FP64": "d", "BF16": "f",
}  # fmt: skip
_ELEMENTS: dict[str, Any] = {"BOOL": bool, "BYTES": str, **dict.fromkeys(FLOATS, float)}
_OPENING = re.compile(rb"[\[\s]*")
_CHUNK_BYTES = 2**16
_EXACT = 2**53  # a float above it may not be the integer that was written


def decode_data(name: str, datatype: str, shape: Sequence[int], data: msgspec.Raw) -> Array:
    opening = _OPENING.match(data)
    depth = opening.group().count(b"[") if opening else 0
    try:
        if not 1 <= depth <= RANK:
            raise ValueError(f"`data` is not a list, or nests deeper than {RANK} levels")
        if datatype == "BYTES":
            values = _values(data, str, depth, shape)
            _check_count(len(values), shape)
            return strings(values, shape)
        if depth == 1 and len(data) > _CHUNK_BYTES:
            packed = b"".join([_pack(chunk, datatype, 1, shape) for chunk in _chunks(bytes(data))])
        else:
            packed = _pack(data, datatype, depth, shape)
        if datatype == "BF16":
            return _bfloat16(np.frombuffer(packed, np.float32), shape)
        dtype = DTYPES[datatype]
        _check_count(len(packed) // dtype.itemsize, shape)
        return np.ndarray(shape, dtype, packed)
    except (OverflowError, struct.error):
        problem = f"a value is out of the range of {datatype}"
    except (ValueError, msgspec.DecodeError) as error:
        problem = str(error).replace("`$", "`data")
    raise InvalidError(f"tensor {name!r:.80}: expected {datatype} {list(shape)}, but {problem}")


def _chunks(text: bytes) -> Iterator[bytes]:
    """A long flat list as short ones: a Python object for each of its numbers at once would be huge."""
    start = text.index(b"[") + 1
    while (comma := text.find(b",", start + _CHUNK_BYTES)) > 0:
        yield b"[%b]" % text[start:comma]
        start = comma + 1
    yield b"[" + text[start:]


def _pack(data: msgspec.Raw | bytes, datatype: str, depth: int, shape: Sequence[int]) -> bytes:
    element = _ELEMENTS.get(datatype, int)
    try:
        values = _values(data, element, depth, shape)
    except msgspec.ValidationError:
        if element is not int:
            raise
        values = [_whole(value) for value in _values(data, int | float, depth, shape)]
    return struct.pack(f"<{len(values)}{_CODES[datatype]}", *values)


def _whole(value: int | float) -> int:
    if isinstance(value, float) and not (value.is_integer() and abs(value) <= _EXACT):
        raise ValueError(f"{value} is not an exact integer")
    return int(value)


@functools.cache
def _decoder(element: Any, depth: int) -> msgspec.json.Decoder[Any]:
    for _ in range(depth):
        element = list[element]
    return msgspec.json.Decoder(element)


def _values(data: msgspec.Raw | bytes, element: Any, depth: int, shape: Sequence[int]) -> list[Any]:
    values: list[Any] = _decoder(element, depth).decode(data)
    if depth == 1:
        return values
    nesting = [len(values)]
    for _ in range(depth - 1):
        lengths = set(map(len, values))
        if len(lengths) > 1:
            raise ValueError(
                f"the nested lists are ragged, with lengths from {min(lengths)} to {max(lengths)}"
            )
        nesting += lengths
        values = list(itertools.chain.from_iterable(values))
    if values and [size for size in nesting if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"the lists nest as {nesting}")
    return values


def _check_count(count: int, shape: Sequence[int]) -> None:
    if count != math.prod(shape):
        raise ValueError(f"{count} values came in place of {math.prod(shape)}")


def _bfloat16(wide: Array, shape: Sequence[int]) -> Array:
    _check_count(wide.size, shape)
    with np.errstate(over="ignore"):
        array = wide.astype(DTYPES["BF16"]).reshape(shape)
    if not np.isfinite(array).all():
        raise OverflowError
    return array


def encode_data(name: str, array: Array) -> Array | list[str]:
    """What orjson writes as the flat `data`. It writes NaN as null: see `check_finite`."""
    if array.dtype == object:
        try:
            return [value.decode() for value in array.flat]
        except UnicodeDecodeError:
            raise _needs_binary(name, "bytes that are not UTF-8 text") from None
    flat = array.astype(np.float32).ravel() if array.dtype == DTYPES["BF16"] else array.ravel()
    return flat if flat.flags.aligned else flat.copy()


def check_finite(name: str, array: Array) -> None:
    if array.dtype != object and not np.isfinite(array).all():
        raise _needs_binary(name, "NaN or infinity")


def _needs_binary(name: str, what: str) -> InvalidError:
    return InvalidError(
        f"tensor {name!r} holds {what}, which JSON cannot carry; "
        'ask for binary, with "parameters": {"binary_data_output": true}'
    )
