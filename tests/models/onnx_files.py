"""ONNX graphs, written in its own text syntax. There, `float[]` is a tensor of unknown rank."""

import onnx
import onnx.parser


def saved(folder, graph, name="model.onnx"):
    text = f'<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 3]> {graph}'
    onnx.save(onnx.parser.parse_model(text), folder / name)
    return folder / name
