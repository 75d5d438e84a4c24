"""What an ONNX graph says apart from rows: randomness and cost."""

from collections.abc import Iterator

import onnx

from ensemble_runtime.models.analysis.onnx.operations import RULES

_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_SIZES = ("Shape", "Size")
# The first of each operator's inputs whose values set the size of its output.
_SIZING_INPUTS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
    **dict.fromkeys(("Expand", "Tile", "Reshape", "Slice", "Pad", "Resize", "Upsample", "OneHot", "STFT"), 1),
}


def name_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def described(node: onnx.NodeProto) -> str:
    return f"`{name_of(node)}` (node {node.name})" if node.name else f"`{name_of(node)}`"


def subgraphs_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM


def live_dropout(model: onnx.ModelProto) -> str | None:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes_of(model.graph):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Identity", "Cast") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif is_random(node) and any("Dropout" in entry.value for entry in node.metadata_props):
            return described(node)  # torch's exporter notes which layer each node came from
        elif node.op_type == "Dropout" and len(node.input) == 3 and node.input[2] in constants:
            settings = [constants[name] for name in node.input[1:] if name in constants]  # rate and training
            if all(onnx.numpy_helper.to_array(tensor).any() for tensor in settings):
                return described(node)
    return None


def cost_follows_shapes(model: onnx.ModelProto) -> bool:
    stored = {tensor.name for tensor in model.graph.initializer}
    from_values = {tensor.name for tensor in model.graph.input} - stored
    if any(tensor.type.tensor_type.elem_type == onnx.TensorProto.STRING for tensor in model.graph.input):
        return False
    for node in model.graph.node:
        name = name_of(node)
        if name not in RULES and name not in ("Constant", *_SIZES):
            return False
        if from_values.intersection(node.input[_SIZING_INPUTS.get(name, len(node.input)) :]):
            return False
        if name not in _SIZES and from_values.intersection(node.input):
            from_values.update(filter(None, node.output))
    return True


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs_of(node).values():
            yield from nodes_of(subgraph)


def reads_of(node: onnx.NodeProto) -> Iterator[str]:
    """A loop's body or a branch may read any tensor of the graph around it."""
    yield from node.input
    for subgraph in subgraphs_of(node).values():
        yield from (value.name for value in subgraph.output)
        for inner in subgraph.node:
            yield from reads_of(inner)
