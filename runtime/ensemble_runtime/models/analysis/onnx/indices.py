"""Follows the arithmetic by which exporters turn `x[arange(len(x)), index]` into a plain lookup."""

from dataclasses import replace

import onnx

from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.onnx.operations import MOVES
from ensemble_runtime.models.analysis.sizes import depends_on_rows, is_positive
from ensemble_runtime.models.analysis.values import ROW_PLACE, Indices, MixedError, Value

_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def indices_of(op: Operation) -> Indices | None:
    """What the output is known to hold. Raises MixedError for any other use of the places of rows."""
    places = [value for value in op.tensors if value.holds_places]
    looks_up = op.name in ("GatherND", "ScatterND") or (
        op.name == "Gather" and not any(map(_is_coordinates, places))
    )
    if looks_up and places == [op.input(1)]:
        return None  # their rules check which row is picked
    found = _result(op)
    if places and not (found and found.step):
        raise MixedError(ROW_PLACE)
    return found


def _result(op: Operation) -> Indices | None:
    if op.name == "Range":
        start, end, step = (op.setting(place) for place in range(3))
        if not end or not step or start != [0] or not is_positive(step[0]):
            return None
        return Indices(step=step[0]) if depends_on_rows(end[0]) else Indices(below=end[0])
    if op.name in ("ArgMax", "ArgMin"):
        return Indices(below=op.first.shape[op.attributes.get("axis", 0)])
    if not op.tensors or any(map(_is_coordinates, op.tensors)):
        return None
    if op.name in MOVES or (op.name == "Cast" and op.attributes["to"] in _INTEGERS):
        return op.first.indices
    if op.name == "Concat":
        return _coordinates(op)
    if op.name in ("Add", "Mul"):
        one, other = op.tensors
        return _arithmetic(op.name, one, other) or _arithmetic(op.name, other, one)
    return None


def _coordinates(op: Operation) -> Indices | None:
    first, *others = op.tensors
    is_column = op.attributes["axis"] % first.rank == first.rank - 1 and first.shape[-1] == 1
    if first.indices and first.holds_places and is_column and not any(value.holds_places for value in others):
        return replace(first.indices, first_column=True)
    return None


def _arithmetic(name: str, value: Value, other: Value) -> Indices | None:
    if value.indices is None or other.holds_places:
        return None
    constants = other.elements.ravel().tolist() if other.elements is not None else []
    if name == "Add" and constants == [0]:
        return value.indices
    if not value.holds_places or value.indices.below != 1:
        return None
    if name == "Mul":
        return Indices(step=value.indices.step * constants[0]) if len(constants) == 1 else None
    if constants and all(isinstance(offset, int) and offset >= 0 for offset in constants):
        return replace(value.indices, below=max(constants) + 1)
    return other.indices and replace(value.indices, below=other.indices.below)


def _is_coordinates(value: Value) -> bool:
    return bool(value.indices and value.indices.first_column)
