"""Exports attention as onnxruntime's one operator, where the exporter would spell it out in twenty."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ensemble_runtime.models.compiling.operations import arguments_of, operations_of


def fuse_attention(graph: Graph) -> None:
    """A token with all others masked then attends evenly, where torch gives it zeros."""
    for node, operation in operations_of(graph):
        if operation.name == "scaled_dot_product_attention" and _is_plain(arguments := arguments_of(node)):
            node.target = _fused
            node.args = tuple(arguments[name] for name in ("query", "key", "value", "attn_mask", "scale"))
            node.kwargs = {}
    # The operator's result may lie in memory otherwise than torch's did, which only a view would mind.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default


def _is_plain(arguments: dict[str, Any]) -> bool:
    if arguments["is_causal"] or arguments["dropout_p"] or arguments["enable_gqa"]:
        return False
    shapes = [arguments[name].meta["val"].shape for name in ("query", "key", "value")]
    if any(len(shape) != 4 for shape in shapes):
        return False
    # The operator does not broadcast one of them to the rows or heads of the others.
    is_alike = len({(str(rows), str(heads), str(width)) for rows, heads, _, width in shapes}) == 1
    return is_alike and isinstance(shapes[0][1], int)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """torch's layout is [rows, heads, tokens, width]. These transposes cancel the model's own."""
    rows, heads, tokens, width = query.shape
    inputs: list[Tensor | None] = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
        inputs += [None, None, mask.expand(*(1, 1, *mask.shape[:-2])[-2:], tokens, key.shape[2])]
    result = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        inputs,
        {"num_heads": heads, "scale": float(width**-0.5 if scale is None else scale)},
        dtype=torch.float32,
        shape=(rows, tokens, heads * width),
        version=1,
    )
    return result.view(rows, tokens, heads, width).transpose(1, 2)
