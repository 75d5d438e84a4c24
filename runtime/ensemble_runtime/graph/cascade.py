"""`when` and `fallback`: run a step on some rows only, and put the rows together again. All pure.

The tensors are stacked: their first axis has a place for each request of a group, so `axis + 1` holds rows.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ensemble_runtime.errors import InvalidError, LoadError, ModelError, ServingError
from ensemble_runtime.graph.axes import assumed_row_axis
from ensemble_runtime.graph.margins import margins_of
from ensemble_runtime.graph.nodes import Condition, Joint, ModelNode, Partial, Result, Wire
from ensemble_runtime.graph.scales import check_threshold
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.spec.step import When
from ensemble_runtime.tensors import DTYPES, FLOATS, Array, Tensors, scalar


def implied_type(name: str, when: When) -> TensorType:
    """The type of a request tensor that only this condition reads."""
    if when.equals is None:
        return TensorType(name, "FP32", (ANY,))
    datatype = {bool: "BOOL", int: "INT64", float: "FP32", str: "BYTES"}[type(when.equals)]
    return TensorType(name, datatype, (ANY,))


def condition_of(when: When, wire: Wire, tensor: TensorType, inputs: Sequence[TensorType]) -> Condition:
    """`inputs` are those of the step's model, of which it will get the matching rows."""

    def within_rows(array: Array) -> tuple[int, ...]:
        return tuple(range(1, array.ndim))

    axis = assumed_row_axis(tensor)
    # A fixed first size counts rows too, unless it is 1, or these are the scores of a whole request.
    if axis is None and tensor.shape[:1] not in ((), (1,)) and (when.equals is not None or tensor.shape[1:]):
        axis = 0
    cut = {} if axis is None else _row_axes(inputs)
    if (least := when.margin_below) is not None:
        if tensor.datatype not in FLOATS:
            raise LoadError(f"`marginBelow` needs scores, but {when.tensor!r} is {tensor}")
        return Condition(
            wire, axis, lambda rows: ~(margins_of(rows, tensor) >= least), cut, tests_margin=True
        )
    if when.equals is None:
        if tensor.datatype in ("BYTES", "BOOL"):
            raise LoadError(f"`maxBelow` needs numbers, but {when.tensor!r} is {tensor}")
        bound = when.max_below
        assert bound is not None
        check_threshold(when.tensor, tensor, bound)
        # Not `max < bound`: a row of NaN is no confident answer, so it must match.
        return Condition(wire, axis, lambda rows: np.asarray(~(rows >= bound).any(within_rows(rows))), cut)
    try:
        value = scalar(tensor.name, tensor.datatype, when.equals)
    except InvalidError:
        raise LoadError(f"{when.tensor!r} is {tensor}, so it can never equal {when.equals!r}") from None
    return Condition(wire, axis, lambda rows: (rows == value).all(within_rows(rows)), cut)


def check_fixed_rows(when: Condition, signature: Signature) -> None:
    """A model that was exported for exactly so many rows cannot take just the matching ones."""
    if when.axis is None or when.cut or when.wire.step == REQUEST:  # a request may bring one value for all
        return
    for tensor in signature.inputs:
        rows = tensor.shape[:1]
        if len(tensor.shape) > 1 and rows != (1,) and all(t.shape[:1] == rows for t in signature.outputs):
            raise LoadError(
                f"`when` picks some rows, but input {tensor.name!r} is {tensor}, always {rows[0]} of them. "
                "Export the model with a free first size, or write `batch` there if its rows are independent"
            )


def _row_axes(inputs: Sequence[TensorType]) -> dict[str, int]:
    """The inputs that hold rows, and where. The others belong to every row."""
    batched = [tensor for tensor in inputs if tensor.batch_axis is not None]
    holders = batched or [tensor for tensor in inputs if tensor.row_axis is not None] or inputs
    axes = {tensor: axis for tensor in holders if (axis := assumed_row_axis(tensor)) is not None}
    if len({tensor.shape[axis] for tensor, axis in axes.items()}) > 1:
        described = "; ".join(f"{tensor.name!r} is {tensor}" for tensor in axes)
        raise LoadError(f"`when` cannot tell which inputs hold the rows ({described}); name that size `rows`")
    return {tensor.name: axis for tensor, axis in axes.items()}


