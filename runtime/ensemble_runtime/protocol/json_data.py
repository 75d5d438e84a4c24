"""A tensor's `data` in JSON. Nothing is converted silently, in either direction."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.protocol.json_lists import CHUNK_BYTES, CODES, ELEMENTS, decode_any
from ensemble_runtime.tensors import DATATYPES, DTYPES, Array

_CHUNK_ELEMENTS = 2**18


def decode_data(name: str, datatype: str, shape: Sequence[int], data: msgspec.Raw) -> Array:
    if len(data) <= CHUNK_BYTES and (flat := _flat(datatype, tuple(shape))):
        decode, pack = flat
        try:
            return np.ndarray(shape, DTYPES[datatype], pack(*decode(data)))
        except (msgspec.DecodeError, struct.error, OverflowError):
            pass  # it is nested or wrong, and the long way finds out which
    return decode_any(name, datatype, shape, data)


@functools.lru_cache(1024)
def _flat(datatype: str, shape: tuple[int, ...]) -> tuple[Callable[..., Any], Callable[..., bytes]] | None:
    """How to read and pack a flat list of just these numbers, which is what most requests bring."""
    if datatype in ("BYTES", "BF16"):
        return None
    packer = struct.Struct(f"<{math.prod(shape)}{CODES[datatype]}")
    element: Any = ELEMENTS.get(datatype, int)
    return msgspec.json.Decoder(list[element]).decode, packer.pack


def encode_data(name: str, array: Array) -> Array | list[str] | orjson.Fragment:
    """What orjson writes as the flat `data`. It writes NaN as null: see `check_finite`."""
    if array.dtype == object:
        try:
            return [value.decode() for value in array.flat]
        except UnicodeDecodeError:
            raise _needs_binary(name, "bytes that are not UTF-8 text") from None
    is_bf16 = array.itemsize == 2 and DATATYPES[array.dtype] == "BF16"
    flat = array.astype(np.float32).ravel() if is_bf16 else array.ravel()
    flat = flat if flat.flags.aligned else flat.copy()
    if flat.size <= limits.LONG_ELEMENTS:
        return flat
    chunks = (flat[at : at + _CHUNK_ELEMENTS] for at in range(0, flat.size, _CHUNK_ELEMENTS))
    texts = [orjson.dumps(chunk, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for chunk in chunks]
    texts[0], texts[-1] = b"[" + texts[0], texts[-1] + b"]"
    return orjson.Fragment(b",".join(texts))


def check_finite(name: str, array: Array) -> None:
    if array.dtype != object and not np.isfinite(array).all():
        raise _needs_binary(name, "NaN or infinity")


def _needs_binary(name: str, what: str) -> InvalidError:
    return InvalidError(
        f"tensor {name!r} holds {what}, which JSON cannot carry; "
        'ask for binary, with "parameters": {"binary_data_output": true}'
    )
