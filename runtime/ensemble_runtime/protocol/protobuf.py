"""The gRPC messages of an inference. Raw tensors bypass protobuf, which would copy each twice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.limits import MIB, RANK, TENSORS, TYPED_BYTES
from ensemble_runtime.protocol.messages import Parameters, Request, Response
from ensemble_runtime.protocol.rest import VERSION
from ensemble_runtime.protocol.schema import message, parse
from ensemble_runtime.tensors import (
    DATATYPES,
    DTYPES,
    Array,
    Buffer,
    Tensors,
    check_header,
    count_strings,
    from_bytes,
    strings,
    to_bytes,
)

_REQUEST, _RESPONSE = "ModelInferRequest", "ModelInferResponse"
_INPUTS, _RAW_INPUTS, _RAW_OUTPUTS, _STREAMED = 5, 7, 6, 2  # field numbers
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_SMALL_BYTES = 2**15
_MOST_FIELDS = 4 * TENSORS
_CONTENTS = {
    "BOOL": "bool_contents", "BYTES": "bytes_contents", "FP32": "fp32_contents", "FP64": "fp64_contents",
    "INT8": "int_contents", "INT16": "int_contents", "INT32": "int_contents", "INT64": "int64_contents",
    "UINT8": "uint_contents", "UINT16": "uint_contents", "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
}  # fmt: skip
_PARAMETERS = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}


class Envelope(NamedTuple):
    """A request that has been read far enough to tell which model it is for."""

    head: Any  # a ModelInferRequest
    raw: Sequence[Buffer]


def open_request(data: bytes) -> Envelope:
    if len(data) <= _SMALL_BYTES:
        head = parse(_REQUEST, data)
        return Envelope(head, head.raw_input_contents)
    try:
        rest, raw = _split(memoryview(data))
    except LookupError:
        raise InvalidError("the message is not a valid ModelInferRequest") from None
    return Envelope(parse(_REQUEST, rest), raw)


def decode_request(envelope: Envelope) -> Request:
    head, raw = envelope
    if (count := len(head.inputs)) > TENSORS:
        raise InvalidError(f"{count} tensors are more than the limit of {TENSORS}")
    if raw and len(raw) != count:
        raise InvalidError(f"expected raw_input_contents for each of {count} inputs, but {len(raw)} came")
    inputs: Tensors = {}
    elements = 0
    # Repeated fields are sliced: to iterate over one ends with an exception, which costs more than the rest.
    for index, tensor in enumerate(head.inputs[:]):
        name, datatype, sizes = tensor.name, tensor.datatype, tensor.shape
        check_header(name, datatype, shape := sizes[:] if len(sizes) <= RANK else sizes)
        if name in inputs:
            raise InvalidError(f"tensor {name!r:.80} is given twice")
        if datatype == "BYTES":
            elements = count_strings(elements, shape)
        if not raw:
            inputs[name] = _typed(name, datatype, shape, tensor.contents)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidError(f"tensor {name!r:.80} has both `contents` and raw_input_contents; give one")
        else:
            inputs[name] = from_bytes(name, datatype, shape, raw[index])
    outputs = {wanted.name: _parameters(wanted.parameters) for wanted in head.outputs[:]}
    return Request(inputs, _parameters(head.parameters), outputs or None, head.id or None)


def encode_response(response: Response) -> bytes:
    return b"".join(_response_parts(response, response.parameters))


def encode_streamed(response: Response, last: bool) -> bytes:
    parts = _response_parts(response, {**response.parameters, "triton_final_response": last})
    return b"".join([_opening(_STREAMED, sum(map(len, parts))), *parts])


def encode_streamed_error(text: str, request_id: str) -> bytes:
    about = {"id": request_id, "parameters": {"triton_final_response": {"bool_param": True}}}
    return bytes(
        message("ModelStreamInferResponse")(error_message=text, infer_response=about).SerializeToString()
    )


def _response_parts(response: Response, parameters: Parameters) -> list[Buffer]:
    """Fields laid end to end are one message, so the raw tensors can follow what protobuf has written."""
    head = message(_RESPONSE)(model_name=response.model, model_version=VERSION, id=response.id)
    for name, value in parameters.items():
        setattr(head.parameters[name], _PARAMETERS[type(value)], value)
    raw: list[Buffer] = []
    for name, array in response.outputs.items():
        head.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        data = to_bytes(array)
        raw += _opening(_RAW_OUTPUTS, len(data)), data
    return [head.SerializeToString(), *raw]


def _parameters(given: Any) -> Parameters:
    if not given:
        return {}
    return {
        name: getattr(value, kind) for name, value in given.items() if (kind := value.WhichOneof("choice"))
    }


def _typed(name: str, datatype: str, shape: list[int], contents: Any) -> Array:
    field, count = _CONTENTS.get(datatype), math.prod(shape)
    came = {described.name: values for described, values in contents.ListFields()}
    values = came.get(field, ())
    if len(values) != count or came.keys() - {field}:
        found = " and ".join(f"{len(values)} in {other}" for other, values in came.items()) or "none"
        raise InvalidError(
            f"tensor {name!r:.80}: expected {datatype} {shape}, which is {count} values in "
            f"{field or 'raw_input_contents'}, but {found} came"
        )
    if datatype == "BYTES":
        return strings(values, shape)
    dtype = DTYPES[datatype]
    if dtype.kind in "iu" and dtype.itemsize < 4:
        wide = np.array(values, f"{dtype.kind}4")
        if (wrong := wide[wide != wide.astype(dtype)]).size:
            raise InvalidError(
                f"tensor {name!r:.80}: expected {datatype}, but {wrong[0]} is out of its range"
            )
        return wide.astype(dtype).reshape(shape)
    return np.array(values, dtype).reshape(shape)


def _split(data: memoryview) -> tuple[bytes, list[Buffer]]:
    """Take the raw tensors out. Fields are counted, because millions of empty ones would fill memory."""
    rest: list[Buffer] = []
    raw: list[Buffer] = []
    at = other = typed = 0
    while (start := at) < len(data):
        tag, at = _varint(data, at)
        size = 0
        if tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
        elif tag & 7 == _VARINT:
            _, at = _varint(data, at)
        else:
            size = _FIXED_BYTES[tag & 7]
        if (at := at + size) > len(data):
            raise IndexError
        if tag == _RAW_INPUTS << 3 | _DELIMITED:
            raw.append(data[at - size : at])
        else:
            rest.append(data[start:at])
            typed, other = (typed + size, other) if tag >> 3 == _INPUTS else (typed, other + size)
        if typed > TYPED_BYTES:
            raise TooLargeError(f"`contents` are limited to {TYPED_BYTES // MIB} MiB; use raw_input_contents")
        if len(rest) + len(raw) > _MOST_FIELDS or other > MIB:
            raise InvalidError(f"the request is past the limit of {TENSORS} tensors and 1 MiB of parameters")
    return b"".join(rest), raw


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise IndexError


def _opening(field: int, size: int) -> bytearray:
    """What stands before `size` bytes of a field."""
    opening = bytearray([field << 3 | _DELIMITED])
    while size > 127:
        opening.append(size & 127 | 128)
        size >>= 7
    opening.append(size)
    return opening
