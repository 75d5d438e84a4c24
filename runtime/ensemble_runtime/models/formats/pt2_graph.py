"""Calling an exported graph with less overhead in Python. Its operations stay as they were saved."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.utils import _pytree as pytree

from ensemble_runtime.errors import InvalidError

MOST_SHAPES = 10_000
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


def guard_of(
    program: ExportedProgram, arrange: Callable[[list[Any]], list[Any]]
) -> Callable[[tuple[Any, ...]], None]:
    """The export's checks of its inputs' shapes. They cost more than a small model, so each is run once."""
    module, layout = program.module(), program.call_spec.in_spec
    for node in reversed(module.graph.nodes):
        if node.op == "output":
            node.args = ([None] * len(node.args[0]),)
        elif node.op in ("call_function", "get_attr"):
            module.graph.erase_node(node)
    module.recompile()

    @functools.lru_cache(MOST_SHAPES)
    def guard(shapes: tuple[Any, ...]) -> None:
        args, keywords = pytree.tree_unflatten(
            arrange([torch.empty(s, device="meta") for s in shapes]), layout
        )
        try:
            module(*args, **keywords)
        except (AssertionError, RuntimeError) as error:
            raise InvalidError(f"it was not exported for inputs of this shape: {error}") from None

    return guard


def bind(graph: Graph) -> None:
    """Call each operation as an eager model does. The same kernel runs, on the same arguments."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _BINDINGS:
            node.target = _BINDINGS[node.target]
            node.op = "call_method" if isinstance(node.target, str) else node.op
