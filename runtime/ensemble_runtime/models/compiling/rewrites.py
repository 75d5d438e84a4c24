"""Changes to an exported graph, for operations that in ONNX agree with torch on most values but not on all.

An operation is either replaced by a formula that does agree, or is given a check of its values. The checks
end in one more output, and torch answers a pass for which that is false. The export to ONNX traces the graph
again, so a node may call a plain function.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ensemble_runtime.models.compiling.operations import TypedOperation, arguments_of, operations_of

# The square of a larger value is near the end of float32, where the two libraries overflow differently.
LARGEST = 1e18
_LARGEST_EXACT_SUM = 2.0**52  # onnxruntime adds integers as float64
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


# Near 0, onnxruntime's results for these have few exact digits, which a logarithm or a division would show.
def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


def _silu(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-8, x, torch.log(x.double() + 1).float())


def _expm1(x: Tensor) -> Tensor:
    half = torch.tanh(x / 2)
    return torch.where(x < 1, 2 * half / (1 - half), torch.exp(x) - 1)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * _expm1(x * input_scale))


def _selu(x: Tensor) -> Tensor:
    return _elu(x, alpha=_SELU_ALPHA, scale=_SELU_SCALE)


def _std(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """torch squares in float64, so that tiny values do not vanish."""
    return torch.std(x.double(), *arguments, **keywords).float()


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "log1p": _log1p,
    "expm1": _expm1,
    "elu": _elu,
    "selu": _selu,
    "std.dim": _std,
}


def _has_no_nan(x: Tensor) -> Tensor:
    return ~x.sum().isnan()


def _is_moderate(x: Tensor) -> Tensor:
    """Neither NaN nor infinite nor huge."""
    return torch.lt(torch.linalg.vector_norm(x), LARGEST)


def _adds_exactly(x: Tensor) -> Tensor:
    return x.float().abs().sum() < _LARGEST_EXACT_SUM


def _is_not_negative(x: Tensor) -> Tensor:
    """ONNX would count a negative index from the end, where torch refuses it."""
    return (x >= 0).all()


def _fits_a_byte(x: Tensor) -> Tensor:
    return ((x >= 0) & (x < 256)).all()


def _all(*checks: Tensor) -> Tensor:
    return torch.stack(checks).all()


def _additive(mask: Tensor) -> Tensor:
    """With a mask of booleans, ONNX would attend evenly where all is masked. This gives NaN there."""
    return torch.where(mask, 0.0, -math.inf)


# ONNX's maximum passes over a NaN, where torch returns it.
_MAXIMA = ("amax", "amin", "argmax", "argmin", "max.dim", "min.dim")
# These make something finite of a NaN, an infinity or an overflow in only one of the libraries.
_BOUNDED_INPUT = (
    *("clamp", "clamp_max", "clamp_min", "cumsum", "gelu", "hardswish", "gru.input", "lstm.input"),
    *("group_norm", "layer_norm", "native_layer_norm", "rms_norm", "max_pool1d", "max_pool2d"),
    *("instance_norm", "var.dim"),
)
# The libraries differ in the sign of some zeros, and only a division by zero could show it.
_BOUNDED_RESULT = ("pow.Tensor_Scalar", "reciprocal", "rsqrt")
_INDEX_ARGUMENTS = {"embedding": "indices", "gather": "index", "index_select": "index"}


def rewrite(graph: Graph, exact: bool) -> None:
    """The graph's last output must be a constant True. It becomes whether every check has passed.

    Without `exact`, torch is not there to answer, so only the indices that it would refuse are checked.
    """
    output = graph.output_node()
    verdict = output.all_input_nodes[-1]
    checks = []
    for node, operation in list(operations_of(graph)):
        if (exact or operation.name in _INDEX_ARGUMENTS) and (check := _check_of(node, operation)):
            function, value = check
            with graph.inserting_after(node):
                checks.append(graph.call_function(function, (value,)))
        if operation.name in _REPLACEMENTS:
            node.target = _REPLACEMENTS[operation.name]
        elif exact and operation.name == "scaled_dot_product_attention" and "bool" in operation.takes:
            mask = arguments_of(node)["attn_mask"]
            with graph.inserting_before(node):
                node.replace_input_with(mask, graph.call_function(_additive, (mask,)))
    if checks:
        output.prepend(verdict)
        verdict.target = _all
        verdict.args = tuple(checks)
        verdict.kwargs = {}


def _check_of(node: Node, operation: TypedOperation) -> tuple[Callable[[Tensor], Tensor], Any] | None:
    name = operation.name
    if name in _INDEX_ARGUMENTS:
        return _is_not_negative, arguments_of(node)[_INDEX_ARGUMENTS[name]]
    if name == "sum.dim_IntList" and operation.takes in ("int32", "int64"):
        return _adds_exactly, node.args[0]
    if operation == ("_to_copy", "float32", "uint8"):
        return _fits_a_byte, node.args[0]
    if "float32" not in operation.takes and operation.gives != "float32":
        return None
    if name in _MAXIMA:
        return _has_no_nan, node.args[0]
    if name in _BOUNDED_INPUT:
        return _is_moderate, node.args[0]
    if name in _BOUNDED_RESULT or (name == "div.Tensor" and isinstance(node.args[1], Node)):
        return _is_moderate, node
    if name == "scaled_dot_product_attention":  # where all is masked, torch gives zeros
        return _has_no_nan, node
    return None
