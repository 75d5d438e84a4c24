"""The values of the inputs that a request leaves out. All tensors here are stacked."""

import math
from collections.abc import Sequence

import numpy as np

from ensemble_runtime import limits
from ensemble_runtime.errors import TooLargeError
from ensemble_runtime.scalars import Scalar
from ensemble_runtime.signature import ANY, TensorType
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, scalar


def defaults_of(types: Sequence[TensorType]) -> Tensors:
    """One value for each input that has a default."""
    return {t.name: _value(t, t.default) for t in types if t.default is not None}


def _value(tensor: TensorType, default: Scalar) -> Array:
    """A manifest cannot hold NaN, so an empty string is a missing value in a column of numbers too."""
    if default == "" and tensor.nullable and tensor.datatype in FLOATS:
        return np.array(np.nan, DTYPES[tensor.datatype])
    return scalar(tensor.name, tensor.datatype, default)


def with_defaults(types: Sequence[TensorType], defaults: Tensors, inputs: Tensors, count: int) -> Tensors:
    """A default fills its input's shape. A named size is that of the other inputs, and 1 if none has it."""
    inputs = dict(inputs)
    sizes = None
    for tensor in types:
        if tensor.name in inputs or tensor.name not in defaults:
            continue
        value = defaults[tensor.name]
        if not tensor.shape:
            inputs[tensor.name] = value.repeat(count)
            continue
        sizes = sizes or _named_sizes(types, inputs)
        shape = [sizes.get(d, 1) if isinstance(d, str) else 1 if d == ANY else d for d in tensor.shape]
        # A link sends every element, so this may be no larger than what the caller could have sent.
        each = len(value.item()) + value.itemsize if value.dtype.hasobject else value.itemsize
        if each * math.prod(shape) > limits.BODY_BYTES:
            raise TooLargeError(
                f"the default of input {tensor.name!r}, at the shape {shape}, is over the limit of "
                f"{limits.BODY_BYTES // limits.MIB} MiB; send fewer rows"
            )
        inputs[tensor.name] = np.full((count, *shape), value)
    return inputs


def _named_sizes(types: Sequence[TensorType], inputs: Tensors) -> dict[str, int]:
    return {
        dim: size
        for tensor in types
        if tensor.name in inputs
        for dim, size in zip(tensor.shape, inputs[tensor.name].shape[1:], strict=False)
        if isinstance(dim, str)
    }
