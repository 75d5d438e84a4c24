"""Where a tensor's rows are, and what shape it has when there are none."""

from collections.abc import Iterable
from dataclasses import replace

from ensemble_runtime.signature import ANY, ROWS, Signature, TensorType
from ensemble_runtime.tensors import Tensors


def assumed_row_axis(tensor: TensorType) -> int | None:
    """The axis that is known to hold rows, or else the first if its size is free."""
    if tensor.row_axis is None and tensor.wire_shape[:1] == [ANY]:
        return 0
    return tensor.row_axis


def has_columns(tensor: TensorType) -> bool:
    """Whether there is a last axis that may hold classes or features."""
    return bool(tensor.shape) and tensor.row_axis != len(tensor.shape) - 1


def with_rows_named(signature: Signature, output: TensorType) -> TensorType:
    """Mark one value a row, as in [n, 4] -> [n], so that the rows are not mistaken for columns."""
    if output.wire_shape != [ANY] or output.row_axis is not None:
        return output
    for tensor in signature.inputs:
        # An unnamed size is taken to be the input's only if the input has no other that is free.
        is_same_size = output.shape[0] != ANY or tensor.wire_shape.count(ANY) == 1
        if len(tensor.shape) > 1 and tensor.shape[0] == output.shape[0] and is_same_size:
            return replace(output, shape=(ROWS,))
    return output


def fit_empty(types: Iterable[TensorType], stacked: Tensors) -> Tensors:
    """A model that was not called gives 0 for a size that it would choose. Put in what its reader takes."""
    given = [(tensor, stacked[tensor.name][0, ...]) for tensor in types if tensor.name in stacked]
    sizes = {
        dim: size
        for tensor, array in given
        for dim, size in zip(tensor.shape, array.shape, strict=False)
        if isinstance(dim, str) and size
    }
    fitted = dict(stacked)
    for tensor, array in given:
        axis = assumed_row_axis(tensor)
        if axis is not None and array.ndim == len(tensor.shape) and not array.shape[axis]:
            shape = [
                size or (sizes.get(dim, 0) if isinstance(dim, str) else max(dim, 0))
                for dim, size in zip(tensor.shape, array.shape, strict=True)
            ]
            shape[axis] = 0
            fitted[tensor.name] = stacked[tensor.name].reshape(len(stacked[tensor.name]), *shape)
    return fitted
