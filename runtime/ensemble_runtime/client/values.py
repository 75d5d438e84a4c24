"""What a Python caller has, as tensors. Arrays keep their type; plain values take the model's."""

import datetime
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ensemble_runtime.errors import InvalidError, listed
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.tensors import DATATYPES, DTYPES, FLOATS, Array, Tensors, strings

Inputs: TypeAlias = Mapping[str, Any]
ProtocolMetadata: TypeAlias = dict[str, Any]  # of a model, or of one of its tensors, as the server sends it


def needs_metadata(inputs: Inputs) -> bool:
    return not all(_is_array(value) for _, value in inputs.items())  # a DataFrame has `items` too


def tensors_of(inputs: Inputs, metadata: ProtocolMetadata | None) -> Tensors:
    return {
        name: from_array(name, value)
        if _is_array(value)
        else from_plain(value, input_of(metadata or {}, name))
        for name, value in inputs.items()
    }


def input_of(metadata: ProtocolMetadata, name: str) -> ProtocolMetadata:
    described: dict[str, ProtocolMetadata] = {tensor["name"]: tensor for tensor in metadata.get("inputs", ())}
    if name not in described:
        raise InvalidError(f"unknown input {listed([name])}; the inputs are {listed(described)}")
    return described[name]


def from_array(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":
        return _text(name, array.astype(object))
    if array.dtype.kind == "M":  # dates travel as ISO 8601, and a missing one as an empty string
        return from_array(name, np.where(np.isnat(array), "", np.datetime_as_string(array)))
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DATATYPES:
        raise InvalidError(f"input {name!r}: the protocol has no datatype for {array.dtype}")
    return array


def from_plain(value: Any, tensor: ProtocolMetadata) -> Array:
    """A number, a string or nested lists of them, in the datatype that `tensor` asks for."""
    name = tensor["name"]
    datatype = tensor["datatype"]
    if tensor.get("json"):
        try:
            return with_rows(encode_values(value, len(tensor["shape"])), tensor)
        except ValueError as error:
            raise InvalidError(f"input {name!r} cannot be written as JSON: {error}") from None
    if tensor.get("nullable"):
        return with_rows(_column(value, tensor), tensor)
    if datatype == "BYTES":
        return with_rows(_text(name, np.array(value, object)), tensor)
    try:
        array = np.array(value)
    except ValueError:
        raise InvalidError(f"input {name!r}: the nested lists are ragged") from None
    if array.dtype.kind != "b" and _has_bool(value):  # among numbers, NumPy makes them 0 and 1
        raise InvalidError(f"input {name!r}: expected {datatype}, but bool values came among others")
    if array.dtype.kind == "f" and datatype not in FLOATS:
        array = np.array(value, object)  # NumPy makes floats of [1, 2**63 + 1], and loses the last digits
    return with_rows(cast(array, tensor), tensor)


def cast(array: Array, tensor: ProtocolMetadata) -> Array:
    """Floats are rounded to the datatype's precision. Any other change of a value is refused."""
    datatype = tensor["datatype"]
    problem = f"{array.dtype} values came"
    if not array.size or array.dtype.kind in (
        "b" if datatype == "BOOL" else "iuf" if datatype in FLOATS else "iufO"
    ):
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                result = array.astype(DTYPES[datatype])
                kept = (
                    np.isfinite(result) == np.isfinite(array)
                    if datatype in FLOATS and array.size
                    else result == array
                )
            if np.all(kept):
                return result
            problem = f"it cannot hold {array[~np.asarray(kept)].flat[0]}"
        except (OverflowError, TypeError, ValueError):
            problem = "a value is out of its range, or is not a number"
    raise InvalidError(f"input {tensor['name']!r}: expected {datatype}, but {problem}")


def with_rows(array: Array, tensor: ProtocolMetadata) -> Array:
    """One example without its batch axis becomes a batch of one, and a lone value fills a shape of ones."""
    shape = tensor["shape"]
    if array.ndim == 0 and all(size in (1, -1) for size in shape):
        return array.reshape([1] * len(shape))
    axis = tensor.get("batch_axis", 0)
    if array.ndim == len(shape) - 1 and shape[axis] in (1, -1):
        return np.expand_dims(array, axis)
    return array


def _is_array(value: Any) -> bool:
    if not hasattr(value, "__array__"):
        return False
    array = np.asarray(value)
    # Other objects may be a JSON output that is sent on, or the gaps in a column of strings.
    return not array.dtype.hasobject or all(isinstance(element, str | bytes) for element in array.flat)


def _column(value: Any, tensor: ProtocolMetadata) -> Array:
    """For a tabular model, whose server converts numbers. None, NaN, NA and NaT are missing values."""
    array = np.array(value, object)
    is_missing = [not isinstance(x, str) and str(x) in ("None", "nan", "<NA>", "NaT") for x in array.flat]
    present = array.ravel()[~np.array(is_missing, bool)].tolist()
    are_numbers = all(isinstance(x, numbers.Real | np.bool_) for x in present)
    if tensor["datatype"] != "BYTES" and not are_numbers:
        raise InvalidError(f"input {tensor['name']!r}: expected numbers, in lists of equal length")
    as_text = tensor["datatype"] == "BYTES" and not (present and are_numbers)
    array.flat[np.flatnonzero(is_missing)] = "" if as_text else np.nan
    if as_text:
        array.flat[:] = [x.isoformat() if isinstance(x, datetime.date) else x for x in array.flat]
    return from_array(tensor["name"], array if as_text else array.tolist())


def _has_bool(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(_has_bool, value))
    return np.asarray(value).dtype.kind == "b"


def _text(name: str, array: Array) -> Array:
    for element in array.flat:
        if not isinstance(element, str | bytes):
            raise InvalidError(f"input {name!r}: expected str or bytes, but got {type(element).__name__}")
    return strings(array.flat, array.shape)
