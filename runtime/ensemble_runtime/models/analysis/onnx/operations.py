"""The rule for each ONNX operator that is known to be able to keep rows apart."""

from collections.abc import Callable
from typing import TypeAlias

from ensemble_runtime.models.analysis import rules
from ensemble_runtime.models.analysis.onnx import shapes
from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.rules import for_each
from ensemble_runtime.models.analysis.sizes import Shape, depends_on_rows
from ensemble_runtime.models.analysis.values import (
    ALONG_ROWS,
    ROW_NUMBER,
    ROW_PLACE,
    TRAINING,
    UNKNOWN,
    MixedError,
    Rows,
    Value,
)

# Given the shape of the first output. One result holds for every output, and a list has one for each.
Rule: TypeAlias = Callable[[Operation, Shape], Rows | list[Rows | None] | None]


def elementwise(op: Operation, _: Shape) -> Rows | None:
    return rules.elementwise(op.tensors)


def _like_first(op: Operation, _: Shape) -> Rows | None:
    return op.first.rows


def _reshape(op: Operation, shape: Shape) -> Rows | None:
    return rules.reshaped(op.first, shape)


def _expand(op: Operation, shape: Shape) -> Rows | None:
    return rules.expanded(op.first, shape, op.count)


def _transpose(op: Operation, _: Shape) -> Rows | None:
    return rules.permuted(op.first, op.attributes.get("perm", range(op.first.rank)[::-1]))


def _first_along(op: Operation, axes: list[int] | range, drops: bool = False) -> Rows | None:
    """The other inputs are settings or weights."""
    rules.followed(map(rules.whole, op.tensors[1:]))
    return rules.along([op.first], axes, drops=drops)


def _along_axis(default: int) -> Rule:
    def rule(op: Operation, shape: Shape) -> Rows | None:
        return _first_along(op, [op.attributes.get("axis", default)], drops=len(shape) < op.first.rank)

    return rule


def _all_along_axis(op: Operation, _: Shape) -> Rows | None:
    return rules.along(op.tensors, [op.attributes.get("axis", 0)])


def _from_axis(op: Operation, default: int) -> Rows | None:
    return _first_along(op, range(op.attributes.get("axis", default) % op.first.rank, op.first.rank))


def _softmax(op: Operation, shape: Shape) -> Rows | None:
    if op.version < 13:  # it then works on all axes from this one on
        return _from_axis(op, default=1)
    return _first_along(op, [op.attributes.get("axis", -1)])


def _reduce(op: Operation, shape: Shape) -> Rows | None:
    everything = range(0 if op.attributes.get("noop_with_empty_axes") else op.first.rank)
    return _first_along(op, op.axes(1) or everything, drops=len(shape) < op.first.rank)


def _slice(op: Operation, _: Shape) -> Rows | None:
    taken = shapes.slices(op)
    if any(depends_on_rows(bound) for bounds in taken.values() for bound in bounds):
        raise MixedError(ROW_NUMBER)
    return _first_along(op, list(taken))


def _pad(op: Operation, _: Shape) -> Rows | None:
    amounts = op.setting(1, "pads") or []
    axes = op.axes(3) or range(op.first.rank)
    return _first_along(op, [axis for at, axis in enumerate(axes) if amounts[at] or amounts[at + len(axes)]])


def _resize(op: Operation, shape: Shape) -> Rows | None:
    crops = op.attributes.get("coordinate_transformation_mode", b"").startswith(b"tf_")
    if crops or op.attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        # The first two axes of an image are never resampled unless they are resized.
        return _first_along(op, [*shapes.resized(op), *range(0 if crops else 2, op.first.rank)])
    return _first_along(op, list(shapes.resized(op)))


def _per_sample(inputs: int = 1) -> Rule:
    return lambda op, _: rules.layer(op.tensors, 1, inputs)


def _on_last(axes: int) -> Rule:
    return lambda op, _: rules.layer(op.tensors, op.first.rank - axes)


def _max_pool(op: Operation, shape: Shape) -> list[Rows | None]:
    """The second output counts positions through the whole batch."""
    return [rules.layer(op.tensors, 1)]


def _batch_norm(op: Operation, _: Shape) -> Rows | None:
    if op.attributes.get("training_mode") or op.outputs > 1:
        raise MixedError(TRAINING)
    return _first_along(op, [1])


