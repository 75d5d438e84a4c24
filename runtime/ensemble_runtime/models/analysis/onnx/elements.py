"""Works out the small tensors in which an ONNX graph computes shapes, axes and indices."""

import math
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.sizes import Shape, Symbolic, quotient, result_of
from ensemble_runtime.tensors import Array

MOST_ELEMENTS = 1024

# For each operation that only moves elements, how many of its first inputs may be symbolic.
_MOVES = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"), 1),
    **dict.fromkeys(("Gather", "Slice", "Split", "Expand", "Tile"), 1),
    "Concat": MOST_ELEMENTS,
}
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def is_small(shape: Shape) -> bool:
    size = math.prod(shape)
    return isinstance(size, int) and size <= MOST_ELEMENTS


def packed(elements: Any) -> Array:
    """An array of numbers if none of them is symbolic."""
    array = np.array(elements, object)
    if any(isinstance(element, Symbolic) for element in array.flat):
        return array
    return np.array(array.tolist(), None if array.size else np.int64).reshape(array.shape)


def computed(node: onnx.NodeProto, op: Operation, elementwise: bool) -> list[Array] | None:
    """The outputs of a node whose inputs are all known, or None if they cannot be worked out."""
    arrays = [value.elements for value in op.tensors if value.elements is not None]
    symbolic = [place for place, array in enumerate(arrays) if array.dtype == object]
    if not symbolic:
        try:
            return _evaluated(node, op, arrays)
        except Exception:  # the evaluator lacks some operators, and is stricter than onnxruntime
            return None
    if max(symbolic) < _MOVES.get(op.name, 0):
        return _moved(node, op, arrays)
    if op.name == "ReduceProd" and arrays[0].ndim == 1:
        return [packed(math.prod(arrays[0].tolist()))]
    if elementwise:
        each = np.frompyfunc(lambda *operands: _element(op, *operands), len(arrays), 1)
        return [packed(each(*[array.astype(object) for array in arrays]))]
    return None


def _evaluated(node: onnx.NodeProto, op: Operation, arrays: list[Array]) -> list[Array]:
    # Given a bare node, the evaluator would ignore the version of its operator set.
    untyped = onnx.helper.make_empty_tensor_value_info
    inputs, outputs = ([untyped(name) for name in names if name] for names in (node.input, node.output))
    graph = onnx.helper.make_graph([node], node.name, inputs, outputs)
    evaluator = ReferenceEvaluator(graph, opsets={"": op.version})
    with np.errstate(all="ignore"):
        results = evaluator.run(None, dict(zip(filter(None, node.input), arrays, strict=True)))
    return [np.asarray(result) for result in results]


def _moved(node: onnx.NodeProto, op: Operation, arrays: list[Array]) -> list[Array]:
    """ONNX's evaluator takes only numbers, so it moves each element's place in a list of them all."""
    listed: list[Any] = []
    places = []
    for array in arrays[: _MOVES[op.name]]:
        places.append(np.arange(len(listed), len(listed) + array.size).reshape(array.shape))
        listed += array.ravel().tolist()
    results = _evaluated(node, op, [*places, *arrays[len(places) :]])
    return [packed(np.array(listed, object)[result]) for result in results]


def _element(op: Operation, *operands: Any) -> Any:
    whole = not any(isinstance(operand, float) for operand in operands)
    call: list[Any] = [op.name, *operands]
    match call:
        case "Cast", size if whole and op.attributes["to"] in _INTEGERS:
            return size
        case "Where", bool(condition), chosen, other:
            return chosen if condition else other
        case "Equal", a, b if a == b or Symbolic not in (type(a), type(b)) or -1 in (a, b):
            return a == b  # a size is never -1, which stands for "as it is" in the shape of an `expand`
        case "Mul", a, b if whole:
            return a * b
        case "Div", a, b if whole and (exact := quotient(a, b)) is not None:
            return exact
        case ("Add" | "Sub", size, 0) | ("Add", 0, size) if whole:
            return size
        case "Add" | "Sub", int(a), int(b):
            return a + b if op.name == "Add" else a - b
    return result_of(f"{op.name} {op.attributes}", *operands)
