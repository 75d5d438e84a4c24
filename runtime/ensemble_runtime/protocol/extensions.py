"""Triton's extensions that change what a tensor is: `classification`, and a body that is one raw input."""

import math

import numpy as np

from ensemble_runtime.errors import InvalidError, listed
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, from_bytes, strings


def classified(tensor: TensorType, array: Array, top: int) -> Array:
    """The largest values of each row, as `value:index[:label]`. Without `batch`, the tensor is one row."""
    batched, labels = tensor.batch_axis is not None, tensor.labels
    array = np.moveaxis(array, tensor.batch_axis, 0) if tensor.batch_axis is not None else array[None]
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    if floats := tensor.datatype in FLOATS:
        rows = rows.astype(np.float64)
    # ~ reverses the order of integers of either sign. Ties go to the lower index, and NaN comes last.
    places = np.argsort(-rows if floats else ~rows, axis=1, kind="stable")[:, :top]
    values = np.take_along_axis(rows, places, 1)
    texts = (
        f"{value:{'f' if floats else 'd'}}:{place}" + (f":{labels[place % len(labels)]}" if labels else "")
        for value, place in zip(values.ravel().tolist(), places.ravel().tolist(), strict=True)
    )
    return strings(texts, places.shape if batched else places.shape[1:])


def raw_request(signature: Signature, body: bytes) -> Request:
    """The body is one row of the only input, such as a photo. The outputs go back in binary."""
    needed = [tensor for tensor in signature.inputs if tensor.default is None]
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
