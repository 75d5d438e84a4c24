"""Asks ONNX's own inference for the element types and shapes of one node's outputs."""

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from ensemble_runtime.models.analysis.onnx.extensions import TYPE_INPUTS
from ensemble_runtime.models.analysis.onnx.facts import name_of
from ensemble_runtime.models.analysis.onnx.operations import RULES
from ensemble_runtime.models.analysis.sizes import Shape, Size, symbol
from ensemble_runtime.models.analysis.values import UNKNOWN, MixedError, Value


class ShapeInference:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.versions = {entry.domain: entry.version for entry in model.opset_import}
        self.types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in model.graph.input}
        self._operator_sets = list(model.opset_import)
        self._sizes: dict[str, Size] = {}  # by the names under which ONNX is told of them

    def shapes(self, node: onnx.NodeProto, inputs: Mapping[str, Value]) -> list[Shape | None]:
        """None where the rank is unknown. The element types are kept for the nodes that follow."""
        try:
            schema = onnx.defs.get_schema(node.op_type, self.versions[node.domain], node.domain)
        except onnx.defs.SchemaError:  # such as one of onnxruntime's own operators
            if name_of(node) not in RULES:
                raise MixedError(UNKNOWN) from None
            source = node.input[TYPE_INPUTS.get(name_of(node), 0)]
            self.types.update(dict.fromkeys(node.output, self.types[source]))
            return [None] * len(node.output)
        types = {
            name: helper.make_tensor_type_proto(self.types[name], list(map(self._name, value.shape)))
            for name, value in inputs.items()
        }
        constants = {
            name: numpy_helper.from_array(
                value.elements.astype(helper.tensor_dtype_to_np_dtype(self.types[name]))
            )
            for name, value in inputs.items()
            if value.elements is not None and value.elements.dtype != object
        }
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, node, types, constants, opset_imports=self._operator_sets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            raise MixedError(UNKNOWN) from None
        shapes: list[Shape | None] = []
        for name in node.output:
            tensor = found.get(name, onnx.TypeProto()).tensor_type
            self.types[name] = tensor.elem_type or onnx.TensorProto.FLOAT
            shapes.append(self._shape(name, tensor.shape) if tensor.HasField("shape") else None)
        return shapes

    def _name(self, size: Size) -> int | str:
        if isinstance(size, int):
            return size
        self._sizes[repr(size)] = size
        return repr(size)

    def _shape(self, tensor: str, shape: onnx.TensorShapeProto) -> Shape:
        return tuple(
            dim.dim_value
            if dim.HasField("dim_value")
            else self._sizes.get(dim.dim_param, unknown(tensor, axis))
            for axis, dim in enumerate(shape.dim)
        )


def unknown(tensor: str, axis: int) -> Size:
    return symbol(f"axis {axis} of {tensor}")
