"""`datatype: JSON`: dicts, lists and other plain values. Between models each is the BYTES of its text."""

import json
from typing import Any

import msgspec
import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.tensors import Array, strings


def encode_values(values: Any, rank: int) -> Array:
    """The outer `rank` levels of lists are the axes. Raises ValueError for what JSON cannot hold."""
    if rank and hasattr(values, "tolist"):
        values = values.tolist()
    if rank == 0 or not isinstance(values, list | tuple):
        return strings([_text(values)], ())
    if not values:
        return np.empty((0,) * rank, object)
    parts = [encode_values(value, rank - 1) for value in values]
    if len({part.shape for part in parts}) > 1:
        raise ValueError("the outer lists are ragged")
    return np.stack(parts)


def decode_values(name: str, texts: Array) -> Array:
    """An object array of the same shape."""
    try:
        return np.fromiter(map(msgspec.json.decode, texts.flat), object, texts.size).reshape(texts.shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidError(
            f"tensor {name!r}: each element must be a JSON text, but one is not: {error}"
        ) from None


def _text(value: Any) -> bytes:
    try:
        if isinstance(value, bytes):  # it is JSON already
            msgspec.json.decode(value, type=msgspec.Raw)
            return value
        # The quicker libraries would write NaN as null.
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain)
        return text.encode()
    except (TypeError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):  # as from a BYTES input
        return value.decode()
    if hasattr(value, "tolist"):  # the arrays and scalars of NumPy and torch
        return value.tolist()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")
