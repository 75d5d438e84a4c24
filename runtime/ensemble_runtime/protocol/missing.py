"""Missing values in JSON, which only a tabular model's inputs may have. Other requests never come here.

Most clients write `null`. Python's `json` and Triton's client write `NaN`, although that is not JSON.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from ensemble_runtime.protocol.json_data import decode_data
from ensemble_runtime.tensors import FLOATS, Array


def nan_as_null(text: bytes) -> bytes:
    marked = np.frombuffer(text, np.uint8).copy()
    marked[(marked == ord("N")) & ~_in_strings(text)] = 0
    return marked.tobytes().replace(b"\0a\0", b"null")


def decode_with_missing(name: str, datatype: str, shape: Sequence[int], data: msgspec.Raw) -> Array:
    """A missing number is NaN, so integers and booleans become floats. A missing string is empty."""
    text = bytes(data)
    marked = np.frombuffer(text, np.uint8).copy()
    is_null = (marked == ord("n")) & ~_in_strings(text)
    marked[is_null] = 0
    filler = {"BYTES": b'""', "BOOL": b"false"}.get(datatype, b"0")
    array = decode_data(name, datatype, shape, msgspec.Raw(marked.tobytes().replace(b"\0ull", filler)))
    if datatype == "BYTES":
        return array
    # However the lists nest, a value has as many commas before it as it has values.
    ends = is_null[is_null | (marked == ord(","))]
    is_missing = np.append(False, ends)[np.append(~ends, True)]
    array = array.copy() if datatype in FLOATS else array.astype(np.float64)
    array[is_missing.reshape(shape)] = np.nan
    return array


def _in_strings(text: bytes) -> Array:
    """For each byte, whether it is between quotes."""
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    return np.logical_xor.accumulate(np.frombuffer(unescaped, np.uint8) == ord('"'))
