"""The operations that `compile` may hand to onnxruntime, because they are known to answer as torch does.

`tests/models/test_compile_operations.py` compares every entry on hard values, and fails if it misses one.
Some agree only with the help of `rewrites.py`. The names are ATen's, in a graph without mutation.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true


class TypedOperation(NamedTuple):
    name: str
    takes: str  # the datatypes among its tensors, in alphabetical order; empty if it takes none
    gives: str

    def __str__(self) -> str:
        return f"{self.name} from {self.takes.replace(' ', ' and ') or 'numbers'} to {self.gives}"


def _each(names: str, *types: tuple[str, str]) -> set[TypedOperation]:
    return {TypedOperation(name, takes, gives) for name in names.split() for takes, gives in types}


_FLOAT = ("float32", "float32")
_INTEGERS = (("int32", "int32"), ("int64", "int64"))
_NUMBERS = (_FLOAT, *_INTEGERS)
_BOOL = ("bool", "bool")
_ANY = (*_NUMBERS, _BOOL)
_NAMES = [name for name, _ in _ANY]

# Those that only move values.
_LAYOUT = _each(
    """
    alias cat clone copy detach expand permute repeat select.int select_scatter slice.Tensor
    slice_scatter split.Tensor split_with_sizes squeeze.dim squeeze.dims stack t transpose.int unbind.int
    unsqueeze view _unsafe_view
    """,
    *_ANY,
)
_PIXELS = _each(
    "clone permute select.int slice.Tensor stack transpose.int unbind.int unsqueeze view", ("uint8", "uint8")
)
_LOOKUPS = (
    _each("embedding", ("float32 int32", "float32"), ("float32 int64", "float32"))
    | _each("gather index.Tensor index_select", ("float32 int64", "float32"), ("int64", "int64"))
    | _each("index.Tensor", ("bool int64", "bool"))
)
_CONSTANTS = (
    _each("arange arange.start arange.start_step", *[("", name) for name, _ in _NUMBERS])
    | _each("full ones scalar_tensor zeros", *[("", name) for name in _NAMES])
    | _each("fill.Scalar fill.Tensor full_like ones_like zeros_like", *_ANY)
    | _each("ones_like zeros_like", *[(name, "float32") for name in _NAMES])
    | _each("new_ones new_zeros", *[(takes, gives) for takes in ("float32", "int64") for gives in _NAMES])
)
_CASTS = _each(
    "_to_copy",
    *[(takes, gives) for takes in (*_NAMES, "uint8") for gives in _NAMES],
    *[("float16", "float32"), ("float32", "float16"), ("float64", "float32"), ("float32", "float64")],
    ("float32", "uint8"),
)
_CASTS |= {
    TypedOperation("type_as", " ".join(sorted({takes, gives})), gives) for takes in _NAMES for gives in _NAMES
}
_ARITHMETIC = (
    _each("abs add.Tensor clamp clamp_max clamp_min maximum min.other max.other minimum", *_NUMBERS)
    | _each("mul.Tensor neg rsub.Scalar sub.Tensor", *_NUMBERS)
    | _each("add.Tensor div.Tensor mul.Tensor sub.Tensor", ("float32 int64", "float32"), ("int64", "float32"))
    | _each("mul.Tensor", ("bool float32", "float32"), ("bool int32", "int32"), ("bool int64", "int64"))
    | _each("add.Tensor", ("bool float32", "float32"))
    | _each("div.Tensor", ("uint8", "float32"))
    | _each("floor_divide remainder.Scalar sign", *_INTEGERS)
    | _each(
        """
        ceil cos div.Tensor erf exp expm1 floor log log10 log1p log2 pow.Tensor_Scalar reciprocal round rsqrt
        sin sqrt square
        """,
        _FLOAT,
    )
)
_COMPARISONS = " ".join(f"{name}.Scalar {name}.Tensor" for name in ("eq", "ge", "gt", "le", "lt", "ne"))
_LOGIC = (
    _each(_COMPARISONS, *[(name, "bool") for name, _ in _NUMBERS])
    | _each("isfinite isinf isnan", ("float32", "bool"))
    | _each("__and__.Tensor __or__.Tensor bitwise_and.Tensor bitwise_not bitwise_or.Tensor", _BOOL)
    | _each("all.dim any.dim eq.Scalar logical_and logical_not logical_or", _BOOL)
    | _each(
        "masked_fill.Scalar where.ScalarOther where.ScalarSelf where.self",
        *[(f"bool {name}", name) for name, _ in _NUMBERS],
    )
    | _each("where.self", ("bool float32 int32", "float32"))
    | _each("tril triu", _FLOAT, _BOOL)
)
_REDUCTIONS = (
    _each("amax amin", *_NUMBERS)
    | _each("argmax argmin", *[(name, "int64") for name, _ in _NUMBERS])
    | _each("max.dim min.dim", ("float32", "float32 int64"))
    | _each("cumsum sum.dim_IntList", _FLOAT, ("bool", "int64"), ("int32", "int64"), ("int64", "int64"))
    | _each("linalg_vector_norm log_softmax.int mean.dim softmax.int _log_softmax _softmax", _FLOAT)
    | _each("std.dim var.dim", _FLOAT)
)
_LAYERS = _each(
    """
    elu gelu hardsigmoid hardswish hardtanh leaky_relu mish prelu relu relu6 selu sigmoid silu softplus tanh
    addmm baddbmm bmm einsum linear matmul mm
    conv1d conv1d.padding conv2d conv2d.padding conv3d conv_transpose2d.input convolution
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d max_pool1d max_pool2d
    constant_pad_nd flip pad pixel_shuffle roll
    upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_nearest2d.vec
    group_norm instance_norm layer_norm native_layer_norm rms_norm _native_batch_norm_legit_no_training
    gru.input lstm.input scaled_dot_product_attention
    """,
    _FLOAT,
) | _each("scaled_dot_product_attention", ("bool float32", "float32"))
# Python's own operators, on the sizes of tensors.
_SIZES = _each("add floordiv mod mul sub sym_max sym_min", ("", "SymInt"))

ALLOWED: frozenset[TypedOperation] = frozenset().union(
    _LAYOUT, _PIXELS, _LOOKUPS, _CONSTANTS, _CASTS, _ARITHMETIC, _LOGIC, _REDUCTIONS, _LAYERS, _SIZES
)

# These read no value and compute none.
_BOOKKEEPING = ("_assert_tensor_metadata", "getitem", "sym_numel", "sym_size.int")


def operations_of(graph: Graph) -> Iterator[tuple[Node, TypedOperation]]:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        name = node.target.__name__.removesuffix(".default")
        if getattr(node.target, "namespace", "aten") != "aten":
            name = f"{node.target.namespace}.{name}"
        if name not in _BOOKKEEPING:
            takes = _datatypes([source.meta.get("val") for source in node.all_input_nodes])
            value = node.meta.get("val")
            gives = _datatypes(value if isinstance(value, list | tuple) else [value])
            yield node, TypedOperation(name, takes, gives or type(value).__name__)


def _datatypes(values: Any) -> str:
    names = {str(value.dtype).removeprefix("torch.") for value in values if isinstance(value, torch.Tensor)}
    return " ".join(sorted(names))


def first_unknown(graph: Graph) -> str | None:
    """Describes the first operation that is not known to agree, if there is one."""
    for node, operation in operations_of(graph):
        if operation not in ALLOWED:
            return str(operation)
        if how := _unknown_use(node, operation.name):
            return f"{operation.name} {how}"
    return None


def _unknown_use(node: Node, name: str) -> str | None:
    arguments = arguments_of(node)
    # torch refuses to divide an integer by 0, and the least integer over -1 would end the process.
    if name in ("floor_divide", "remainder.Scalar"):
        divisor = arguments["other"]
        return None if isinstance(divisor, int) and divisor > 0 else "by other than a positive constant"
    if name == "floordiv":  # of sizes, where ONNX rounds towards zero
        operands: list[Any] = [size.meta["val"] if isinstance(size, Node) else size for size in node.args]
        return None if all(statically_known_true(size >= 0) for size in operands) else "of a negative size"
    if name == "linalg_vector_norm":
        return None if arguments["ord"] in (1, 2) else f"of order {arguments['ord']}"
    if _rounds_sizes(name, arguments):
        sizes = node.all_input_nodes[0].meta["val"].shape[2:]
        if not all(isinstance(size, int) for size in (*sizes, *node.meta["val"].shape[2:])):
            return "on a free size"  # at a fixed size, the comparison at load would show a difference
    return None


def _rounds_sizes(name: str, arguments: dict[str, Any]) -> bool:
    """Whether it places its windows by a rounding, which the two libraries may do differently."""
    if name.startswith("adaptive_"):
        return any(size != 1 for size in arguments["output_size"])
    if name == "upsample_bicubic2d.vec" and arguments["output_size"] and not arguments["align_corners"]:
        return False  # it blends neighbours smoothly. DINOv2 resizes its table of positions so
    if name.startswith("upsample_"):
        return not arguments["scale_factors"] or any(scale != 2 for scale in arguments["scale_factors"])
    return bool(arguments.get("ceil_mode"))


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, with their defaults. Python's own operators have no names for them."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return {}
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
