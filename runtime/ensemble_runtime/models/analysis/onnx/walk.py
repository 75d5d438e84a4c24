"""Follows the rows through an ONNX graph.

The shapes that a file gives for its inner tensors are only hints, so they are worked out from the inputs'.
"""

import math
from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import replace

import numpy as np
import onnx

from ensemble_runtime.models.analysis.onnx import elements, operations
from ensemble_runtime.models.analysis.onnx.extensions import EXTENSION_SHAPES
from ensemble_runtime.models.analysis.onnx.facts import described, is_random, name_of, subgraphs_of
from ensemble_runtime.models.analysis.onnx.indices import indices_of
from ensemble_runtime.models.analysis.onnx.inference import ShapeInference, unknown
from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.onnx.shapes import SHAPES, broadcast
from ensemble_runtime.models.analysis.sizes import ROW_COUNT, Shape, Size, depends_on_rows, symbol
from ensemble_runtime.models.analysis.values import (
    ROW_NUMBER,
    SHARED_DRAW,
    SQUEEZED,
    UNKNOWN,
    Finding,
    MixedError,
    Rows,
    Value,
    checked,
    finding_for,
    input_value,
)
from ensemble_runtime.signature import ANY, BATCH, Signature

# The one input of each operator that may hold the number of rows, because it only gives the output's shape.
_SHAPE_INPUTS = {
    "Reshape": 1,
    "Expand": 1,
    "Tile": 1,
    "ConstantOfShape": 0,
    "Slice": 2,
    "Resize": 3,
    "Range": 1,
}


def follow_rows(model: onnx.ModelProto, signature: Signature, fixed_rows: int | None) -> Finding:
    if fixed_rows == 1:  # each pass then holds one row
        return Finding()
    walk = _Walk(model, fixed_rows or ROW_COUNT)
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [tensor.name for tensor in model.graph.input if tensor.name not in stored]
    known = {}
    for name, tensor in zip(names, signature.inputs, strict=True):
        shape = [
            walk.count if dim == BATCH else symbol(dim) if isinstance(dim, str) else dim
            for dim in tensor.shape
        ]
        known[name] = input_value(
            tensor, tuple(unknown(name, a) if s == ANY else s for a, s in enumerate(shape))
        )
    return finding_for(signature.outputs, walk.run(model.graph, known))


class _Walk:
    def __init__(self, model: onnx.ModelProto, count: Size) -> None:
        self.count = count
        self._inference = ShapeInference(model)

    def run(self, graph: onnx.GraphProto, known: MutableMapping[str, Value]) -> list[Value]:
        for tensor in graph.initializer:
            known[tensor.name] = self._constant(tensor.name, tensor)
        for node in graph.node:
            inputs = [known[name] for name in node.input if name]
            reads_shape = name_of(node) in ("Shape", "Size") and inputs[0].shape
            if not reads_shape and (mixed := [value for value in inputs if value.mixed]):
                return mixed[:1] * len(graph.output)
            try:
                values = self._outputs(node, known)
            except MixedError as error:
                return [Value((), mixed=f"{described(node)} {error}")] * len(graph.output)
            others = Value((), mixed=f"a further output of {described(node)} {UNKNOWN}")
            known.update(zip(node.output, [*values, *[others] * len(node.output)], strict=False))
        return [known[tensor.name] for tensor in graph.output]

    def _constant(self, name: str, tensor: onnx.TensorProto) -> Value:
        self._inference.types[name] = tensor.data_type
        shape = tuple(tensor.dims)
        readable = tensor.data_location != tensor.EXTERNAL and tensor.data_type != tensor.STRING
        return Value(
            shape,
            elements=onnx.numpy_helper.to_array(tensor) if readable and elements.is_small(shape) else None,
        )

    def _outputs(self, node: onnx.NodeProto, known: MutableMapping[str, Value]) -> list[Value]:
        op = Operation(
            name=name_of(node),
            version=self._inference.versions[node.domain],
            attributes={item.name: onnx.helper.get_attribute_value(item) for item in node.attribute},
            inputs=[known[name] if name else None for name in node.input],
            outputs=len(list(filter(None, node.output))),
            count=self.count,
        )
        if op.name == "Constant" and "value" in op.attributes:
            return [self._constant(node.output[0], op.attributes["value"])]
        if op.name in ("Shape", "Size"):
            return [self._sizes(node, op)]
        if subgraphs_of(node):
            return self._branch(node, op, known)
        shapes = self._shapes(node, op, known)
        if folded := _folded(node, op, shapes):
            return folded
        try:
            return _followed(node, op, shapes)
        except MixedError as error:
            # Exporters broadcast two tensors with any elementwise operation, and read only the shape.
            if operations.RULES.get(op.name) is not operations.elementwise:
                raise
            return [Value(shapes[0] or (), mixed=f"{described(node)} {error}")]

    def _sizes(self, node: onnx.NodeProto, op: Operation) -> Value:
        if op.first.squeezed:
            raise MixedError(SQUEEZED)
        self._inference.types[node.output[0]] = onnx.TensorProto.INT64
        sizes = op.first.shape[op.attributes.get("start") : op.attributes.get("end")]
        array = elements.packed(math.prod(sizes) if op.name == "Size" else list(sizes))
        return Value(array.shape, elements=array)

    def _branch(self, node: onnx.NodeProto, op: Operation, known: MutableMapping[str, Value]) -> list[Value]:
        condition = op.first.elements if op.name == "If" else None
        if condition is None or condition.dtype == object:
            raise MixedError(UNKNOWN)
        branch = subgraphs_of(node)["then_branch" if condition.all() else "else_branch"]
        values = self.run(branch, ChainMap({}, known))
        types = self._inference.types
        types.update(
            {name: types.get(inner.name, 0) for name, inner in zip(node.output, branch.output, strict=True)}
        )
        return values

    def _shapes(
        self, node: onnx.NodeProto, op: Operation, known: MutableMapping[str, Value]
    ) -> list[Shape | None]:
        shapes = self._inference.shapes(node, {name: known[name] for name in node.input if name})
        if operations.RULES.get(op.name) is operations.elementwise:
            return [broadcast([value.shape for value in op.tensors])] * len(shapes)
        if op.name in EXTENSION_SHAPES:
            return [
                tuple(unknown(name, axis) if size is None else size for axis, size in enumerate(shape))
                for name, shape in zip(node.output, EXTENSION_SHAPES[op.name](op), strict=False)
            ]
        return [SHAPES[op.name](op)] if op.name in SHAPES else shapes