def _quantize(op: Operation, _: Shape) -> Rows | None:
    per_axis = any(size != 1 for size in op.tensors[1].shape)
    if op.attributes.get("block_size"):
        return _first_along(op, range(op.first.rank))
    return _first_along(op, [op.attributes.get("axis", 1)] if per_axis else [])


def _dynamic_quantize(op: Operation, _: Shape) -> None:
    raise MixedError("scales each row by the range of all rows")


def _product(right_place: int) -> Rule:
    """The other inputs are the scales and zero points of a quantised product."""

    def rule(op: Operation, _: Shape) -> Rows | None:
        right = op.tensors[right_place]
        others = [value for place, value in enumerate(op.tensors) if place not in (0, right_place)]
        if right.rows and any(value.rank for value in others):
            raise MixedError(UNKNOWN)
        return rules.followed([*rules.product_operands(op.first, right), *map(rules.whole, others)])

    return rule


def _gemm(op: Operation, _: Shape) -> Rows | None:
    left, right, *added = op.tensors
    of_left = [None, 0] if op.attributes.get("transA") else [0, None]
    of_right = [1, None] if op.attributes.get("transB") else [None, 1]
    return rules.followed([(left, of_left), (right, of_right), *(rules.aligned(value, 2) for value in added)])


def _attention(op: Operation, _: Shape) -> Rows | None:
    operands = [rules.leading(value, 1) for value in op.tensors]
    if (mask := op.input(3)) and mask.rank < 4:
        operands[3] = rules.whole(mask)
    return rules.followed(operands)


def _recurrent(op: Operation, _: Shape) -> list[Rows | None]:
    axis = 0 if op.attributes.get("layout") else 1
    operands: list[rules.Operand] = []
    for place, value in enumerate(op.inputs):
        if value and place in (0, 5, 6):  # the sequence and the first states
            operands.append((value, [0 if other == axis else None for other in range(3)]))
        elif value:
            operands.append(rules.leading(value, 1 if place == 4 else 0))  # the lengths, or weights
    rows = rules.followed(operands, broadcasts=False)
    return [rows and rows.on(place) for place in (2 * axis, axis, axis)]


def _gather(op: Operation, _: Shape) -> Rows | None:
    table, index = op.tensors
    return rules.looked_up(table, op.attributes.get("axis", 0), index)


def _gather_elements(op: Operation, _: Shape) -> Rows | None:
    table, index = op.tensors
    source = rules.aligned(table, table.rank, [op.attributes.get("axis", 0) % table.rank])
    return rules.followed([source, rules.aligned(index, table.rank)], broadcasts=False)


def _by_coordinates(op: Operation) -> list[rules.Operand]:
    """The operands of GatherND, whose output is also what ScatterND writes."""
    table, index = op.tensors[:2]
    depth = index.shape[-1]
    shared_axes = op.attributes.get("batch_dims", 0)
    if not isinstance(depth, int):
        raise MixedError(UNKNOWN)
    operands = [rules.leading(index, index.rank - 1)]
    if (
        index.indices
        and index.holds_places
        and (shared_axes or not (index.indices.first_column or depth == 1))
    ):
        raise MixedError(ROW_PLACE)
    if not rules.picks_own_row(table, 0, index):
        rest = range(index.rank - 1, index.rank - 1 + table.rank - shared_axes - depth)
        operands.append((table, [*range(shared_axes), *[None] * depth, *rest]))
    return operands


def _scatter_nd(op: Operation, _: Shape) -> Rows | None:
    target, _index, written = op.tensors
    if not target.rows:
        raise MixedError(ALONG_ROWS)
    rules.followed([*_by_coordinates(op), rules.aligned(written, written.rank)], broadcasts=False)
    return target.rows


def _one_hot(op: Operation, shape: Shape) -> Rows | None:
    rows = _first_along(op, [])
    return rows and rows.on(rows.axis + (rows.axis >= op.attributes.get("axis", -1) % len(shape)))


def _range(op: Operation, shape: Shape) -> Rows | None:
    return Rows(0, op.count) if shape == (op.count,) else None


def _features(op: Operation, shape: Shape) -> Rows | None:
    table, index = op.tensors
    return rules.reshaped(index, shape) if table.rank == 1 and not table.rows else _first_along(op, [-1])


