"""Reads a tensor's `data` where it is long, nested, strings or wrong. `json_data.py` reads the rest.

A Python object for each value or list would take twenty times the memory of the text. So the counts and the
nesting are checked on the text itself, and numbers are decoded a chunk at a time, which also lets another
thread have the GIL in between.
"""

import contextlib
import functools
import itertools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Buffer, strings

# struct packs a list several times faster than NumPy does, and checks each value's range as it goes.
CODES = {
    "BOOL": "?", "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q",
    "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FP16": "e", "FP32": "f", "FP64": "d", "BF16": "f",
}  # fmt: skip
ELEMENTS: dict[str, Any] = {"BOOL": bool, **dict.fromkeys(FLOATS, float)}
_OPENING = re.compile(rb"(?:\s*+\[){0,%d}" % (limits.RANK + 1))
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_COMMA = re.compile(b",")
_PLACE = re.compile(r" - at `\$\[(\d+)\]`")
_NOT_NESTING = bytes(set(range(256)) - set(b"[],"))
CHUNK_BYTES = 2**16
_EXACT = 2**53  # a float above it may not be the integer that was written


@functools.cache
def _outline(request: type[msgspec.Struct], tensor: type[msgspec.Struct]) -> msgspec.json.Decoder[Any]:
    """Builds nothing but the place of each field."""

    def places(kind: type[msgspec.Struct], *first: Any) -> type[msgspec.Struct]:
        raw = [(name, msgspec.Raw, msgspec.UNSET) for name in kind.__struct_fields__ if name != "inputs"]
        return msgspec.defstruct(kind.__name__, [*first, *raw])

    # A struct, because a list cannot be told where to stop.
    each = places(tensor)
    fields = [(f"tensor{index}", each, None) for index in range(limits.TENSORS)]
    tensors = msgspec.defstruct("Tensors", fields, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(places(request, ("inputs", tensors)))


def decode_long(text: Buffer, request: type[msgspec.Struct], tensor: type[msgspec.Struct]) -> Any:
    """Passes over the tensors' data once, and refuses a long rest before it becomes objects."""
    outline = _outline(request, tensor).decode(text)
    outline.inputs = list(filter(None, msgspec.structs.astuple(outline.inputs)))
    data = [each.data or msgspec.Raw() for each in outline.inputs]
    if len(text) - sum(map(len, data)) > limits.OUTLINE_BYTES:
        raise TooLargeError(
            "apart from the tensors' `data`, the JSON is larger than the limit of "
            f"{limits.OUTLINE_BYTES // limits.MIB} MiB"
        )
    for each in outline.inputs:
        each.data = msgspec.UNSET
    head: Any = msgspec.json.decode(msgspec.json.encode(outline), type=request)
    for each, own in zip(head.inputs, data, strict=True):
        each.data = own
    return head


def decode_any(name: str, datatype: str, shape: Sequence[int], data: msgspec.Raw) -> Array:
    opening = _OPENING.match(data)
    depth = opening.group().count(b"[") if opening else 0
    try:
        if not 1 <= depth <= limits.RANK:
            raise ValueError(f"`data` is not a list, or nests deeper than {limits.RANK} levels")
        if 0 in shape:
            if bytes(data).translate(None, b"[], \t\r\n"):
                raise ValueError("values came in place of none")
            return np.empty(shape, DTYPES[datatype])
        if datatype == "BYTES":
            return _strings(data, depth, shape)
        packed = _pack_long(memoryview(data), datatype, depth, shape)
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


def _strings(data: msgspec.Raw, depth: int, shape: Sequence[int]) -> Array:
    if depth > 1 or len(data) > CHUNK_BYTES:
        bare, found = _STRING.subn(b"", data, math.prod(shape) + 1)
        if found > math.prod(shape):
            raise ValueError(f"more values came than {math.prod(shape)}")
        if depth > 1:
            _check_nesting(bare, depth, shape)
            if bare.count(b"[") > 2 * limits.STRINGS:
                raise ValueError("there are too many lists; send the strings in one flat list")
    values = _decoder(str, depth).decode(data)
    for _ in range(depth - 1):
        values = list(itertools.chain.from_iterable(values))
    _check_count(len(values), shape)
    return strings(values, shape)


def _check_nesting(text: bytes, depth: int, shape: Sequence[int]) -> None:
    """The first list of each level gives its length. Then the brackets and commas can be only one thing."""
    skeleton, expected = text.translate(None, _NOT_NESTING), b""
    nesting: list[int] = []
    for level in range(1, depth + 1):
        end = skeleton.find(b"]" * level) + level
        nesting.insert(0, max((end - (depth - level) - 1) // (len(expected) + 1), 1))
        expected = b"[%b%b]" % ((expected + b",") * (nesting[0] - 1), expected)
    if skeleton != expected:
        raise ValueError("the nested lists are ragged")
    if [size for size in nesting if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"the lists nest as {nesting}")


def _pack_long(text: memoryview, datatype: str, depth: int, shape: Sequence[int]) -> bytearray:
    if depth > 1:
        _check_nesting(bytes(text), depth, shape)
    packed, width = bytearray(), struct.calcsize(f"<{CODES[datatype]}")
    for chunk in _chunks(text):
        if len(packed) > width * math.prod(shape):
            _check_count(bytes(text).count(b",") + 1, shape)
        values = bytes(chunk).replace(b"[", b"").replace(b"]", b"") if depth > 1 else chunk
        packed += _pack(b"".join([b"[", values, b"]"]), datatype, len(packed) // width)
    return packed


def _chunks(text: memoryview) -> Iterator[memoryview]:
    """What is between the outer brackets, cut at commas."""
    start = 1
    while comma := _COMMA.search(text, start + CHUNK_BYTES):
        yield text[start : comma.start()]
        start = comma.end()
    yield text[start:-1]


def _pack(flat: bytes, datatype: str, before: int) -> bytes:
    element = ELEMENTS.get(datatype, int)
    # orjson reads numbers faster but checks no types. struct refuses every other type but true and false.
    if element is not bool and len(flat) < 2 * CHUNK_BYTES and b"t" not in flat and b"f" not in flat:
        with contextlib.suppress(orjson.JSONDecodeError, struct.error):
            return _packed(orjson.loads(flat), datatype)
    try:
        try:
            values = _decoder(element, 1).decode(flat)
        except msgspec.ValidationError:
            if element is not int:
                raise
            values = [_whole(value) for value in _decoder(int | float, 1).decode(flat)]
    except msgspec.ValidationError as error:
        raise ValueError(_PLACE.sub(lambda at: f" at index {before + int(at[1])}", str(error))) from None
    except msgspec.DecodeError:  # the whole is JSON, so the cuts and the flattening broke it
        raise ValueError("a list is empty, or a value is not a number") from None
    return _packed(values, datatype)


def _packed(values: list[Any], datatype: str) -> bytes:
    return struct.Struct(f"<{len(values)}{CODES[datatype]}").pack(*values)


def _whole(value: int | float) -> int:
    if isinstance(value, float) and not (value.is_integer() and abs(value) <= _EXACT):
        raise ValueError(f"{value} is not an exact integer")
    return int(value)


@functools.cache
def _decoder(element: Any, depth: int) -> msgspec.json.Decoder[Any]:
    for _ in range(depth):
        element = list[element]
    return msgspec.json.Decoder(element)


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
