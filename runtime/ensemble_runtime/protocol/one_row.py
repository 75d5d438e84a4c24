"""One row of a table in JSON, which has a tensor for each value.

Reading those one by one costs more than a forest's pass does. This reads them all in one call, with a decoder
that is made once for each list of names and datatypes.
"""

import functools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from ensemble_runtime.protocol.json_lists import CODES, ELEMENTS
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, strings

_Reader: TypeAlias = Callable[[Sequence[msgspec.Raw]], Tensors]


def decode_row(listed: Sequence[Any], nullable: frozenset[str]) -> Tensors | None:
    """None unless these are a row of `nullable` inputs. The general way then reads them, or refuses."""
    columns = [tensor for tensor in listed if tensor.shape == (1,) and not tensor.parameters]
    names = tuple([tensor.name for tensor in columns])
    if len(columns) != len(listed) or not nullable.issuperset(names) or len(names) > len(nullable):
        return None
    try:
        read = _reader(names, tuple([tensor.datatype for tensor in columns]))
        return read([tensor.data for tensor in columns])
    except (ValueError, KeyError, struct.error, OverflowError, msgspec.DecodeError):
        return None


@functools.lru_cache(64)
def _reader(names: tuple[str, ...], datatypes: tuple[str, ...]) -> _Reader:
    """Raises for what it cannot read, so that only a model's own names and known datatypes are kept."""
    if len(set(names)) < len(names) or "BF16" in datatypes:
        raise ValueError("not a row that can be read in one call")
    places: dict[str, list[int]] = defaultdict(list)
    for place, datatype in enumerate(datatypes):
        places[datatype].append(place)
    groups = [(own, _column_maker(datatype, len(own))) for datatype, own in places.items()]
    ordered = [names[place] for own in places.values() for place in own]
    cells: Any = tuple
    decoder = msgspec.json.Decoder(cells[tuple(cells[_element(datatype)] for datatype in datatypes)])

    def read(data: Sequence[msgspec.Raw]) -> Tensors:
        values = decoder.decode(b"[%b]" % b",".join(data))
        arrays: list[Array] = []
        for own, make in groups:
            arrays.extend(make([values[place][0] for place in own]))
        return dict(zip(ordered, arrays, strict=True))

    return read


def _element(datatype: str) -> Any:
    if datatype == "BYTES":
        return str | None
    return float | None if datatype in FLOATS else ELEMENTS.get(datatype, int)


def _column_maker(datatype: str, count: int) -> Callable[[list[Any]], Array]:
    """From the values of one datatype to an array with a row for each."""
    if datatype == "BYTES":
        return lambda values: strings([value or "" for value in values], (count, 1))
    pack = struct.Struct(f"<{count}{CODES[datatype]}").pack  # which checks each value's range
    dtype = DTYPES[datatype]
    return lambda values: np.ndarray((count, 1), dtype, pack(*[math.nan if v is None else v for v in values]))
