"""Triton's extension in which a request's body is one raw input."""

import math

from ensemble_runtime.errors import InvalidError, listed
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.signature import ANY, Signature
from ensemble_runtime.tensors import DTYPES, from_bytes, strings


def raw_request(signature: Signature, body: bytes) -> Request:
    """The body is one row of the only input, such as a photo. The outputs go back in binary."""
    needed = [tensor for tensor in signature.inputs if tensor.is_required]
    if len(needed) != 1:
        raise InvalidError(
            f"a raw body can be only one input, but the model takes {listed(t.name for t in needed)}"
        )
    (tensor,) = needed
    shape = [1 if axis == tensor.batch_axis else size for axis, size in enumerate(tensor.wire_shape)]
    fixed = math.prod(size for size in shape if size != ANY)
    if tensor.datatype == "BYTES":
        array = strings([body], [1] * len(shape))
    elif shape.count(ANY) > 1 or not fixed:
        raise InvalidError(
            f"input {tensor.name!r} is {tensor}, so the length of a raw body cannot tell its shape"
        )
    else:
        free = len(body) // (fixed * DTYPES[tensor.datatype].itemsize)
        array = from_bytes(
            tensor.name, tensor.datatype, [free if size == ANY else size for size in shape], body
        )
    return Request({tensor.name: array}, {"binary_data_output": True})