def matching(when: Condition, tested: Array) -> Array:
    """For each request, a boolean for each row, or just one that decides for the whole request."""
    if when.axis is None:
        return when.test(tested)
    rows = tested.swapaxes(1, when.axis + 1)
    return when.test(rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])).reshape(rows.shape[:2])


def within(reached: Array, matched: Array, step: str) -> Array:
    """For all rows, a condition that was tested only on those that `reached` this step."""
    if matched.shape != (np.count_nonzero(reached),):
        raise ModelError(f"step {step!r} ran on some rows only, but did not give a row for each")
    of_all = reached.copy()
    of_all[reached] = matched
    return of_all


def select(matched: Array, source: Result, array: Array, axis: int | None, what: str) -> Array:
    """The matching rows of one of the tensors of `source`. What has no axis of rows counts as one."""
    if isinstance(source, Partial):  # which has every matching row, and perhaps more
        matched = matched[source.matched]
    count = 1 if axis is None else array.shape[axis + 1]
    if matched.ndim and len(matched) != count:
        raise InvalidError(f"`when` tests {len(matched)} rows, but {what} has {count}")
    if axis is None or np.count_nonzero(matched) == matched.size:
        return array
    return array.compress(matched, axis + 1)


def select_inputs(node: ModelNode, matched: Array, results: Mapping[str, Result], inputs: Tensors) -> Tensors:
    assert node.when
    if not node.when.cut and matched.size > 1:
        raise InvalidError(f"`when` tests {len(matched)} rows, but the model takes one whole request")
    selected = dict(inputs)
    repeatable = [tensor.name for tensor in node.model.signature.broadcast_inputs]
    for name, axis in node.when.cut.items():
        array = inputs.get(name)
        if array is None or (name in repeatable and array.shape[axis + 1] == 1):
            continue  # it will be filled in, or repeated, for the rows that are left
        selected[name] = select(matched, results[node.inputs[name].step], array, axis, f"input {name!r}")
    return selected


def fall_back(
    joint: Joint, members: dict[int, Tensors | Partial], failure: ServingError | None, count: int
) -> Array:
    """Row by row, the first member that answered. `failure` is that of a member that might have."""
    axis = joint.axis
    result: Array | None = None
    left = np.ones(1, bool)
    for index, member in members.items():
        matched, tensors = member if isinstance(member, Partial) else (None, member)
        array = tensors.get(joint.tensors[index] or "")
        if array is None:
            if result is None and matched is not None and not matched.size:
                left = matched
            continue
        array = joint.align(index, array)
        if result is None and matched is None:
            return array
        if axis is None:
            raise ModelError(f"member {index + 1} ran on some rows only, but gave a scalar")
        rows = array.swapaxes(0, axis + 1)
        matched = np.ones(len(rows), bool) if matched is None else matched
        if result is None:
            result, left = np.empty((len(matched), *rows.shape[1:]), rows.dtype), np.ones(len(matched), bool)
        if (len(matched), *rows.shape[1:]) != result.shape or len(rows) != matched.sum():
            raise ModelError(
                f"member {index + 1} gave {list(array.shape[1:])}, which does not fit the others' rows"
            )
        result[matched & left] = rows[left[matched]]
        left &= ~matched
        if not left.any():
            return result.swapaxes(0, axis + 1)
    if not left.size and axis is not None:
        shape = [0 if at == axis else max(size, 0) for at, size in enumerate(joint.type.wire_shape)]
        return np.empty((count, *shape), DTYPES[joint.type.datatype])
    if failure:
        raise type(failure)(*failure.args)  # a copy, since other runs may share it
    raise InvalidError(f"row {int(left.argmax())} matches no member's `when`")
