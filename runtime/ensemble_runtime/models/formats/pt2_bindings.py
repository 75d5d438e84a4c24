"""Calling an exported graph with less overhead in Python. Its operations stay as they were saved."""

from typing import Any

import torch
from torch.fx import Graph

_aten = torch.ops.aten
_functional = torch.nn.functional

# The same operations through torch's own bindings, which parse their arguments several times faster.
_BINDINGS: dict[Any, Any] = {
    _aten.linear.default: _functional.linear,
    _aten.gelu.default: _functional.gelu,
    _aten.scaled_dot_product_attention.default: _functional.scaled_dot_product_attention,
    _aten.sym_size.int: "size",
    _aten.view.default: "view",
    _aten.expand.default: "expand",
    _aten.add_.Tensor: "add_",
    _aten.masked_fill_.Scalar: "masked_fill_",
    _aten.eq.Scalar: torch.eq,
    **{getattr(_aten, name).Tensor: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **{getattr(_aten, name).int: getattr(torch, name) for name in ("softmax", "transpose", "select")},
    **{
        getattr(_aten, name).default: getattr(torch, name)
        for name in (
            *("relu", "relu_", "tanh", "tanh_", "sigmoid", "sigmoid_", "conv2d", "layer_norm", "batch_norm"),
            *("reshape", "permute", "unsqueeze", "embedding", "matmul"),
        )
    },
}


def bind(graph: Graph) -> None:
    """Call each operation as an eager model does. The same kernel runs, on the same arguments."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _BINDINGS:
            node.target = _BINDINGS[node.target]
            node.op = "call_method" if isinstance(node.target, str) else node.op
