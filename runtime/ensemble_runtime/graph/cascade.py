"""`when` and `fallback`: run a step on some rows only, and put the rows together again. All pure."""

import numpy as np

from ensemble_runtime.errors import InvalidError, LoadError, ModelError
from ensemble_runtime.graph.nodes import Condition, Joint, Partial, Wire
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.step import When
from ensemble_runtime.tensors import Array, Tensors, scalar


def row_axis(tensor: TensorType) -> int | None:
    """Where the rows are: on `batch`, or else on the first axis."""
    return tensor.batch_axis or (0 if tensor.shape else None)


def implied_type(name: str, when: When) -> TensorType:
    """The type of a request tensor that only this condition reads."""
    if when.equals is None:
        return TensorType(name, "FP32", (-1,))
    return TensorType(
        name, {bool: "BOOL", int: "INT64", float: "FP32", str: "BYTES"}[type(when.equals)], (-1,)
    )


def condition_of(when: When, wire: Wire, tensor: TensorType) -> Condition:
    def within_rows(array: Array) -> tuple[int, ...]:
        return tuple(range(1, array.ndim))

    if when.equals is None:
        if tensor.datatype in ("BYTES", "BOOL"):
            raise LoadError(f"`maxBelow` needs numbers, but {when.tensor!r} is {tensor}")
        bound = when.max_below
        # Not `max < bound`: a row of NaN is no confident answer, so it must match.
        return Condition(wire, row_axis(tensor), lambda rows: ~np.any(rows >= bound, within_rows(rows)))
    try:
        value = scalar(tensor.name, tensor.datatype, when.equals)
    except InvalidError:
        raise LoadError(f"{when.tensor!r} is {tensor}, so it can never equal {when.equals!r}") from None
    return Condition(wire, row_axis(tensor), lambda rows: np.all(rows == value, within_rows(rows)))


def select(when: Condition, tested: Array, signature: Signature, inputs: Tensors) -> tuple[Array, Tensors]:
    """Which rows match, and the model's inputs for those rows."""
    signature.check_inputs(inputs)
    axes = {t.name: t.batch_axis if signature.batched else row_axis(t) for t in signature.inputs}
    counts = {inputs[name].shape[axis] for name, axis in axes.items() if axis is not None}
    if when.axis is None:
        matched = np.repeat(when.test(tested[None]), max(counts, default=1))
        return matched, inputs
    matched = when.test(np.moveaxis(tested, when.axis, 0))
    if counts != {len(matched)}:
        raise InvalidError(f"`when` tests {len(matched)} rows, but the step's inputs have {sorted(counts)}")
    if matched.all():
        return matched, inputs
    return matched, {
        n: inputs[n] if axis is None else inputs[n].compress(matched, axis) for n, axis in axes.items()
    }


def fall_back(joint: Joint, members: dict[int, Tensors | Partial]) -> Array:
    """Row by row, the first member that answered."""
    axis = row_axis(joint.type)
    result: Array | None = None
    left = np.ones(0, bool)
    for index, member in members.items():
        matched, tensors = member if isinstance(member, Partial) else (None, member)
        if matched is not None and len(matched) and not matched.any():
            left = left if len(left) else ~matched
            continue
        array = joint.align(index, tensors[joint.tensors[index] or ""])
        if axis is None or (result is None and (matched is None or matched.all())):
            return array
        rows = np.moveaxis(array, axis, 0)
        matched = np.ones(len(rows), bool) if matched is None else matched
        if result is None:
            result, left = np.empty((len(matched), *rows.shape[1:]), rows.dtype), np.ones(len(matched), bool)
        if (len(matched), *rows.shape[1:]) != result.shape or len(rows) != matched.sum():
            raise ModelError(
                f"member {index + 1} gave {list(array.shape)}, which does not fit the others' rows"
            )
        result[matched & left] = rows[left[matched]]
        left &= ~matched
        if not left.any():
            return np.moveaxis(result, 0, axis)
    raise InvalidError(f"row {int(left.argmax()) if len(left) else 0} matches no member's `when`")