def _tabular(op: Operation, _: Shape) -> Rows | None:
    """A vector would be the features of one row."""
    return rules.layer(op.tensors, min(value.rank for value in op.tensors) > 1, len(op.tensors))


def _fused_layer(*sample_inputs: int) -> Rule:
    """The inputs at these places have the samples on their first axis, and the others are weights."""

    def rule(op: Operation, _: Shape) -> Rows | None:
        if op.attributes.get("transA") or op.first.rank < 2:
            raise MixedError(UNKNOWN)
        given = [(place, value) for place, value in enumerate(op.inputs) if value]
        return rules.followed(rules.leading(value, int(place in sample_inputs)) for place, value in given)

    return rule


def _fused_product(op: Operation, _: Shape) -> Rows | None:
    if op.attributes.get("transBatchA") or op.attributes.get("transBatchB"):
        raise MixedError(UNKNOWN)
    left = "...ki" if op.attributes.get("transA") else "...ik"
    right = "...jk" if op.attributes.get("transB") else "...kj"
    return rules.einsum(f"{left},{right}->...ij", op.tensors)


# These only move or copy elements, so indices stay indices.
MOVES = {
    **for_each(_reshape, "Flatten Reshape Squeeze Unsqueeze"),
    **for_each(_expand, "Expand Tile"),
    "Identity": _like_first,
    "Transpose": _transpose,
}

# These can give rows to a shared tensor, by making one copy for each.
COPIES = ("Expand", "Tile", "ConstantOfShape")

RULES: dict[str, Rule] = {
    **MOVES,
    **for_each(
        elementwise,
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
        Mod Mul Neg Not Or Pow PRelu RandomNormalLike RandomUniformLike Reciprocal Relu Round Selu Shrink
        Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""",
    ),
    **for_each(
        _reduce,
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
    ),
    **for_each(_along_axis(0), "ArgMax ArgMin Split"),
    **for_each(_along_axis(-1), "LpNormalization TopK"),
    **for_each(_all_along_axis, "Concat Scatter ScatterElements"),
    **for_each(_softmax, "Hardmax LogSoftmax Softmax"),
    **for_each(lambda op, _: _from_axis(op, default=-1), "LayerNormalization RMSNormalization"),
    **for_each(
        _per_sample(),
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN Multinomial QLinearConv
        SpaceToDepth STFT""",
    ),
    **for_each(_resize, "Resize Upsample"),
    **for_each(_quantize, "DequantizeLinear QuantizeLinear"),
    **for_each(_product(right_place=1), "MatMul MatMulInteger"),
    **for_each(_recurrent, "GRU LSTM RNN"),
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "CastLike": _like_first,
    "ConstantOfShape": lambda op, shape: rules.expanded(Value(()), shape, op.count),
    "CumSum": lambda op, _: _first_along(op, op.axes(1) or []),
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Einsum": lambda op, _: rules.einsum(op.attributes["equation"].decode(), op.tensors),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda op, _: rules.followed(_by_coordinates(op), broadcasts=False),
    "Gemm": _gemm,
    "GridSample": _per_sample(inputs=2),
    "MaxPool": _max_pool,
    "OneHot": _one_hot,
    "Pad": _pad,
    "QLinearMatMul": _product(right_place=3),
    "Range": _range,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Trilu": _on_last(2),
    **for_each(elementwise, "Binarizer CategoryMapper LabelEncoder", "ai.onnx.ml"),
    **for_each(
        _tabular,
        """FeatureVectorizer Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier
        SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
        "ai.onnx.ml",
    ),
    "ai.onnx.ml.ArrayFeatureExtractor": _features,
    "ai.onnx.ml.OneHotEncoder": _like_first,
    **for_each(
        elementwise,
        "BiasGelu FastGelu Gelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QuickGelu",
        "com.microsoft",
    ),
    **for_each(_per_sample(), "QLinearAveragePool QLinearGlobalAveragePool", "com.microsoft"),
    "com.microsoft.Attention": _fused_layer(0, 3, 5),
    "com.microsoft.EmbedLayerNormalization": _fused_layer(0, 1, 7, 8),
    "com.microsoft.FusedConv": _fused_layer(0, 3),
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _fused_product,
    "com.microsoft.MatMulNBits": _on_last(1),
    "com.microsoft.QGemm": _fused_layer(0),
    "com.microsoft.SkipLayerNormalization": _fused_layer(0, 1),
}
