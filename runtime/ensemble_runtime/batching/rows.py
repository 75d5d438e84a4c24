"""Pure functions on rows: which calls may share a batch, and how to merge, pad, slice and trim them.

The tensors of a group of like requests are *stacked*: each has one more axis, the first, with a place for
each request. A model takes their rows along its own `batch` axis instead.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ensemble_runtime.batching.padding import Extent, extent_of
from ensemble_runtime.errors import ModelError, TooLargeError
from ensemble_runtime.limits import ROWS
from ensemble_runtime.scalars import as_padding
from ensemble_runtime.signature import BATCH, Signature, Sizes, TensorType
from ensemble_runtime.tensors import DTYPES, Array, Tensors, scalar, to_bytes

_ALL = slice(None)
_KNOWN_LAYOUTS = 4096


class Layout(NamedTuple):
    rows: int
    key: Hashable  # calls with equal keys may share a batch
    extent: Extent
    sizes: Sizes


def layout_of(signature: Signature, inputs: Tensors) -> Layout:
    """Validate a call and describe it. A model with no `batch` takes a call as one row."""
    sizes = signature.check_inputs(inputs)
    if not signature.batched:
        return Layout(1, None, (), sizes)
    if sizes.get(BATCH, 1) > ROWS:
        raise TooLargeError(f"{sizes[BATCH]:,} rows are more than the limit of {ROWS:,} in one call")
    free = (BATCH, *signature.padded_dims)
    for dim in free:
        sizes.setdefault(dim, 1)  # each input that has it was left to its default
    key: list[Hashable] = []
    for tensor in signature.inputs:
        array = inputs.get(tensor.name)
        if array is None:
            key.append(None)
        elif tensor.batch_axis is None:
            key.append((array.shape, bytes(to_bytes(array))))
        else:
            key.append(tuple(n for dim, n in zip(tensor.shape, array.shape, strict=True) if dim not in free))
    return Layout(sizes[BATCH], tuple(key), extent_of(signature, sizes), sizes)


class Layouts:
    """`layout_of`, remembered by shape. An input without `batch` rules that out, since its value counts."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._by_shape = all(BATCH in t.shape for t in signature.inputs)
        self._known: dict[Hashable, Layout] = {}

    def of(self, inputs: Tensors) -> Layout:
        if not self._by_shape:
            return layout_of(self._signature, inputs)
        shapes = tuple([(name, array.shape, array.dtype) for name, array in inputs.items()])
        layout = self._known.get(shapes)
        if layout is None:
            if len(self._known) >= _KNOWN_LAYOUTS:
                self._known.clear()
            layout = self._known[shapes] = layout_of(self._signature, inputs)
        return layout


def of_request(stacked: Tensors, index: int) -> Tensors:
    """Views of one request's tensors."""
    return {name: array[index, ...] for name, array in stacked.items()}


def stack_arrays(arrays: Sequence[Array]) -> Array:
    """As `np.stack`, which takes several times as long for small arrays."""
    shape = arrays[0].shape
    return np.concatenate(arrays, 0 if shape else None).reshape(len(arrays), *shape)


def unstack(types: Iterable[TensorType], stacked: Tensors) -> Tensors:
    """The rows of all the requests, in order. Of a tensor with no `batch`, the first stands for all."""
    tensors = {}
    for tensor in types:
        array, axis = stacked.get(tensor.name), tensor.batch_axis
        if array is None:
            continue
        if axis is None or len(array) == 1:
            tensors[tensor.name] = array[0, ...]
        else:
            array = np.moveaxis(array, 0, axis) if axis else array
            shape = array.shape
            tensors[tensor.name] = array.reshape(
                *shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]
            )
    return tensors


def stack(types: Iterable[TensorType], tensors: Tensors, count: int) -> Tensors:
    """Views in which `count` requests have equal shares of the rows."""
    if count == 1:
        return {name: array[None] for name, array in tensors.items()}
    stacked = {}
    for tensor in types:
        array, axis = tensors[tensor.name], tensor.batch_axis
        assert axis is not None
        array = array.reshape(
            *array.shape[:axis], count, array.shape[axis] // count, *array.shape[axis + 1 :]
        )
        stacked[tensor.name] = np.moveaxis(array, axis, 0) if axis else array
    return stacked


def take(types: Iterable[TensorType], tensors: Tensors, start: int, stop: int) -> Tensors:
    """Views of some rows. A tensor with no `batch` belongs to every row."""
    rows, taken = slice(start, stop), {}
    for tensor in types:
        array, axis = tensors.get(tensor.name), tensor.batch_axis
        if array is not None:
            taken[tensor.name] = array if axis is None else array[(*(_ALL,) * axis, rows) if axis else rows]
    return taken


def merge(types: Iterable[TensorType], parts: Sequence[Tensors], padded: Mapping[str, int]) -> Tensors:
    """One batch from several, each padded at the end of every dimension in `padded` up to its size."""
    if len(parts) == 1:
        return parts[0]
    merged = {}
    for tensor in types:
        if tensor.name not in parts[0]:
            continue
        arrays = [part[tensor.name] for part in parts]
        if tensor.batch_axis is None:
            merged[tensor.name] = arrays[0]
        elif padded and not padded.keys().isdisjoint(tensor.shape):
            merged[tensor.name] = _pad(tensor, tensor.batch_axis, arrays, padded)
        else:
            merged[tensor.name] = np.concatenate(arrays, tensor.batch_axis)
    return merged


def _pad(tensor: TensorType, axis: int, arrays: Sequence[Array], padded: Mapping[str, int]) -> Array:
    assert tensor.pad_value is not None
    shape = [padded.get(str(dim), n) for dim, n in zip(tensor.shape, arrays[0].shape, strict=True)]
    shape[axis] = sum(array.shape[axis] for array in arrays)
    value = scalar(tensor.name, tensor.datatype, as_padding(tensor.datatype, tensor.pad_value))
    batch, at = np.full(shape, value), 0
    for array in arrays:
        place = [slice(n) for n in array.shape]
        place[axis] = slice(at, at := at + array.shape[axis])
        batch[tuple(place)] = array
    return batch


def trim(types: Iterable[TensorType], tensors: Tensors, sizes: Mapping[str, int]) -> Tensors:
    """Views without the padding."""
    return {
        t.name: tensors[t.name][tuple(slice(sizes.get(str(dim))) for dim in t.shape)]
        for t in types
        if t.name in tensors
    }


def join(types: Iterable[TensorType], slices: Mapping[int, Tensors]) -> Tensors:
    """A sliced call's outputs, in the order of their first rows."""
    try:
        return merge(types, [slices[start] for start in sorted(slices)], {})
    except ValueError as error:
        raise ModelError(
            f"the outputs for different slices of the rows do not fit together: {error}"
        ) from None


def empty(types: Iterable[TensorType], sizes: Mapping[str, int]) -> Tensors:
    """The outputs for no rows. A size that no input gives is zero too."""
    return {
        t.name: np.empty(
            [sizes.get(d, 0) if isinstance(d, str) else max(d, 0) for d in t.shape], DTYPES[t.datatype]
        )
        for t in types
    }