def _folded(node: onnx.NodeProto, op: Operation, shapes: list[Shape | None]) -> list[Value] | None:
    """The outputs, if they are small and follow from constants and sizes alone."""
    small = [shape for shape in shapes if shape is not None and elements.is_small(shape)]
    if len(small) < len(shapes) or is_random(node) or any(value.elements is None for value in op.tensors):
        return None
    if op.name in operations.COPIES and op.count in small[0]:  # in a batch of fixed size, it has rows
        return None
    arrays = elements.computed(node, op, operations.RULES.get(op.name) is operations.elementwise)
    if arrays is None:
        return None
    return [
        Value(shape, elements=np.reshape(array, shape)) for shape, array in zip(small, arrays, strict=True)
    ]


def _followed(node: onnx.NodeProto, op: Operation, shapes: list[Shape | None]) -> list[Value]:
    counted = {
        place
        for place, value in enumerate(op.inputs)
        if value and value.elements is not None and any(map(depends_on_rows, value.elements.flat))
    }
    if counted - {_SHAPE_INPUTS.get(op.name)}:
        raise MixedError(ROW_NUMBER)
    indices = indices_of(op)
    squeezed = _is_squeezed(op)
    found = None
    if counted or any(value.rows for value in op.tensors) or op.name in operations.COPIES:
        if op.name not in operations.RULES:
            raise MixedError(UNKNOWN)
        found = operations.RULES[op.name](op, shapes[0] or ())
    if found is None and is_random(node):
        raise MixedError(SHARED_DRAW)
    each = found if isinstance(found, list) else [found] * len(shapes)
    values = [_output(*output) for output in zip(node.output, shapes, each, strict=False)]
    return [replace(value, indices=indices, squeezed=squeezed) for value in values]


def _output(name: str, shape: Shape | None, rows: Rows | None) -> Value:
    if shape is None:
        return Value((), mixed=f"the shape of {name!r} cannot be worked out")
    if rows and shape[rows.axis : rows.axis + 1] == (unknown(name, rows.axis),):
        shape = (*shape[: rows.axis], rows.size, *shape[rows.axis + 1 :])
    return checked(Value(shape, rows))


def _is_squeezed(op: Operation) -> bool:
    """A Squeeze that names no axes also drops that of the rows, if there is only one row."""
    if op.name == "Squeeze" and not op.axes(1):
        return ROW_COUNT in op.first.shape
    squeezed = [value for value in op.tensors if value.squeezed]
    others = [value for value in op.tensors if value.rank and not value.squeezed]
    if not squeezed or (op.name == "Reshape" and 0 not in (op.setting(1) or ())):
        return False
    if len(squeezed) > 1 or others or operations.RULES.get(op.name) is not operations.elementwise:
        raise MixedError(SQUEEZED)
    return True
